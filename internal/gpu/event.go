package gpu

import (
	"context"
	"sync"
	"time"
)

// An Event marks a point in a queue. It outlives the queue, and must be closed.
type Event struct {
	device *Device
	native NativeEvent
	timed  bool
	life   lifetime

	awaited sync.Once
	closed  chan struct{} // made by the first waiter, since most events have none
}

// Record is device.Queue.Record.
func (q *Queue) Record() (*Event, error) { return q.record(context.Background(), false) }

// RecordTimed is device.Queue.RecordTimed.
func (q *Queue) RecordTimed() (*Event, error) { return q.record(context.Background(), true) }

// recordNative gives up with ctx where the driver lets it.
func (q *Queue) recordNative(ctx context.Context, timed bool) (NativeEvent, error) {
	if native, ok := q.native.(PatientQueue); ok {
		return native.RecordUnless(ctx.Done())
	}
	return q.native.Record(timed)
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

// WaitFor is device.Queue.WaitFor.
func (q *Queue) WaitFor(event *Event) error {
	return q.do(func() error {
		return event.do(func() error {
			if !q.device.sameDriver(event.device) {
				return Invalidf("an event of %s on a queue of %s", event.device.info.Name, q.device.info.Name)
			}
			return q.native.WaitFor(event.native)
		})
	})
}

// Done is device.Event.Done.
func (e *Event) Done() (done bool, err error) {
	err = e.do(func() (err error) {
		done, err = e.native.Query()
		return err
	})
	return done, err
}

// Wait is device.Event.Wait.
func (e *Event) Wait(ctx context.Context) error {
	var finished <-chan struct{}
	if err := e.do(func() error {
		e.awaited.Do(func() { e.closed = make(chan struct{}) })
		finished = e.native.Watch()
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

// Since is device.Event.Since.
func (e *Event) Since(start *Event) (elapsed time.Duration, err error) {
	for _, event := range []*Event{start, e} {
		done, err := event.Done()
		if err != nil {
			return 0, err
		}
		if !done || !event.timed {
			return 0, Invalidf("time an event that is not done, or not from RecordTimed")
		}
	}
	if start.device != e.device {
		return 0, Invalidf("time from an event of %s to one of another device", start.device.info.Name)
	}
	err = e.do(func() error {
		return start.do(func() (err error) {
			elapsed, err = e.native.Since(start.native)
			return err
		})
	})
	return elapsed, err
}

// Close is device.Event.Close.
func (e *Event) Close() error {
	if e == nil || e.native == nil {
		return nil
	}
	return e.life.end(func() error {
		defer e.device.events.remove(e)
		if e.closed != nil {
			close(e.closed)
		}
		return e.native.Close()
	})
}

func (e *Event) do(call func() error) error {
	if e == nil || e.native == nil {
		return Invalidf("an event that no queue recorded")
	}
	if err := e.life.enter("event"); err != nil {
		return err
	}
	defer e.life.leave()
	return call()
}
