// Package pool allocates device, managed and pinned memory in constant time, out of segments that it takes from
// another allocator. It never touches the memory that it manages.
//
// Errors wrap those of package device. Everything is safe for concurrent use.
//
// # Order
//
// Blocks follow the order of queues. A block is allocated for a queue and may be freed while that queue's work on it
// is pending: the same queue reuses it at once, and anyone else only after that work.
//
// A warm Alloc and Free on one queue call no driver and allocate nothing in the Go heap. The pool asks how far a queue
// is only when someone else needs its blocks, so a block may also wait for work that was queued after it was freed.
//
// # When nothing fits
//
// [Pool.Alloc] tries these in turn:
//
//  1. It takes what idle queues have freed.
//  2. It grows by a sixteenth, in multiples of 2 MiB, or by the size of a larger request.
//  3. It takes what busy queues have freed, and puts the asking queue behind their work. On the host driver that queue
//     then shares their failure. With no queue, or one of another driver, the call itself waits.
//  4. It gives back the segments without a live block, and grows. On cuda that waits for all running kernels.
//  5. It fails with [device.ErrOutOfMemory], and says how much is used, reserved and free in one piece.
//
// It never waits for someone to free a block. Its context ends the pool's own waits, but not a call that is inside
// the driver, such as recording on a full queue.
//
// # Borrowed CUDA streams
//
// Once a pool has seen a queue from [device.Device.WrapQueue], closing that queue waits for the stream. Naming one that
// was closed before then is an error. Do not capture a CUDA graph on such a stream, since the pool may query it or
// record on it at any time.
package pool
