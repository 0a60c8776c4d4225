// Holds the library to what telpher.h promises, above all on a caller's mistakes.

#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ensure.h"

static unsigned char pages[8][64];
static telpher_handle cache, space, worker;

static const int64_t page_bytes = sizeof *pages;
static const telpher_group group = {.size = sizeof group, .page_bytes = &page_bytes, .tensor_count = 1, .chunk_blocks = 1};
static const telpher_identity identity = {.size = sizeof identity, .model = "m", .groups = &group, .group_count = 1};
static telpher_tensor tensor = {.size = sizeof tensor, .bytes = sizeof pages};
static telpher_layout layout = {.size = sizeof layout, .device = "host", .tensors = &tensor, .tensor_count = 1};
static telpher_chunk chunks[2] = {{.size = sizeof *chunks, .key = {1}, .block_count = 1},
                                  {.size = sizeof *chunks, .key = {2}, .block_count = 1}};
static const int32_t blocks[2] = {0, 1};
static telpher_request request = {.size = sizeof request, .chunks = chunks, .chunk_count = 2, .blocks = blocks, .block_count = 2};

static void handles(void) {
    telpher_handle job = 1;
    FAILS(telpher_flush(0, &job), INVALID, "0 is not a handle");
    ENSURE(job == 0);
    FAILS(telpher_flush(1 << 30, &job), INVALID, "not a handle");
    FAILS(telpher_flush(worker, &job), INVALID, "is of a worker: want that of a cache, endpoint or agent");
    FAILS(telpher_free(cache), INVALID, "is of a cache");
    FAILS(telpher_close(space, 0, &job), INVALID, "is of a namespace");
    FAILS(telpher_close(cache, 0, NULL), INVALID, "NULL");
    FAILS(telpher_close(cache, -1, &job), INVALID, "-1 ns");
    OK(telpher_flush(cache, &job));
    OK(finish(job));
    FAILS(telpher_job_poll(job), CLOSED, "job has been closed or freed");
    FAILS(telpher_free(job), CLOSED, "freed");
}

static void pointers(void) {
    telpher_handle out;
    FAILS(telpher_namespace(cache, NULL, &out, NULL), INVALID, "identity is NULL");
    FAILS(telpher_store(worker, NULL, &out), INVALID, "request is NULL");
    FAILS(telpher_get_stats(cache, NULL), INVALID, "stats is NULL");
    FAILS(telpher_identities(cache, NULL, NULL, &out), INVALID, "identities or count is NULL");

    void *unreadable = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    FAILS(telpher_store(worker, unreadable, &out), INVALID, "cannot be used");
    telpher_query query = {.size = sizeof query, .keys = unreadable, .key_count = 1};
    telpher_match match = {.size = sizeof match};
    FAILS(telpher_lookup(space, &query, &match, NULL), INVALID, "cannot be used");
    query.key_count = -1;
    FAILS(telpher_lookup(space, &query, &match, NULL), LIMIT, "keys");

    request.block_count = 1;
    FAILS(telpher_store(worker, &request, &out), INVALID, "chunk 1 has 1 blocks, but only 0");
    request.block_count = 2, request.chunk_count = 1;
    FAILS(telpher_store(worker, &request, &out), INVALID, "belong to no chunk");
    request.chunk_count = 2;
    layout.device = NULL;
    FAILS(telpher_attach(space, &layout, &out), INVALID, "names no device");
    layout.device = "host";
}

// These are sizes that were never set. sizes.c has those of other headers.
static void sizes(void) {
    telpher_handle job;
    chunks[1].size = 0;
    FAILS(telpher_store(worker, &request, &job), INVALID, "chunks[1] has a size of 0");
    chunks[1].size = sizeof *chunks;
    const size_t wrong[] = {0, sizeof(void *), sizeof request + 4, 1 << 20};
    for (int i = 0; i < 4; i++) {
        request.size = wrong[i];
        FAILS(telpher_store(worker, &request, &job), INVALID, "request has a size of");
    }
    request.size = sizeof request;
    telpher_stats stats = {.size = 240};
    FAILS(telpher_get_stats(cache, &stats), INVALID, "stats has a size of 240");
    OK(telpher_store(worker, &request, &job));
    OK(finish(job));
}

