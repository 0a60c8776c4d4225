/* Telpher keeps an LLM server's KV cache off the GPU, and moves memory between
 * processes. docs/c.md is the manual.
 *
 * Every function may be called from any thread, and keeps none of the pointers
 * that it is given, except the addresses of attached tensors and registered memory.
 *
 * Every struct starts with its own size, and zero is each field's default:
 *     telpher_options options = {.size = sizeof options, .ram_bytes = 1 << 30};
 * Set the size of a struct that the library fills too, and of every element of an array.
 *
 * Later releases only append fields, and the library never reads or writes beyond the size.
 *   - In a shorter struct, from an earlier header, the missing fields count as zero.
 *   - In a longer one, from a later header, the fields that the library does not know
 *     have to be zero if it reads the struct, and are set to zero if it fills it.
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

/* Room for an agent's address and a region's key, which are text. */
#define TELPHER_ADDRESS_BYTES 512
#define TELPHER_REGION_KEY_BYTES 128
#define TELPHER_NOTIFICATION_BYTES 65536

/* Names an object. Zero names none, and no number is used twice. */
typedef uint64_t telpher_handle;

/* Errors are negative. Treat one that is not listed as TELPHER_FAILED. */
typedef int32_t telpher_status;
enum {
    TELPHER_OK = 0,
    TELPHER_PENDING = 1,      /* the job is still running, or no notification has come */
    TELPHER_FAILED = -1,      /* the system or the driver failed */
    TELPHER_INVALID = -2,     /* the caller's mistake; no byte has moved */
    TELPHER_CLOSED = -3,      /* the object, or its cache or agent, is closed or freed */
    TELPHER_NOT_FOUND = -4,   /* the chunk is not in the cache */
    TELPHER_CORRUPT = -5,     /* the chunk's file is damaged */
    TELPHER_DROPPED = -6,     /* there was no room or no time for the chunk */
    TELPHER_LIMIT = -7,       /* the call is over a stated limit */
    TELPHER_UNAVAILABLE = -8, /* the server, a directory or the device is down */
    TELPHER_CANCELLED = -9,
    TELPHER_DEADLINE = -10,   /* the work made no progress in time, and is over */
    TELPHER_FORKED = -11,     /* the library was loaded before this process was forked */
    TELPHER_STALE = -12,      /* the key's region, or the address's agent, is no longer there */
    TELPHER_DENIED = -13,     /* the region's access or the agent's secret forbids it */
    TELPHER_UNREACHABLE = -14, /* the peer is dead, silent or cut off; the next job connects again */
    TELPHER_NO_PATH = -15      /* the path that was demanded cannot be used */
};

/* Where a chunk is, from the fastest to the slowest. Later releases may add more. */
enum { TELPHER_TIER_NONE, TELPHER_TIER_RAM, TELPHER_TIER_DISK, TELPHER_TIER_PEER, TELPHER_TIER_SHARED, TELPHER_TIER_S3 };

/* TELPHER_EVENT_LOST says that events are missing: look up again whatever matters. Skip a kind that is not listed. */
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
    const char *shared_dir;        /* a directory that several hosts use at once; not with a server */
    int64_t shared_capacity_bytes; /* for all of them together; required with it */
    const char *s3_url;            /* s3://bucket/prefix, reached as the AWS_ variables say; not with a server */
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
    int64_t local;   /* look only in this host's RAM and directories */
} telpher_query;

typedef struct {
    size_t size;
    size_t prefix;              /* the number of leading keys that hit */
    double ram_rate, disk_rate; /* bytes a second lately loaded, or 0 if unknown */
    telpher_handle hold;        /* zero unless the query had hold_ns */
    double peer_rate, shared_rate, s3_rate;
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
    int64_t served_bytes;
} telpher_stats;

/* The fields are those of kvcache.TierStats in Go. */
typedef struct {
    size_t size;
    int64_t enabled, down, members, members_down;
    int64_t used_bytes, capacity_bytes, unwritten_bytes;
    int64_t hits, lookups, failed_lookups, read_bytes, written_bytes, evictions, dropped_writes;
    int64_t corrupt_parts, missing_parts, failed_reads, failed_writes;
    int64_t members_stale;
} telpher_tier_stats;

