package host

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/internal/gpu"
)

const hostQueueDepth = 4096

// A Queue is one goroutine. As on a GPU, its first failure is final: later
// work is skipped, and later events carry the error.
type Queue struct {
	work    chan func()
	stopped chan struct{}
	failure error        // belongs to the goroutine
	pending atomic.Int64 // work other than events that is not over
}

var _ gpu.PatientQueue = (*Queue)(nil)

// NewQueue starts a queue.
func NewQueue() *Queue {
	q := &Queue{work: make(chan func(), hostQueueDepth), stopped: make(chan struct{})}
	go func() {
		defer close(q.stopped)
		for run := range q.work {
			run()
		}
	}()
	return q
}

// Enqueue queues run, and keeps the memory that it touches allocated until it is over.
func (q *Queue) Enqueue(run func() error, touched ...[]gpu.Memory) error {
	kept, err := gpu.Keep(touched...)
	if err != nil {
		return err
	}
	q.pending.Add(1)
	q.work <- func() {
		defer q.pending.Add(-1)
		defer kept.Release()
		if q.failure == nil {
			q.failure = run()
		}
	}
	return nil
}

// Copy queues copies, which share the cores.
func (q *Queue) Copy(dst, src []gpu.Memory) error {
	spans := make([]Span, len(dst))
	for i := range dst {
		spans[i] = Span{dst[i].Bytes(), src[i].Bytes()}
	}
	return q.Enqueue(func() error { return CopySpans(spans) }, dst, src)
}

// Fill queues a fill.
func (q *Queue) Fill(dst gpu.Memory, pattern []byte) error {
	pattern = bytes.Clone(pattern)
	return q.Enqueue(func() error { return fillBytes(dst.Bytes(), pattern) }, []gpu.Memory{dst})
}

// Launch queues a Go kernel.
func (q *Queue) Launch(kernel gpu.NativeKernel, grid gpu.Grid, args []any) error {
	args = slices.Clone(args)
	var touched []gpu.Memory
	for _, arg := range args {
		if m, ok := gpu.MemoryIn(arg); ok {
			touched = append(touched, m)
		}
	}
	run := kernel.(gpu.HostKernel)
	return q.Enqueue(func() error {
		return inParallel(grid.Blocks, func(block int) error { return run(block, grid, args) })
	}, touched)
}

// Write copies at once.
func (q *Queue) Write(dst gpu.Memory, src []byte) error {
	return copyNow(dst, Span{dst.Bytes(), src})
}

// Read copies at once.
func (q *Queue) Read(dst []byte, src gpu.Memory) error {
	return copyNow(src, Span{dst, src.Bytes()})
}

func copyNow(touched gpu.Memory, span Span) error {
	kept, err := gpu.Keep([]gpu.Memory{touched})
	if err != nil {
		return err
	}
	defer kept.Release()
	return CopySpans([]Span{span})
}

// mark returns nil if the queue is full until cancel closes.
func (q *Queue) mark(cancel <-chan struct{}) *hostEvent {
	e := &hostEvent{finished: make(chan struct{})}
	finish := func() {
		e.at, e.failure = time.Now(), q.failure
		close(e.finished)
	}
	select {
	case q.work <- finish:
		return e
	default:
	}
	select {
	case q.work <- finish:
		return e
	case <-cancel:
		return nil
	}
}

// Record returns an event, which is always timed.
func (q *Queue) Record(bool) (gpu.NativeEvent, error) { return q.mark(nil), nil }

// RecordUnless is Record, but gives up on a full queue once cancel closes.
func (q *Queue) RecordUnless(cancel <-chan struct{}) (gpu.NativeEvent, error) {
	if e := q.mark(cancel); e != nil {
		return e, nil
	}
	return nil, gpu.ErrStillFull
}

// WaitFor holds the goroutine until the event is done.
func (q *Queue) WaitFor(event gpu.NativeEvent) error {
	q.pending.Add(1)
	q.work <- func() {
		defer q.pending.Add(-1)
		q.failure = cmp.Or(q.failure, event.(*hostEvent).wait())
	}
	return nil
}

// Idle reports whether only events are queued.
func (q *Queue) Idle() bool { return q.pending.Load() == 0 }

// CloseWaits is always true.
func (q *Queue) CloseWaits() bool { return true }

// Drain waits for the work queued so far.
func (q *Queue) Drain() error { return q.mark(nil).wait() }

// Close waits for the goroutine to end.
func (q *Queue) Close() error {
	close(q.work)
	<-q.stopped
	return nil
}

type hostEvent struct {
	finished chan struct{}
	at       time.Time
	failure  error
}

func (e *hostEvent) wait() error {
	<-e.finished
	return e.failure
}

func (e *hostEvent) Query() (bool, error) {
	select {
	case <-e.finished:
		if e.failure != nil {
			return true, fmt.Errorf("queued work failed: %w", e.failure)
		}
		return true, nil
	default:
		return false, nil
	}
}

func (e *hostEvent) Watch() <-chan struct{} { return e.finished }

func (e *hostEvent) Since(start gpu.NativeEvent) (time.Duration, error) {
	return e.at.Sub(start.(*hostEvent).at), nil
}

func (e *hostEvent) Close() error { return nil }
