package device

import (
	"context"
	"sync"
	"time"
)

// An Event marks a point in a queue. It outlives the queue, and must be closed.
type Event struct {
	device *Device
	native nativeEvent
	timed  bool
	life   lifetime

	awaited sync.Once
	closed  chan struct{} // made by the first waiter, since most events have none
}

// Record returns an event that is done once the work queued so far is.
func (q *Queue) Record() (*Event, error) { return q.record(context.Background(), false) }

// RecordTimed is Record for an event that [Event.Since] can measure. It costs
// a GPU a little more.
func (q *Queue) RecordTimed() (*Event, error) { return q.record(context.Background(), true) }

// recordNative gives up with ctx where the driver lets it.
func (q *Queue) recordNative(ctx context.Context, timed bool) (nativeEvent, error) {
	if native, ok := q.native.(patientQueue); ok {
		return native.recordUnless(ctx.Done())
	}
	return q.native.record(timed)
}

func (q *Queue) record(ctx context.Context, timed bool) (event *Event, err error) {
	err = q.do(func() error {
		native, err := q.recordNative(ctx, timed)
		if err == nil {
			event = &Event{device: q.device, native: native, timed: timed}
			q.device.events.add(event)
		}
		return err
	})
	return event, err
}

// WaitFor holds later work back until the event, of any device of the same
// driver, is done. The event may be closed as soon as WaitFor returns.
func (q *Queue) WaitFor(event *Event) error {
	return q.do(func() error {
		return event.do(func() error {
			if !q.device.sameDriver(event.device) {
				return invalid("an event of %s on a queue of %s", event.device.info.Name, q.device.info.Name)
			}
			return q.native.waitFor(event.native)
		})
	})
}

// Done reports, without waiting, whether the work before the event is over,
// and its error if it failed.
func (e *Event) Done() (done bool, err error) {
	err = e.do(func() (err error) {
		done, err = e.native.query()
		return err
	})
	return done, err
}

// Wait waits until the event is done or closed, or ctx ends. A waiting
// goroutine holds no thread.
func (e *Event) Wait(ctx context.Context) error {
	var finished <-chan struct{}
	if err := e.do(func() error {
		e.awaited.Do(func() { e.closed = make(chan struct{}) })
		finished = e.native.watch()
		return nil
	}); err != nil {
		return err
	}
	select {
	case <-finished:
	case <-e.closed:
	case <-ctx.Done():
	}
	if done, err := e.Done(); done || err != nil {
		return err
	}
	return context.Cause(ctx)
}

// Since returns the device's time from start to e. Both must come from
// [Queue.RecordTimed] on one device, and be done.
func (e *Event) Since(start *Event) (elapsed time.Duration, err error) {
	for _, event := range []*Event{start, e} {
		done, err := event.Done()
		if err != nil {
			return 0, err
		}
		if !done || !event.timed {
			return 0, invalid("time an event that is not done, or not from RecordTimed")
		}
	}
	if start.device != e.device {
		return 0, invalid("time from an event of %s to one of another device", start.device.info.Name)
	}
	err = e.do(func() error {
		return start.do(func() (err error) {
			elapsed, err = e.native.since(start.native)
			return err
		})
	})
	return elapsed, err
}

// Close releases the event without waiting for it. Waiters get [ErrClosed].
func (e *Event) Close() error {
	if e == nil || e.native == nil {
		return nil
	}
	return e.life.end(func() error {
		defer e.device.events.remove(e)
		if e.closed != nil {
			close(e.closed)
		}
		return e.native.close()
	})
}

func (e *Event) do(call func() error) error {
	if e == nil || e.native == nil {
		return invalid("an event that no queue recorded")
	}
	if err := e.life.enter("event"); err != nil {
		return err
	}
	defer e.life.leave()
	return call()
}
