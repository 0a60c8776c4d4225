// Package transfer reads and writes another process's memory while that process does nothing.
//
// An [Agent] registers memory or a file as a [Region]. The application hands the agent's [Address] and the
// region's [Key] to a peer, by any means. The peer connects an [Endpoint], and posts puts, gets and atomic
// operations on it. Each returns a [Request] at once.
//
// # What a request promises
//
//   - A request succeeds only when all its bytes are visible at their destination, to its CPU and to
//     kernels that start afterwards. Its notification, if any, is then in the target's queue.
//   - When a request has ended, however it ended, its local memory is the caller's again: nothing reads or writes it.
//   - Every request ends, by its deadline at the latest. A copy that a GPU or a disk has begun is waited for.
//   - After a failure, any of the destination's bytes may be old or new. Those of a put may even land
//     later, until the target deregisters the region. A refusal of the arguments changes no byte.
//   - A put or an atomic operation that the agent posts after a failure, on any endpoint and path, first waits until nothing
//     of the failed one can land at that peer. Other agents' writes, and the direct stores of an open [KernelRequest], do not wait.
//   - Where destinations overlap each other or a source, the bytes there are undefined.
//     Where the peer's memory is mapped, a range that overlaps its own source is refused.
//   - Requests are not ordered against each other, nor against a device's queues but through
//     [PostOptions.After]. Wait for one request before posting another that depends on it.
//
// # Paths
//
// Each pair of regions takes the first [Path] that can carry it, and [Endpoint.Route] says which. The promises above
// hold on all of them. The first use of a key, and every notification, needs the target to be running.
//
// Shared memory and CUDA IPC map the target's memory, and need both agents in one network namespace. Puts and gets then
// finish even while the target is stopped, and one may still succeed just after it has died. A notification cannot.
// CUDA IPC refuses managed memory, and that of cudaMallocAsync and of PyTorch's expandable_segments.
//
// docs/reference/security.md says what a peer is trusted with on each path.
//
// # Memory that an agent takes
//
// An agent readies a device when it first registers, allocates or maps its Local or Managed memory. It takes all that it
// needs then, so that copies go on while a kernel waits for them: about 110 MiB of pinned memory, and 40 MiB on a CUDA GPU.
// The tables of prepared lists may take up to 256 MiB there.
//
// # Limits
//
// An agent has up to 65,536 regions, and 16,384 notifications or 64 MiB of them that wait for [Agent.Receive].
// An endpoint has up to 65,536 unfinished requests, and each side of a request or a list up to 4,194,304
// descriptors. Beyond that a call gets [ErrLimit]. Later releases may raise these.
//
// A notification that finds no room fails its request, whose bytes have arrived by then. An agent remembers 4,096
// lost connections with failed puts. It then forgets the oldest, and later puts no longer wait for that one.
//
// Everything here is safe for concurrent use.
package transfer
