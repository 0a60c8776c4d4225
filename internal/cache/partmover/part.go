package partmover

import (
	"context"
	"slices"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/gpu"
)

// A Part is one chunk of one group. Its slices and memory are the mover's until Done.
type Part struct {
	Group *Group
	// Blocks are the ids of the chunk's blocks from the First on. A store has them all, and a load writes no others.
	First  int
	Blocks []int
	// Host is pinned memory for the stored bytes, in any extents. It may be longer than they are.
	Host []device.Memory
	// Form says what Host holds for a load.
	Form proto.Form
	// Done is called once, when nothing can touch either side any more. That may be
	// on any goroutine, and before the part's submission returns. It must not block.
	Done func(Result)
}

// Result is the outcome of a part.
type Result struct {
	// Err wraps slabs.ErrDamaged if a load could not decode the part.
	Err error
	// Form says what a store has written.
	Form proto.Form
	// Parts share launches and copies, so these are a part's share of them, by bytes.
	Kernels, DMA time.Duration
}

// A move is a submitted part. It may span many batches.
type move struct {
	Part
	ctx      context.Context
	progress *Progress // nil for a store
	arrival  uint64
	host     extents
	kept     gpu.InUse

	// These belong to the goroutine that fills batches. table is nil for a plain part. A store's grows with each batch.
	table *slabs.Table
	cursor
	reported int   // the layer that progress has for it
	failure  error // of a batch that the next depends on

	// result belongs to the goroutine that finishes batches.
	result Result
}

// check makes sure of all that the kernels, which work on bare addresses, rely on.
// It keeps the part's memory and the lane's tables from being freed until the move ends.
func (m *move) check(tables device.Memory, hostBytes int64) (err error) {
	g := m.Group
	if len(m.Blocks) == 0 || m.First < 0 || m.First > g.chunkBlocks-len(m.Blocks) || slices.Min(m.Blocks) < 0 || slices.Max(m.Blocks) >= g.pages {
		return proto.Invalidf("blocks %v from block %d on, in a chunk of %d and tensors of %d", m.Blocks, m.First, g.chunkBlocks, g.pages)
	}
	touched := []gpu.Memory{gpu.Memory(tables)}
	for _, extent := range m.Host {
		if extent.Kind() != device.Pinned {
			return proto.Invalidf("an extent of %s memory: want pinned", extent.Kind())
		}
		touched = append(touched, gpu.Memory(extent))
	}
	if m.host = newExtents(m.Host); m.host.size() < hostBytes {
		return proto.Invalidf("extents of %d bytes for a part of %d", m.host.size(), hostBytes)
	}
	m.kept, err = gpu.Keep(touched, g.memory)
	return err
}

// end reports the move, which has nothing on the device any more.
func (m *move) end() {
	m.kept.Release()
	m.Done(m.result)
}

// A cursor is the next slab of a move.
type cursor struct {
	waves                 []wave // those that are left
	started               bool   // a wave has been finished
	inWave, slab, endSlab int
}

func (c *cursor) finished() bool { return len(c.waves) == 0 }

// layer is the lowest that has slabs left.
func (c *cursor) layer() int { return c.waves[0].layer }

func (m *move) begin(waves []wave) {
	m.waves = waves
	m.enterTensor()
}

func (m *move) enterTensor() {
	m.slab, m.endSlab = m.Group.cut.Covering(m.waves[0].tensors[m.inWave], m.First, len(m.Blocks))
}

// next returns a slab, steps over it, and reports whether it ends its wave.
func (m *move) next() (t *Tensor, s slabs.Slab, endsWave bool) {
	tensors := m.waves[0].tensors
	t, s = &m.Group.tensors[tensors[m.inWave]], m.Group.cut.Slab(tensors[m.inWave], m.slab)
	if m.slab++; m.slab < m.endSlab {
		return t, s, false
	}
	if m.inWave++; m.inWave == len(tensors) {
		m.waves, m.inWave, m.started = m.waves[1:], 0, true
	}
	if !m.finished() {
		m.enterTensor()
	}
	return t, s, m.inWave == 0
}

// pageOffset returns where in the tensor the slab's share of its i-th page starts, unless the move leaves that page alone.
func (m *move) pageOffset(t *Tensor, s slabs.Slab, i int) (offset int64, wanted bool) {
	if i += s.FirstPage - m.First; i < 0 || i >= len(m.Blocks) {
		return 0, false
	}
	return int64(m.Blocks[i])*t.Stride + s.InPage, true
}
