package cuda

import (
	"cmp"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/gpu/cuda/cu"
)

type cudaQueue struct {
	device   *cudaDevice
	stream   cu.Stream
	borrowed bool
	worked   atomic.Bool // something that touches memory was queued, or someone relies on idle
	attached bool        // the queue's only user has the context current

	recording sync.Mutex // makes the events' numbers follow the stream's order
	recorded  uint64

	batching sync.Mutex
	batch    copyList // kept between calls
}

func (d *cudaDevice) NewQueue(opts gpu.QueueOptions) (gpu.NativeQueue, error) {
	q := &cudaQueue{device: d}
	return q, d.do(func() (err error) { q.stream, err = cu.NewStream(opts.HighPriority); return err })
}

func (d *cudaDevice) WrapQueue(handle uintptr) (gpu.NativeQueue, error) {
	stream := cu.Stream(handle)
	if stream == cu.StreamPerThread {
		return nil, gpu.Invalidf("the per-thread stream means nothing to goroutines, which change threads")
	}
	// The driver follows the handle as a pointer, so refuse what cannot be one.
	if stream > cu.StreamLegacy && !gpu.Mapped(handle, 1) {
		return nil, gpu.Invalidf("%#x is not a stream", handle)
	}
	return &cudaQueue{device: d, stream: stream, borrowed: true}, d.do(func() error {
		ours, err := stream.BelongsTo(d.context)
		if err == nil && !ours {
			return gpu.Invalidf("stream %#x belongs to another GPU or context", handle)
		}
		return err
	})
}

func (q *cudaQueue) Attach() (detach func(), err error) {
	visit, err := q.device.context.Enter()
	if err != nil {
		return nil, err
	}
	q.device.visits.Add(1)
	q.attached = true
	return func() {
		defer q.device.visits.Done()
		q.attached = false
		_ = visit.Leave() // the calls have had their own answers
	}, nil
}

// do is the device's, but for the queue's user alone.
func (q *cudaQueue) do(call func() error) error {
	if q.attached {
		return cudaError(call())
	}
	return q.device.do(call)
}

func (q *cudaQueue) work(call func() error) error {
	q.worked.Store(true)
	return q.do(call)
}

func (*cudaDevice) CopiesSingly() bool { return !cu.CopiesInBatches() }

// A copyList is the driver's form of a batch.
type copyList struct{ dst, src, sizes []uintptr }

// set drops empty copies, and joins one to the last where it continues both
// sides: each costs the link a few microseconds.
func (l *copyList) set(dst, src []gpu.Memory) {
	l.dst, l.src, l.sizes = l.dst[:0], l.src[:0], l.sizes[:0]
	for i := range dst {
		switch size := uintptr(dst[i].Size()); {
		case i > 0 && dst[i].Continues(dst[i-1]) && src[i].Continues(src[i-1]):
			l.sizes[len(l.sizes)-1] += size
		case size > 0:
			l.dst, l.src, l.sizes = append(l.dst, dst[i].Address()), append(l.src, src[i].Address()), append(l.sizes, size)
		}
	}
}

func (q *cudaQueue) Copy(dst, src []gpu.Memory) error {
	q.batching.Lock()
	defer q.batching.Unlock()
	q.batch.set(dst, src)
	return q.work(func() error { return q.stream.CopyBatch(q.batch.dst, q.batch.src, q.batch.sizes) })
}

func (q *cudaQueue) Fill(dst gpu.Memory, pattern []byte) error {
	return q.work(func() error { return q.stream.Fill(dst.Address(), pattern, uintptr(dst.Size())/uintptr(len(pattern))) })
}

func (q *cudaQueue) Write(dst gpu.Memory, src []byte) error {
	// The driver does not promise to have read pageable memory when Copy returns.
	defer runtime.KeepAlive(src)
	return q.device.do(func() error {
		return cmp.Or(q.stream.Copy(dst.Address(), uintptr(unsafe.Pointer(&src[0])), uintptr(len(src))), q.stream.Synchronize())
	})
}

func (q *cudaQueue) Read(dst []byte, src gpu.Memory) error {
	defer runtime.KeepAlive(dst)
	return q.device.do(func() error {
		return cmp.Or(q.stream.Copy(uintptr(unsafe.Pointer(&dst[0])), src.Address(), uintptr(len(dst))), q.stream.Synchronize())
	})
}

func (q *cudaQueue) Record(timed bool) (gpu.NativeEvent, error) {
	q.recording.Lock()
	defer q.recording.Unlock()
	q.recorded++
	e := &cudaEvent{queue: q, number: q.recorded, timed: timed}
	return e, q.do(func() (err error) {
		if e.handle, err = q.device.spare.take(timed); err != nil {
			return err
		}
		if err = q.stream.Record(e.handle); err != nil {
			_ = e.handle.Destroy() // the first error says more
		}
		return err
	})
}

func (q *cudaQueue) WaitFor(event gpu.NativeEvent) error {
	return q.device.do(func() error { return q.stream.WaitFor(event.(*cudaEvent).handle) })
}

func (q *cudaQueue) Idle() bool {
	var busy bool
	err := q.work(func() (err error) { busy, err = q.stream.Busy(); return err })
	return err == nil && !busy
}

func (q *cudaQueue) CloseWaits() bool { return !q.borrowed || q.worked.Load() }

func (q *cudaQueue) Drain() error { return q.device.do(q.stream.Synchronize) }

func (q *cudaQueue) Close() error {
	switch {
	case !q.borrowed:
		return cmp.Or(q.Drain(), q.device.do(q.stream.Destroy))
	case q.worked.Load():
		return q.Drain()
	}
	return nil
}
