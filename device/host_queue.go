package device

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"sync/atomic"
	"time"
)

const hostQueueDepth = 4096

// A hostQueue is one goroutine. As on a GPU, its first failure is final: later
// work is skipped, and later events carry the error.
type hostQueue struct {
	work    chan func()
	stopped chan struct{}
	failure error        // belongs to the goroutine
	pending atomic.Int64 // work other than events that is not over
}

func newHostQueue() *hostQueue {
	q := &hostQueue{work: make(chan func(), hostQueueDepth), stopped: make(chan struct{})}
	go func() {
		defer close(q.stopped)
		for run := range q.work {
			run()
		}
	}()
	return q
}

// inUse keeps allocations from being unmapped under the work that touches them.
type inUse []*allocation

func keep(lists ...[]Memory) (inUse, error) {
	var kept inUse
	for _, list := range lists {
		for i, m := range list {
			if i > 0 && m.of == list[i-1].of {
				continue
			}
			if err := m.of.life.enter("memory"); err != nil {
				kept.release()
				return nil, err
			}
			kept = append(kept, m.of)
		}
	}
	return kept, nil
}

func (kept inUse) release() {
	for _, a := range kept {
		a.life.leave()
	}
}

func (q *hostQueue) enqueue(run func() error, touched ...[]Memory) error {
	kept, err := keep(touched...)
	if err != nil {
		return err
	}
	q.pending.Add(1)
	q.work <- func() {
		defer q.pending.Add(-1)
		defer kept.release()
		if q.failure == nil {
			q.failure = run()
		}
	}
	return nil
}

func (q *hostQueue) copy(dst, src []Memory) error {
	spans := make([]hostSpan, len(dst))
	for i := range dst {
		spans[i] = hostSpan{dst[i].Bytes(), src[i].Bytes()}
	}
	return q.enqueue(func() error { return copySpans(spans) }, dst, src)
}

func (q *hostQueue) fill(dst Memory, pattern []byte) error {
	pattern = bytes.Clone(pattern)
	return q.enqueue(func() error { return fillBytes(dst.Bytes(), pattern) }, []Memory{dst})
}

func (q *hostQueue) launch(kernel nativeKernel, grid Grid, args []any) error {
	args = slices.Clone(args)
	var touched []Memory
	for _, arg := range args {
		if m, ok := arg.(Memory); ok {
			touched = append(touched, m)
		}
	}
	run := kernel.(HostKernel)
	return q.enqueue(func() error {
		return inParallel(grid.Blocks, func(block int) error { return run(block, grid, args) })
	}, touched)
}

func (q *hostQueue) write(dst Memory, src []byte) error {
	return copyNow(dst, hostSpan{dst.Bytes(), src})
}

func (q *hostQueue) read(dst []byte, src Memory) error {
	return copyNow(src, hostSpan{dst, src.Bytes()})
}

func copyNow(touched Memory, span hostSpan) error {
	kept, err := keep([]Memory{touched})
	if err != nil {
		return err
	}
	defer kept.release()
	return copySpans([]hostSpan{span})
}

// mark returns nil if the queue is full until cancel closes.
func (q *hostQueue) mark(cancel <-chan struct{}) *hostEvent {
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

func (q *hostQueue) record(bool) (nativeEvent, error) { return q.mark(nil), nil }

func (q *hostQueue) recordUnless(cancel <-chan struct{}) (nativeEvent, error) {
	if e := q.mark(cancel); e != nil {
		return e, nil
	}
	return nil, errStillFull
}

func (q *hostQueue) waitFor(event nativeEvent) error {
	q.pending.Add(1)
	q.work <- func() {
		defer q.pending.Add(-1)
		q.failure = cmp.Or(q.failure, event.(*hostEvent).wait())
	}
	return nil
}

func (q *hostQueue) idle() bool { return q.pending.Load() == 0 }

func (q *hostQueue) closeWaits() bool { return true }

func (q *hostQueue) drain() error { return q.mark(nil).wait() }

func (q *hostQueue) close() error {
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

func (e *hostEvent) query() (bool, error) {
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

func (e *hostEvent) watch() <-chan struct{} { return e.finished }

func (e *hostEvent) since(start nativeEvent) (time.Duration, error) {
	return e.at.Sub(start.(*hostEvent).at), nil
}

func (e *hostEvent) close() error { return nil }
