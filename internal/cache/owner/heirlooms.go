package owner

import (
	"encoding/binary"
	"errors"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// Heirlooms encode themselves, since clients wait for that, and reflection takes ten times as long.
// A release that needs another encoding gives the Estate another field.
type Heirlooms []Heirloom

var errHeirlooms = errors.New("the list of chunks is malformed")

// GobEncode writes their number, and then each with a shelf only where that changes. Numbers are varints.
func (list Heirlooms) GobEncode() ([]byte, error) {
	b := make([]byte, 0, 64*len(list))
	put := func(numbers ...int64) {
		for _, n := range numbers {
			b = binary.AppendUvarint(b, uint64(n))
		}
	}
	put(int64(len(list)))
	for i := range list {
		h := &list[i]
		changes := i == 0 || h.Shelf != list[i-1].Shelf
		if put(int64(count(changes)), int64(len(h.Parts))); changes {
			b = append(append(append(b, h.Shelf.Namespace[:]...), h.Shelf.Tenant[:]...), h.Shelf.Group, h.Shelf.Ranks)
		}
		b = append(b, h.Key[:]...)
		for _, p := range h.Parts {
			put(int64(p.Rank), int64(p.Unwritten), int64(p.Form.Codec), int64(p.Form.Tokens), p.Form.Bytes, p.Form.Expiry, p.PlainBytes, int64(len(p.Extents)))
			for _, extent := range p.Extents {
				put(extent.Offset, extent.Size)
			}
		}
	}
	return b, nil
}

// GobDecode is the inverse of GobEncode.
func (list *Heirlooms) GobDecode(b []byte) (err error) {
	number := func() int64 {
		n, size := binary.Uvarint(b)
		if size <= 0 {
			err, b = errHeirlooms, nil
			return 0
		}
		b = b[size:]
		return int64(n)
	}
	// Each item takes a byte at least.
	length := func() int {
		n := uint64(number())
		if n > uint64(len(b)) {
			err, n, b = errHeirlooms, 0, nil
		}
		return int(n)
	}
	fill := func(into []byte) { b = b[copy(into, b):] }
	var parts stock[HeirloomPart]
	var extents stock[arena.Extent]
	var shelf proto.Shelf
	*list = make(Heirlooms, length())
	for i := 0; i < len(*list) && err == nil; i++ {
		h, changes := &(*list)[i], number() != 0
		if h.Parts = parts.take(length()); changes {
			var small [2]byte
			fill(shelf.Namespace[:])
			fill(shelf.Tenant[:])
			fill(small[:])
			shelf.Group, shelf.Ranks = small[0], small[1]
		}
		h.Shelf = shelf
		fill(h.Key[:])
		for j := range h.Parts {
			p := &h.Parts[j]
			p.Rank, p.Unwritten = uint8(number()), uint8(number())
			p.Form = proto.Form{Codec: uint8(number()), Tokens: uint32(number()), Bytes: number(), Expiry: number()}
			p.PlainBytes = number()
			p.Extents = extents.take(length())
			for k := range p.Extents {
				p.Extents[k] = arena.Extent{Offset: number(), Size: number()}
			}
		}
	}
	if len(b) > 0 {
		return errHeirlooms
	}
	return err
}

// A stock cuts short slices from long ones.
type stock[T any] []T

func (s *stock[T]) take(n int) (taken []T) {
	if len(*s) < n {
		*s = make([]T, max(n, 256))
	}
	taken, *s = (*s)[:n:n], (*s)[n:]
	return taken
}
