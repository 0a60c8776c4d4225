package owner

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"
)

// A watchdog gives up on an operation that makes no progress. A system call cannot
// be interrupted, so the operation keeps its memory until it returns, within a budget.
type watchdog struct {
	owner *Owner
	lane  *lane
	bytes int64
	// ctx ends when the operation is given up, or its directory's term ends.
	ctx             context.Context
	cancel          context.CancelCauseFunc
	timer           *time.Timer
	finished, stuck bool
}

// watch is watchLane for a directory, whose health it judges too.
func (o *Owner) watch(term context.Context, d *dir, bytes int64, giveUp func(cause error)) *watchdog {
	return o.watchLane(term, &d.lane, bytes, func(cause error) {
		giveUp(cause)
		o.judge(term, d, cause)
	})
}

// watchLane needs no mutex. The clock starts with the first progress, so that waiting
// for a thread is not held against an operation. giveUp is called with the mutex held.
func (o *Owner) watchLane(term context.Context, in *lane, bytes int64, giveUp func(cause error)) *watchdog {
	w := &watchdog{owner: o, lane: in, bytes: bytes}
	w.ctx, w.cancel = context.WithCancelCause(term)
	w.timer = time.AfterFunc(math.MaxInt64, func() {
		o.mu.Lock()
		defer o.unlock()
		if w.finished || w.stuck {
			return
		}
		w.stuck = true
		in.stuck++
		in.stuckBytes += bytes
		cause := fmt.Errorf("%s: %w", in.name, o.stuckError())
		w.cancel(cause)
		giveUp(cause)
	})
	return w
}

func (o *Owner) stuckError() error {
	return fmt.Errorf("no answer for %v: %w", o.config.Stall, context.DeadlineExceeded)
}

// progress restarts the clock. It needs no mutex.
func (w *watchdog) progress() { w.timer.Reset(w.owner.config.Stall) }

// finish reports whether the operation returned before it was given up.
func (w *watchdog) finish() bool {
	w.finished = true
	w.timer.Stop()
	w.cancel(nil)
	if w.stuck {
		w.lane.stuck--
		w.lane.stuckBytes -= w.bytes
	}
	return !w.stuck
}

func (o *Owner) anyStuck() bool {
	return slices.ContainsFunc(o.lanes(), func(l *lane) bool { return l.stuck > 0 })
}
