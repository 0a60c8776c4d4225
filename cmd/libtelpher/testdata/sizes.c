// Passes every struct with the size of a shorter and of a longer one, and then with its own.

#include <sys/mman.h>

#include "ensure.h"

static const char *kinds[64];
static int kind_count;

// Copies structs to the very end of readable memory, so that a library that goes beyond them faults.
static void *at_the_edge(const char *kind, const void *structs, size_t bytes) {
    int seen = 0;
    while (seen < kind_count && strcmp(kinds[seen], kind)) seen++;
    if (seen == kind_count) kinds[kind_count++] = kind;
    const size_t room = 1 << 17;
    char *memory = mmap(NULL, 2 * room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ENSURE(!mprotect(memory + room, room, PROT_NONE));
    return memcpy(memory + room - bytes, structs, bytes);
}

#define ONE(kind, ...) {.size = sizeof(telpher_##kind), __VA_ARGS__}
#define MANY(kind, ...) \
    ((telpher_##kind *)at_the_edge(#kind, (telpher_##kind[]){__VA_ARGS__}, sizeof((telpher_##kind[]){__VA_ARGS__})))
#define IN(kind, ...) MANY(kind, ONE(kind, __VA_ARGS__))

#define OUT(kind) IN(kind, )
#define FILLED(out) ENSURE((out)->size == sizeof *(out))
#define REFUSES(in, change, call) ((in)->size += (change), FAILS(call, INVALID, "recompile"), (in)->size -= (change))
#define TAKES(in, call) (REFUSES(in, -8, call), REFUSES(in, 8, call), OK(call))

static void cache(void) {
    static char pages[2][4][8] = {{"a", "b"}, {"c", "d"}};
    const int64_t page_bytes = 8;
    telpher_handle cache, space, worker, subscription, job;
    const uint8_t tenant[TELPHER_TENANT_BYTES] = {1};
    telpher_quota *quotas = MANY(quota, ONE(quota, .tenant = tenant, .ram_bytes = 1 << 20), ONE(quota, .ram_bytes = 1 << 20));
    telpher_options *options = IN(options, .ram_bytes = 16 << 20, .quotas = quotas, .quota_count = 2);
    TAKES(options, telpher_open(options, &cache));
    TAKES(quotas + 1, telpher_open(options, &cache));
    telpher_selection *selection = IN(selection, .tenant = tenant);
    TAKES(selection, telpher_forget(cache, selection, 0, &job));
    OK(finish(job));

    const telpher_group group = ONE(group, .page_bytes = &page_bytes, .tensor_count = 1, .chunk_blocks = 1);
    telpher_group *groups = MANY(group, group, group);
    telpher_identity *identity = IN(identity, .model = "m", .groups = groups, .group_count = 2);
    TAKES(identity, telpher_namespace(cache, identity, &space, NULL));
    TAKES(groups + 1, telpher_namespace(cache, identity, &space, NULL));
    telpher_tensor *tensors = MANY(tensor, ONE(tensor, .address = (uintptr_t)pages[0], .bytes = 32),
                                   ONE(tensor, .address = (uintptr_t)pages[1], .bytes = 32));
    telpher_layout *layout = IN(layout, .device = "host", .tensors = tensors, .tensor_count = 2);
    TAKES(layout, telpher_attach(space, layout, &worker));
    TAKES(tensors + 1, telpher_attach(space, layout, &worker));
    OK(telpher_subscribe(space, &subscription));

    int32_t blocks[] = {0, 1};
    telpher_chunk *chunks = MANY(chunk, ONE(chunk, .key = {1}, .block_count = 1), ONE(chunk, .key = {1}, .group = 1, .block_count = 1));
    telpher_request *request = IN(request, .chunks = chunks, .chunk_count = 2, .blocks = blocks, .block_count = 2);
    TAKES(request, telpher_store(worker, request, &job));
    OK(finish(job));
    blocks[0] = 2, blocks[1] = 3;
    TAKES(chunks + 1, telpher_load(worker, request, &job));
    OK(finish(job));
    ENSURE(*pages[0][2] == 'a' && *pages[1][3] == 'd');

    telpher_query *query = IN(query, .keys = chunks->key, .key_count = 1);
    telpher_match *match = OUT(match);
    TAKES(query, telpher_lookup(space, query, match, NULL));
    TAKES(match, telpher_lookup(space, query, match, NULL));
    FILLED(match);
    telpher_stats *stats = OUT(stats);
    TAKES(stats, telpher_get_stats(cache, stats));
    FILLED(stats);
    telpher_tier_stats *tier = OUT(tier_stats);
    tier->members_stale = 7;
    TAKES(tier, telpher_get_tier_stats(cache, TELPHER_TIER_S3, tier));
    FILLED(tier);
    ENSURE(match->prefix == 1 && stats->stored_bytes == 16 && tier->members_stale == 0);

    // The library makes this array itself.
    size_t count;
    const telpher_identity_stats *listed;
    telpher_handle listing;
    OK(telpher_identities(cache, &listed, &count, &listing));
    ENSURE(count == 1 && listed->size == OUT(identity_stats)->size && !strcmp(listed->label, "m"));
    OK(telpher_free(listing));

    telpher_event *events = MANY(event, *OUT(event), {0});
    TAKES(events, telpher_events_poll(subscription, events, 2, &count));
    FILLED(events + 1);
    ENSURE(count == 2 && events[1].key[0] == 1 && events[0].group + events[1].group == 1);
}

static void transfers(void) {
    static char address[TELPHER_ADDRESS_BYTES], letters[] = "abcd....";
    telpher_handle agent, endpoint, list, job;
    telpher_agent_options *options = IN(agent_options, .name = "self");
    TAKES(options, telpher_agent(options, &agent, address));
    telpher_memory *memory = IN(memory, .access = TELPHER_ACCESS_READ_WRITE, .device = "host", .address = (uintptr_t)letters, .bytes = 8);
    telpher_region *region = OUT(region);
    REFUSES(region, -8, telpher_register(agent, memory, region));
    REFUSES(region, 8, telpher_register(agent, memory, region));
    TAKES(memory, telpher_register(agent, memory, region));
    FILLED(region);
    telpher_peer *peer = IN(peer, .address = address);
    TAKES(peer, telpher_connect(agent, peer, &endpoint));
    telpher_route *route = OUT(route);
    TAKES(route, telpher_get_route(endpoint, region->key, region->key, route));
    FILLED(route);
    ENSURE(!strcmp(route->path, "process"));

    telpher_span *from = MANY(span, ONE(span, .key = region->key, .offset = 2, .bytes = 2), ONE(span, .key = region->key, .bytes = 2));
    telpher_span *to = IN(span, .key = region->key, .offset = 4, .bytes = 4);
    TAKES(from + 1, telpher_prepare(endpoint, from, 2, to, 1, &list));
    telpher_post *post = IN(post, .notification = "hi", .notification_bytes = 2);
    TAKES(post, telpher_put(list, post, &job));
    OK(finish(job));
    post = IN(post, .local = from + 1, .remote = to);
    to->bytes = 2;
    TAKES(to, telpher_put(endpoint, post, &job));
    OK(finish(job));
    ENSURE(!strcmp(letters, "abcdabab"));

    telpher_notification *notification = OUT(notification);
    TAKES(notification, telpher_notification_wait(agent, -1, notification));
    FILLED(notification);
    ENSURE(notification->bytes == 2 && !memcmp(notification->data, "hi", 2) && !strcmp(notification->sender, "self"));
}

int main(void) {
    cache();
    transfers();
    printf("%d structs\n", kind_count);
}
