package partmover

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/device"
)

// A flight is a batch's work on the device: a span of copies and one of kernels, in either order.
// A store may have to repack before it copies.
type flight struct {
	timing               bool
	dma, kernels, repack span
	// last is done once all that has been queued is. It is nil if nothing can run.
	last *device.Event
	err  error
	// over is set before the events are closed.
	over atomic.Bool
}

// A span is the events around some work. start is recorded only for timing.
type span struct{ start, end *device.Event }

// run queues a whole span on one queue.
func (f *flight) run(s *span, q *device.Queue, work func() error) {
	f.begin(s, q)
	if f.err == nil {
		f.err = work()
	}
	f.end(s, q)
}

// begin starts a span after the flight's earlier ones. Like end, it does nothing once something has failed.
func (f *flight) begin(s *span, q *device.Queue) {
	if f.err == nil && f.last != nil {
		f.err = q.WaitFor(f.last)
	}
	if f.err == nil && f.timing {
		s.start, f.err = q.RecordTimed()
	}
}

func (f *flight) end(s *span, q *device.Queue) {
	record := q.Record
	if f.timing {
		record = q.RecordTimed
	}
	if f.err == nil {
		s.end, f.err = record()
		f.last = s.end
	}
}

// wait returns the error of the work that has been queued. Some may still run after a failure.
func (f *flight) wait() error {
	if f.err == nil && f.last != nil {
		return f.last.Wait(context.Background())
	}
	return f.err
}

// holdBack makes later work on a queue wait for a flight that has been issued, if there is one. Any goroutine may call it.
func (f *flight) holdBack(q *device.Queue) error {
	if f == nil || f.last == nil || f.over.Load() {
		return nil
	}
	if err := q.WaitFor(f.last); !errors.Is(err, device.ErrClosed) || !f.over.Load() {
		return err
	}
	return nil
}

// land releases the events of a flight that is over, and returns its times if they are known.
func (f *flight) land() (dma, kernels time.Duration) {
	f.over.Store(true)
	return f.dma.close(), f.kernels.close() + f.repack.close()
}

func (s *span) close() (elapsed time.Duration) {
	if s.start != nil {
		elapsed, _ = s.end.Since(s.start)
	}
	_, _ = s.start.Close(), s.end.Close()
	return elapsed
}
