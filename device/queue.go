package device

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
)

const maxPatternBytes = 128

// QueueOptions configure a queue. The zero value is an ordinary queue.
type QueueOptions struct {
	// HighPriority lets the queue's kernels start ahead of other waiting ones.
	HighPriority bool
}

// A Queue runs work in order. Its methods return once the work is queued,
// unless they take a context; a full queue makes them wait for room. Work that
// fails is reported by the events after it, and by Sync.
type Queue struct {
	device *Device
	native nativeQueue
	life   lifetime
	gone   atomic.Bool // Close has finished
}

// NewQueue makes a queue that is not ordered against any other.
func (d *Device) NewQueue(opts QueueOptions) (*Queue, error) {
	return d.newQueue(func() (nativeQueue, error) { return d.native.newQueue(opts) })
}

// WrapQueue borrows someone else's CUDA stream, which must outlive the queue.
// Zero is the default stream, and the only stream of other drivers.
func (d *Device) WrapQueue(stream uintptr) (*Queue, error) {
	return d.newQueue(func() (nativeQueue, error) { return d.native.wrapQueue(stream) })
}

func (d *Device) newQueue(obtain func() (nativeQueue, error)) (*Queue, error) {
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.life.leave()
	native, err := obtain()
	if err != nil {
		return nil, fmt.Errorf("queue on %s: %w", d.info.Name, err)
	}
	q := &Queue{device: d, native: native}
	d.queues.add(q)
	return q, nil
}

// Device returns the device that the queue runs on.
func (q *Queue) Device() *Device {
	if q == nil {
		return nil
	}
	return q.device
}

// Copy copies src to dst. They must be of one size, of the queue's driver, and
// must not overlap.
func (q *Queue) Copy(dst, src Memory) error {
	return q.CopyBatch([]Memory{dst}, []Memory{src})
}

// CopyBatch copies each src[i] to dst[i], in no particular order. If it refuses
// one pair, it copies none. The slices are the caller's again on return.
func (q *Queue) CopyBatch(dst, src []Memory) error {
	if len(dst) != len(src) {
		return invalid("copy %d sources to %d targets", len(src), len(dst))
	}
	return q.do(func() error {
		for i := range dst {
			if err := q.checkCopy(dst[i], src[i]); err != nil {
				return fmt.Errorf("copy %d of %d: %w", i+1, len(dst), err)
			}
		}
		return q.native.copy(dst, src)
	})
}

func (q *Queue) checkCopy(dst, src Memory) error {
	if err := q.checkSized(dst, dst.size); err != nil {
		return err
	}
	if dst.overlaps(src) {
		return invalid("source and target overlap, at offsets %d and %d", src.offset, dst.offset)
	}
	return q.checkSized(src, dst.size)
}

// checkSized says whether the queue can use m as one side of a copy of size bytes.
func (q *Queue) checkSized(m Memory, size int64) error {
	switch {
	case !m.live():
		return m.whyDead()
	case !q.device.sameDriver(m.of.device):
		return invalid("memory of %s on a queue of %s", m.of.device.info.Name, q.device.info.Name)
	case m.size != size:
		return invalid("one side has %d bytes and the other %d", m.size, size)
	}
	return nil
}

// Fill repeats a pattern of 1 to 128 bytes over dst, a whole number of times.
func (q *Queue) Fill(dst Memory, pattern []byte) error {
	if len(pattern) == 0 || len(pattern) > maxPatternBytes || dst.size%int64(len(pattern)) != 0 {
		return invalid("fill %d bytes with a pattern of %d: it must have 1 to %d bytes and divide the size",
			dst.size, len(pattern), maxPatternBytes)
	}
	return q.use(dst, dst.size, func() error { return q.native.fill(dst, pattern) })
}

// Write waits for the queue, then copies src to dst, which must be of its size.
// If ctx ends during the wait, nothing is copied.
func (q *Queue) Write(ctx context.Context, dst Memory, src []byte) error {
	if err := q.Sync(ctx); err != nil {
		return err
	}
	return q.use(dst, int64(len(src)), func() error { return q.native.write(dst, src) })
}

// Read is Write's opposite.
func (q *Queue) Read(ctx context.Context, dst []byte, src Memory) error {
	if err := q.Sync(ctx); err != nil {
		return err
	}
	return q.use(src, int64(len(dst)), func() error { return q.native.read(dst, src) })
}

// Sync waits for the work queued so far. Unless it returns because ctx ended,
// that work is over, whatever the error.
func (q *Queue) Sync(ctx context.Context) error {
	event, err := q.record(ctx, false)
	if err == nil {
		defer event.Close()
		return event.Wait(ctx)
	}
	if errors.Is(err, errStillFull) {
		return context.Cause(ctx)
	}
	if errors.Is(q.do(func() error { return q.native.drain() }), ErrClosed) {
		_ = q.Close() // only waits: whoever closed the queue first gets its error
	}
	return err
}

// Idle reports, without waiting, whether the work queued so far is known to be
// over. It answers for a closed queue too, unless that was a borrowed stream
// which Close did not wait for: then the error is [ErrClosed].
func (q *Queue) Idle() (idle bool, err error) {
	err = q.do(func() error { idle = q.native.idle(); return nil })
	if errors.Is(err, ErrClosed) && q.native.closeWaits() {
		return q.gone.Load(), nil
	}
	return idle, err
}

// Close waits for the queue's work and releases it. Of a borrowed stream it
// waits only if work other than events went through this queue, or Idle was
// asked.
func (q *Queue) Close() error {
	if q == nil || q.native == nil {
		return nil
	}
	return q.life.end(func() error {
		defer q.device.queues.remove(q)
		defer q.gone.Store(true)
		return q.native.close()
	})
}

// do runs call unless the queue is closed, and keeps it open meanwhile.
func (q *Queue) do(call func() error) error {
	if q == nil || q.native == nil {
		return invalid("a queue that no device made")
	}
	if err := q.life.enter("queue"); err != nil {
		return err
	}
	defer q.life.leave()
	return call()
}

// use is do for a call that touches size bytes, which must be all of m.
func (q *Queue) use(m Memory, size int64, call func() error) error {
	return q.do(func() error {
		if err := q.checkSized(m, size); err != nil || size == 0 {
			return err
		}
		return call()
	})
}
