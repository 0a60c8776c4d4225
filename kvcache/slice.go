package kvcache

import (
	"slices"

	"github.com/telpher-io/telpher/internal/cache/partmover"
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/cache/split"
)

// A slice is what a worker moves of the parts in one place.
type slice struct {
	place
	moved *partmover.Group
	// movedRowBytes is its share of the place's rowBytes.
	movedRowBytes int64
}

type groupTile struct {
	group int
	tile  split.Tile
}

func (w *Worker) opaqueSlices(group int, places []place, rank int) []slice {
	g, p := &w.groups[group], places[rank%len(places)]
	if len(g.pages) == 0 {
		return nil
	}
	return []slice{{p, w.port.mover.NewGroup(g.pages, g.chunkRows, w.elements), p.rowBytes}}
}

// needs returns those of a described group's places that have some of the worker's tile.
func (g *boundGroup) needs(places []place) []place {
	return slices.DeleteFunc(slices.Clone(places), func(p place) bool { return p.tile.Common(g.tile) == 0 })
}

// slicesOf returns what the worker needs of some places of a described group.
func (w *Worker) slicesOf(group int, places []place) (all []slice) {
	g := &w.groups[group]
	for _, p := range g.needs(places) {
		all = append(all, slice{p, w.movedOf(group, p.tile), int64(p.tile.Common(g.tile)) * g.rows.RowBytes})
	}
	return all
}

// movedOf plans the moves of one kind of part, once.
func (w *Worker) movedOf(group int, t split.Tile) *partmover.Group {
	moved, known := w.moved.Load(groupTile{group, t})
	if g := &w.groups[group]; !known {
		moved = w.port.mover.NewHeadGroup(&g.rows, slabs.Heads{
			FirstLayer: uint32(t.FirstLayer), Layers: uint32(t.Layers), FirstHead: uint32(t.FirstHead), Heads: uint32(t.Heads),
			Tokens: uint32(g.chunkRows), RowBytes: uint32(g.rows.RowBytes),
		}, w.elements)
		w.moved.Store(groupTile{group, t}, moved)
	}
	return moved.(*partmover.Group)
}
