package gpu

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
)

// MaxPatternBytes bounds a fill's pattern.
const MaxPatternBytes = 4096

// QueueOptions is device.QueueOptions.
type QueueOptions struct{ HighPriority bool }

// A Queue runs work in order.
type Queue struct {
	device *Device
	native NativeQueue
	life   lifetime
	gone   atomic.Bool // Close has finished
}

// NewQueue is device.Device.NewQueue.
func (d *Device) NewQueue(opts QueueOptions) (*Queue, error) {
	return d.newQueue(func() (NativeQueue, error) { return d.native.NewQueue(opts) })
}

// WrapQueue is device.Device.WrapQueue.
func (d *Device) WrapQueue(stream uintptr) (*Queue, error) {
	return d.newQueue(func() (NativeQueue, error) { return d.native.WrapQueue(stream) })
}

func (d *Device) newQueue(obtain func() (NativeQueue, error)) (*Queue, error) {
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

// Device is device.Queue.Device.
func (q *Queue) Device() *Device {
	if q == nil {
		return nil
	}
	return q.device
}

// Copy is device.Queue.Copy.
func (q *Queue) Copy(dst, src Memory) error {
	return q.CopyBatch([]Memory{dst}, []Memory{src})
}

// CopyBatch is device.Queue.CopyBatch.
func (q *Queue) CopyBatch(dst, src []Memory) error {
	if len(dst) != len(src) {
		return Invalidf("copy %d sources to %d targets", len(src), len(dst))
	}
	return q.do(func() error {
		for i := range dst {
			if err := q.checkCopy(dst[i], src[i]); err != nil {
				return fmt.Errorf("copy %d of %d: %w", i+1, len(dst), err)
			}
		}
		return q.native.Copy(dst, src)
	})
}

func (q *Queue) checkCopy(dst, src Memory) error {
	if err := q.checkSized(dst, dst.size); err != nil {
		return err
	}
	if dst.Overlaps(src) {
		return Invalidf("source and target overlap, at offsets %d and %d", src.offset, dst.offset)
	}
	return q.checkSized(src, dst.size)
}

// checkSized says whether the queue can use m as one side of a copy of size bytes.
func (q *Queue) checkSized(m Memory, size int64) error {
	switch {
	case !m.live():
		return m.whyDead()
	case !q.device.sameDriver(m.of.device):
		return Invalidf("memory of %s on a queue of %s", m.of.device.info.Name, q.device.info.Name)
	case m.size != size:
		return Invalidf("one side has %d bytes and the other %d", m.size, size)
	}
	return nil
}

// Fill is device.Queue.Fill.
func (q *Queue) Fill(dst Memory, pattern []byte) error {
	if len(pattern) == 0 || len(pattern) > MaxPatternBytes || dst.size%int64(len(pattern)) != 0 {
		return Invalidf("fill %d bytes with a pattern of %d: it must have 1 to %d bytes and divide the size",
			dst.size, len(pattern), MaxPatternBytes)
	}
	return q.use(dst, dst.size, func() error { return q.native.Fill(dst, pattern) })
}

// Write is device.Queue.Write.
func (q *Queue) Write(ctx context.Context, dst Memory, src []byte) error {
	if err := q.Sync(ctx); err != nil {
		return err
	}
	return q.use(dst, int64(len(src)), func() error { return q.native.Write(dst, src) })
}

// Read is device.Queue.Read.
func (q *Queue) Read(ctx context.Context, dst []byte, src Memory) error {
	if err := q.Sync(ctx); err != nil {
		return err
	}
	return q.use(src, int64(len(dst)), func() error { return q.native.Read(dst, src) })
}

// Sync is device.Queue.Sync.
func (q *Queue) Sync(ctx context.Context) error {
	event, err := q.record(ctx, false)
	if err == nil {
		defer event.Close()
		return event.Wait(ctx)
	}
	if errors.Is(err, ErrStillFull) {
		return context.Cause(ctx)
	}
	if errors.Is(q.do(func() error { return q.native.Drain() }), ErrClosed) {
		_ = q.Close() // only waits: whoever closed the queue first gets its error
	}
	return err
}

// Idle is device.Queue.Idle.
func (q *Queue) Idle() (idle bool, err error) {
	err = q.do(func() error { idle = q.native.Idle(); return nil })
	if errors.Is(err, ErrClosed) && q.native.CloseWaits() {
		return q.gone.Load(), nil
	}
	return idle, err
}

// Close is device.Queue.Close.
func (q *Queue) Close() error {
	if q == nil || q.native == nil {
		return nil
	}
	return q.life.end(func() error {
		defer q.device.queues.remove(q)
		defer q.gone.Store(true)
		return q.native.Close()
	})
}

// Attach makes a run of calls cheaper, by entering the driver's context once for
// all of them. Until it has called detach, the calling goroutine holds a thread
// and keeps the device from closing, and no other may do anything with the queue
// but close it.
func (q *Queue) Attach() (detach func()) {
	detach = func() {}
	if native, ok := q.native.(AttachingQueue); ok {
		// A queue that fails to attach says why in its next call.
		_ = q.do(func() error {
			leave, err := native.Attach()
			if err == nil {
				detach = leave
			}
			return err
		})
	}
	return detach
}

// Call queues a Go function, and reports whether the driver can.
func (q *Queue) Call(run func()) bool {
	native, ok := q.native.(CallingQueue)
	return ok && q.do(func() error { return native.Call(run) }) == nil
}

// do runs call unless the queue is closed, and keeps it open meanwhile.
func (q *Queue) do(call func() error) error {
	if q == nil || q.native == nil {
		return Invalidf("a queue that no device made")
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
