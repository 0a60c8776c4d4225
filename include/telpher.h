/* Telpher keeps an LLM server's KV cache off the GPU. docs/c.md is the manual.
 *
 * Every function may be called from any thread, and keeps none of the pointers
 * that it is given, except the addresses of attached tensors.
 *
 * Every struct starts with its own size, and zero is each field's default:
 *     telpher_options options = {.size = sizeof options, .ram_bytes = 1 << 30};
 * Later releases only append fields. In an array, every element has its size set.
 */
#ifndef TELPHER_H
#define TELPHER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Rises when something is added. Nothing is ever changed or removed. */
#define TELPHER_ABI_VERSION 1

#define TELPHER_KEY_BYTES 32
#define TELPHER_DIGEST_BYTES 33 /* hexadecimal, with its NUL */

/* Names an object. Zero names none, and no number is used twice. */
typedef uint64_t telpher_handle;

/* Errors are negative. Treat one that is not listed as TELPHER_FAILED. */
typedef int32_t telpher_status;
enum {
    TELPHER_OK = 0,
    TELPHER_PENDING = 1,      /* the job is still running */
    TELPHER_FAILED = -1,      /* the system or the driver failed */
    TELPHER_INVALID = -2,     /* the caller's mistake; no byte has moved */
    TELPHER_CLOSED = -3,      /* the object, or its cache, is closed or freed */
    TELPHER_NOT_FOUND = -4,   /* the chunk is not in the cache */
    TELPHER_CORRUPT = -5,     /* the chunk's file is damaged */
    TELPHER_DROPPED = -6,     /* there was no room or no time for the chunk */
    TELPHER_LIMIT = -7,       /* the call is over a stated limit */
    TELPHER_UNAVAILABLE = -8, /* the server, a directory or the device is down */
    TELPHER_CANCELLED = -9,
    TELPHER_DEADLINE = -10,   /* the work made no progress in time, and is over */
    TELPHER_FORKED = -11      /* the library was loaded before this process was forked */
};

/* Where a chunk is, from the fastest to the slowest. Later releases may add more. */
enum { TELPHER_TIER_NONE, TELPHER_TIER_RAM, TELPHER_TIER_DISK };

/* TELPHER_EVENT_LOST says that events are missing: look up again whatever matters. */
enum { TELPHER_EVENT_STORED = 1, TELPHER_EVENT_EVICTED, TELPHER_EVENT_LOST };

typedef struct {
    size_t size;
    int64_t ram_bytes; /* the arena */
    const char *const *dirs;
    size_t dir_count;
    int64_t capacity_bytes; /* of all dirs together */
    int64_t min_free_bytes; /* negative keeps nothing free */
    int64_t write_bytes_per_day;
    int32_t direct_io;
    int32_t threads;
    const char *policy; /* "adaptive" or "lru" */
    const char *server; /* the socket of a `telpher serve`, instead of all the above */
    int64_t timeout_ns; /* how long a job may go without progress */
    int64_t server_may_be_down;
} telpher_options;

/* A set of tensors that share their block ids. */
typedef struct {
    size_t size;
    const int64_t *page_bytes; /* the size of one block in each tensor, on one rank */
    size_t tensor_count;
    int32_t chunk_blocks;
    int32_t replicated; /* every rank has the same bytes, which are stored once */
} telpher_group;

/* Everything that decides a chunk's bytes, apart from its key. */
typedef struct {
    size_t size;
    const char *model;
    const char *weights;
    const char *data_type;
    int64_t ranks;
    const telpher_group *groups;
    size_t group_count;
    const char *const *extra; /* a name, its value, the next name, and so on */
    size_t extra_count;       /* of pairs */
} telpher_identity;

typedef struct {
    size_t size;
    uintptr_t address; /* of the first page */
    int64_t bytes;     /* from there to the end of the last page */
    int64_t stride;    /* from one page to the next; the default is the page's size */
} telpher_tensor;

typedef struct {
    size_t size;
    const char *device; /* "host", "cuda" or "cuda:N"; required */
    int64_t rank;
    const telpher_tensor *tensors; /* group after group, in the identity's order */
    size_t tensor_count;
} telpher_layout;

typedef struct {
    size_t size;
    const uint8_t *keys; /* TELPHER_KEY_BYTES each, in the request's order */
    size_t key_count;
    const int32_t *groups; /* those that a hit must have; the default is all */
    size_t group_count;
    int64_t hold_ns; /* keep the hits from eviction for so long, or until telpher_release */
    int32_t each;    /* go on after the first miss */
    int32_t peek;    /* do not count this as a use of the chunks */
} telpher_query;

typedef struct {
    size_t size;
    size_t prefix;              /* the number of leading keys that hit */
    double ram_rate, disk_rate; /* bytes a second lately loaded, or 0 if unknown */
    telpher_handle hold;        /* zero unless the query had hold_ns */
} telpher_match;

typedef struct {
    size_t size;
    uint8_t key[TELPHER_KEY_BYTES];
    uint8_t parent[TELPHER_KEY_BYTES]; /* zeros for a first chunk */
    int32_t group;
    int32_t first_block; /* lets a load start inside the chunk */
    size_t block_count;  /* how many of the request's blocks are this chunk's */
} telpher_chunk;

