package owner

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"
)

// Stuck operations may take an eighth of the arena, and number this many on one directory.
const maxStuck = 4

// A watchdog gives up on an operation that makes no progress. A system call cannot
// be interrupted, so the operation keeps its memory until it returns, within a budget.
type watchdog struct {
	owner *Owner
	dir   *dir
	bytes int64
	// ctx ends when the operation is given up, or its directory's term ends.
	ctx             context.Context
	cancel          context.CancelCauseFunc
	timer           *time.Timer
	finished, stuck bool
}

// watch needs no mutex. The clock starts with the first progress, so that waiting
// for a thread is not held against an operation. giveUp is called with the mutex held.
func (o *Owner) watch(term context.Context, d *dir, bytes int64, giveUp func(cause error)) *watchdog {
	w := &watchdog{owner: o, dir: d, bytes: bytes}
	w.ctx, w.cancel = context.WithCancelCause(term)
	w.timer = time.AfterFunc(math.MaxInt64, func() {
		o.mu.Lock()
		defer o.unlock()
		if w.finished || w.stuck {
			return
		}
		w.stuck = true
		d.stuck++
		d.stuckBytes += bytes
		cause := fmt.Errorf("directory %s: %w", d.Dir(), o.stuckError())
		w.cancel(cause)
		giveUp(cause)
		o.judge(term, d, cause)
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
		w.dir.stuck--
		w.dir.stuckBytes -= w.bytes
	}
	return !w.stuck
}

// clogged reports whether stuck operations have used up a directory's budget for them.
func (o *Owner) clogged(d *dir) bool {
	return d.stuck >= maxStuck || d.stuckBytes > o.config.RAMBytes/8/int64(len(o.dirs))
}

func (o *Owner) anyStuck() bool {
	return slices.ContainsFunc(o.dirs, func(d *dir) bool { return d.stuck > 0 })
}
