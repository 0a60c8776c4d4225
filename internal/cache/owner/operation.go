package owner

import (
	"context"
	"fmt"
	"math"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// An operation is a task that does I/O. Its watchdog gives it up if it makes no progress.
// A system call cannot be interrupted, so it keeps its memory until it returns, within a budget.
type operation struct {
	owner *Owner
	// tier may be nil.
	tier  *openTier
	bytes int64
	// ctx ends when the operation is given up, or its term ends.
	term, ctx       context.Context
	cancel          context.CancelCauseFunc
	watchdog        sched.Timer
	finished, stuck bool
}

// perform starts an operation that keeps bytes of the arena, in its tier's present term. Its clock starts with
// its first progress, so that waiting for a thread is not held against it. Both functions get the mutex.
func (o *Owner) perform(t *openTier, bytes int64, giveUp func(cause error), body func(*operation)) {
	op := &operation{owner: o, tier: t, bytes: bytes, term: o.life}
	if t != nil {
		op.term = t.term
	}
	o.spawn(func() {
		op.ctx, op.cancel = context.WithCancelCause(op.term)
		op.watchdog = o.after(math.MaxInt64, func() { op.giveUp(giveUp) })
		o.mu.Lock()
		defer o.unlock()
		body(op)
		op.finish()
	})
}

func (op *operation) giveUp(then func(cause error)) {
	if op.finished || op.stuck {
		return
	}
	op.stuck = true
	cause := fmt.Errorf("no answer for %v: %w", op.owner.config.Stall, context.DeadlineExceeded)
	op.cancel(cause)
	if t := op.tier; t != nil {
		t.stuck = t.stuck.Plus(op.bytes)
		if t.judge(op.term, cause); t.clogged() {
			t.takeDown(cause) // The operation may be from an earlier term.
		}
	}
	then(cause)
}

// progress restarts the watchdog. It needs no mutex.
func (op *operation) progress() { op.watchdog.Reset(op.owner.config.Stall) }

// call does one step of I/O, outside.
func (op *operation) call(io func() error) (err error) {
	op.owner.outside(func() {
		op.progress()
		err = io()
	})
	return err
}

// memory needs no mutex.
func (op *operation) memory(r *resident, p *party, timing *proto.Timing) tier.Memory {
	return tier.Memory{Extents: r.extents(), Buffers: op.owner.arena.Slices(r.extents()), Progress: op.progress, Party: p.number, Timing: timing}
}

// finish stops the watchdog, and reports whether the operation has not been given up. It may be called twice.
func (op *operation) finish() (inTime bool) {
	if !op.finished && op.stuck && op.tier != nil {
		op.tier.stuck = op.tier.stuck.Minus(op.bytes)
	}
	op.finished = true
	op.watchdog.Stop()
	op.cancel(nil)
	return !op.stuck
}

// attempt performs an operation, and waits until it ends, is given up, or ctx ends. t may be nil.
func (o *Owner) attempt(ctx context.Context, t *openTier, body func(*operation) error) error {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	var running *operation
	var failure error
	done := make(chan struct{})
	o.perform(t, 0, end, func(op *operation) {
		defer close(done)
		if running, failure = op, context.Cause(ctx); failure == nil {
			op.progress()
			failure = body(op)
		}
	})
	if err := o.await(ctx, done); err != nil {
		if running != nil {
			running.cancel(err)
		}
		return err
	}
	return failure
}
