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

// The last of two stages stores a short chunk with two ranks, and an engine of one rank loads it.
static void shapes(void) {
    const int32_t numbers[] = {0, 1}, second_only[] = {1}, block = 0;
    const telpher_group rows = {.size = sizeof rows, .layers = numbers, .layer_count = 2, .heads = 2, .row_bytes = 2, .chunk_rows = 4};
    telpher_identity id = {.size = sizeof id, .model = "rows", .groups = &rows, .group_count = 1, .ranks = 2, .stages = numbers, .stage_count = 2};
    char memory[3][17] = {"a0a1a2a3", "b0b1b2b3", "................"};
    telpher_tensor own = {.size = sizeof own, .bytes = 8, .block_rows = 4};
    telpher_layout where = {.size = sizeof where, .device = "host", .tensors = &own, .tensor_count = 1, .stage = 1};
    const telpher_chunk chunk = {.size = sizeof chunk, .key = {9}, .block_count = 1, .rows = 3};
    const telpher_request one = {.size = sizeof one, .chunks = &chunk, .chunk_count = 1, .blocks = &block, .block_count = 1};
    const int32_t hosts[] = {0, 0, 1, 1};
    id.hosts = hosts, id.host_count = 4;
    for (int i = 0; i < 3; i++) {
        telpher_handle names, rank, job;
        if (i == 2) id.ranks = 1, id.host_count = 0, own.bytes = 16, own.head_stride = 2, own.row_stride = 4;
        own.address = (uintptr_t)memory[i], where.rank = i % 2, where.group_tensors = NULL;
        OK(telpher_namespace(cache, &id, &names, NULL));
        FAILS(telpher_attach(names, &where, &rank), INVALID, "1 tensors, and the identity 2");
        where.group_tensors = second_only;
        OK(telpher_attach(names, &where, &rank));
        OK((i < 2 ? telpher_store : telpher_load)(rank, &one, &job));
        OK(finish(job));
        OK(telpher_close(rank, 0, &job));
        OK(finish(job));
        OK(telpher_free(names));
    }
    ENSURE(strcmp(memory[2], "a0b0a1b1a2b2....") == 0);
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
    shapes();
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
