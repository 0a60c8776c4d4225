// Every call passes here before it enters Go, whose threads a forked child
// lacks: there it would hang.

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "_cgo_export.h"

// A __thread buffer would join Go's static thread storage, for which dlopen has little room.
static pthread_key_t message;
static int forked;

static void note_fork(void) { forked = 1; }

__attribute__((constructor)) static void set_up(void) {
    pthread_key_create(&message, free);
    pthread_atfork(NULL, NULL, note_fork);
}

__attribute__((visibility("hidden"))) void set_message(const char *text, size_t length) {
    free(pthread_getspecific(message));
    pthread_setspecific(message, strndup(text, length));
}

static telpher_status refuse_child(void) {
    const char *text = "libtelpher was loaded before this process was forked: load it afterwards, or exec";
    set_message(text, strlen(text));
    return TELPHER_FORKED;
}

#define ENTER(call) return forked ? refuse_child() : call

uint32_t telpher_abi_version(void) { return TELPHER_ABI_VERSION; }

const char *telpher_error_message(void) {
    const char *text = pthread_getspecific(message);
    return text ? text : "";
}

telpher_status telpher_open(const telpher_options *options, telpher_handle *cache) {
    ENTER(telpherOpen((telpher_options *)options, cache));
}

telpher_status telpher_flush(telpher_handle cache, telpher_handle *job) { ENTER(telpherFlush(cache, job)); }

telpher_status telpher_get_stats(telpher_handle cache, telpher_stats *stats) { ENTER(telpherStats(cache, stats)); }

telpher_status telpher_namespace(telpher_handle cache, const telpher_identity *identity, telpher_handle *space,
                                 char digest[TELPHER_DIGEST_BYTES]) {
    ENTER(telpherNamespace(cache, (telpher_identity *)identity, space, digest));
}

telpher_status telpher_lookup(telpher_handle space, const telpher_query *query, telpher_match *match, uint8_t *tiers) {
    ENTER(telpherLookup(space, (telpher_query *)query, match, tiers));
}

telpher_status telpher_release(telpher_handle hold) { ENTER(telpherRelease(hold)); }

telpher_status telpher_attach(telpher_handle space, const telpher_layout *layout, telpher_handle *worker) {
    ENTER(telpherAttach(space, (telpher_layout *)layout, worker));
}

telpher_status telpher_ready(telpher_handle worker, telpher_handle *job) { ENTER(telpherReady(worker, job)); }

telpher_status telpher_store(telpher_handle worker, const telpher_request *request, telpher_handle *job) {
    ENTER(telpherStore(worker, (telpher_request *)request, job));
}

telpher_status telpher_load(telpher_handle worker, const telpher_request *request, telpher_handle *job) {
    ENTER(telpherLoad(worker, (telpher_request *)request, job));
}

telpher_status telpher_job_poll(telpher_handle job) { ENTER(telpherJobWait(job, 0)); }

telpher_status telpher_job_wait(telpher_handle job, int64_t timeout_ns) { ENTER(telpherJobWait(job, timeout_ns)); }

telpher_status telpher_job_cancel(telpher_handle job) { ENTER(telpherJobCancel(job)); }

telpher_status telpher_job_results(telpher_handle job, telpher_status *statuses, uint8_t *tiers, size_t count) {
    ENTER(telpherJobResults(job, statuses, tiers, count));
}

telpher_status telpher_job_chunk(telpher_handle job, size_t index) { ENTER(telpherJobChunk(job, index)); }

telpher_status telpher_subscribe(telpher_handle space, telpher_handle *subscription) {
    ENTER(telpherSubscribe(space, subscription));
}

telpher_status telpher_events_poll(telpher_handle subscription, telpher_event *events, size_t capacity, size_t *count) {
    ENTER(telpherEvents(subscription, 0, events, capacity, count));
}

telpher_status telpher_events_wait(telpher_handle subscription, int64_t timeout_ns, telpher_event *events,
                                   size_t capacity, size_t *count) {
    ENTER(telpherEvents(subscription, timeout_ns, events, capacity, count));
}

telpher_status telpher_close(telpher_handle cache_or_worker, int64_t timeout_ns, telpher_handle *job) {
    ENTER(telpherClose(cache_or_worker, timeout_ns, job));
}

telpher_status telpher_free(telpher_handle handle) { ENTER(telpherFree(handle)); }