typedef struct {
    size_t size;
    const char *name;      /* what peers see on its notifications; the default is random */
    const char *listen;    /* host and port; the default is a free port on loopback */
    const char *advertise; /* the host, or host and port, in its address */
    const char *secret;    /* at least 16 bytes; with it, the address survives a restart */
    int64_t timeout_ns;    /* of each call and job that has none; the default is 30 s */
    int64_t silence_ns;    /* how long a peer may show no sign of life; the default is 10 s */
    int64_t streams;       /* of TCP, for each endpoint */
    int32_t cleartext;     /* no TLS for data, with peers that choose this too */
    int32_t ucx;           /* load libucp, and prefer it to TCP */
} telpher_agent_options;

/* What peers may do with a region. Atomic operations need TELPHER_ACCESS_READ_WRITE. */
enum { TELPHER_ACCESS_LOCAL_ONLY, TELPHER_ACCESS_READ_ONLY, TELPHER_ACCESS_WRITE_ONLY, TELPHER_ACCESS_READ_WRITE };

enum {
    TELPHER_MEMORY_BORROWED,  /* the caller's, at address */
    TELPHER_MEMORY_ALLOCATED, /* new and zeroed; peers on this host can map it, and closing frees it */
    TELPHER_MEMORY_FILE       /* a regular file at its present length; fd is duplicated */
};

typedef struct {
    size_t size;
    int32_t source;     /* a TELPHER_MEMORY_ */
    int32_t access;     /* a TELPHER_ACCESS_; the agent's own jobs need none */
    const char *device; /* "host", "cuda" or "cuda:N"; required, except for a file */
    uintptr_t address;
    int64_t bytes;
    int64_t fd;
} telpher_memory;

typedef struct {
    size_t size;
    telpher_handle handle;
    uintptr_t address; /* zero for a file */
    int64_t bytes;
    char key[TELPHER_REGION_KEY_BYTES]; /* names the region in spans, here and at peers */
} telpher_region;

typedef struct {
    size_t size;
    const char *address; /* an agent's; with a secret, only its host and port */
    const char *secret;
    const char *path; /* demands "process", "shm", "cuda-ipc", "ucx" or "tcp"; the default is the best */
} telpher_peer;

typedef struct {
    size_t size;
    char path[16];
    char reason[1024]; /* why each better path is not taken, for people to read */
} telpher_route;

/* Without a stride, one range of a region. With one, count ranges, each of them a descriptor:
 * range i starts at offset + stride * (indices ? indices[i] : i), and has (lengths ? lengths[i] : bytes) bytes. */
typedef struct {
    size_t size;
    const char *key;
    int64_t offset, bytes;
    int64_t stride;
    size_t count;
    const int64_t *indices, *lengths; /* only for telpher_prepare */
} telpher_span;

/* The two sides are streams of equally many bytes, which need not be cut alike. */
typedef struct {
    size_t size;
    const telpher_span *local, *remote; /* on an endpoint: one span each */
    const int64_t *local_indices;       /* on a list: the descriptors to take; NULL is all */
    size_t local_count;
    const int64_t *remote_indices;
    size_t remote_count;
    const void *notification; /* unless NULL, reaches the peer once the bytes are visible */
    size_t notification_bytes;
    int64_t timeout_ns; /* for the whole job, with its wait for the stream */
    void *stream;       /* if the local side is on a GPU, as in telpher_request */
    int64_t unordered;
} telpher_post;

typedef struct {
    size_t size;
    size_t bytes;
    char sender[256];
    uint8_t data[TELPHER_NOTIFICATION_BYTES];
} telpher_notification;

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

/* Start a job that copies to or from a peer. It succeeds only when its bytes are visible at their destination,
 * and has the local memory to itself until it is done. A range that is refused is the job's outcome. */
telpher_status telpher_put(telpher_handle endpoint_or_list, const telpher_post *post, telpher_handle *job);
telpher_status telpher_get(telpher_handle endpoint_or_list, const telpher_post *post, telpher_handle *job);

/* Start an atomic operation on a peer's 64-bit word, at an offset that is a multiple of 8. */
telpher_status telpher_fetch_add(telpher_handle endpoint, const char *key, int64_t offset, uint64_t delta,
                                 int64_t timeout_ns, telpher_handle *job);
telpher_status telpher_compare_and_swap(telpher_handle endpoint, const char *key, int64_t offset, uint64_t expected,
                                        uint64_t value, int64_t timeout_ns, telpher_handle *job);

