package kvcache

import (
	"cmp"
	"fmt"
	"math"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/partmover"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/split"
)

// A Layout says where one worker keeps its blocks.
type Layout struct {
	// Rank is from 0 to the identity's Ranks minus 1, and Stage counts its Stages.
	Rank, Stage int
	// Groups has the tensors of each of the identity's groups, in the order of its PageBytes, or of those
	// of its Layers that the stage has. An opaque group that is not this worker's has none. All lie on one device.
	Groups [][]Tensor
	// Layers has, for each group, the layer of each tensor, from 0 to 65,535. They may be in any order, and several tensors may
	// share one. If it is nil, an opaque group's tensor i is layer i, and a described group's have their Layers. See [Job.WaitLayer].
	Layers [][]int
}

// A Tensor is paged memory. Every bit of a page comes back, whatever it holds.
//
// In a described group, row r of the worker's head h in block b lies at b*Stride + h*HeadStride + r*RowStride.
// The strides may be in any order, and may leave gaps, which are never touched.
type Tensor struct {
	Memory device.Memory
	// Stride is the distance from one page to the next. The default is the page's size.
	Stride int64
	// BlockRows is the number of rows in a described group's block. It divides ChunkRows, and is the same throughout the group.
	BlockRows int
	// The defaults of HeadStride and RowStride are those of a dense page that has head after head.
	HeadStride, RowStride int64
}

// A boundGroup is a layout's group, checked against its identity.
type boundGroup struct {
	// A group has pages if it is opaque, rows if it is described, and neither if it is not this worker's.
	pages []partmover.Tensor
	rows  partmover.Tile
	tile  split.Tile
	// An opaque group's row is a block.
	blockRows, chunkRows int
	// blocks is how many its shortest tensor has, and layers one more than its highest.
	blocks, layers int
	// own has the part that the worker stores. It is set once the layout has a port.
	own []slice
}

// bind checks a layout, and returns its groups and its device.
func (n *Namespace) bind(layout Layout) ([]boundGroup, *device.Device, error) {
	id := &n.identity
	switch stages := max(len(id.Stages), 1); {
	case layout.Rank < 0 || layout.Rank >= id.Ranks:
		return nil, nil, proto.Invalidf("rank %d: the identity has ranks 0 to %d", layout.Rank, id.Ranks-1)
	case layout.Stage < 0 || layout.Stage >= stages:
		return nil, nil, proto.Invalidf("stage %d: the identity has stages 0 to %d", layout.Stage, stages-1)
	case len(layout.Groups) != len(id.Groups):
		return nil, nil, proto.Invalidf("the layout has %d groups, and the identity %d", len(layout.Groups), len(id.Groups))
	case layout.Layers != nil && len(layout.Layers) != len(layout.Groups):
		return nil, nil, proto.Invalidf("the layout has %d groups, and layers for %d", len(layout.Groups), len(layout.Layers))
	}
	groups := make([]boundGroup, len(id.Groups))
	for i, shape := range id.Groups {
		g := &groups[i]
		g.blockRows, g.chunkRows, g.blocks = 1, shape.chunkRows(), math.MaxInt32
		bind, tensors := g.bindPages, layout.Groups[i]
		if shape.described() {
			bind, g.tile = g.bindRows, id.split().Tile(split.Group{Layers: shape.Layers, Heads: shape.Heads}, layout.Stage, layout.Rank)
			if len(tensors) != g.tile.Layers {
				return nil, nil, proto.Invalidf("group %d has %d tensors in the layout, and %d in the identity's stage %d", i, len(tensors), g.tile.Layers, layout.Stage)
			}
		} else if len(tensors) != 0 && len(tensors) != len(shape.PageBytes) {
			return nil, nil, proto.Invalidf("group %d has %d tensors in the layout, and %d in the identity", i, len(tensors), len(shape.PageBytes))
		}
		layers, err := layout.layersOf(i, shape.Layers[g.tile.FirstLayer:])
		if err != nil {
			return nil, nil, err
		}
		for j, t := range tensors {
			if problem := bind(&shape, t, layers[j]); problem != "" {
				return nil, nil, proto.Invalidf("group %d, tensor %d has %s", i, j, problem)
			}
			g.layers = max(g.layers, layers[j]+1)
		}
	}
	dev, err := layout.device()
	return groups, dev, err
}

