// Package mover moves scattered device pages to and from pinned memory at the
// speed of the link.
//
// On a GPU, small pages are packed into scratch memory by a kernel and cross
// the bus in one DMA, because a DMA for each is slow and a kernel that waits on
// the bus starves the model. Large pages, and all pages on other drivers, are
// copied straight.
package mover

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/telpher-io/telpher/device"
)

// MaxQueued is how many moves may wait in each direction.
const MaxQueued = 1 << 22

// ErrFull reports a move beyond MaxQueued. A malformed move gets
// device.ErrInvalid, and one submitted after Close device.ErrClosed.
var ErrFull = errors.New("the mover's queue is full")

// Options configure a Mover. The zero value works.
type Options struct {
	// BatchBytes is the most that one batch moves, if less than the default. A
	// mover takes four times as much of a GPU's memory.
	BatchBytes int64
}

// Result is the outcome of a move.
type Result struct{ Err error }

// A Mover runs both directions at once. It is safe for concurrent use.
type Mover struct {
	pipelines [2]*pipeline // by Direction
	resources *resources
	closing   sync.Once
}

// tuning holds the sizes that benchmarks and tests vary.
type tuning struct {
	slots       int   // batches in flight in each direction
	slotBytes   int64 // the most that a batch moves
	slotPieces  int   // the most tiles, and the most copies, in a batch
	directBytes int64 // pages of this size and up are not packed
	maxQueued   int
}

// Beside a model whose kernels fill the GPU, a kernel of ours starts only
// between two of those. A batch is therefore as large as the link can move in
// the millisecond or so until the next gap.
var defaults = tuning{slots: 2, slotBytes: 60 << 20, slotPieces: 1 << 16, directBytes: 1 << 20, maxQueued: MaxQueued}

// New starts a mover on dev, which must stay open until Close.
func New(dev *device.Device, opts Options) (*Mover, error) {
	tune := defaults
	if opts.BatchBytes != 0 {
		if opts.BatchBytes < tileBytes {
			return nil, invalid("batches of %d bytes: want at least %d", opts.BatchBytes, tileBytes)
		}
		tune.slotBytes = min(tune.slotBytes, opts.BatchBytes)
	}
	return newTuned(dev, tune)
}

func newTuned(dev *device.Device, tune tuning) (*Mover, error) {
	if dev == nil {
		return nil, fmt.Errorf("%w: a mover needs a device", device.ErrInvalid)
	}
	m := &Mover{resources: &resources{device: dev}}
	for direction := range m.pipelines {
		m.pipelines[direction] = newPipeline(m.resources, Direction(direction), tune)
	}
	if err := m.resources.err; err != nil {
		return nil, errors.Join(fmt.Errorf("start the mover: %w", err), m.resources.release())
	}
	for _, p := range m.pipelines {
		p.start()
	}
	return m, nil
}

// Submit queues a move and returns at once. It calls done exactly once, on
// another goroutine, when nothing can touch either side any more; done must not
// block. Until then the move's slices and memory are the mover's.
//
// Moves of one direction start in the order of submission, but may run at the
// same time. What has not started when ctx ends is skipped, when its turn
// comes, with context.Cause(ctx).
func (m *Mover) Submit(ctx context.Context, move Move, done func(Result)) {
	var err error
	if move.Direction == ToHost || move.Direction == ToDevice {
		err = m.pipelines[move.Direction].waiting.push(&job{ctx: ctx, move: move, done: done})
	} else {
		err = invalid("direction %d", int(move.Direction))
	}
	if err != nil {
		go done(Result{Err: err})
	}
}

// Close finishes the submitted moves and releases the mover's memory.
func (m *Mover) Close() (err error) {
	m.closing.Do(func() {
		for _, p := range m.pipelines {
			p.waiting.close()
		}
		for _, p := range m.pipelines {
			p.running.Wait()
		}
		err = m.resources.release()
	})
	return err
}
