// Package format is the stored format of a part: its name, its header and its
// checksums. docs/formats.md states the same format for other readers.
package format

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/crc32c"
)

// Version is the format that this package writes, and the newest that it reads.
const Version = 1

const (
	magic         = "TELPHKV\n"
	minPieceBytes = 64 << 10
	maxPieceBytes = 64 << 20
)

// Offsets of the header's fields. Those before atNamespace keep their place in every version.
const (
	atVersion     = 8
	atHeaderBytes = 12
	atHeaderSum   = 16
	atNamespace   = 20
	atKey         = 36
	atParent      = 68
	atDataBytes   = 100
	atPieceBytes  = 108
	atGroup       = 112
	atRank        = 113
	atRanks       = 114
	atLabelBytes  = 115
	atLabel       = 116
	atSums        = 384
)

var (
	// ErrForeign marks a file that does not begin as Telpher's do.
	ErrForeign = errors.New("not a Telpher file")
	// ErrNewer marks a format that a later release wrote.
	ErrNewer = errors.New("newer format")

	little = binary.LittleEndian
)

// A Header describes the data that follows it in a file.
type Header struct {
	Part   proto.Part
	Parent proto.Key
	// Label tells people which model the namespace belongs to.
	Label      string
	DataBytes  int64
	PieceBytes int64
	// Sums has a CRC32C for each piece of the data, the padding to a whole page included.
	Sums []uint32
}

// Pieces returns how many checksums the data needs.
func (h *Header) Pieces() int { return int((h.DataBytes + h.PieceBytes - 1) / h.PieceBytes) }

// Piece returns where piece i lies within the padded data.
func (h *Header) Piece(i int) (offset, size int64) {
	offset = int64(i) * h.PieceBytes
	return offset, min(h.PieceBytes, proto.RoundUp(h.DataBytes)-offset)
}

// DataOffset returns the header's own length.
func (h *Header) DataOffset() int64 { return proto.RoundUp(atSums + 4*int64(h.Pieces())) }

// FileBytes returns the length of the whole file.
func (h *Header) FileBytes() int64 { return h.DataOffset() + proto.RoundUp(h.DataBytes) }

// Encode returns the header's bytes.
func (h *Header) Encode() []byte { return h.EncodeInto(make([]byte, h.DataOffset())) }

// EncodeInto is Encode into a buffer of DataOffset bytes.
func (h *Header) EncodeInto(b []byte) []byte {
	clear(b)
	copy(b, magic)
	little.PutUint32(b[atVersion:], Version)
	little.PutUint32(b[atHeaderBytes:], uint32(len(b)))
	copy(b[atNamespace:], h.Part.Shelf.Namespace[:])
	copy(b[atKey:], h.Part.Key[:])
	copy(b[atParent:], h.Parent[:])
	little.PutUint64(b[atDataBytes:], uint64(h.DataBytes))
	little.PutUint32(b[atPieceBytes:], uint32(h.PieceBytes))
	b[atGroup], b[atRank], b[atRanks] = h.Part.Shelf.Group, h.Part.Rank, h.Part.Shelf.Ranks
	b[atLabelBytes] = uint8(copy(b[atLabel:atLabel+proto.MaxLabelBytes], h.Label))
	for i, sum := range h.Sums {
		little.PutUint32(b[atSums+4*i:], sum)
	}
	little.PutUint32(b[atHeaderSum:], headerSum(b))
	return b
}

func headerSum(b []byte) uint32 {
	return crc32c.Update(crc32c.Update(0, b[:atHeaderSum]), b[atNamespace:])
}

// HeaderBytes returns the header's length, given the first page of a file or as much of it as there is.
func HeaderBytes(start []byte) (int64, error) {
	if len(start) < atNamespace {
		return 0, corruptf("the file ends after %d bytes", len(start))
	}
	if string(start[:len(magic)]) != magic {
		return 0, fmt.Errorf("%w: %w", proto.ErrCorrupt, ErrForeign)
	}
	if version := little.Uint32(start[atVersion:]); version > Version {
		return 0, fmt.Errorf("%w: %w: version %d, where this release reads up to %d", proto.ErrCorrupt, ErrNewer, version, Version)
	} else if version == 0 {
		return 0, corruptf("format version 0")
	}
	size := int64(little.Uint32(start[atHeaderBytes:]))
	if size == 0 || size%proto.PageBytes != 0 || size > proto.RoundUp(atSums+4*proto.MaxPartBytes/minPieceBytes) {
		return 0, corruptf("a header of %d bytes", size)
	}
	return size, nil
}

// Decode checks and parses the header at the start of b. Every error wraps proto.ErrCorrupt.
func Decode(b []byte) (*Header, error) {
	size, err := HeaderBytes(b)
	if err != nil {
		return nil, err
	}
	if int64(len(b)) < size {
		return nil, corruptf("the file ends after %d bytes, inside its header", len(b))
	}
	b = b[:size]
	if little.Uint32(b[atHeaderSum:]) != headerSum(b) {
		return nil, corruptf("the header fails its checksum")
	}
	h := &Header{
		Part: proto.Part{
			Shelf: proto.Shelf{Namespace: proto.Namespace(b[atNamespace:]), Group: b[atGroup], Ranks: b[atRanks]},
			Key:   proto.Key(b[atKey:]),
			Rank:  b[atRank],
		},
		Parent:     proto.Key(b[atParent:]),
		Label:      string(b[atLabel:][:b[atLabelBytes]]),
		DataBytes:  int64(little.Uint64(b[atDataBytes:])),
		PieceBytes: int64(little.Uint32(b[atPieceBytes:])),
	}
	if err := h.check(size); err != nil {
		return nil, err
	}
	h.Sums = make([]uint32, h.Pieces())
	for i := range h.Sums {
		h.Sums[i] = little.Uint32(b[atSums+4*i:])
	}
	return h, nil
}

func (h *Header) check(headerBytes int64) error {
	switch {
	case !h.Part.Shelf.Valid() || h.Part.Rank >= h.Part.Shelf.Ranks:
		return corruptf("rank %d of %d", h.Part.Rank, h.Part.Shelf.Ranks)
	case h.DataBytes < 1 || h.DataBytes > proto.MaxPartBytes:
		return corruptf("%d bytes of data", h.DataBytes)
	case h.PieceBytes < minPieceBytes || h.PieceBytes > maxPieceBytes || h.PieceBytes%proto.PageBytes != 0:
		return corruptf("pieces of %d bytes", h.PieceBytes)
	case h.DataOffset() != headerBytes:
		return corruptf("a header of %d bytes for %d pieces", headerBytes, h.Pieces())
	}
	return nil
}

// Describes checks that the header belongs to a file of this name and length.
func (h *Header) Describes(part proto.Part, fileBytes int64) error {
	if h.Part != part {
		return corruptf("the file holds %s", Name(h.Part))
	}
	if fileBytes != h.FileBytes() {
		return corruptf("the file has %d bytes, not %d", fileBytes, h.FileBytes())
	}
	return nil
}

// CheckPiece compares the checksum of piece i, as read, with the recorded one.
func (h *Header) CheckPiece(i int, sum uint32) error {
	if sum != h.Sums[i] {
		return corruptf("piece %d of %d fails its checksum", i+1, len(h.Sums))
	}
	return nil
}

func corruptf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", proto.ErrCorrupt, fmt.Sprintf(format, args...))
}
