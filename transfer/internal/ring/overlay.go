package ring

import (
	"cmp"
	"container/heap"
	"slices"

	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// An overlay makes the later of two puts to the same bytes win, as it does on the direct path.
// Transports promise no order within a list.
type overlay struct {
	given  []transport.Piece
	layers []layer
	// open is a heap of the given pieces that have begun, the latest on top.
	open []uint32
}

// A layer is where a given piece begins. It is small, because sorting is most of the proxy's work.
type layer struct {
	offset        int64
	remote, piece uint32
}

func end(p *transport.Piece) int64 { return p.RemoteOffset + p.Size }

// resolve replaces pieces with ones that do not overlap at their destination.
func (o *overlay) resolve(pieces []transport.Piece) []transport.Piece {
	if ascending(pieces) {
		return pieces
	}
	o.given, o.layers = append(o.given[:0], pieces...), o.layers[:0]
	for i, p := range pieces {
		o.layers = append(o.layers, layer{p.RemoteOffset, p.Remote, uint32(i)})
	}
	slices.SortFunc(o.layers, func(a, b layer) int {
		if a.remote != b.remote {
			return cmp.Compare(a.remote, b.remote)
		}
		return cmp.Compare(a.offset, b.offset)
	})
	pieces = pieces[:0]
	for rest := o.layers; len(rest) > 0; {
		if p := &o.given[rest[0].piece]; len(rest) > 1 && rest[1].offset >= end(p) {
			pieces, rest = transport.AppendPiece(pieces, *p), rest[1:] // nothing overlaps it, as is usual
		} else {
			pieces, rest = o.flatten(pieces, rest)
		}
	}
	return pieces
}

func ascending(pieces []transport.Piece) bool {
	for i := 1; i < len(pieces); i++ {
		if last, p := &pieces[i-1], &pieces[i]; p.Remote < last.Remote || p.Remote == last.Remote && p.RemoteOffset < end(last) {
			return false
		}
	}
	return true
}

// flatten appends what is visible of the first layer and those that are chained to it by overlaps, and returns the others.
func (o *overlay) flatten(pieces []transport.Piece, rest []layer) ([]transport.Piece, []layer) {
	remote, at := rest[0].remote, rest[0].offset
	for {
		for len(rest) > 0 && rest[0].remote == remote && rest[0].offset == at {
			heap.Push(o, &rest[0])
			rest = rest[1:]
		}
		for len(o.open) > 0 && end(&o.given[o.open[0]]) <= at {
			heap.Pop(o)
		}
		if len(o.open) == 0 {
			return pieces, rest
		}
		top := o.given[o.open[0]]
		until := end(&top)
		if len(rest) > 0 && rest[0].remote == remote {
			until = min(until, rest[0].offset)
		}
		top.LocalOffset, top.RemoteOffset, top.Size = top.LocalOffset+at-top.RemoteOffset, at, until-at
		pieces, at = transport.AppendPiece(pieces, top), until
	}
}

func (o *overlay) Len() int           { return len(o.open) }
func (o *overlay) Less(i, j int) bool { return o.open[i] > o.open[j] }
func (o *overlay) Swap(i, j int)      { o.open[i], o.open[j] = o.open[j], o.open[i] }
func (o *overlay) Push(l any)         { o.open = append(o.open, l.(*layer).piece) }

func (o *overlay) Pop() any {
	o.open = o.open[:len(o.open)-1]
	return nil
}
