// Package format is the stored format of a part: its name, its header and its
// checksums. docs/reference/formats.md states the same format for other readers.
package format

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/crc32c"
)

// Version is the format that this package writes, and the newest that it reads.
const Version = 2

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
	// Format 1 has its checksums here, in place of the rest.
	atPlainBytes = 384
	atExpiry     = 392
	atTenant     = 400
	atTokens     = 416
	atCodec      = 420
	atCipher     = 421
	atSums       = 512
)

var (
	// ErrForeign marks a file that does not begin as Telpher's do.
	ErrForeign = errors.New("not a Telpher file")
	// ErrNewer marks a format that a later release wrote.
	ErrNewer = errors.New("newer format")
	// ErrExpired marks a part whose time is up.
	ErrExpired = fmt.Errorf("%w: it has expired", proto.ErrNotFound)

	little = binary.LittleEndian
)

// A Header describes the data that follows it in a file.
type Header struct {
	Part   proto.Part
	Parent proto.Key
	// Label tells people which model the namespace belongs to.
	Label string
	// Form describes the data, and PlainBytes is its length once it is decoded.
	Form       proto.Form
	PlainBytes int64
	// Format1 marks a header of that version, which has plain data and no tokens, tenant or expiry.
	Format1    bool
	PieceBytes int64
	// Sums has a CRC32C for each piece of the data, the padding to a whole page included.
	Sums []uint32
	// Encrypted says that the data is. The checksums are then of the encrypted bytes, and Tags has each piece's tag.
	Encrypted bool
	Envelope  Envelope
	Tags      []byte
}

// Pieces returns how many checksums the data needs.
func (h *Header) Pieces() int { return int((h.Form.Bytes + h.PieceBytes - 1) / h.PieceBytes) }

// Piece returns where piece i lies within the padded data.
func (h *Header) Piece(i int) (offset, size int64) {
	offset = int64(i) * h.PieceBytes
	return offset, min(h.PieceBytes, proto.RoundUp(h.Form.Bytes)-offset)
}

// DataOffset returns the header's own length. It does not depend on the form, so a reader knows it beforehand.
func (h *Header) DataOffset() int64 {
	perPiece := int64(4)
	if h.Encrypted {
		perPiece += TagBytes
	}
	return proto.RoundUp(int64(h.sumsOffset()) + perPiece*h.mostPieces())
}

func (h *Header) mostPieces() int64 { return (h.PlainBytes + h.PieceBytes - 1) / h.PieceBytes }

func (h *Header) sumsOffset() int {
	if h.Format1 {
		return atPlainBytes
	}
	return atSums
}

// FileBytes returns the length of the whole file.
func (h *Header) FileBytes() int64 { return h.DataOffset() + proto.RoundUp(h.Form.Bytes) }

// Encode returns the header's bytes.
func (h *Header) Encode() []byte { return h.EncodeInto(make([]byte, h.DataOffset())) }

// EncodeInto is Encode into a buffer of DataOffset bytes.
func (h *Header) EncodeInto(b []byte) []byte {
	clear(b)
	copy(b, magic)
	little.PutUint32(b[atHeaderBytes:], uint32(len(b)))
	copy(b[atNamespace:], h.Part.Shelf.Namespace[:])
	copy(b[atKey:], h.Part.Key[:])
	copy(b[atParent:], h.Parent[:])
	little.PutUint64(b[atDataBytes:], uint64(h.Form.Bytes))
	little.PutUint32(b[atPieceBytes:], uint32(h.PieceBytes))
	b[atGroup], b[atRank], b[atRanks] = h.Part.Shelf.Group, h.Part.Rank, h.Part.Shelf.Ranks
	b[atLabelBytes] = uint8(copy(b[atLabel:atLabel+proto.MaxLabelBytes], h.Label))
	if little.PutUint32(b[atVersion:], 1); !h.Format1 {
		little.PutUint32(b[atVersion:], Version)
		little.PutUint64(b[atPlainBytes:], uint64(h.PlainBytes))
		little.PutUint64(b[atExpiry:], uint64(h.Form.Expiry))
		copy(b[atTenant:], h.Part.Shelf.Tenant[:])
		little.PutUint32(b[atTokens:], h.Form.Tokens)
		b[atCodec] = h.Form.Codec
	}
	if h.Encrypted {
		h.encodeSeal(b)
	}
	for i, sum := range h.Sums {
		little.PutUint32(b[h.sumsOffset()+4*i:], sum)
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
	if size == 0 || size%proto.PageBytes != 0 || size > proto.RoundUp(atSums+(4+TagBytes)*proto.MaxPartBytes/minPieceBytes) {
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
		Form:       proto.Form{Bytes: int64(little.Uint64(b[atDataBytes:]))},
		Format1:    little.Uint32(b[atVersion:]) == 1,
		PieceBytes: int64(little.Uint32(b[atPieceBytes:])),
	}
	if h.PlainBytes = h.Form.Bytes; !h.Format1 {
		h.Form.Codec, h.PlainBytes = b[atCodec], int64(little.Uint64(b[atPlainBytes:]))
		h.Form.Tokens, h.Part.Shelf.Tenant, h.Form.Expiry = little.Uint32(b[atTokens:]), proto.Tenant(b[atTenant:]), int64(little.Uint64(b[atExpiry:]))
	}
	h.Encrypted = !h.Format1 && b[atCipher] != 0
	if err := h.check(size); err != nil {
		return nil, err
	}
	if h.Encrypted {
		if err := h.decodeSeal(b); err != nil {
			return nil, err
		}
	}
	h.Sums = make([]uint32, h.Pieces())
	for i := range h.Sums {
		h.Sums[i] = little.Uint32(b[h.sumsOffset()+4*i:])
	}
	return h, nil
}

func (h *Header) check(headerBytes int64) error {
	switch {
	case !h.Part.Shelf.Valid() || h.Part.Rank >= h.Part.Shelf.Ranks:
		return corruptf("rank %d of %d", h.Part.Rank, h.Part.Shelf.Ranks)
	case h.PlainBytes > proto.MaxPartBytes || !h.Form.Holds(h.PlainBytes):
		return corruptf("%d bytes of data in codec %d, for %d plain ones", h.Form.Bytes, h.Form.Codec, h.PlainBytes)
	case h.PieceBytes < minPieceBytes || h.PieceBytes > maxPieceBytes || h.PieceBytes%proto.PageBytes != 0:
		return corruptf("pieces of %d bytes", h.PieceBytes)
	case h.DataOffset() != headerBytes:
		return corruptf("a header of %d bytes for %d plain bytes in pieces of %d", headerBytes, h.PlainBytes, h.PieceBytes)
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

// Serves checks that the part is one to load now, for a request of plainBytes.
func (h *Header) Serves(plainBytes int64, now time.Time) error {
	if h.PlainBytes != plainBytes {
		return corruptf("it has %d bytes of data, not %d", h.PlainBytes, plainBytes)
	}
	if h.Expired(now) {
		return ErrExpired
	}
	return nil
}

// Expired reports whether the part's time is up.
func (h *Header) Expired(now time.Time) bool {
	return h.Form.Expiry != 0 && now.Unix() >= h.Form.Expiry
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
