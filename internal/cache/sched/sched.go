// Package sched is the clock, the randomness and the executor that the cache's core is handed.
// Code that reads the time, starts tasks and waits only through a Scheduler can be replayed by package sim.
package sched

import (
	"context"
	"math/rand/v2"
	"runtime"
	"time"
)

// A Scheduler runs tasks. A task may block in Await and in calls to a file system, and never with a mutex held.
type Scheduler interface {
	// Now never goes back.
	Now() time.Time
	// AfterFunc runs task after a delay.
	AfterFunc(delay time.Duration, task func()) Timer
	// WithTimeout returns a context whose cause is context.DeadlineExceeded once the time is up.
	WithTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc)
	Go(task func())
	// Await receives from ready, which may be nil, or returns the cause of the context's end.
	Await(ctx context.Context, ready <-chan struct{}) error
	// Yield lets other tasks run.
	Yield()
	// Uint64 returns random bits.
	Uint64() uint64
}

// A Timer is as time.AfterFunc's.
type Timer interface {
	Reset(delay time.Duration) (wasPending bool)
	Stop() (wasPending bool)
}

// Real is the machine's clock and Go's goroutines.
type Real struct{}

// Now implements Scheduler.
func (Real) Now() time.Time { return time.Now() }

// AfterFunc implements Scheduler.
func (Real) AfterFunc(delay time.Duration, task func()) Timer { return time.AfterFunc(delay, task) }

// WithTimeout implements Scheduler.
func (Real) WithTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, timeout)
}

// Go implements Scheduler.
func (Real) Go(task func()) { go task() }

// Await implements Scheduler.
func (Real) Await(ctx context.Context, ready <-chan struct{}) error {
	select {
	case <-ready:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Yield implements Scheduler.
func (Real) Yield() { runtime.Gosched() }

// Uint64 implements Scheduler.
func (Real) Uint64() uint64 { return rand.Uint64() }