// bindPages adds an opaque group's next tensor, or says what is wrong with it.
func (g *boundGroup) bindPages(shape *Group, tensor Tensor, layer int) (problem string) {
	pageBytes := shape.PageBytes[len(g.pages)]
	t := partmover.Tensor{Memory: tensor.Memory, PageBytes: pageBytes, Stride: cmp.Or(tensor.Stride, pageBytes), Layer: layer}
	switch {
	case tensor.BlockRows != 0 || tensor.HeadStride != 0 || tensor.RowStride != 0:
		return "BlockRows, HeadStride or RowStride, which are for described groups"
	case t.Memory.Size() < t.PageBytes:
		return fmt.Sprintf("%d bytes, less than one page of %d", t.Memory.Size(), t.PageBytes)
	case t.Stride < t.PageBytes:
		return fmt.Sprintf("a stride of %d, less than its page of %d", t.Stride, t.PageBytes)
	}
	g.pages, g.blocks = append(g.pages, t), min(g.blocks, t.Pages())
	return ""
}

// bindRows is bindPages for a described group.
func (g *boundGroup) bindRows(shape *Group, tensor Tensor, layer int) (problem string) {
	tile := &g.rows
	if len(tile.Tensors) == 0 {
		g.blockRows = tensor.BlockRows
		*tile = partmover.Tile{FirstLayer: g.tile.FirstLayer, FirstHead: g.tile.FirstHead, Heads: g.tile.Heads, BlockRows: g.blockRows, RowBytes: shape.RowBytes}
	}
	switch {
	case tensor.BlockRows < 1 || g.chunkRows%tensor.BlockRows != 0:
		return fmt.Sprintf("blocks of %d rows, which does not divide a chunk's %d", tensor.BlockRows, g.chunkRows)
	case tensor.BlockRows != g.blockRows:
		return fmt.Sprintf("blocks of %d rows, and the group's first of %d", tensor.BlockRows, g.blockRows)
	}
	headBytes := int64(tile.BlockRows) * tile.RowBytes
	t := partmover.HeadTensor{
		Memory: tensor.Memory, Layer: layer, BlockStride: cmp.Or(tensor.Stride, int64(tile.Heads)*headBytes),
		HeadStride: cmp.Or(tensor.HeadStride, headBytes), RowStride: cmp.Or(tensor.RowStride, tile.RowBytes),
	}
	if !tile.Holds(&t) {
		return fmt.Sprintf("%d bytes and strides of %d, %d and %d for blocks, heads and rows: blocks of %d heads by %d rows of %d bytes would overlap, or not fit",
			t.Memory.Size(), t.BlockStride, t.HeadStride, t.RowStride, tile.Heads, tile.BlockRows, tile.RowBytes)
	}
	tile.Tensors, g.blocks = append(tile.Tensors, t), min(g.blocks, tile.Blocks(&t))
	return ""
}

// device returns the one that all the layout's tensors lie on.
func (l *Layout) device() (dev *device.Device, _ error) {
	for i, tensors := range l.Groups {
		for j, t := range tensors {
			if dev = cmp.Or(dev, t.Memory.Device()); t.Memory.Device() != dev {
				return nil, proto.Invalidf("group %d, tensor %d is on %s, but not on the same Device as the first", i, j, t.Memory.Device().Info().Name)
			}
		}
	}
	if dev == nil {
		return nil, proto.Invalidf("the layout has no tensors")
	}
	return dev, nil
}

// layersOf returns the layer of each of a group's tensors. A described group has its own numbers for them.
func (l *Layout) layersOf(group int, own []int) ([]int, error) {
	layers := make([]int, len(l.Groups[group]))
	if l.Layers != nil && len(l.Layers[group]) != len(layers) {
		return nil, proto.Invalidf("group %d has %d tensors, and layers for %d", group, len(layers), len(l.Layers[group]))
	}
	for i := range layers {
		if layers[i] = i; l.Layers != nil {
			layers[i] = l.Layers[group][i]
		} else if len(own) > 0 {
			layers[i] = own[i]
		}
		if layers[i] < 0 || layers[i] >= maxTensors {
			return nil, proto.Invalidf("group %d, tensor %d is of layer %d: want 0 to %d", group, i, layers[i], maxTensors-1)
		}
	}
	return layers, nil
}
