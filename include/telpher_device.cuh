// Transfers that a running kernel starts. examples/tiles is a whole program, and the calls are at the end of this file.
//
// The handle comes from Endpoint.PrepareKernel of the Go package transfer. This header includes
// nothing, and compiles as C++11 or later under nvcc, NVRTC and clang, for Pascal and later GPUs.
// It uses no shared memory. The handle is a plain 64-bit argument, so any launcher can pass it.
// For Go's package device, compile with nvcc -ptx and give the text to Device.LoadModule.
//
//     extern "C" __global__ void produce(telpher::Handle handle, float *tiles) {
//       compute(tiles);
//       telpher::Channel channel{handle, 0};
//       telpher::put<telpher::Level::Block>(channel, blockIdx.x);
//       telpher::signal<telpher::Level::Block>(channel, 0);
//     }
//
// ORDER. "Earlier" means program order, or across threads whatever a barrier or fence of yours has ordered.
//   - A signal follows the earlier puts, writes and gets of its channel.
//   - Of two puts or writes to the same bytes on one channel, the later wins.
//   - Nothing else is ordered without a flush: not the descriptors of one call, not two channels, not signals to
//     different words, not a get against a get or a put, and not a write against an earlier signal to the same word.
//
// KERNELS THAT WAIT
//   - Prepare first. Loading a module, also lazily at a kernel's first launch, and freeing or unregistering memory wait for
//     running kernels. Meanwhile the driver may take no copy from any thread, so the proxy stalls until the agent's Timeout.
//     Over UCX, launch a waiting receiver only after the sender has prepared.
//   - Leave room when receiving. What arrives over TCP or UCX is scattered, and its signal added, by kernels of the
//     receiving process. A grid there that fills the GPU and waits for them gets Timeout. A sender's grid may fill its
//     GPU, unless the proxy has to deliver to that same GPU.
//   - The kernels of two processes take turns on one GPU, for milliseconds each, unless MPS runs.
//   - A running kernel that finds a new handle in memory has to read it with read_signal, or it may see an earlier request.
//   - Let the sender say when it is done. A peer that leaves as soon as it has seen the last signal can fail the sender's flush.
//   - A full ring makes a call wait. On Pascal, one of fewer than 32 commands can stall a warp whose threads each make calls.
//
// SPEED. Direct copies are fastest where both addresses are equal modulo 16, and go byte by byte unless they are equal
// modulo 4. Through the proxy a call waits for two system-wide fences, so high rates need many threads.
#ifndef TELPHER_DEVICE_CUH
#define TELPHER_DEVICE_CUH

