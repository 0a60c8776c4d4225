package kvcache

import (
	"cmp"
	"math"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/partmover"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A Layout says where one rank keeps its blocks.
type Layout struct {
	// Rank is from 0 to the identity's Ranks minus 1.
	Rank int
	// Groups has the tensors of each of the identity's groups, in the order of its PageBytes.
	// All lie on one device.
	Groups [][]Tensor
	// Layers has, for each group, the layer of each tensor, from 0 to 65,535. They may be in any order,
	// and several tensors may share one. If it is nil, tensor i is layer i. See [Job.WaitLayer].
	Layers [][]int
}

// A Tensor is paged memory. Every bit of a page comes back, whatever it holds.
type Tensor struct {
	Memory device.Memory
	// Stride is the distance from one page to the next. The default is the page's size.
	Stride int64
}

// A boundGroup is a layout's group, checked against its identity.
type boundGroup struct {
	tensors     []partmover.Tensor
	moved       *partmover.Group // set once the layout has a port
	chunkBlocks int
	partBytes   int64
	shelf       proto.Shelf
	rank        uint8
	// blocks is how many pages its shortest tensor has.
	blocks int
}

// bind checks a layout, and returns its groups and its device.
func (n *Namespace) bind(layout Layout) ([]boundGroup, *device.Device, error) {
	if layout.Rank < 0 || layout.Rank >= n.identity.Ranks {
		return nil, nil, proto.Invalidf("rank %d: the identity has ranks 0 to %d", layout.Rank, n.identity.Ranks-1)
	}
	if len(layout.Groups) != len(n.shelves) {
		return nil, nil, proto.Invalidf("the layout has %d groups, and the identity %d", len(layout.Groups), len(n.shelves))
	}
	if layout.Layers != nil && len(layout.Layers) != len(layout.Groups) {
		return nil, nil, proto.Invalidf("the layout has %d groups, and layers for %d", len(layout.Groups), len(layout.Layers))
	}
	var dev *device.Device
	groups := make([]boundGroup, len(n.shelves))
	for i, shape := range n.identity.Groups {
		if len(layout.Groups[i]) != len(shape.PageBytes) {
			return nil, nil, proto.Invalidf("group %d has %d tensors in the layout, and %d in the identity", i, len(layout.Groups[i]), len(shape.PageBytes))
		}
		g := boundGroup{shelf: n.shelves[i], rank: uint8(layout.Rank) % n.shelves[i].Ranks, blocks: math.MaxInt32}
		g.chunkBlocks, g.partBytes = shape.ChunkBlocks, shape.partBytes()
		layers, err := layout.layersOf(i)
		if err != nil {
			return nil, nil, err
		}
		for j, tensor := range layout.Groups[i] {
			t := partmover.Tensor{Memory: tensor.Memory, PageBytes: shape.PageBytes[j], Stride: cmp.Or(tensor.Stride, shape.PageBytes[j]), Layer: layers[j]}
			switch {
			case t.Memory.Size() < t.PageBytes:
				return nil, nil, proto.Invalidf("group %d, tensor %d has %d bytes, less than one page of %d", i, j, t.Memory.Size(), t.PageBytes)
			case t.Stride < t.PageBytes:
				return nil, nil, proto.Invalidf("group %d, tensor %d has a stride of %d, less than its page of %d", i, j, t.Stride, t.PageBytes)
			case dev != nil && t.Memory.Device() != dev:
				return nil, nil, proto.Invalidf("group %d, tensor %d is on %s, but not on the same Device as the first", i, j, t.Memory.Device().Info().Name)
			}
			dev = t.Memory.Device()
			g.blocks = min(g.blocks, t.Pages())
			g.tensors = append(g.tensors, t)
		}
		groups[i] = g
	}
	return groups, dev, nil
}

// layersOf returns the layer of each of a group's tensors.
func (l *Layout) layersOf(group int) ([]int, error) {
	layers := make([]int, len(l.Groups[group]))
	if l.Layers != nil && len(l.Layers[group]) != len(layers) {
		return nil, proto.Invalidf("group %d has %d tensors, and layers for %d", group, len(layers), len(l.Layers[group]))
	}
	for i := range layers {
		if layers[i] = i; l.Layers != nil {
			layers[i] = l.Layers[group][i]
		}
		if layers[i] < 0 || layers[i] >= maxTensors {
			return nil, proto.Invalidf("group %d, tensor %d is of layer %d: want 0 to %d", group, i, layers[i], maxTensors-1)
		}
	}
	return layers, nil
}