typedef struct {
    size_t size;
    const telpher_chunk *chunks;
    size_t chunk_count;
    const int32_t *blocks; /* the block ids of all chunks, chunk after chunk */
    size_t block_count;
    void *stream;      /* the job follows what this CUDA stream holds now; NULL is the default stream */
    int32_t unordered; /* follow no stream: the blocks are ready */
    int32_t wait;      /* a store waits for room, instead of dropping chunks */
} telpher_request;

typedef struct {
    size_t size;
    uint8_t key[TELPHER_KEY_BYTES];
    int32_t kind;
    int32_t group;
} telpher_event;

/* The fields are those of kvcache.Stats in Go. */
typedef struct {
    size_t size;
    int64_t chunks, ram_bytes, ram_capacity_bytes, disk_bytes, disk_capacity_bytes;
    int64_t unwritten_bytes, queued_loads, queued_stores, queued_writes;
    int64_t holds, clients, dirs, dirs_down, dirs_indexing;
    int64_t ram_hits, disk_hits, misses;
    int64_t loaded_bytes, stored_bytes, read_bytes, written_bytes;
    int64_t ram_evictions, disk_evictions, dropped_stores, dropped_writes;
    int64_t corrupt_parts, missing_parts, failed_reads, failed_writes;
} telpher_stats;

/* ---- Calls that never wait for a job, a file or a socket ---- */

/* The TELPHER_ABI_VERSION of the library, which should be no less than the caller's. */
uint32_t telpher_abi_version(void);

/* Describes this thread's latest error. The text is valid until its next one. */
const char *telpher_error_message(void);

/* Gives the namespace of an identity. digest, unless NULL, receives the name
 * under which `telpher store ls` shows it. */
telpher_status telpher_namespace(telpher_handle cache, const telpher_identity *identity, telpher_handle *space,
                                 char digest[TELPHER_DIGEST_BYTES]);

/* Start a job, which has the blocks to itself until it is done. */
telpher_status telpher_store(telpher_handle worker, const telpher_request *request, telpher_handle *job);
telpher_status telpher_load(telpher_handle worker, const telpher_request *request, telpher_handle *job);

/* Starts a job that is done when the stores so far are in their files. It fails if one could not be written. */
telpher_status telpher_flush(telpher_handle cache, telpher_handle *job);

/* Starts a job that is done when the whole arena is page-locked. Other jobs work before that, but more slowly. */
telpher_status telpher_ready(telpher_handle worker, telpher_handle *job);

/* Ends the handle of a cache or a worker, and starts a job that is done when
 * nothing can touch its tensors any more. A worker cancels its jobs. A cache
 * first flushes, for timeout_ns at most or, if that is zero, for its own timeout. */
telpher_status telpher_close(telpher_handle cache_or_worker, int64_t timeout_ns, telpher_handle *job);

/* Returns TELPHER_PENDING, or the job's outcome: TELPHER_OK only if every chunk succeeded. */
telpher_status telpher_job_poll(telpher_handle job);

/* Asks a job to end soon. It still has to be waited for. */
telpher_status telpher_job_cancel(telpher_handle job);

/* Gives the status and the tier of each of a job's count chunks, or returns TELPHER_PENDING. */
telpher_status telpher_job_results(telpher_handle job, telpher_status *statuses, uint8_t *tiers, size_t count);

/* Returns one chunk's status, so that telpher_error_message describes it. */
telpher_status telpher_job_chunk(telpher_handle job, size_t index);

/* Takes up to capacity queued events. Only events[0].size has to be set. */
telpher_status telpher_events_poll(telpher_handle subscription, telpher_event *events, size_t capacity, size_t *count);

/* Ends the handle of a namespace, a subscription, a job or a hold. The job runs on, and the hold lasts its time. */
telpher_status telpher_free(telpher_handle handle);

/* ---- Calls that may wait. A negative timeout is none. ---- */

/* options may be NULL, for a cache in this process's RAM. */
telpher_status telpher_open(const telpher_options *options, telpher_handle *cache);

/* The tensors have to stay allocated until the worker, or its cache, has finished closing. */
telpher_status telpher_attach(telpher_handle space, const telpher_layout *layout, telpher_handle *worker);

/* tiers, unless NULL, receives the tier of every key. While the server is down, every key misses. */
telpher_status telpher_lookup(telpher_handle space, const telpher_query *query, telpher_match *match, uint8_t *tiers);

/* Ends a hold, and its handle. */
telpher_status telpher_release(telpher_handle hold);

telpher_status telpher_get_stats(telpher_handle cache, telpher_stats *stats);

telpher_status telpher_subscribe(telpher_handle space, telpher_handle *subscription);

/* Like the polls, but first wait for the job or for an event. A timeout leaves the job running. */
telpher_status telpher_job_wait(telpher_handle job, int64_t timeout_ns);
telpher_status telpher_events_wait(telpher_handle subscription, int64_t timeout_ns, telpher_event *events,
                                   size_t capacity, size_t *count);

#ifdef __cplusplus
}
#endif

#endif
