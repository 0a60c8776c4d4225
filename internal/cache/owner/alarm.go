package owner

import (
	"math"
	"time"

	"github.com/telpher-io/telpher/internal/cache/sched"
)

const (
	never = math.MaxInt64
	// An alarm looks at least this often, since the wall clock may be set, and no more often than this.
	longestSleep, shortestSleep = time.Minute, 50 * time.Millisecond
)

// An alarm makes a transition at the earliest of some Unix times, in seconds.
type alarm struct {
	owner *Owner
	timer sched.Timer
	// due is never if there is none. ring has to see to the next.
	due int64
}

func newAlarm(o *Owner, ring func(now int64)) alarm {
	return alarm{owner: o, due: never, timer: o.after(math.MaxInt64, func() {
		if o.life.Err() == nil {
			ring(o.scheduler.Now().Unix())
		}
	})}
}

// noLaterThan adds a time.
func (a *alarm) noLaterThan(due int64) {
	if due < a.due {
		a.reset(due)
	}
}

func (a *alarm) reset(due int64) {
	if a.due = due; due != never && a.owner.life.Err() == nil {
		a.timer.Reset(min(max(time.Unix(due, 0).Sub(a.owner.scheduler.Now()), shortestSleep), longestSleep))
	}
}

// unixAfter returns the first whole second that is at least so far from now.
func (o *Owner) unixAfter(delay time.Duration) int64 {
	return o.scheduler.Now().Add(delay + time.Second - 1).Unix()
}
