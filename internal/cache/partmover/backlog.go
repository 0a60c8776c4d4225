package partmover

import (
	"cmp"
	"container/heap"
	"fmt"
	"math"
	"sync"

	"github.com/telpher-io/telpher/device"
)

// A backlog is a lane's waiting moves, and the batches that they wait for. One goroutine takes from it.
// It has no limit of its own: each move has a lease, and the owner limits those.
type backlog struct {
	*tuning

	mu       sync.Mutex
	changed  sync.Cond
	waiting  byUrgency
	arrivals uint64
	turns    uint64
	closed   bool

	free                        []*batch
	flyingBatches, flyingCopies int
}

type byUrgency []*move

func (h byUrgency) Len() int      { return len(h) }
func (h byUrgency) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h *byUrgency) Push(m any)   { *h = append(*h, m.(*move)) }

func (h byUrgency) Less(i, j int) bool {
	a, b := h[i], h[j]
	return cmp.Or(cmp.Compare(a.turn(), b.turn()), cmp.Compare(a.layer(), b.layer()), cmp.Compare(a.arrival, b.arrival)) < 0
}

func (h *byUrgency) Pop() any {
	last := len(*h) - 1
	m := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return m
}

// Loads by layer have a turn each, in the order of their starts, so that the first ends as soon as it would alone.
// Those that a queue waits for share the first turn, since it needs each layer of all of them.
const (
	awaitedTurn = 0
	storesTurn  = math.MaxUint64
	// An ordinary load lets so many later ones by layer go first, so that a steady stream of those cannot starve it.
	mostOvertakers = 16
)

func (m *move) turn() uint64 {
	if m.progress == nil {
		return storesTurn
	}
	return m.progress.turn
}

func (l *backlog) nextTurn(byLayer bool) uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !byLayer {
		return l.turns + mostOvertakers
	}
	l.turns++
	return l.turns
}

func (l *backlog) hurry(p *Progress) {
	l.mu.Lock()
	defer l.mu.Unlock()
	p.turn = awaitedTurn
	heap.Init(&l.waiting)
	l.changed.Signal()
}

// add takes all of the moves or none.
func (l *backlog) add(moves []*move) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return fmt.Errorf("mover: %w", device.ErrClosed)
	}
	for _, m := range moves {
		l.arrivals++
		m.arrival = l.arrivals
		heap.Push(&l.waiting, m)
	}
	l.changed.Signal()
	return nil
}

// await returns a move and an empty batch for it, or nil once the backlog is closed and empty.
func (l *backlog) await() (*move, *batch) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.waiting) == 0 || !l.hasRoomFor(l.waiting[0]) {
		if l.closed && len(l.waiting) == 0 {
			return nil, nil
		}
		l.changed.Wait()
	}
	b := l.free[len(l.free)-1]
	l.free = l.free[:len(l.free)-1]
	l.flyingBatches++
	return heap.Pop(&l.waiting).(*move), b
}

// Only awaited loads are queued far ahead, so that they never find much else before them.
func (l *backlog) hasRoomFor(m *move) bool {
	return l.flyingBatches < l.depth || m.turn() == awaitedTurn && len(l.free) > 0 && l.flyingCopies < l.aheadCopies
}

// exchange puts a move back unless it has ended, and returns the first that waits if it is wanted.
func (l *backlog) exchange(m *move, ended bool, wanted func(*move) bool) *move {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !ended {
		heap.Push(&l.waiting, m)
	}
	if len(l.waiting) == 0 || !wanted(l.waiting[0]) {
		return nil
	}
	return heap.Pop(&l.waiting).(*move)
}

func (l *backlog) issued(b *batch) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.flyingCopies += len(b.crossing.host)
}

func (l *backlog) recycle(b *batch) {
	copies := len(b.crossing.host)
	b.reset()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.free, l.flyingBatches, l.flyingCopies = append(l.free, b), l.flyingBatches-1, l.flyingCopies-copies
	l.changed.Signal()
}

func (l *backlog) stop() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	l.changed.Signal()
}
