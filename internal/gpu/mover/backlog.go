package mover

import (
	"context"
	"fmt"
	"sync"

	"github.com/telpher-io/telpher/device"
)

// A job is a submitted move. It may span several batches.
type job struct {
	ctx  context.Context
	move Move
	done func(Result)
	next *job

	// These belong to the goroutine that fills batches.
	started   bool
	at        cursor
	leftBytes int64

	// result belongs to the goroutine that finishes batches.
	result Result
}

// A backlog is the jobs that wait for one consumer, oldest first.
type backlog struct {
	mu          sync.Mutex
	changed     sync.Cond
	first, last *job
	count       int
	limit       int
	closed      bool
}

func newBacklog(limit int) *backlog {
	b := &backlog{limit: limit}
	b.changed.L = &b.mu
	return b
}

func (b *backlog) push(j *job) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.closed:
		return fmt.Errorf("mover: %w", device.ErrClosed)
	case b.count == b.limit:
		return fmt.Errorf("%w: %d moves wait", ErrFull, b.count)
	case b.count == 0:
		b.first = j
		b.changed.Signal()
	default:
		b.last.next = j
	}
	b.last = j
	b.count++
	return nil
}

// pop returns the oldest job, or nil if there is none. With wait, it returns
// nil only once the backlog is closed too.
func (b *backlog) pop(wait bool) *job {
	b.mu.Lock()
	defer b.mu.Unlock()
	for wait && b.count == 0 && !b.closed {
		b.changed.Wait()
	}
	j := b.first
	if j == nil {
		return nil
	}
	b.first, j.next = j.next, nil
	if b.count--; b.count == 0 {
		b.last = nil
	}
	return j
}

func (b *backlog) close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = true
	b.changed.Signal()
}
