package buffer

import (
	"time"

	"github.com/telpher-io/telpher/internal/gpu"
)

// maxStreak is how many operations go to the device before they are looked after.
// The short ones among them share device events.
const maxStreak = 64

// maxLinger bounds the wait for a streak's end, since the device may have no room.
const maxLinger = time.Millisecond

// hurry begins a streak, if more operations are waiting.
func (w *worker) hurry() {
	if w.detach == nil && len(w.queue.waiting) > 0 {
		w.detach = (*gpu.Queue)(w.native).Attach()
		w.streaking.Store(true)
	}
}

// rest leaves all that was submitted to the follower. It comes before each wait.
func (w *worker) rest() {
	w.flush()
	if w.streak = 0; w.detach == nil {
		return
	}
	w.detach()
	w.detach = nil
	w.streaking.Store(false)
	select {
	case w.rested <- struct{}{}:
	default:
	}
}

// linger holds the follower back until the streak is over.
func (w *worker) linger() {
	if w.streaking.Load() && len(w.groups) < maxStreak {
		select {
		case <-w.rested:
		case <-time.After(maxLinger):
		}
	}
}
