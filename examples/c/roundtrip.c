/* Stores a prompt's blocks in a directory, reopens it, and loads them into other blocks. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <telpher.h>

enum { TENSORS = 2, BLOCKS = 16, PAGE_BYTES = 4096, CHUNKS = 2, CHUNK_BLOCKS = 4, MOVED = CHUNKS * CHUNK_BLOCKS };

static unsigned char pages[TENSORS][BLOCKS][PAGE_BYTES];

/* A real key is a hash of the chunk's tokens and of the key before it. */
static const uint8_t keys[CHUNKS][TELPHER_KEY_BYTES] = {"first chunk", "second chunk"};

static void check(telpher_status status) {
    if (status < 0) {
        fprintf(stderr, "telpher: %s\n", telpher_error_message());
        exit(1);
    }
}

static void finish(telpher_handle job) {
    check(telpher_job_wait(job, -1));
    check(telpher_free(job));
}

struct engine {
    telpher_handle cache, space, worker;
};

static struct engine start(const char *dir) {
    struct engine e;
    telpher_options options = {.size = sizeof options, .ram_bytes = 64 << 20, .dirs = &dir, .dir_count = 1};
    check(telpher_open(&options, &e.cache));

    const int64_t page_bytes[TENSORS] = {PAGE_BYTES, PAGE_BYTES};
    telpher_group group = {
        .size = sizeof group, .page_bytes = page_bytes, .tensor_count = TENSORS, .chunk_blocks = CHUNK_BLOCKS};
    telpher_identity identity = {.size = sizeof identity, .model = "example", .groups = &group, .group_count = 1};
    check(telpher_namespace(e.cache, &identity, &e.space, NULL));

    telpher_tensor tensors[TENSORS];
    for (int t = 0; t < TENSORS; t++)
        tensors[t] = (telpher_tensor){.size = sizeof *tensors, .address = (uintptr_t)pages[t], .bytes = sizeof *pages};
    telpher_layout layout = {.size = sizeof layout, .device = "host", .tensors = tensors, .tensor_count = TENSORS};
    check(telpher_attach(e.space, &layout, &e.worker));
    return e;
}

static void stop(struct engine e) {
    telpher_handle job;
    check(telpher_close(e.worker, 0, &job));
    finish(job);
    check(telpher_free(e.space));
    check(telpher_close(e.cache, 0, &job)); /* writes what is still only in RAM */
    finish(job);
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s DIR\n", argv[0]);
        return 2;
    }
    const int32_t sources[MOVED] = {0, 2, 4, 6, 8, 10, 12, 14}, targets[MOVED] = {15, 13, 11, 9, 7, 5, 3, 1};
    for (int t = 0; t < TENSORS; t++)
        for (int b = 0; b < MOVED; b++)
            for (int i = 0; i < PAGE_BYTES; i++) pages[t][sources[b]][i] = (unsigned char)rand();

    telpher_chunk chunks[CHUNKS];
    for (int c = 0; c < CHUNKS; c++) {
        chunks[c] = (telpher_chunk){.size = sizeof *chunks, .block_count = CHUNK_BLOCKS};
        memcpy(chunks[c].key, keys[c], TELPHER_KEY_BYTES);
        if (c > 0) memcpy(chunks[c].parent, keys[c - 1], TELPHER_KEY_BYTES);
    }
    telpher_request request = {
        .size = sizeof request, .chunks = chunks, .chunk_count = CHUNKS, .blocks = sources, .block_count = MOVED};
    telpher_handle job;

    struct engine e = start(argv[1]);
    check(telpher_store(e.worker, &request, &job));
    finish(job);
    stop(e);

    e = start(argv[1]);
    telpher_query query = {.size = sizeof query, .keys = (const uint8_t *)keys, .key_count = CHUNKS};
    telpher_match match = {.size = sizeof match};
    check(telpher_lookup(e.space, &query, &match, NULL));
    request.chunk_count = match.prefix;
    request.blocks = targets;
    request.block_count = match.prefix * CHUNK_BLOCKS;
    check(telpher_load(e.worker, &request, &job));
    finish(job);
    stop(e);

    int equal = 0;
    for (int t = 0; t < TENSORS; t++)
        for (int b = 0; b < MOVED; b++) equal += !memcmp(pages[t][sources[b]], pages[t][targets[b]], PAGE_BYTES);
    printf("%zu chunks found, %d of %d pages equal\n", match.prefix, equal, TENSORS * MOVED);
    return equal != TENSORS * MOVED;
}
