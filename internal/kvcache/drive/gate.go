package drive

import (
	"context"
	"sync/atomic"
	"time"
)

const (
	// A read that takes slowRead gives its place to another, so that one stuck
	// file does not stop the rest. At most maxSlowReads threads are added that way.
	slowRead     = 500 * time.Millisecond
	maxSlowReads = 64
	// writerPause is how long a writer gives way to readers before it writes one piece anyway.
	writerPause = 50 * time.Millisecond
)

// A gate bounds the threads that read, serves them in order of arrival, and
// tells writers when to give way.
type gate struct {
	places chan struct{}
	slow   chan struct{}
	// idle is closed, and replaced, when the last reader leaves.
	idle atomic.Pointer[chan struct{}]
}

func newGate(threads int) *gate {
	g := &gate{places: make(chan struct{}, threads), slow: make(chan struct{}, maxSlowReads)}
	g.idle.Store(new(make(chan struct{})))
	return g
}

// A turn is one thread's stay inside the gate.
type turn struct {
	gate  *gate
	timer *time.Timer
	// replaced reports, once the timer has fired, whether the place was given away.
	replaced chan bool
	late     bool
}

func (g *gate) enter(ctx context.Context) (*turn, error) {
	select {
	case g.places <- struct{}{}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	t := &turn{gate: g, replaced: make(chan bool, 1)}
	t.timer = time.AfterFunc(slowRead, func() {
		select {
		case g.slow <- struct{}{}:
			g.vacate()
			t.replaced <- true
		default:
			t.replaced <- false
		}
	})
	return t, nil
}

// renew restarts the clock for another read. If it returns false, the turn has run out.
func (t *turn) renew() bool {
	if t.late = t.late || !t.timer.Stop(); t.late {
		return false
	}
	t.timer.Reset(slowRead)
	return true
}

func (t *turn) leave() {
	if (t.late || !t.timer.Stop()) && <-t.replaced {
		<-t.gate.slow
		return
	}
	t.gate.vacate()
}

func (g *gate) vacate() {
	<-g.places
	if len(g.places) == 0 {
		close(*g.idle.Swap(new(make(chan struct{}))))
	}
}

// giveWay holds a writer back while anything is being read.
func (g *gate) giveWay() {
	idle := *g.idle.Load()
	if len(g.places) == 0 {
		return
	}
	select {
	case <-idle:
	case <-time.After(writerPause):
	}
}
