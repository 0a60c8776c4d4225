package kvcache

import (
	"context"
	"time"
)

const (
	// urgentPause is long enough for the threads that wait for the driver's lock to wake and take it.
	urgentPause = time.Millisecond
	// A call may be slow because it has itself waited for the driver, which says nothing about the next.
	longestPause = 100 * time.Millisecond
)

// A pacer spaces out calls that hold a driver's lock. That lock is not fair: without pauses, no other thread gets it.
//
// A background call waits for twice as long as the last call took, which leaves two thirds of the time to others.
// An urgent one waits for urgentPause at most, and so goes first.
type pacer struct {
	// turn has a token while a call runs, or an urgent one pauses. It guards the rest.
	turn                   chan struct{}
	urgentAt, backgroundAt time.Time
}

func newPacer() *pacer { return &pacer{turn: make(chan struct{}, 1)} }

// urgently runs call, unless ctx ends first.
func (p *pacer) urgently(ctx context.Context, call func()) {
	if p.enter(ctx) {
		defer p.leave()
		time.Sleep(time.Until(p.urgentAt))
		p.run(call)
	}
}

// inBackground runs call, unless ctx ends first.
func (p *pacer) inBackground(ctx context.Context, call func()) {
	for p.enter(ctx) {
		pause := time.Until(p.backgroundAt)
		if pause <= 0 {
			defer p.leave()
			p.run(call)
			return
		}
		p.leave()
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}

func (p *pacer) enter(ctx context.Context) bool {
	if ctx.Err() != nil {
		return false
	}
	select {
	case p.turn <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (p *pacer) leave() { <-p.turn }

func (p *pacer) run(call func()) {
	began := time.Now()
	call()
	ended := time.Now()
	pause := min(2*ended.Sub(began), longestPause)
	p.urgentAt = ended.Add(min(pause, urgentPause))
	// A quick urgent call does not cut the pause after a slow one short.
	if at := ended.Add(pause); at.After(p.backgroundAt) {
		p.backgroundAt = at
	}
}
