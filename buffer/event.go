package buffer

import (
	"context"
	"sync/atomic"
	"time"
)

// An Event is the outcome of an operation. It needs no closing, and outlives
// its queue and context.
type Event struct {
	queue  *Queue // nil in the event of Buffer.Freed
	ticket uint64
	done   chan struct{}
	over   atomic.Bool // done, for a cheaper look

	// Final once done. The times count from epoch.
	err                              error
	fault                            *fault
	queued, started, ended, onDevice time.Duration
}

// Timing tells when an operation ran, by the host's clock.
// While a queue has a backlog to submit, it looks for ended operations only after every 64, or after a millisecond.
type Timing struct {
	Queued  time.Time
	Started time.Time // its wait list was done, so it began to migrate or went to the device
	Ended   time.Time // it was seen to be over, or to have failed
	// Device is how long a fill, copy or kernel took by the device's clock,
	// without migration. It is zero unless the queue is Timed.
	Device time.Duration
}

var (
	epoch      = time.Now()
	errNoEvent = invalid("an event that no operation gave")
)

// now reads only the monotonic clock, at half the cost of time.Now.
func now() time.Duration { return time.Since(epoch) }

func (e *Event) made() bool { return e != nil && e.done != nil }

// Done reports, without waiting, whether the operation is over, and its error.
func (e *Event) Done() (done bool, err error) {
	if !e.made() {
		return false, errNoEvent
	}
	if !e.over.Load() {
		return false, nil
	}
	if e.fault != nil {
		e.fault.reportedAt.CompareAndSwap(0, e.queue.context.tickets.Load()+1)
	}
	return true, e.err
}

// Wait waits for the operation and returns its error. If ctx ends first, the
// operation goes on.
func (e *Event) Wait(ctx context.Context) error {
	if e.made() {
		select {
		case <-e.done:
		case <-ctx.Done():
		}
	}
	if done, err := e.Done(); done || err != nil {
		return err
	}
	return context.Cause(ctx)
}

// Timing is zero until the operation is over.
func (e *Event) Timing() Timing {
	if !e.made() || e.queue == nil || !e.over.Load() {
		return Timing{}
	}
	return Timing{epoch.Add(e.queued), epoch.Add(e.started), epoch.Add(e.ended), e.onDevice}
}

func (e *Event) finish(err error) {
	e.err, e.ended = err, now()
	e.over.Store(true)
	close(e.done)
}

// A fault is a failure, shared by the operations that fail because of it. Until
// a call has returned it, it also fails whatever reads the bytes that they should
// have written: the caller would take the old ones for new.
type fault struct {
	cause      error
	reportedAt atomic.Uint64 // the first ticket given out since, or zero
}

func (f *fault) hiddenFrom(ticket uint64) bool {
	if f == nil {
		return false
	}
	at := f.reportedAt.Load()
	return at == 0 || at > ticket
}

// asSeenBy returns the fault of an operation that fails because of f. If f had
// been reported before it was queued, that said nothing of this operation.
func (f *fault) asSeenBy(ticket uint64) *fault {
	if f == nil || f.hiddenFrom(ticket) {
		return f
	}
	return &fault{cause: f.cause}
}
