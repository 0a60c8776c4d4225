// Package spanmover gathers spans of device memory into pinned memory, and scatters them from it.
//
// On a GPU, short spans are packed into scratch memory by a kernel and cross
// the bus in one DMA, because a DMA for each is slow and a kernel that waits on
// the bus starves the model. Long spans, and all on other drivers, are copied straight.
package spanmover

import (
	"fmt"
	"sync"

	"github.com/telpher-io/telpher/device"
)

// A Mover runs both directions at once. It is safe for concurrent use.
type Mover struct {
	pipelines [2]*pipeline // by Direction

	mu     sync.RWMutex
	closed bool
}

// tuning holds the sizes that tests vary.
type tuning struct {
	slots       int   // batches in flight in each direction
	slotBytes   int64 // the most that a batch moves
	slotPieces  int   // the most tiles, and the most copies, in a batch
	directBytes int64 // spans of this size and up are not packed
}

var defaults = tuning{slots: 2, slotBytes: 8 << 20, slotPieces: 1 << 16, directBytes: 1 << 20}

// New starts a mover on a handle of the caller's own. Its queues and memory go back when that closes, also if New fails.
func New(dev *device.Device) (*Mover, error) {
	kernels, err := loadKernels(dev)
	if err != nil {
		return nil, fmt.Errorf("load the mover's kernels: %w", err)
	}
	return newTuned(dev, kernels, defaults)
}

func newTuned(dev *device.Device, kernels [2]*device.Kernel, tune tuning) (m *Mover, err error) {
	m = &Mover{}
	for direction, kernel := range kernels {
		if m.pipelines[direction], err = newPipeline(dev, Direction(direction), kernel, tune); err != nil {
			return nil, fmt.Errorf("start the mover: %w", err)
		}
	}
	for _, p := range m.pipelines {
		p.start()
	}
	return m, nil
}

// Submit queues a move, and waits only while MaxQueued others of its direction do.
// It calls done exactly once, on another goroutine, when nothing can touch either side
// any more; done must not block. Until then the move's slices and memory are the mover's.
//
// Moves of one direction start in the order of submission, but may run at the same time.
func (m *Mover) Submit(move Move, done func(error)) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if m.closed {
		go done(fmt.Errorf("mover: %w", device.ErrClosed))
		return
	}
	m.pipelines[move.Direction].waiting <- &job{Move: move, done: done}
}

// Close finishes the submitted moves.
func (m *Mover) Close() {
	m.mu.Lock()
	if !m.closed {
		m.closed = true
		for _, p := range m.pipelines {
			close(p.waiting)
		}
	}
	m.mu.Unlock()
	for _, p := range m.pipelines {
		p.running.Wait()
	}
}
