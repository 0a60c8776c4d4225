package partmover

import (
	"cmp"
	"math"
	"slices"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/gpu"
)

// A HeadTensor is one layer's rows on the mover's device.
type HeadTensor struct {
	Memory                             device.Memory
	BlockStride, HeadStride, RowStride int64
	Layer                              int
}

// A Tile is the layers and heads that one worker has of a described group.
type Tile struct {
	// Tensors has the group's layers from FirstLayer on.
	Tensors                      []HeadTensor
	FirstLayer, FirstHead, Heads int
	BlockRows                    int
	RowBytes                     int64
}

// Holds reports whether a tensor has a block of the tile, and strides that keep its rows apart. Every one of the tile's has to.
func (t *Tile) Holds(tensor *HeadTensor) bool {
	type dimension struct{ stride, count int64 }
	dimensions := []dimension{{tensor.RowStride, int64(t.BlockRows)}, {tensor.HeadStride, int64(t.Heads)}}
	room := tensor.Memory.Size() - t.RowBytes
	for _, d := range dimensions {
		if room < 0 || d.stride < 1 || d.count-1 > room/d.stride {
			return false
		}
		room -= (d.count - 1) * d.stride
	}
	if tensor.BlockStride < 1 {
		return false
	}
	dimensions = append(dimensions, dimension{tensor.BlockStride, int64(t.Blocks(tensor))})
	slices.SortFunc(dimensions, func(a, b dimension) int { return cmp.Compare(a.stride, b.stride) })
	span := t.RowBytes
	for _, d := range dimensions {
		if d.count > 1 && d.stride < span {
			return false
		}
		span += (d.count - 1) * d.stride
	}
	return true
}

// Blocks returns how many blocks one of the tile's tensors has. That is at least one.
func (t *Tile) Blocks(tensor *HeadTensor) int {
	blockBytes := int64(t.Heads-1)*tensor.HeadStride + int64(t.BlockRows-1)*tensor.RowStride + t.RowBytes
	return int((tensor.Memory.Size()-blockBytes)/tensor.BlockStride) + 1
}

// NewHeadGroup is NewGroup for what a tile has of described parts, with which it shares a layer and a head.
// Loads move nothing else of them. Stores need a tile that has them whole.
func (m *Mover) NewHeadGroup(tile *Tile, part slabs.Heads, elements codec.Type) *Group {
	g := &Group{blockRows: tile.BlockRows, pages: math.MaxInt, cut: slabs.NewHeadCut(part, m.resources.slabBytes)}
	firstLayer, firstHead, heads := int(part.FirstLayer), int(part.FirstHead), int(part.Heads)
	for layer := max(firstLayer, tile.FirstLayer); layer < min(firstLayer+int(part.Layers), tile.FirstLayer+len(tile.Tensors)); layer++ {
		t := &tile.Tensors[layer-tile.FirstLayer]
		g.memory, g.pages = append(g.memory, gpu.Memory(t.Memory)), min(g.pages, tile.Blocks(t))
		s := strip{Tensor: Tensor{t.Memory, t.BlockStride, tile.RowBytes, t.Layer}, rowGap: t.RowStride - tile.RowBytes}
		if tile.BlockRows == 1 {
			s.rowGap = 0
		}
		// Kernels find a row within its page in 32 bits.
		if s.pageRows = gcd(tile.BlockRows, g.cut.Step(0)); t.RowStride > math.MaxUint32/int64(s.pageRows) {
			s.pageRows = 1
		}
		for head := max(firstHead, tile.FirstHead); head < min(firstHead+heads, tile.FirstHead+tile.Heads); head++ {
			s.place, s.start = (layer-firstLayer)*heads+head-firstHead, int64(head-tile.FirstHead)*t.HeadStride
			g.strips = append(g.strips, s)
		}
	}
	g.partial = len(g.strips) < int(part.Layers)*heads
	g.complete(elements, m.resources.waveCopyBytes)
	return g
}

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
