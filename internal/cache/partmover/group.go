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

// A Tensor is paged memory of the mover's device: page b lies at b*Stride, which is at least PageBytes.
type Tensor struct {
	Memory            device.Memory
	Stride, PageBytes int64
	Layer             int
}

// Pages returns how many pages the tensor has, which is at least one.
func (t *Tensor) Pages() int { return int((t.Memory.Size()-t.PageBytes)/t.Stride) + 1 }

// A Group is tensors that share their block ids. Its parts have, for each tensor, the pages of a chunk's blocks.
type Group struct {
	tensors     []Tensor
	memory      []gpu.Memory
	chunkBlocks int
	pages       int // of the shortest tensor
	cut         *slabs.Cut
	// storeAs is the type that stores try to encode, or codec.Bytes.
	storeAs codec.Type
	// These are the two orders in which a part can move.
	atOnce, byLayer []wave
}

// A wave is tensors of a part that move together.
type wave struct {
	layer   int // the lowest
	tensors []int
}

// unlayered is the layer of a wave that is all of a part, and puts it behind those that go by layer.
const unlayered = math.MaxInt

// NewGroup describes some tensors. Stores encode them as elements of the given type, if it is a float.
func (m *Mover) NewGroup(tensors []Tensor, chunkBlocks int, elements codec.Type) *Group {
	g := &Group{tensors: tensors, chunkBlocks: chunkBlocks, pages: math.MaxInt}
	pageBytes, all := make([]int64, len(tensors)), make([]int, len(tensors))
	for i, t := range tensors {
		pageBytes[i], all[i] = t.PageBytes, i
		g.memory, g.pages = append(g.memory, gpu.Memory(t.Memory)), min(g.pages, t.Pages())
	}
	g.cut = slabs.NewCut(pageBytes, chunkBlocks, m.resources.slabBytes)
	if elements.IsFloat() && g.cut.Codable() {
		g.storeAs = elements
	}
	g.atOnce, g.byLayer = []wave{{unlayered, all}}, g.planWaves(slices.Clone(all), m.resources.waveCopyBytes)
	return g
}

// planWaves gives the first layer a wave of its own, so that the engine can start soon.
// Each later wave has enough layers for its copies to run at the link's rate.
func (g *Group) planWaves(order []int, copyBytes int64) (waves []wave) {
	layerOf := func(i int) int { return g.tensors[order[i]].Layer }
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(g.tensors[a].Layer, g.tensors[b].Layer) })
	for len(order) > 0 {
		// The tensors of one layer may lie apart in the part, as keys and values do, and then take a copy each.
		layer, count, missing := layerOf(0), 0, int64(0)
		for ; count < len(order) && (count == 0 || layerOf(count) == layerOf(count-1) || missing > 0 && len(waves) > 0); count++ {
			if layerOf(count) == layer && (count == 0 || order[count] != order[count-1]+1) {
				missing += copyBytes
			}
			missing -= g.tensors[order[count]].PageBytes * int64(g.chunkBlocks)
		}
		slices.Sort(order[:count])
		waves, order = append(waves, wave{layer, order[:count]}), order[count:]
	}
	return waves
}
