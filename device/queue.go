package device

import (
	"context"
	"unsafe"

	"github.com/telpher-io/telpher/internal/gpu"
)

// QueueOptions configure a queue. The zero value is an ordinary queue.
type QueueOptions struct {
	// HighPriority lets the queue's kernels start ahead of other waiting ones.
	HighPriority bool
}

// A Queue runs work in order. Its methods return once the work is queued,
// unless they take a context; a full queue makes them wait for room. Work that
// fails is reported by the events after it, and by Sync.
//
// A failed kernel is final, and later events carry its error. On host and opencl those are the events of its
// queue and of queues that wait for it. On cuda they are those of the whole process.
//
// A queue is full at 4,096 operations, or on cuda at the driver's limit. While a call waits for room there, the driver
// also holds up Idle and Sync of that queue, and Record and Sync of the process's other queues on that GPU.
type Queue gpu.Queue

func (q *Queue) inner() *gpu.Queue { return (*gpu.Queue)(q) }

// NewQueue makes a queue that is not ordered against any other.
func (d *Device) NewQueue(opts QueueOptions) (*Queue, error) {
	q, err := d.inner().NewQueue(gpu.QueueOptions(opts))
	return (*Queue)(q), err
}

// WrapQueue borrows someone else's CUDA stream, which must outlive the queue.
// Zero is the default stream, and the only stream of other drivers.
// The per-thread default stream is refused, because goroutines change threads.
//
// To start work after a stream's, wrap the stream and [Queue.Record] an event.
func (d *Device) WrapQueue(stream uintptr) (*Queue, error) {
	q, err := d.inner().WrapQueue(stream)
	return (*Queue)(q), err
}

// Device returns the device that the queue runs on.
func (q *Queue) Device() *Device { return (*Device)(q.inner().Device()) }

// Copy copies src to dst. They must be of one size, of the queue's driver, and
// must not overlap.
// On cuda the call waits if both are Pinned.
func (q *Queue) Copy(dst, src Memory) error { return q.inner().Copy(gpu.Memory(dst), gpu.Memory(src)) }

// CopyBatch copies each src[i] to dst[i], in no particular order. If it refuses
// one pair, it copies none. The slices are the caller's again on return.
func (q *Queue) CopyBatch(dst, src []Memory) error {
	return q.inner().CopyBatch(innerList(dst), innerList(src))
}

// innerList converts without copying, which Go allows for a pointer but not for a slice.
func innerList(list []Memory) []gpu.Memory {
	return unsafe.Slice((*gpu.Memory)(unsafe.SliceData(list)), len(list))
}

// Fill repeats a pattern of 1 to 4,096 bytes over dst, a whole number of times.
func (q *Queue) Fill(dst Memory, pattern []byte) error {
	return q.inner().Fill(gpu.Memory(dst), pattern)
}

// Write waits for the queue, then copies src to dst, which must be of its size.
// If ctx ends during the wait, nothing is copied.
func (q *Queue) Write(ctx context.Context, dst Memory, src []byte) error {
	return q.inner().Write(ctx, gpu.Memory(dst), src)
}

// Read is Write's opposite.
func (q *Queue) Read(ctx context.Context, dst []byte, src Memory) error {
	return q.inner().Read(ctx, dst, gpu.Memory(src))
}

// Sync waits for the work queued so far. Unless it returns because ctx ended,
// that work is over, whatever the error.
func (q *Queue) Sync(ctx context.Context) error { return q.inner().Sync(ctx) }

// Idle reports, without waiting, whether the work queued so far is known to be
// over. It answers for a closed queue too, unless that was a borrowed stream
// which Close did not wait for: then the error is [ErrClosed].
func (q *Queue) Idle() (idle bool, err error) { return q.inner().Idle() }

// Close waits for the queue's work and releases it. Of a borrowed stream it
// waits only if work other than events went through this queue, or Idle was
// asked.
func (q *Queue) Close() error { return q.inner().Close() }