namespace telpher {

typedef unsigned int u32;
typedef unsigned long long u64;

// A Handle stays safe to use for the life of the process: once its request is closed, calls return a status.
typedef u64 Handle;

// A Channel is a handle and a number below the request's count of channels. Any threads may share one.
struct Channel {
  Handle handle;
  u32 number;
};

// The Level says who makes a call: one thread, a whole warp or a whole block. All of them
// pass the same arguments and get the same result, and the call is a barrier among them.
enum class Level { Thread, Warp, Block };

// Every status from BadIndex on is final: all later calls on the handle fail too, so checking the last one is enough.
enum class Status : u32 {
  Ok = 0,
  Pending = 1,      // from poll: the channel has work in flight
  Timeout = 2,      // a wait has run out of time
  BadIndex = 3,     // no such descriptor or channel
  BadRange = 4,     // outside the descriptor, or misaligned
  Denied = 5,       // the remote region is not registered for this
  Cancelled = 6,    // by the host
  Closed = 7,       // the request, a local region, the endpoint or the agent
  Stale = 8,        // a remote region is deregistered; over TCP only the next call finds that out
  Unreachable = 9,  // the peer is dead, silent or cut off
  Failed = 10,      // the host's error says why, such as a batch that outlasts the agent's Timeout
  BadHandle = 11,   // zero, or of a release that this header cannot read
};

// Nothing in this namespace is for callers. The Go package transfer/internal/ring has the same structs.
namespace detail {

constexpr u32 version = 1;
constexpr u32 may_read = 1, may_write = 2;
constexpr u32 some_direct = 1, beyond_device = 2;
constexpr u32 op_put = 1, op_get = 2, op_put_all = 3, op_get_all = 4, op_put_pocket = 5, op_write = 6, op_add = 7;
constexpr u32 pocket_count = 8, pocket_bytes = 16 << 10, crumb_bytes = 256;

// Pinned host memory, which the host can write even while the driver is blocked.
struct Mirror {
  u32 state, mistake;
};

// A remote of 0 means that the proxy carries the descriptor, and a local of 0 that it also has to fetch it.
struct alignas(16) Descriptor {
  u64 local, remote, size;
  u32 rights, unused;
};

// The top bit of each word is the parity of the ring's lap, so a command needs no fence inside it.
struct Command {
  u64 head, offset, low, high;
};

// The half of a channel that is in pinned host memory. Its commands follow it, and then crumb_bytes for each.
// A put that fits leaves its bytes there, or in a pocket if one is free, which spares the proxy a copy from the GPU.
struct Progress {
  u64 taken, done, unused[14];
  unsigned char pockets[pocket_count][pocket_bytes];
};

// The half of a channel that is in device memory. seen is the last value read from taken.
struct Ring {
  u64 tickets, seen;
  Progress *progress;
  u64 unused[13];
};

struct alignas(16) Request {
  const Descriptor *descriptors;  // the pairs, then the inline ones
  Ring *rings;                    // null if everything is direct
  u32 pairs, inlines, ring_commands;
  unsigned short channels;
  unsigned char rights, flags;  // rights are those that every pair has
};

// A handle is a generation in 16 bits over the address of a Slot, which is never freed. The first 8 bytes keep their
// meaning in every version. The rest of a request is touched only by calls that are counted in inside.
// Those 8 bytes take 64-bit additions, a 32-bit swap and the host's 32-bit copy. PTX's memory model leaves mixed sizes out.
struct Slot {
  u32 inside, state;  // state is generation << 16 | version << 8 | status
  u64 unused[15];
  Request request;
  Mirror *mirror;
  u64 reserved[11];
};

#if __CUDA_ARCH__ >= 700
#define TELPHER_LOAD "ld.relaxed.sys"
#define TELPHER_STORE "st.relaxed.sys"
#define TELPHER_ACQUIRE(operands) "ld.acquire.sys.u64 " operands
#define TELPHER_FENCE "fence.acq_rel.sys;"
#define TELPHER_RELEASE_ADD(scope, old_scope) "red.release." scope ".add.u64"
#define TELPHER_NAP(ns) "nanosleep.u32 " ns ";"
#else  // PTX's memory model begins with Volta, so this branch rests on the hardware.
#define TELPHER_LOAD "ld.volatile"
#define TELPHER_STORE "st.volatile"
#define TELPHER_ACQUIRE(operands) "ld.volatile.u64 " operands " membar.sys;"
#define TELPHER_FENCE "membar.sys;"
#define TELPHER_RELEASE_ADD(scope, old_scope) "membar." old_scope "; red." scope ".add.u64"
#define TELPHER_NAP(ns) ""
#endif

// Calls are inlined, which saves registers. A kernel with many can define TELPHER_SMALL_CODE, and compiles faster with one copy of each.
#define TELPHER_INLINE __attribute__((always_inline))
#ifdef TELPHER_SMALL_CODE
#define TELPHER_LARGE __attribute__((noinline))
#else
#define TELPHER_LARGE TELPHER_INLINE
#endif

__device__ inline u32 load(const u32 *word) {
  u32 value;
  asm volatile(TELPHER_LOAD ".u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline u64 load(const u64 *word) {
  u64 value;
  asm volatile(TELPHER_LOAD ".u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline u64 acquire(const u64 *word) {
  u64 value;
  asm volatile(TELPHER_ACQUIRE("%0, [%1];") : "=l"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline u64 fetch_add(void *word, u64 delta) {
  u64 old;
  asm volatile("atom.add.u64 %0, [%1], %2;" : "=l"(old) : "l"(word), "l"(delta) : "memory");
  return old;
}

// Adds after every access that precedes the call. While all of a request is in this GPU's own
// memory, every observer goes through this GPU's cache, and the cheaper scope reaches them all.
// That rests on the hardware: PTX's memory model does not promise it for the host's copies.
__device__ inline void release_add(const Request &r, void *word, u64 delta) {
  if (r.flags & beyond_device) {
    asm volatile(TELPHER_RELEASE_ADD("sys", "sys") " [%0], %1;" ::"l"(word), "l"(delta) : "memory");
  } else {
    asm volatile(TELPHER_RELEASE_ADD("gpu", "gl") " [%0], %1;" ::"l"(word), "l"(delta) : "memory");
  }
}

__device__ inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// A Team is threads that share one copy.
struct Team {
  u32 rank, size;
};

template <Level L>
__device__ inline Team team() {
  const u32 rank = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const u32 size = blockDim.x * blockDim.y * blockDim.z, from_warp = size - rank / 32 * 32;
  return L == Level::Thread ? Team{0, 1} : L == Level::Block ? Team{rank, size} : Team{rank % 32, from_warp < 32 ? from_warp : 32};
}

// A barrier that also orders memory, and returns whether anyone voted. It takes no shared memory.
template <Level L>
__device__ inline bool any(bool vote) {
  u32 result = vote;
  if (L == Level::Warp) {
    asm volatile("{ .reg .pred p; bar.warp.sync -1; setp.ne.u32 p, %0, 0; vote.sync.any.pred p, p, -1; selp.u32 %0, 1, 0, p; }"
                 : "+r"(result)::"memory");
  } else if (L == Level::Block) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; barrier.red.or.pred p, 0, p; selp.u32 %0, 1, 0, p; }" : "+r"(result)::"memory");
  }
  return result;
}

// A barrier that returns the highest of the threads' numbers, which are below 256.
template <Level L>
__device__ inline u32 highest(u32 mine) {
  if (L == Level::Thread || !any<L>(mine > 0)) return mine;
  u32 found = 0;
#pragma unroll 1
  for (u32 bit = 128; bit > 0; bit /= 2)
    if (any<L>(mine >= (found | bit))) found |= bit;
  return found;
}

template <Level L>
__device__ inline Status agree(Status mine) {
  return Status(highest<L>(u32(mine)));
}

// Has one thread do the work, between two barriers.
template <Level L, class Work>
__device__ inline Status by_one(Work work) {
  any<L>(false);
  return agree<L>(team<L>().rank == 0 ? work() : Status::Ok);
}

__device__ inline Slot *slot_of(Handle handle) { return reinterpret_cast<Slot *>(handle << 16 >> 16); }
__device__ inline u32 open_state(Handle handle) { return u32(handle >> 48) << 16 | version << 8; }

__device__ inline Status judge(Handle handle, u32 state) {
  const u32 difference = state ^ open_state(handle);
  return difference < 0x100 ? Status(difference) : difference & 0xff00 ? Status::BadHandle : Status::Closed;
}

__device__ inline Status device_status(Handle handle) {
  return handle ? judge(handle, load(&slot_of(handle)->state)) : Status::BadHandle;
}

// Fails the handle's request, unless it has failed already, and returns whether it did.
__device__ inline bool shut(Handle handle, Status status) {
  const u32 open = open_state(handle);
  u32 was;
  asm volatile("atom.cas.b32 %0, [%1], %2, %3;" : "=r"(was) : "l"(&slot_of(handle)->state), "r"(open), "r"(open | u32(status)) : "memory");
  return was == open;
}

// This one crosses the bus, so it is asked only now and then.
__device__ inline Status host_status(Handle handle) {
  Status status = device_status(handle);
  if (status != Status::Ok) return status;
  status = judge(handle, load(&slot_of(handle)->mirror->state));
  if (status != Status::Ok) shut(handle, status);
  return status;
}

__device__ inline Status status_at_spin(Handle handle, u32 spin) {
  return spin % 1024 == 1023 ? host_status(handle) : device_status(handle);
}

// One atomic both counts the call and reads the state, so the host, which writes the state and
// then reads the count, misses no call. The look before it lets the count of a failed request reach 0.
__device__ inline Status enter(Handle handle) {
  u32 clock;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(clock));
  Status status = status_at_spin(handle, clock >> 4);
  if (status != Status::Ok) return status;
  status = judge(handle, fetch_add(slot_of(handle), 1) >> 32);
  if (status != Status::Ok) fetch_add(slot_of(handle), ~0ull);
  return status;
}

// A mistake fails the request, so that no signal can follow a put that was refused.
__device__ inline void report(Handle handle, Status status) {
  if (!shut(handle, status)) return;
  asm volatile(TELPHER_STORE ".u32 [%0], %1; " TELPHER_FENCE ::"l"(&slot_of(handle)->mirror->mistake), "r"(u32(status)) : "memory");
}

// Runs work, which takes the Request, while the host has to keep the request's memory in place.
template <Level L, class Work>
__device__ TELPHER_INLINE inline Status inside(Channel c, Work work) {
  if (!c.handle) return agree<L>(Status::BadHandle);
  // Read early, to overlap with entering. It is used only if the generation turns out to be the handle's.
  const Request r = slot_of(c.handle)->request;
  Status status = by_one<L>([&] { return enter(c.handle); });
  if (status != Status::Ok) return status;
  status = c.number < r.channels ? work(r) : Status::BadIndex;
  const bool leader = team<L>().rank == 0;
  if (leader && status >= Status::BadIndex && status <= Status::Denied) report(c.handle, status);
  status = agree<L>(status);
  if (leader) release_add(r, slot_of(c.handle), ~0ull);
  return status;
}

// Asks the host how far the proxy is, and tells the other threads.
__device__ inline u64 refresh(Ring *ring) {
  const u64 taken = load(&ring->progress->taken);
  asm volatile("red.max.u64 [%0], %1;" ::"l"(&ring->seen), "l"(taken) : "memory");
  return taken;
}

// A place in a ring, and how many commands the proxy is known to have taken.
struct Ticket {
  u64 number, taken;
  Progress *progress;
};

// Takes a ticket, and waits until its place is free. Only the first waiter of a full ring polls the host.
__device__ inline Status reserve(Channel c, const Request &r, Ticket &ticket) {
  Ring *ring = r.rings + c.number;
  // The three accesses overlap, which a later look at progress would not.
  ticket.progress = ring->progress, ticket.taken = load(&ring->seen), ticket.number = fetch_add(&ring->tickets, 1);
  for (u32 spin = 0; ticket.number >= ticket.taken + r.ring_commands; spin++) {
    const Status status = status_at_spin(c.handle, spin);
    if (status != Status::Ok) return status;
    const bool first = ticket.number == ticket.taken + r.ring_commands;
    if (!first) asm volatile(TELPHER_NAP("1000"));
    ticket.taken = first ? refresh(ring) : load(&ring->seen);
  }
  return Status::Ok;
}

__device__ inline Command *commands(Ticket ticket) { return reinterpret_cast<Command *>(ticket.progress + 1); }

// The fence puts the source's bytes, and the channel's direct writes, before the command.
__device__ inline void publish(const Request &r, Ticket ticket, u32 operation, u32 index, u64 offset, u64 amount, u32 bytes) {
  Command *command = commands(ticket) + (ticket.number & (r.ring_commands - 1));
  const u64 lap = ticket.number & r.ring_commands ? 0 : 1ull << 63, head = u64(index) << 16 | bytes << 8 | operation;
  asm volatile(TELPHER_FENCE TELPHER_STORE ".v2.u64 [%0], {%1, %2}; " TELPHER_STORE ".v2.u64 [%0+16], {%3, %4};" ::"l"(command),
               "l"(lap | head), "l"(lap | offset), "l"(lap | u32(amount)), "l"(lap | amount >> 32)
               : "memory");
}

__device__ inline Status enqueue(Channel c, const Request &r, u32 operation, u32 index, u64 offset, u64 amount, u32 bytes = 0) {
  Ticket ticket;
  const Status status = reserve(c, r, ticket);
  if (status == Status::Ok) publish(r, ticket, operation, index, offset, amount, bytes);
  return status;
}

// Returns the number of a ticket's pocket plus 1, or 0 if an earlier command may still be using it.
__device__ inline u32 free_pocket(Ring *ring, Ticket ticket) {
  const bool vacant = ticket.number < ticket.taken + pocket_count || ticket.number < refresh(ring) + pocket_count;
  return vacant ? ticket.number % pocket_count + 1 : 0;
}

// Copies read past the multiprocessor's own cache, which may hold a peer's old bytes.
struct Byte {
  static constexpr u32 size = 1;
  u32 value;
  __device__ void read(u64 from) { asm volatile("ld.global.cg.u8 %0, [%1];" : "=r"(value) : "l"(from) : "memory"); }
  __device__ void write(u64 to) const { asm volatile("st.global.u8 [%0], %1;" ::"l"(to), "r"(value) : "memory"); }
};

struct Word {
  static constexpr u32 size = 4;
  u32 value;
  __device__ void read(u64 from) { asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory"); }
  __device__ void write(u64 to) const { asm volatile("st.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory"); }
};

struct Vector {
  static constexpr u32 size = 16;
  u64 low, high;
  __device__ void read(u64 from) { asm volatile("ld.global.cg.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(from) : "memory"); }
  __device__ void write(u64 to) const { asm volatile("st.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(low), "l"(high) : "memory"); }
};

// Four loads in flight for each thread cover the memory's latency.
template <class Unit>
__device__ inline void copy_units(Team t, u64 to, u64 from, u32 size) {
  const u32 step = t.size * Unit::size;
#pragma unroll 1
  for (u32 at = t.rank * Unit::size; at < size; at += 4 * step) {
    Unit held[4] = {};
#pragma unroll
    for (u32 i = 0; i < 4; i++)
      if (at + i * step < size) held[i].read(from + at + i * step);
#pragma unroll
    for (u32 i = 0; i < 4; i++)
      if (at + i * step < size) held[i].write(to + at + i * step);
  }
}

__device__ inline void copy_aligned(Team t, u64 to, u64 from, u32 size) {
  if ((to | from | size) % 16 == 0) return copy_units<Vector>(t, to, from, size);
  if ((to | from | size) % 4 == 0) return copy_units<Word>(t, to, from, size);
  copy_units<Byte>(t, to, from, size);
}

// Copies a head, a body in multiples of 16 and a tail. A long body is cut, so that a failure ends it.
__device__ inline Status copy(Handle handle, Team t, u64 to, u64 from, u64 size) {
  const u32 most = t.size << 14;
#pragma unroll 1
  while (size > 0) {
    const u32 head = (16 - to % 16) % 16;
    const u32 part = size < 16 ? size : head > 0 ? head : size < most ? size / 16 * 16 : most;
    copy_aligned(t, to, from, part);
    to += part, from += part, size -= part;
    const Status status = part == most ? device_status(handle) : Status::Ok;
    if (status != Status::Ok) return status;
  }
  return Status::Ok;
}

// What a put or a get is to move: all descriptors, or count of them, which begin at first if indices is null.
struct Choice {
  const u32 *indices;
  u32 first, count;
  bool all, part;
  u64 offset, size;
  __device__ u32 operator[](u32 i) const { return indices ? indices[i] : first + i; }
};

// A null list that is not empty becomes one index that no request has.
__device__ inline Choice listed(const u32 *indices, u32 count) {
  return Choice{indices, ~0u, indices || count == 0 ? count : 1, false, false, 0, 0};
}

__device__ inline bool fits(const Descriptor &d, u64 offset, u64 size) { return offset <= d.size && size <= d.size - offset; }

template <Level L>
__device__ TELPHER_INLINE inline Status move_one(Channel c, const Request &r, Team t, bool put, const Choice &choice, u32 index) {
  if (index >= r.pairs) return Status::BadIndex;
  const Descriptor d = r.descriptors[index];
  const u64 offset = choice.offset, size = choice.part ? choice.size : d.size;
  if (!fits(d, offset, size)) return Status::BadRange;
  if (!(d.rights & (put ? may_write : may_read))) return Status::Denied;
  if (size == 0 || (choice.all && !d.remote)) return Status::Ok;

  const u64 here = d.local + offset;
  const u32 skew = here % 16;
  const bool posts = !d.remote && t.rank == 0;
  u64 there = d.remote ? d.remote + offset : 0;
  Ticket ticket = {0, 0, nullptr};
  Status status = posts ? reserve(c, r, ticket) : Status::Ok;
  const bool sends = put && !d.remote && d.local, crumb = sends && skew + size <= crumb_bytes;
  // Only for a lone descriptor is the team the whole group, which can share a barrier.
  const bool small = sends && !crumb && !choice.indices && skew + size <= pocket_bytes && size <= t.size * crumb_bytes;
  if (crumb && posts && status == Status::Ok) {
    there = u64(commands(ticket) + r.ring_commands) + (ticket.number & (r.ring_commands - 1)) * crumb_bytes + skew, t.size = 1;
  } else if (small) {
    const u32 pocket = highest<L>(posts && status == Status::Ok ? free_pocket(r.rings + c.number, ticket) : 0);
    if (pocket) there = u64(r.rings[c.number].progress->pockets[pocket - 1]) + skew;
  }
  if (there) status = copy(c.handle, t, put ? there : here, put ? here : there, size);
  if (small) any<L>(false);
  if (posts && status == Status::Ok) publish(r, ticket, there ? op_put_pocket : put ? op_put : op_get, index, offset, size, skew);
  return status;
}

// Checks a list before any of it moves. The whole group returns the same.
template <Level L>
__device__ inline Status check(const Request &r, bool put, const Choice &choice) {
  const u32 need = put ? may_write : may_read;
  if (choice.all) return r.rights & need ? Status::Ok : Status::Denied;
  const Team t = team<L>();
  Status status = Status::Ok;
  for (u64 i = t.rank; i < choice.count && status == Status::Ok; i += t.size)
    status = choice[i] >= r.pairs ? Status::BadIndex : r.descriptors[choice[i]].rights & need ? Status::Ok : Status::Denied;
  return agree<L>(status);
}

template <Level L>
__device__ TELPHER_LARGE inline Status move(Channel c, bool put, Choice choice) {
  return inside<L>(c, [&](const Request &r) TELPHER_INLINE -> Status {
    Team t = team<L>();
    Status status = choice.all || choice.indices ? check<L>(r, put, choice) : Status::Ok;
    if (choice.all && status == Status::Ok && r.rings && t.rank == 0) status = enqueue(c, r, put ? op_put_all : op_get_all, 0, 0, 0);
    const u32 count = !choice.all ? choice.count : r.flags & some_direct ? r.pairs : 0, warps = t.size / 32;
    u32 i = 0, teams = 1;
    if (warps > 1 && count >= warps) {
      // With enough descriptors each full warp takes its own, which hides the wait for the table.
      i = t.rank / 32 < warps ? t.rank / 32 : count, teams = warps, t = Team{t.rank % 32, 32};
    }
#pragma unroll 1
    for (u32 moved = 1; i < count && status == Status::Ok; i += teams, moved++) {
      status = move_one<L>(c, r, t, put, choice, choice[i]);
      if (status == Status::Ok && moved % 64 == 0) status = device_status(c.handle);
    }
    return status;
  });
}

__device__ inline void store(u64 to, u64 value, u32 bytes) {
  if (bytes == 8) asm volatile(TELPHER_STORE ".u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
  if (bytes == 4) asm volatile(TELPHER_STORE ".u32 [%0], %1;" ::"l"(to), "r"(u32(value)) : "memory");
  if (bytes == 2) asm volatile(TELPHER_STORE ".u16 [%0], %1;" ::"l"(to), "r"(u32(value)) : "memory");
  if (bytes == 1) asm volatile(TELPHER_STORE ".u8 [%0], %1;" ::"l"(to), "r"(u32(value)) : "memory");
}

__device__ TELPHER_LARGE inline Status update(Channel c, u32 operation, u32 index, u64 offset, u64 value, u32 bytes) {
  return inside<Level::Thread>(c, [&](const Request &r) -> Status {
    if (index >= r.inlines) return Status::BadIndex;
    const Descriptor d = r.descriptors[r.pairs + index];
    if (bytes - 1 > 7 || (bytes | offset) & (bytes - 1) || !fits(d, offset, bytes)) return Status::BadRange;
    if (operation == op_add && !(d.rights & may_read)) return Status::Denied;
    // If the proxy carries anything, a signal has to queue behind it.
    if (!d.remote || (operation == op_add && r.rings)) return enqueue(c, r, operation, index, offset, value, bytes);
    if (operation == op_add) {
      release_add(r, reinterpret_cast<void *>(d.remote + offset), value);
    } else {
      store(d.remote + offset, value, bytes);
    }
    return Status::Ok;
  });
}

// Waits until a word reaches a value. A word that has is a success, whatever became of the request.
__device__ inline Status await(const Handle *handle, const u64 *word, u64 at_least, u64 timeout_ns) {
  const u64 began = nanoseconds();
  Status status = Status::Ok;
  for (u32 spin = 0; status == Status::Ok && load(word) < at_least; spin++) {
    if (spin % 16 != 15 && timeout_ns > 0) continue;
    if (handle) status = status_at_spin(*handle, spin);
    if (status == Status::Ok && nanoseconds() - began >= timeout_ns) status = Status::Timeout;
  }
  return acquire(word) >= at_least ? Status::Ok : status;
}

__device__ TELPHER_LARGE inline Status drain(Channel c, u64 timeout_ns) {
  return inside<Level::Thread>(c, [&](const Request &r) -> Status {
    if (!r.rings) return Status::Ok;
    Ring *ring = r.rings + c.number;
    return await(&c.handle, &ring->progress->done, load(&ring->tickets), timeout_ns);
  });
}

#undef TELPHER_LOAD
#undef TELPHER_STORE
#undef TELPHER_ACQUIRE
#undef TELPHER_FENCE
#undef TELPHER_RELEASE_ADD
#undef TELPHER_NAP
#undef TELPHER_LARGE

}  // namespace detail

// A put copies local descriptors to their remote ones, and a get the other way. Either may still be in flight
// when it returns: flush before changing a put's source, or reading a get's destination.

template <Level L = Level::Thread>
__device__ TELPHER_INLINE inline Status put(Channel c, u32 index) {
  return detail::move<L>(c, true, detail::Choice{nullptr, index, 1, false, false, 0, 0});
}

template <Level L = Level::Thread>
__device__ TELPHER_INLINE inline Status get(Channel c, u32 index) {
  return detail::move<L>(c, false, detail::Choice{nullptr, index, 1, false, false, 0, 0});
}

// The part is size bytes from offset on, in both descriptors.
template <Level L = Level::Thread>
__device__ TELPHER_INLINE inline Status put_part(Channel c, u32 index, u64 offset, u64 size) {
  return detail::move<L>(c, true, detail::Choice{nullptr, index, 1, false, true, offset, size});
}

template <Level L = Level::Thread>
__device__ TELPHER_INLINE inline Status get_part(Channel c, u32 index, u64 offset, u64 size) {
  return detail::move<L>(c, false, detail::Choice{nullptr, index, 1, false, true, offset, size});
}

// If one of the indices is refused, nothing moves.
template <Level L = Level::Thread>
__device__ TELPHER_INLINE inline Status put_list(Channel c, const u32 *indices, u32 count) {
  return detail::move<L>(c, true, detail::listed(indices, count));
}

template <Level L = Level::Thread>
__device__ TELPHER_INLINE inline Status get_list(Channel c, const u32 *indices, u32 count) {
  return detail::move<L>(c, false, detail::listed(indices, count));
}

template <Level L = Level::Thread>
__device__ TELPHER_INLINE inline Status put_all(Channel c) {
  return detail::move<L>(c, true, detail::Choice{nullptr, 0, 0, true, false, 0, 0});
}

template <Level L = Level::Thread>
__device__ TELPHER_INLINE inline Status get_all(Channel c) {
  return detail::move<L>(c, false, detail::Choice{nullptr, 0, 0, true, false, 0, 0});
}

// Writes the low 1, 2, 4 or 8 bytes of value to an inline descriptor, at an offset that is a multiple of that size.
template <Level L = Level::Thread>
__device__ inline Status write(Channel c, u32 index, u64 offset, u64 value, u32 bytes = 8) {
  return detail::by_one<L>([&] { return detail::update(c, detail::op_write, index, offset, value, bytes); });
}

// Adds to a 64-bit word of an inline descriptor, once, whatever the level. The sum is visible only
// after the channel's earlier puts and writes are, and after its earlier gets have read the peer's bytes.
template <Level L = Level::Thread>
__device__ inline Status signal(Channel c, u32 index, u64 offset = 0, u64 delta = 1) {
  return detail::by_one<L>([&] { return detail::update(c, detail::op_add, index, offset, delta, 8); });
}

// Waits until the channel's earlier calls are complete.
template <Level L = Level::Thread>
__device__ inline Status flush(Channel c, u64 timeout_ns) {
  return detail::by_one<L>([&] { return detail::drain(c, timeout_ns); });
}

// Is flush without the wait: it returns Ok, Pending, or why the request has failed.
template <Level L = Level::Thread>
__device__ inline Status poll(Channel c) {
  const Status status = detail::by_one<L>([&]() -> Status {
    const Status known = detail::host_status(c.handle);
    return known != Status::Ok ? known : detail::drain(c, 0);
  });
  return status == Status::Timeout ? Status::Pending : status;
}

// Reads a signal: an aligned 64-bit word of the kernel's own memory. What was put before that sum is then visible to the calling thread.
__device__ inline u64 read_signal(const void *word) { return detail::acquire(static_cast<const u64 *>(word)); }

// Waits until a signal in the kernel's own memory is at least a value.
template <Level L = Level::Thread>
__device__ inline Status wait_signal(const void *word, u64 at_least, u64 timeout_ns) {
  return detail::by_one<L>([&] { return detail::await(nullptr, static_cast<const u64 *>(word), at_least, timeout_ns); });
}

// The same, but the wait also ends when the handle's request fails, as it does when its peer dies.
template <Level L = Level::Thread>
__device__ inline Status wait_signal(Handle handle, const void *word, u64 at_least, u64 timeout_ns) {
  return detail::by_one<L>([&] { return detail::await(&handle, static_cast<const u64 *>(word), at_least, timeout_ns); });
}

}  // namespace telpher

#undef TELPHER_INLINE

#endif