/* Starts a job that sends a notification by itself, in no order with other jobs. */
telpher_status telpher_notify(telpher_handle endpoint, const void *data, size_t bytes, int64_t timeout_ns,
                              telpher_handle *job);

/* Takes the oldest notification, or returns TELPHER_PENDING. */
telpher_status telpher_notification_poll(telpher_handle agent, telpher_notification *notification);

/* Checks a region's key, and gives the region's length. */
telpher_status telpher_key_bytes(const char *key, int64_t *bytes);

/* Starts a job that is done when a cache's stores so far are in their files, or when the jobs so far of an
 * endpoint, or of all an agent's endpoints, are done. It fails if one of them has since the last flush. */
telpher_status telpher_flush(telpher_handle cache_endpoint_or_agent, telpher_handle *job);

/* Starts a job that is done when the whole arena is page-locked. Other jobs work before that, but more slowly. */
telpher_status telpher_ready(telpher_handle worker, telpher_handle *job);

/* Ends the handle of a cache, a worker, an agent, a region or an endpoint, and starts a job that is done when
 * nothing can touch its memory any more. Its own jobs are cancelled. A cache first flushes, for timeout_ns at
 * most or, if that is zero, for its own timeout. A region or an agent waits as long for peers that have mapped
 * its memory. If that job fails, keep the memory: a region's handle then works again, for another try. */
telpher_status telpher_close(telpher_handle handle, int64_t timeout_ns, telpher_handle *job);

/* Returns TELPHER_PENDING, or the job's outcome: TELPHER_OK only if every chunk succeeded. */
telpher_status telpher_job_poll(telpher_handle job);

/* Asks a job to end soon. It still has to be waited for. */
telpher_status telpher_job_cancel(telpher_handle job);

/* Gives the status and the tier of each of a job's count chunks, or returns TELPHER_PENDING. */
telpher_status telpher_job_results(telpher_handle job, telpher_status *statuses, uint8_t *tiers, size_t count);

/* Returns one chunk's status, so that telpher_error_message describes it. */
telpher_status telpher_job_chunk(telpher_handle job, size_t index);

/* Is telpher_job_poll, and on success gives what the word held before an atomic operation. */
telpher_status telpher_job_value(telpher_handle job, uint64_t *value);

/* Takes up to capacity queued events. Only events[0].size has to be set. */
telpher_status telpher_events_poll(telpher_handle subscription, telpher_event *events, size_t capacity, size_t *count);

/* Ends the handle of a namespace, a subscription, a list, a job or a hold. Jobs run on, and the hold lasts its time. */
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

/* tier is TELPHER_TIER_PEER, TELPHER_TIER_SHARED or TELPHER_TIER_S3. */
telpher_status telpher_get_tier_stats(telpher_handle cache, int32_t tier, telpher_tier_stats *stats);

telpher_status telpher_subscribe(telpher_handle space, telpher_handle *subscription);

/* Starts an agent, which listens at once. options may be NULL. Its address has its secret: keep it like a password. */
telpher_status telpher_agent(const telpher_agent_options *options, telpher_handle *agent,
                             char address[TELPHER_ADDRESS_BYTES]);

/* Borrowed memory has to stay allocated until closing the region, or its agent, has succeeded. */
telpher_status telpher_register(telpher_handle agent, const telpher_memory *memory, telpher_region *region);

telpher_status telpher_connect(telpher_handle agent, const telpher_peer *peer, telpher_handle *endpoint);

/* Says which path bytes take between two regions, and sets it up. */
telpher_status telpher_get_route(telpher_handle endpoint, const char *local_key, const char *remote_key,
                                 telpher_route *route);

/* Makes a list, to be posted many times, whole or by index. Its local side may be on one GPU at most. */
telpher_status telpher_prepare(telpher_handle endpoint, const telpher_span *local, size_t local_count,
                               const telpher_span *remote, size_t remote_count, telpher_handle *list);

/* Like the polls, but first wait for the job, an event or a notification. A timeout leaves the job running. */
telpher_status telpher_job_wait(telpher_handle job, int64_t timeout_ns);
telpher_status telpher_events_wait(telpher_handle subscription, int64_t timeout_ns, telpher_event *events,
                                   size_t capacity, size_t *count);
telpher_status telpher_notification_wait(telpher_handle agent, int64_t timeout_ns, telpher_notification *notification);

#ifdef __cplusplus
}
#endif

#endif
