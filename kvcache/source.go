package kvcache

import (
	"slices"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/split"
)

// A source is where the engines of one split keep what one host's workers need: a list of places for each group.
type source [][]place

// A place is where one part of each chunk is kept.
type place struct {
	shelf proto.Shelf
	rank  uint8
	// tile is zero in an opaque group.
	tile split.Tile
	// rowBytes is what the part has for each of a chunk's rows.
	rowBytes int64
}

func (n *Namespace) ownSource(host int) source {
	if n.identity.described() {
		return n.sourceIn(n.identity.split(), host)
	}
	return n.opaqueSource()
}

func (n *Namespace) opaqueSource() source {
	s := make(source, len(n.identity.Groups))
	for i, g := range n.identity.Groups {
		p := place{shelf: proto.Shelf{Namespace: n.digest, Group: uint8(i), Ranks: uint8(g.storedRanks(n.identity.Ranks))}}
		for _, pageBytes := range g.PageBytes {
			p.rowBytes += pageBytes
		}
		for ; p.rank < p.shelf.Ranks; p.rank++ {
			s[i] = append(s[i], p)
		}
	}
	return s
}

// sourceIn returns what a split has for the workers that one host has in the identity's own.
func (n *Namespace) sourceIn(theirs split.Split, host int) source {
	s := make(source, len(n.identity.Groups))
	for i, g := range n.identity.splitGroups() {
		for _, part := range split.Cover(theirs.Shares(g), n.identity.split().Shares(g)[host]) {
			tile := part.Tile()
			s[i] = append(s[i], place{
				shelf: proto.Shelf{Namespace: part.Share.Namespace(n.digest), Group: uint8(i), Ranks: uint8(len(part.Share))},
				rank:  uint8(part.Rank), tile: tile, rowBytes: int64(tile.Layers*tile.Heads) * n.identity.Groups[i].RowBytes,
			})
		}
	}
	return s
}

// checkFits refuses a source whose chunks are larger than a tier.
func (n *Namespace) checkFits(s source, caps proto.Caps) error {
	for i, places := range s {
		rows := int64(n.identity.Groups[i].chunkRows())
		for _, p := range places {
			if err := format.CheckFits(caps, p.shelf, p.rowBytes*rows); err != nil {
				return err
			}
		}
	}
	return nil
}

// appendShelves appends those of some places, each once. Places on one shelf are neighbours.
func appendShelves(shelves []proto.Shelf, places []place) []proto.Shelf {
	for _, p := range places {
		shelves = append(shelves, p.shelf)
	}
	return slices.Compact(shelves)
}

// shelves returns those that a hit in some groups needs. No groups stands for all.
func (s source) shelves(groups []int) (shelves []proto.Shelf) {
	for i, places := range s {
		if len(groups) == 0 || slices.Contains(groups, i) {
			shelves = appendShelves(shelves, places)
		}
	}
	return shelves
}
