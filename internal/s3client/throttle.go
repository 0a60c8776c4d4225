package s3client

import (
	"container/list"
	"context"
	"sync"
	"time"
)

const (
	firstWindow, maxWindow = 64, 256
	// pauseTime is how long no request is sent once even a single one is too many.
	pauseTime = 100 * time.Millisecond
	// maxPauses in a row, without an answer between them, are an outage.
	maxPauses = 100
	// strainTime is how long after a refusal the window grows slowly.
	strainTime = 2 * time.Second
)

// A throttle bounds requests by a window, which each refusal halves and each answer widens.
type throttle struct {
	mu      sync.Mutex
	window  float64
	running int
	// waiting has a channel for each request, which is told whether it may go.
	waiting            list.List
	refused, pauseEnds time.Time
	pauses             int
}

type outcome int

const (
	answered outcome = iota
	refused
	abandoned
)

// enter waits for room, which the caller has to leave. During a pause it returns ErrThrottled at once.
func (t *throttle) enter(ctx context.Context) error {
	verdict := make(chan error, 1)
	t.mu.Lock()
	place := t.waiting.PushBack(verdict)
	t.admit()
	t.mu.Unlock()
	select {
	case err := <-verdict:
		return err
	case <-ctx.Done():
	}
	t.mu.Lock()
	t.waiting.Remove(place)
	t.mu.Unlock()
	if len(verdict) > 0 && <-verdict == nil {
		t.leave(abandoned)
	}
	return ctx.Err()
}

func (t *throttle) admit() {
	paused := time.Now().Before(t.pauseEnds)
	for t.waiting.Len() > 0 && (paused || t.running < int(t.window)) {
		if verdict := t.waiting.Remove(t.waiting.Front()).(chan error); paused {
			verdict <- ErrThrottled
		} else {
			t.running++
			verdict <- nil
		}
	}
}

func (t *throttle) leave(how outcome) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.running--
	switch now := time.Now(); how {
	case answered:
		step := 1.0
		if now.Sub(t.refused) < strainTime {
			step = 1.0 / 8
		}
		t.window, t.pauses = min(t.window+step, maxWindow), 0
	case refused:
		if t.window < 2 && !now.Before(t.pauseEnds) {
			t.pauseEnds, t.pauses = now.Add(pauseTime), t.pauses+1
		}
		t.window, t.refused = max(t.window/2, 1), now
	case abandoned:
	}
	t.admit()
}

// strained reports whether the server has lately asked for fewer requests, and has not refused all for long.
func (t *throttle) strained() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return time.Since(t.refused) < strainTime && t.pauses < maxPauses
}
