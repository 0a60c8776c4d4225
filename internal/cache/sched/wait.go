package sched

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// AwaitFor is Await with a timeout. It reports whether it has received.
func AwaitFor(ctx context.Context, s Scheduler, ready <-chan struct{}, timeout time.Duration) bool {
	ctx, cancel := s.WithTimeout(ctx, timeout)
	defer cancel()
	return s.Await(ctx, ready) == nil
}

// Sleep returns early, and with an error, if ctx ends.
func Sleep(ctx context.Context, s Scheduler, duration time.Duration) error {
	AwaitFor(ctx, s, nil, duration)
	return context.Cause(ctx)
}

// Tokens returns a semaphore: Await takes a token, and a send gives it back.
func Tokens(count int) chan struct{} {
	tokens := make(chan struct{}, count)
	for range count {
		tokens <- struct{}{}
	}
	return tokens
}

// A Signal wakes everyone who waits for the next change to something. That thing's mutex guards it.
type Signal struct{ next chan struct{} }

// Next returns a channel that the next Raise closes.
func (s *Signal) Next() <-chan struct{} {
	if s.next == nil {
		s.next = make(chan struct{})
	}
	return s.next
}

// Raise costs nothing if nobody waits.
func (s *Signal) Raise() {
	if s.next != nil {
		close(s.next)
		s.next = nil
	}
}

// A Group counts tasks, so that they can be waited for. Its zero value is empty.
type Group struct {
	mu      sync.Mutex
	running int
	emptied Signal
}

// Go starts a task in the group.
func (g *Group) Go(s Scheduler, task func()) {
	g.mu.Lock()
	g.running++
	g.mu.Unlock()
	s.Go(func() {
		task()
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.running--; g.running == 0 {
			g.emptied.Raise()
		}
	})
}

// Wait returns when the group is empty, or ctx has ended.
func (g *Group) Wait(ctx context.Context, s Scheduler) error {
	g.mu.Lock()
	running, emptied := g.running, g.emptied.Next()
	g.mu.Unlock()
	if running == 0 {
		return nil
	}
	return s.Await(ctx, emptied)
}

// Each calls visit for each i below count, on up to width tasks, of which the caller is one.
// It begins no call after one has failed, and returns the first error once all have ended.
func Each(s Scheduler, count, width int, visit func(i int) error) (failure error) {
	var next atomic.Int64
	var mu sync.Mutex
	work := func() {
		for i := int(next.Add(1) - 1); i < count; i = int(next.Add(1) - 1) {
			if err := visit(i); err != nil {
				next.Store(int64(count))
				mu.Lock()
				failure = cmp.Or(failure, err)
				mu.Unlock()
			}
		}
	}
	var helpers Group
	for range min(count, width) - 1 {
		helpers.Go(s, work)
	}
	work()
	_ = helpers.Wait(context.Background(), s) // That context never ends.
	return failure
}
