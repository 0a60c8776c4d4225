package buffer

import (
	"context"
	"fmt"
	"sort"

	"github.com/telpher-io/telpher/device"
)

// A group is operations on the device that end with one event.
type group struct {
	operations []*operation
	start, end *device.Event
	err        error
	passed     bool // its event, or a later one, is known to have succeeded
}

func (w *worker) flush() {
	if len(w.open.operations) > 0 {
		w.inFlight.Add(1)
		w.groups <- w.seal()
	}
}

// settle returns once every operation before the present one has ended.
func (w *worker) settle() {
	w.rest()
	w.inFlight.Wait()
}

func (w *worker) seal() group {
	g := w.open
	w.open = group{}
	if g.start != nil {
		g.end, g.err = w.native.RecordTimed()
	} else {
		g.end, g.err = w.native.Record()
	}
	if g.err != nil {
		_ = w.native.Sync(context.Background()) // only to be sure that the work is over
	}
	return g
}

// follow takes a streak's groups together. Being woken for each, and asking the
// driver about each, would cost the feeder more than the launches do.
func (w *worker) follow() {
	for g := range w.groups {
		w.linger()
		groups := append(make([]group, 0, 1+len(w.groups)), g)
		for len(groups) < cap(groups) {
			groups = append(groups, <-w.groups)
		}
		passed := sort.Search(len(groups)-1, func(i int) bool {
			done, err := groups[i].end.Done()
			return !done || err != nil
		})
		for i, g := range groups {
			g.passed = i < passed
			w.endGroup(g)
		}
	}
}

func (w *worker) endGroup(g group) {
	defer w.inFlight.Done()
	first := g.operations[0]
	result := w.finishGroup(g, first)
	w.queue.end(first, result)
	for _, op := range g.operations[1:] {
		if result.fault != nil {
			result = blocked(op, result.fault)
		}
		w.queue.end(op, result)
	}
}

// finishGroup waits for a group's work, and returns its first operation's outcome.
func (w *worker) finishGroup(g group, first *operation) outcome {
	defer g.start.Close()
	defer g.end.Close()
	if g.err == nil && !g.passed {
		g.err = g.end.Wait(context.Background())
	}
	if f := w.broken.Load(); f != nil {
		if w.queue.context.members[w.queue.member].can.SkipsAfterFailure {
			first.markUnchanged()
			for _, op := range g.operations {
				op.markUnchanged()
			}
		}
		return blocked(first, f)
	}
	if g.err != nil {
		result := failed(first, g.err)
		w.broken.Store(result.fault)
		return result
	}
	if g.start != nil {
		first.event.onDevice, _ = g.end.Since(g.start) // the work is good even if its time is unknown
	}
	return outcome{}
}

// An outcome is how an operation ended. The zero value is success.
type outcome struct {
	err       error
	fault     *fault
	applied   bool // its writes count despite the failure
	withdrawn bool // it is as if it had never been queued
}

func failed(op *operation, cause error) outcome {
	err := fmt.Errorf("%s: %w", op.name, cause)
	return outcome{err: err, fault: &fault{cause: err}}
}

func blocked(op *operation, f *fault) outcome {
	return outcome{err: fmt.Errorf("%s: %w: %w", op.name, ErrDependency, f.cause), fault: f}
}

// end records what op did to its buffers, and then lets its followers go.
func (q *Queue) end(op *operation, result outcome) {
	for _, u := range op.uses {
		switch s := u.buffer.store; {
		case u.mode&writes == 0 || result.withdrawn:
		case result.fault == nil || result.applied:
			s.wrote(u.changing, u.area)
		default:
			s.failedToWrite(u.changing, u.area, result.fault)
		}
	}
	if op.unmaps != nil {
		op.unmaps.dropInBackground()
	}
	q.context.mu.Lock()
	for _, u := range op.uses {
		u.buffer.store.leave(q)
	}
	if result.fault != nil && q.failed == nil {
		q.failed = op.event
	}
	op.event.fault = result.fault
	op.event.finish(result.err)
	q.context.mu.Unlock()
	<-q.room
}
