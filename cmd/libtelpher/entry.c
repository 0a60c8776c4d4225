// Every call passes here before it enters Go, whose threads a forked child
// lacks: there it would hang.

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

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

telpher_status telpher_flush(telpher_handle handle, telpher_handle *job) { ENTER(telpherFlush(handle, job)); }

telpher_status telpher_get_stats(telpher_handle cache, telpher_stats *stats) { ENTER(telpherStats(cache, stats)); }

telpher_status telpher_get_tier_stats(telpher_handle cache, int32_t tier, telpher_tier_stats *stats) {
    ENTER(telpherTierStats(cache, tier, stats));
}

telpher_status telpher_identities(telpher_handle cache, const telpher_identity_stats **identities, size_t *count,
                                  telpher_handle *listing) {
    ENTER(telpherIdentities(cache, (telpher_identity_stats **)identities, count, listing));
}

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

telpher_status telpher_tenant_of(const char *text, size_t bytes, uint8_t tenant[TELPHER_TENANT_BYTES]) {
    ENTER(telpherTenantOf((char *)text, bytes, tenant));
}

telpher_status telpher_describe(telpher_handle cache, telpher_handle *job) { ENTER(telpherDescribe(cache, job)); }

telpher_status telpher_forget(telpher_handle cache, const telpher_selection *selection, int32_t flags, telpher_handle *job) {
    ENTER(telpherForget(cache, (telpher_selection *)selection, flags, job));
}

telpher_status telpher_pin(telpher_handle handle, const telpher_selection *selection, int64_t for_ns, telpher_handle *job) {
    ENTER(telpherPin(handle, (telpher_selection *)selection, for_ns, job));
}

telpher_status telpher_prefetch(telpher_handle handle, const telpher_selection *selection, telpher_handle *job) {
    ENTER(telpherPrefetch(handle, (telpher_selection *)selection, job));
}

telpher_status telpher_job_report(telpher_handle job, const char **json) { ENTER(telpherJobReport(job, (char **)json)); }

telpher_status telpher_job_poll(telpher_handle job) { ENTER(telpherJobWait(job, 0)); }

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// Waking a caller that sleeps in Go takes longer than a small transfer. Polling from here holds none of Go's processors.
static telpher_status poll_then_wait(telpher_handle job, int64_t timeout_ns) {
    const int64_t poll_ns = 100000;
    if (timeout_ns >= 0 && timeout_ns <= poll_ns) return telpherJobWait(job, timeout_ns);
    for (int64_t end = now_ns() + poll_ns; now_ns() < end; sched_yield()) {
        telpher_status status = telpherJobWait(job, 0);
        if (status != TELPHER_PENDING) return status;
    }
    return telpherJobWait(job, timeout_ns < 0 ? timeout_ns : timeout_ns - poll_ns);
}

telpher_status telpher_job_wait(telpher_handle job, int64_t timeout_ns) { ENTER(poll_then_wait(job, timeout_ns)); }

telpher_status telpher_job_wait_layer(telpher_handle job, int32_t layer, void *stream, int64_t timeout_ns) {
    ENTER(telpherJobWaitLayer(job, layer, (uintptr_t)stream, timeout_ns));
}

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

telpher_status telpher_close(telpher_handle handle, int64_t timeout_ns, telpher_handle *job) {
    ENTER(telpherClose(handle, timeout_ns, job));
}

telpher_status telpher_free(telpher_handle handle) { ENTER(telpherFree(handle)); }

telpher_status telpher_agent(const telpher_agent_options *options, telpher_handle *agent,
                             char address[TELPHER_ADDRESS_BYTES]) {
    ENTER(telpherAgent((telpher_agent_options *)options, agent, address));
}

telpher_status telpher_register(telpher_handle agent, const telpher_memory *memory, telpher_region *region) {
    ENTER(telpherRegister(agent, (telpher_memory *)memory, region));
}

telpher_status telpher_key_bytes(const char *key, int64_t *bytes) { ENTER(telpherKeyBytes((char *)key, bytes)); }

telpher_status telpher_connect(telpher_handle agent, const telpher_peer *peer, telpher_handle *endpoint) {
    ENTER(telpherConnect(agent, (telpher_peer *)peer, endpoint));
}

telpher_status telpher_get_route(telpher_handle endpoint, const char *local_key, const char *remote_key,
                                 telpher_route *route) {
    ENTER(telpherRoute(endpoint, (char *)local_key, (char *)remote_key, route));
}

telpher_status telpher_prepare(telpher_handle endpoint, const telpher_span *local, size_t local_count,
                               const telpher_span *remote, size_t remote_count, telpher_handle *list) {
    ENTER(telpherPrepare(endpoint, (telpher_span *)local, local_count, (telpher_span *)remote, remote_count, list));
}

telpher_status telpher_put(telpher_handle endpoint_or_list, const telpher_post *post, telpher_handle *job) {
    ENTER(telpherPut(endpoint_or_list, (telpher_post *)post, job));
}

telpher_status telpher_get(telpher_handle endpoint_or_list, const telpher_post *post, telpher_handle *job) {
    ENTER(telpherGet(endpoint_or_list, (telpher_post *)post, job));
}

__attribute__((visibility("hidden"))) telpher_status move_for_python(telpher_handle on, telpher_post *post, int get, telpher_handle *job) {
    ENTER(telpherMove(on, post, get, job));
}

telpher_status telpher_fetch_add(telpher_handle endpoint, const char *key, int64_t offset, uint64_t delta,
                                 int64_t timeout_ns, telpher_handle *job) {
    ENTER(telpherFetchAdd(endpoint, (char *)key, offset, delta, timeout_ns, job));
}

telpher_status telpher_compare_and_swap(telpher_handle endpoint, const char *key, int64_t offset, uint64_t expected,
                                        uint64_t value, int64_t timeout_ns, telpher_handle *job) {
    ENTER(telpherCompareAndSwap(endpoint, (char *)key, offset, expected, value, timeout_ns, job));
}

telpher_status telpher_job_value(telpher_handle job, uint64_t *value) { ENTER(telpherJobValue(job, value)); }

telpher_status telpher_notify(telpher_handle endpoint, const void *data, size_t bytes, int64_t timeout_ns,
                              telpher_handle *job) {
    ENTER(telpherNotify(endpoint, (void *)data, bytes, timeout_ns, job));
}

telpher_status telpher_notification_poll(telpher_handle agent, telpher_notification *notification) {
    ENTER(telpherReceive(agent, 0, notification));
}

telpher_status telpher_notification_wait(telpher_handle agent, int64_t timeout_ns, telpher_notification *notification) {
    ENTER(telpherReceive(agent, timeout_ns, notification));
}
