package device

import (
	"context"
	"time"

	"github.com/telpher-io/telpher/internal/gpu"
)

// An Event marks a point in a queue. It outlives the queue, and must be closed.
type Event gpu.Event

func (e *Event) inner() *gpu.Event { return (*gpu.Event)(e) }

// Record returns an event that is done once the work queued so far is.
func (q *Queue) Record() (*Event, error) {
	e, err := q.inner().Record()
	return (*Event)(e), err
}

// RecordTimed is Record for an event that [Event.Since] can measure. It costs
// a GPU a little more.
func (q *Queue) RecordTimed() (*Event, error) {
	e, err := q.inner().RecordTimed()
	return (*Event)(e), err
}

// WaitFor holds later work back until the event, of any device of the same
// driver, is done. The event may be closed as soon as WaitFor returns.
func (q *Queue) WaitFor(event *Event) error { return q.inner().WaitFor(event.inner()) }

// Done reports, without waiting, whether the work before the event is over,
// and its error if it failed.
func (e *Event) Done() (done bool, err error) { return e.inner().Done() }

// Wait waits until the event is done or closed, or ctx ends. A waiting
// goroutine holds no thread.
func (e *Event) Wait(ctx context.Context) error { return e.inner().Wait(ctx) }

// Since returns the device's time from start to e. Both must come from
// [Queue.RecordTimed] on one device, and be done.
func (e *Event) Since(start *Event) (elapsed time.Duration, err error) {
	return e.inner().Since(start.inner())
}

// Close releases the event without waiting for it. Waiters get [ErrClosed].
func (e *Event) Close() error { return e.inner().Close() }
