package partmover

import (
	"context"
	"sort"
	"sync"

	"github.com/telpher-io/telpher/device"
)

// Progress follows the parts of one load, so that a queue can wait for a layer of all of them.
type Progress struct {
	byLayer bool
	layers  int
	// turn belongs to the backlog, and hurry tells that of the first wait.
	turn  uint64
	hurry func()

	mu sync.Mutex
	// at counts the parts by the first layer that is not queued for them yet. Those with none left are at layers.
	at []int
	// Every part is queued up to the frontier, and no further than the latest flight.
	frontier int
	latest   *flight
	marks    []mark
	advanced chan struct{} // nil unless someone waits
}

// A mark says that the layers below its frontier have been written once its flight is over.
type mark struct {
	frontier int
	flight   *flight
}

// NewProgress expects a number of parts, each of which has to be loaded or skipped.
// Their layers are all below layers. Unless byLayer, they count as one.
func (m *Mover) NewProgress(parts, layers int, byLayer bool) *Progress {
	backlog := &m.loads.backlog
	p := &Progress{byLayer: byLayer, layers: 1, turn: backlog.nextTurn(byLayer), hurry: func() {}}
	if byLayer {
		p.layers, p.hurry = layers, sync.OnceFunc(func() { backlog.hurry(p) })
	}
	p.at = make([]int, p.layers+1)
	p.at[0] = parts
	p.advance(0, 0, nil)
	return p
}

// Adjust changes the number of parts by delta. Some that have been neither loaded nor skipped have to be left before it.
func (p *Progress) Adjust(delta int) {
	p.mu.Lock()
	p.at[0] += delta
	p.mu.Unlock()
	p.advance(0, 0, nil)
}

// Skip gives up a part that will not be loaded.
func (p *Progress) Skip() { p.advance(0, p.layers, nil) }

// report says that what the move has put into batches is queued, or over. f is the latest of those, if it is news.
func (m *move) report(f *flight) {
	p := m.progress
	if p == nil {
		return
	}
	layer := 0
	if m.finished() {
		layer = p.layers
	} else if p.byLayer {
		layer = m.layer()
	}
	p.advance(m.reported, layer, f)
	m.reported = layer
}

func (p *Progress) advance(from, to int, f *flight) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if f != nil {
		p.latest = f
	}
	p.at[from]--
	p.at[to]++
	before := p.frontier
	for p.frontier < p.layers && p.at[p.frontier] == 0 {
		p.frontier++
	}
	if p.frontier == before {
		return
	}
	p.marks = append(p.marks, mark{p.frontier, p.latest})
	if p.advanced != nil {
		close(p.advanced)
		p.advanced = nil
	}
}

// WaitLayer makes later work on the queue wait until a layer and those before it have been written for
// every part, or have failed. It returns once that writing is queued. A layer beyond the last stands for the last.
func (p *Progress) WaitLayer(ctx context.Context, queue *device.Queue, layer int) error {
	p.hurry()
	for {
		f, advanced := p.flightOf(min(layer, p.layers-1))
		if advanced == nil {
			return f.holdBack(queue)
		}
		select {
		case <-advanced:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// flightOf returns what completes a layer or, if that is not queued yet, a channel that closes when more is.
func (p *Progress) flightOf(layer int) (*flight, <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if layer < p.frontier {
		return p.marks[sort.Search(len(p.marks), func(i int) bool { return p.marks[i].frontier > layer })].flight, nil
	}
	if p.advanced == nil {
		p.advanced = make(chan struct{})
	}
	return nil, p.advanced
}
