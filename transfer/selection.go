package transfer

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/limit"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// A selection is some descriptors of two sides, and room for their pieces.
// Those made by index are pooled, because a paged cache posts megabytes of them for each prompt.
type selection struct {
	local, remote picker
	pieces        []transport.Piece
	// The pickers' indices lie in room, or if that is nil in spare.
	room  *memory.Stage
	spare []uint32
}

var selections = sync.Pool{New: func() any { return new(selection) }}

// A picker has some of a side's descriptors, in order.
type picker struct {
	*side
	all     bool
	indices []uint32
	// on has the indices in their stead, unchecked, until they are fetched.
	on device.Memory
}

func everything(local, remote *side) *selection {
	return &selection{local: picker{side: local, all: true}, remote: picker{side: remote, all: true}}
}

// choose checks and copies the indices. It takes room over, which may be nil.
func choose(local, remote *side, chosen Selection, room *memory.Stage) (*selection, error) {
	s := selections.Get().(*selection)
	locals, remotes := min(len(chosen.Local), limit.Descriptors), min(len(chosen.Remote), limit.Descriptors)
	var both []uint32
	if s.room = room; room != nil {
		both = room.Indices()
	} else {
		s.spare = slices.Grow(s.spare, locals+remotes)
		both = s.spare
	}
	s.local.indices, s.remote.indices = both[:0:locals], both[locals:locals:locals+remotes]
	return s, cmp.Or(s.local.choose(local, chosen.Local, chosen.LocalOn), s.remote.choose(remote, chosen.Remote, chosen.RemoteOn))
}

func (s *selection) pickers() [2]*picker { return [2]*picker{&s.local, &s.remote} }

// holding calls read while nobody can free the indices that are on a device.
func (s *selection) holding(read func() error) error {
	for _, p := range s.pickers() {
		held := gpu.Memory(p.on)
		if !held.Enter() {
			return fault.Errorf(ErrClosed, "the memory of the %s indices", p.name)
		}
		defer held.Leave()
	}
	return read()
}

// fetch brings the indices that are on a device to the host, and checks them.
func (s *selection) fetch(ctx context.Context, engine *memory.Engine) error {
	return s.holding(func() (err error) {
		for _, p := range s.pickers() {
			if p.on != (device.Memory{}) && err == nil {
				var indices []int
				if indices, err = engine.ReadIndices(ctx, p.on); err == nil {
					err = p.choose(p.side, indices, device.Memory{})
				}
			}
		}
		return err
	})
}

func (s *selection) release() {
	if s.room != nil {
		s.room.Release()
	}
	s.local, s.remote, s.room = picker{}, picker{}, nil
	selections.Put(s)
}

const wideIndexBytes = 8

func (p *picker) choose(from *side, indices []int, on device.Memory) error {
	onDevice := on != device.Memory{}
	switch count := len(indices) + int(on.Size()/wideIndexBytes); {
	case onDevice && indices != nil:
		return fault.Invalidf("the %s side has indices both on the host and on a device", from.name)
	case on.Size()%wideIndexBytes != 0 || on.Address()%wideIndexBytes != 0:
		return fault.Invalidf("the %s indices are %d bytes at %#x: want aligned 64-bit integers", from.name, on.Size(), on.Address())
	case count > limit.Descriptors:
		return fault.Errorf(ErrLimit, "a selection of %d descriptors, where %d is the most", count, limit.Descriptors)
	}
	*p = picker{from, indices == nil && !onDevice, slices.Grow(p.indices[:0], len(indices))[:len(indices)], on}
	if narrow(p.indices, indices, len(from.descriptors)) {
		return nil
	}
	i := slices.IndexFunc(indices, func(index int) bool { return uint(index) >= uint(len(from.descriptors)) })
	return fault.Invalidf("%s index %d is %d, in a list of %d descriptors", from.name, i, indices[max(i, 0)], len(from.descriptors))
}

// narrow copies indices, and reports whether all are below end. Beside a GPU this is most of the host's work, so it takes four at a time.
func narrow(to []uint32, indices []int, end int) bool {
	last, signs := end-1, 0
	for ; len(indices) >= 4 && len(to) >= 4; to, indices = to[4:], indices[4:] {
		a, b, c, d := indices[0], indices[1], indices[2], indices[3]
		signs |= a | b | c | d | (last - a) | (last - b) | (last - c) | (last - d)
		to[0], to[1], to[2], to[3] = uint32(a), uint32(b), uint32(c), uint32(d)
	}
	for i, index := range indices {
		signs, to[i] = signs|index|(last-index), uint32(index)
	}
	return signs >= 0
}

func (p *picker) count() int {
	if p.all {
		return len(p.descriptors)
	}
	return len(p.indices) + int(p.on.Size()/wideIndexBytes)
}

func (p *picker) at(i int) *descriptor {
	if !p.all {
		i = int(p.indices[i])
	}
	return &p.descriptors[i]
}

// bytes stops counting once it is past maxBytes.
func (p *picker) bytes() (sum int64) {
	for i := 0; i < p.count() && sum <= maxBytes; i++ {
		sum += p.at(i).size
	}
	return sum
}

// pair lays both sides beside each other as two streams of bytes. It cuts them where
// either side has a gap, and nowhere else, which merges neighbours.
func (s *selection) pair() ([]transport.Piece, error) {
	locals, remotes := s.local.count(), s.remote.count()
	pieces, alike, bytes := s.pairAlike(slices.Grow(s.pieces[:0], max(locals, remotes)))
	var l, r descriptor
	for i, j := alike, alike; ; {
		for ; l.size == 0 && i < locals; i++ {
			l = *s.local.at(i)
		}
		for ; r.size == 0 && j < remotes; j++ {
			r = *s.remote.at(j)
		}
		size := min(l.size, r.size)
		if bytes += size; bytes > maxBytes {
			return nil, fault.Errorf(ErrLimit, "each side has more than %d bytes", int64(maxBytes))
		} else if size == 0 {
			break
		}
		pieces = transport.AppendPiece(pieces, transport.Piece{Local: l.key, Remote: r.key, LocalOffset: l.offset, RemoteOffset: r.offset, Size: size})
		l.offset, l.size = l.offset+size, l.size-size
		r.offset, r.size = r.offset+size, r.size-size
	}
	if s.pieces = pieces; l.size != r.size {
		return nil, fault.Invalidf("the local side has %d bytes in %d descriptors, and the remote side %d in %d",
			s.local.bytes(), locals, s.remote.bytes(), remotes)
	}
	return pieces, nil
}

// pairAlike is pair for as long as both sides are cut alike, as pages are. It is several times as fast.
func (s *selection) pairAlike(room []transport.Piece) (pieces []transport.Piece, count int, bytes int64) {
	pieces = room[:min(s.local.count(), s.remote.count())]
	// With nothing else in it, this loop waits for many scattered descriptors at once.
	for ; count < len(pieces); count++ {
		l, r, p := s.local.at(count), s.remote.at(count), &pieces[count]
		if l.size != r.size || l.size == 0 || bytes+l.size > maxBytes {
			break
		}
		p.Local, p.Remote, p.LocalOffset, p.RemoteOffset, p.Size = l.key, r.key, l.offset, r.offset, l.size
		bytes += l.size
	}
	for _, p := range pieces[:count] {
		room = transport.AppendPiece(room, p)
	}
	return room, count, bytes
}
