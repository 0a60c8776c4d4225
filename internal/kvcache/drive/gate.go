package drive

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A read that takes slowRead gives its place to another, so that one stuck
	// file does not stop the rest. At most maxSlowReads threads are added that way.
	slowRead     = 500 * time.Millisecond
	maxSlowReads = 64
	// writerPause is how long a writer gives way to readers before it writes one piece anyway.
	writerPause = 25 * time.Millisecond
)

// A gate bounds the threads that read, and tells writers when to give way.
//
// Threads go to the lowest ticket first. So files finish one after another and
// cross the bus while the next is read, where equal shares would finish them all at the end.
type gate struct {
	threads int
	tickets atomic.Uint64

	mu           sync.Mutex
	inside, slow int
	// waiting is sorted by ticket.
	waiting []*turn
	// idle is nil unless a writer waits. It is closed when the last reader leaves.
	idle chan struct{}
}

// A turn is one thread's stay inside the gate.
type turn struct {
	gate     *gate
	ticket   uint64
	admitted chan struct{}
	timer    *time.Timer
	// These are guarded by the gate's mutex.
	replaced, left bool
}

func (g *gate) newTicket() uint64 { return g.tickets.Add(1) }

// share returns how many threads one file is worth: all, unless other files can keep them busy for less.
func (g *gate) share() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.waiting) > 0 {
		return (g.threads + 3) / 4
	}
	return g.threads
}

func (g *gate) enter(ctx context.Context, ticket uint64) (*turn, error) {
	t := &turn{gate: g, ticket: ticket}
	g.mu.Lock()
	if g.inside < g.threads {
		g.inside++
		g.mu.Unlock()
	} else {
		t.admitted = make(chan struct{})
		at, _ := slices.BinarySearchFunc(g.waiting, ticket+1, func(t *turn, ticket uint64) int { return cmp.Compare(t.ticket, ticket) })
		g.waiting = slices.Insert(g.waiting, at, t)
		g.mu.Unlock()
		if err := t.await(ctx); err != nil {
			return nil, err
		}
	}
	t.timer = time.AfterFunc(slowRead, t.replace)
	return t, nil
}

func (t *turn) await(ctx context.Context) error {
	select {
	case <-t.admitted:
		return nil
	case <-ctx.Done():
	}
	g := t.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	if at := slices.Index(g.waiting, t); at >= 0 {
		g.waiting = slices.Delete(g.waiting, at, at+1)
	} else {
		g.vacate()
	}
	return context.Cause(ctx)
}

func (t *turn) replace() {
	g := t.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	if !t.left && !t.replaced && g.slow < maxSlowReads {
		t.replaced = true
		g.slow++
		g.vacate()
	}
}

// renew restarts the clock for another read. If it returns false, the place is another's now.
func (t *turn) renew() bool {
	g := t.gate
	g.mu.Lock()
	over := t.replaced || len(g.waiting) > 0 && g.waiting[0].ticket < t.ticket
	g.mu.Unlock()
	if !over {
		t.timer.Reset(slowRead)
	}
	return !over
}

func (t *turn) leave() {
	t.timer.Stop()
	g := t.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	if t.left = true; t.replaced {
		g.slow--
	} else {
		g.vacate()
	}
}

// vacate passes a place on. The mutex is held.
func (g *gate) vacate() {
	if len(g.waiting) > 0 {
		close(g.waiting[0].admitted)
		g.waiting[0], g.waiting = nil, g.waiting[1:]
	} else if g.inside--; g.inside == 0 && g.idle != nil {
		close(g.idle)
		g.idle = nil
	}
}

// giveWay holds a writer back while anything is being read.
func (g *gate) giveWay() {
	g.mu.Lock()
	if g.inside > 0 && g.idle == nil {
		g.idle = make(chan struct{})
	}
	idle := g.idle
	g.mu.Unlock()
	if idle != nil {
		select {
		case <-idle:
		case <-time.After(writerPause):
		}
	}
}
