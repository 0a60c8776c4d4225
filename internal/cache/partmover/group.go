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

// A Group is tensors that share their block ids, and says what they have of one kind of part.
type Group struct {
	// strips are in the part's order. They are all that it has, unless the group is partial.
	strips  []strip
	partial bool
	memory  []gpu.Memory
	// An opaque group's row is a whole page.
	blockRows int
	pages     int // of the shortest tensor
	cut       *slabs.Cut
	// storeAs is what stores try to encode, or of codec.Bytes.
	storeAs codec.Shape
	// These are the two orders in which a part can move.
	atOnce, byLayer []wave
}

// A strip is what the cut counts as a tensor: an opaque one, or one head of a layer.
// Row r of block b has PageBytes, at start + b*Stride + r*(PageBytes+rowGap).
type strip struct {
	Tensor
	place         int // in the cut
	start, rowGap int64
	// A task's page is this many rows. It lies within one block, and each slab starts with one.
	pageRows int
}

// A wave is strips of a part that move together.
type wave struct {
	layer  int // the lowest
	strips []int
}

// unlayered is the layer of a wave that is all of a part, and puts it behind those that go by layer.
const unlayered = math.MaxInt

// NewGroup describes some opaque tensors. Stores encode them as elements of the given type, if it is a float.
func (m *Mover) NewGroup(tensors []Tensor, chunkBlocks int, elements codec.Type) *Group {
	g := &Group{blockRows: 1, pages: math.MaxInt}
	pageBytes := make([]int64, len(tensors))
	for i, t := range tensors {
		pageBytes[i], g.strips = t.PageBytes, append(g.strips, strip{Tensor: t, place: i, pageRows: 1})
		g.memory, g.pages = append(g.memory, gpu.Memory(t.Memory)), min(g.pages, t.Pages())
	}
	g.cut = slabs.NewCut(pageBytes, chunkBlocks, m.resources.slabBytes)
	g.complete(elements, m.resources.waveCopyBytes)
	return g
}

func (g *Group) complete(elements codec.Type, waveCopyBytes int64) {
	if elements.IsFloat() {
		g.storeAs = g.cut.Shape(elements)
	}
	all := make([]int, len(g.strips))
	for i := range all {
		all[i] = i
	}
	g.atOnce, g.byLayer = []wave{{unlayered, all}}, g.planWaves(slices.Clone(all), waveCopyBytes)
}

// planWaves gives the first layer a wave of its own, so that the engine can start soon.
// Each later wave has enough layers for its copies to run at the link's rate.
func (g *Group) planWaves(order []int, copyBytes int64) (waves []wave) {
	layerOf := func(i int) int { return g.strips[order[i]].Layer }
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(g.strips[a].Layer, g.strips[b].Layer) })
	for len(order) > 0 {
		// The tensors of one layer may lie apart in the part, as keys and values do, and then take a copy each.
		layer, count, missing := layerOf(0), 0, int64(0)
		for ; count < len(order) && (count == 0 || layerOf(count) == layerOf(count-1) || missing > 0 && len(waves) > 0); count++ {
			if layerOf(count) == layer && (count == 0 || order[count] != order[count-1]+1) {
				missing += copyBytes
			}
			missing -= g.strips[order[count]].PageBytes * int64(g.cut.Blocks)
		}
		slices.Sort(order[:count])
		waves, order = append(waves, wave{layer, order[:count]}), order[count:]
	}
	return waves
}
