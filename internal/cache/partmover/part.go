package partmover

import (
	"context"
	"iter"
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
	// Rows is how many the part has, if that is not all of a chunk's. No later row is touched.
	Rows int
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
	cut      *slabs.Cut

	// These belong to the goroutine that fills batches. table is nil for a plain part. A store's grows with each batch.
	table *slabs.Table
	cursor
	reported int   // the layer that progress has for it
	failure  error // of a batch that the next depends on

	// result belongs to the goroutine that finishes batches.
	result Result
}

// chooseCut sets the move's cut, and returns how many blocks have its rows.
func (m *move) chooseCut() (blocks int, err error) {
	if m.cut = m.Group.cut; m.Rows < 0 || m.Rows > m.cut.Blocks {
		return 0, proto.Invalidf("%d rows of a chunk's %d", m.Rows, m.cut.Blocks)
	}
	if m.Rows != 0 && m.Rows != m.cut.Blocks {
		m.cut = m.cut.Short(m.Rows)
	}
	return (m.cut.Blocks + m.Group.blockRows - 1) / m.Group.blockRows, nil
}

// check makes sure of all that the kernels, which work on bare addresses, rely on.
// It keeps the part's memory and the lane's tables from being freed until the move ends.
func (m *move) check(chunkBlocks int, tables device.Memory, hostBytes int64) (err error) {
	g := m.Group
	if len(m.Blocks) == 0 || m.First < 0 || m.First > chunkBlocks-len(m.Blocks) || slices.Min(m.Blocks) < 0 || slices.Max(m.Blocks) >= g.pages {
		return proto.Invalidf("blocks %v from block %d on, in a chunk of %d and tensors of %d", m.Blocks, m.First, chunkBlocks, g.pages)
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
	waves                            []wave // those that are left
	started                          bool   // a wave has been finished
	inWave, slab, firstSlab, endSlab int
}

func (c *cursor) finished() bool { return len(c.waves) == 0 }

// layer is the lowest that has slabs left.
func (c *cursor) layer() int { return c.waves[0].layer }

func (m *move) begin(waves []wave) {
	m.waves, m.endSlab = waves, 0
	m.enterStrip()
}

func (m *move) enterStrip() {
	// All heads are cut alike.
	if m.endSlab == 0 || m.cut.Heads.Heads == 0 {
		m.cover()
	}
	m.slab = m.firstSlab
}

// cover finds the slabs of the strip at hand that have wanted rows.
func (m *move) cover() {
	g := m.Group
	first, end := m.First*g.blockRows, min((m.First+len(m.Blocks))*g.blockRows, m.cut.Blocks)
	m.firstSlab, m.endSlab = m.cut.Covering(g.strips[m.waves[0].strips[m.inWave]].place, first, end-first)
}

// next returns a slab, steps over it, and reports whether it ends its wave.
func (m *move) next() (t *strip, s slabs.Slab, endsWave bool) {
	strips := m.waves[0].strips
	t = &m.Group.strips[strips[m.inWave]]
	s = m.cut.Slab(t.place, m.slab)
	if m.slab++; m.slab < m.endSlab {
		return t, s, false
	}
	if m.inWave++; m.inWave == len(strips) {
		m.waves, m.inWave, m.started = m.waves[1:], 0, true
	}
	if !m.finished() {
		m.enterStrip()
	}
	return t, s, m.inWave == 0
}

// pages yields the first row of each of a slab's pages, with where in the tensor the slab's share of it starts,
// or -1 if the move leaves that page alone.
func (m *move) pages(t *strip, s slabs.Slab) iter.Seq2[int, int64] {
	return func(yield func(int, int64) bool) {
		blockRows := m.Group.blockRows
		block, inBlock := -m.First, 0
		if s.FirstPage > 0 {
			block, inBlock = s.FirstPage/blockRows-m.First, s.FirstPage%blockRows
		}
		start, rowStride := t.start+s.InPage, t.PageBytes+t.rowGap
		for row := 0; row < s.Pages; row += t.pageRows {
			offset := int64(-1)
			if block >= 0 && block < len(m.Blocks) {
				offset = start + int64(m.Blocks[block])*t.Stride + int64(inBlock)*rowStride
			}
			if !yield(row, offset) {
				return
			}
			if inBlock += t.pageRows; inBlock == blockRows {
				block, inBlock = block+1, 0
			}
		}
	}
}