static void results(void) {
    telpher_handle job;
    telpher_status statuses[2];
    uint8_t tiers[2];
    chunks[1].key[0] = 3;
    OK(telpher_load(worker, &request, &job));
    FAILS(telpher_job_wait(job, -1), NOT_FOUND, "key 03");
    FAILS(telpher_job_results(job, statuses, tiers, 1), INVALID, "the job has 2");
    OK(telpher_job_results(job, statuses, tiers, 2));
    ENSURE(statuses[0] == TELPHER_OK && tiers[0] == TELPHER_TIER_RAM && statuses[1] == TELPHER_NOT_FOUND);
    FAILS(telpher_job_chunk(job, 1), NOT_FOUND, "key 03");
    FAILS(telpher_job_chunk(job, 2), INVALID, "chunk 2");
    OK(telpher_free(job));
}

static void layers(void) {
    telpher_handle job;
    const int32_t negative = -1;
    layout.layers = &negative;
    FAILS(telpher_attach(space, &layout, &job), INVALID, "layer -1");
    layout.layers = NULL;

    request.by_layer = 1;
    FAILS(telpher_store(worker, &request, &job), INVALID, "is for loads");
    pages[0][0] = 7;
    OK(telpher_load(worker, &request, &job));
    request.by_layer = 0;
    OK(telpher_job_wait_layer(job, 0, NULL, -1)); // The second chunk is missing, and holds nothing up.
    ENSURE(pages[0][0] == 0);
    FAILS(telpher_job_wait(job, -1), NOT_FOUND, "key 03");
    OK(telpher_job_wait_layer(job, 9, NULL, 0));
    FAILS(telpher_job_wait_layer(job, -1, NULL, 0), INVALID, "layer -1");
    FAILS(telpher_job_wait_layer(job, 0, pages, 0), INVALID, "stream");
    OK(telpher_free(job));
    OK(telpher_flush(cache, &job));
    FAILS(telpher_job_wait_layer(job, 0, NULL, 0), INVALID, "is no load");
    OK(finish(job));
}

static void events(telpher_handle subscription) {
    telpher_event event = {.size = sizeof event};
    size_t count;
    int seen = 0;
    for (int i = 0; i < 2; i++) {
        OK(telpher_events_poll(subscription, &event, 1, &count));
        ENSURE(count == 1 && event.kind == TELPHER_EVENT_STORED);
        seen |= event.key[0];
    }
    OK(telpher_events_wait(subscription, 1000000, &event, 1, &count));
    ENSURE(seen == (1 | 2) && count == 0);
    OK(telpher_free(subscription));
}

static void *load_until_closed(void *unused) {
    ENSURE(!*telpher_error_message()); // Each thread has its own.
    telpher_handle job;
    telpher_status status;
    while ((status = telpher_load(worker, &request, &job)) == TELPHER_OK) finish(job);
    FAILS(status, CLOSED, "closed");
    return unused;
}

static void close_under_threads(telpher_handle closed) {
    pthread_t threads[4];
    telpher_handle job;
    for (int i = 0; i < 4; i++) ENSURE(!pthread_create(&threads[i], NULL, load_until_closed, NULL));
    usleep(20000);
    OK(telpher_close(closed, 0, &job));
    OK(finish(job));
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    FAILS(telpher_close(closed, 0, &job), CLOSED, "closed");
}

static void child(void) {
    int status;
    if (fork() == 0) {
        FAILS(telpher_free(space), FORKED, "forked");
        _exit(0);
    }
    ENSURE(wait(&status) > 0 && status == 0);
}

int main(void) {
    ENSURE(telpher_abi_version() == TELPHER_ABI_VERSION);
    telpher_handle subscription, job;
    telpher_options options = {.size = sizeof options, .ram_bytes = 16 << 20};
    tensor.address = (uintptr_t)pages;
    OK(telpher_open(&options, &cache));
    OK(telpher_namespace(cache, &identity, &space, NULL));
    OK(telpher_attach(space, &layout, &worker));
    OK(telpher_subscribe(space, &subscription));

    handles();
    pointers();
    sizes();
    results();
    layers();
    events(subscription);
    child();

    close_under_threads(worker);
    OK(telpher_attach(space, &layout, &worker));
    close_under_threads(cache);
    FAILS(telpher_attach(space, &layout, &job), CLOSED, "cache");
    OK(telpher_close(worker, 0, &job));
    OK(finish(job));
    puts("kept");
}
