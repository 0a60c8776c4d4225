package buffer

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/telpher-io/telpher/device"
)

// A worker runs a queue, so that all waiting is its own and not a caller's. One
// goroutine waits for other queues, migrates and keeps the device fed. Another
// follows the device's progress. Operations end in order.
type worker struct {
	queue  *Queue
	native *device.Queue
	mover  *mover
	timed  bool

	open     group // submitted, but without a device event yet
	groups   chan group
	inFlight sync.WaitGroup        // the groups
	broken   atomic.Pointer[fault] // the device's first failure, which is final
	barred   *fault                // of the last barrier that failed
	running  sync.WaitGroup

	// A streak is operations that are submitted back to back.
	streak    int
	detach    func()        // nil unless one is under way
	streaking atomic.Bool   // the same, for the follower
	rested    chan struct{} // has a token once one has ended
}

func startWorker(q *Queue, native *device.Queue, timed bool) *worker {
	w := &worker{
		queue: q, native: native, mover: newMover(q.context), timed: timed,
		groups: make(chan group, 1024), rested: make(chan struct{}, 1),
	}
	w.running.Go(w.feed)
	w.running.Go(w.follow)
	return w
}

func (w *worker) stop() error {
	w.running.Wait()
	err := errors.Join(w.mover.close(), w.native.Close())
	if w.broken.Load() != nil {
		return nil // the driver repeats what the events have reported
	}
	return err
}

func (w *worker) feed() {
	defer close(w.groups)
	for op := range w.queue.waiting {
		w.execute(op)
		if w.streak++; len(w.queue.waiting) == 0 || w.streak >= maxStreak {
			w.rest()
		}
	}
}

func (w *worker) execute(op *operation) {
	w.await(op.needs)
	w.await(op.follows)
	// Validity lags behind the work in flight, so it is trusted only when it asks
	// for nothing to be done.
	ready := w.locate(op)
	if !ready || op.perform != nil {
		w.settle()
	}
	op.event.started = now()
	blocker := w.blocker(op, ready)
	if blocker != nil && op.unmaps == nil {
		w.settle()
		if w.take(op) {
			w.queue.end(op, blocked(op, blocker))
		}
		return
	}
	var err error
	if !ready {
		err = w.prepare(op)
	}
	if !w.take(op) {
		return
	}
	if err == nil {
		err = w.start(op)
	}
	if err == nil && op.perform == nil && !op.mirrored() {
		if op.lengthy || w.timed {
			w.flush()
		}
		return
	}
	w.conclude(op, err, blocker)
}

// take keeps the caller from withdrawing op, or ends it if the caller has.
func (w *worker) take(op *operation) bool {
	ours := !op.borrows || op.taken.CompareAndSwap(false, true)
	if !ours {
		w.queue.end(op, outcome{withdrawn: true})
	}
	return ours
}

func (w *worker) await(events []*Event) {
	for _, e := range events {
		if e.queue != w.queue && !e.over.Load() {
			w.rest() // the other queue may be waiting for these
			<-e.done
		}
	}
}

// locate picks the replicas, and reports whether all can be used as they are.
func (w *worker) locate(op *operation) (ready bool) {
	if op.unmaps != nil {
		w.settle()
		op.unmaps.dropUseless(op)
	}
	ready = true
	for i := range op.uses {
		u := &op.uses[i]
		s := u.buffer.store
		if op.hostSide && s.resident {
			u.replica = s.host()
		} else if !op.hostSide || u.mode&(reads|writes) != 0 {
			u.replica = &s.replicas[w.queue.member]
		}
		ready = ready && (u.replica == nil || s.ready(u.replica, u.area, u.mode&reads != 0))
	}
	return ready
}

// blocker returns the failure that keeps op from running. One of this queue's
// that is still in flight will break the queue, and so fail op later.
func (w *worker) blocker(op *operation, ready bool) *fault {
	if f := w.broken.Load(); f != nil {
		return f.asSeenBy(op.event.ticket)
	}
	f := w.barred
	if !f.hiddenFrom(op.event.ticket) {
		f = nil
	}
	for _, e := range op.needs {
		if f == nil && e.over.Load() {
			f = e.fault
		}
	}
	for _, u := range op.uses {
		if f == nil && !ready && u.mode&reads != 0 {
			f = u.buffer.store.hiddenFault(u.area, op.event.ticket)
		}
	}
	if op.barrier && f != nil {
		w.barred = f
	}
	return f
}

func (w *worker) prepare(op *operation) error {
	for _, u := range op.uses {
		s := u.buffer.store
		if u.replica == nil {
			continue
		}
		if u.replica != s.host() {
			if err := s.allocate(w.queue.member); err != nil {
				return err
			}
		}
		if u.mode&reads == 0 {
			continue
		}
		if err := s.refresh(w.mover, s.holder(u.replica), u.area); err != nil {
			return err
		}
		if u.replica.mirror {
			if err := w.mover.migrate(u.replica.place, s.host().place, pairUp(u.area, u.area)); err != nil {
				return err
			}
		}
	}
	return nil
}

// start does op's work, or leaves it in the open group.
func (w *worker) start(op *operation) (err error) {
	if op.lengthy || w.timed {
		w.flush() // or the events of earlier operations would wait for this one
	}
	if w.timed && op.submit != nil {
		if w.open.start, err = w.native.RecordTimed(); err != nil {
			return err
		}
	}
	op.markChanging(false)
	switch {
	case op.perform != nil:
		return op.perform(w.mover, op.uses)
	case op.submit != nil:
		w.hurry()
		err = op.submit(w.native, op.uses)
	}
	if err == nil && !op.mirrored() {
		w.open.operations = append(w.open.operations, op)
	} else if err != nil && op.kernel {
		op.markUnchanged() // a launch that is refused has not begun
	}
	return err
}

// conclude ends an operation that is not in a group: it failed to start, was
// performed on the spot, or has mirrors to write back.
func (w *worker) conclude(op *operation, err error, blocker *fault) {
	result := outcome{}
	if op.submit != nil {
		w.settle()
		if result = w.finishGroup(w.seal(), op); result.fault != nil {
			w.queue.end(op, result)
			return
		}
	}
	if err == nil {
		err = w.writeBack(op)
	}
	if err != nil {
		result = failed(op, err)
	} else if blocker != nil {
		result = blocked(op, blocker)
		result.applied = true // an unmap never drops the caller's changes
	}
	w.queue.end(op, result)
}

func (w *worker) writeBack(op *operation) error {
	op.markChanging(true)
	for _, u := range op.uses {
		if u.mode&writes != 0 && u.replica.mirror {
			if err := w.mover.migrate(u.changing.place, u.replica.place, pairUp(u.area, u.area)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (op *operation) mirrored() bool {
	for _, u := range op.uses {
		if u.replica != nil && u.replica.mirror {
			return true
		}
	}
	return false
}

// markChanging notes the replicas that a failure from now on would damage.
func (op *operation) markChanging(mirrored bool) {
	for i := range op.uses {
		if u := &op.uses[i]; u.mode&writes != 0 && u.replica.mirror == mirrored {
			u.changing = u.buffer.store.holder(u.replica)
		}
	}
}

func (op *operation) markUnchanged() {
	for i := range op.uses {
		op.uses[i].changing = nil
	}
}
