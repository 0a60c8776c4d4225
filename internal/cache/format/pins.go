package format

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

const (
	pinsMagic   = "TELPHPN\n"
	pinsVersion = 1
	// A list of pins begins as a header does: magic, version, length and checksum.
	atPins   = atNamespace
	pinBytes = 74
	// MaxPinsBytes is the length of the longest list.
	MaxPinsBytes = atPins + pinBytes*proto.MaxPins
)

// A Pin keeps one chunk of one shelf until a Unix time in seconds. Its fields are in the order of the file's.
type Pin struct {
	Shelf proto.Shelf
	Key   proto.Key
	Until int64
}

// EncodePins returns the bytes of a list.
func EncodePins(pins []Pin) []byte {
	b := append(make([]byte, 0, atPins+pinBytes*len(pins)), pinsMagic...)[:atPins]
	for _, p := range pins {
		b = append(append(b, p.Shelf.Namespace[:]...), p.Shelf.Group, p.Shelf.Ranks)
		b = little.AppendUint64(append(append(b, p.Shelf.Tenant[:]...), p.Key[:]...), uint64(p.Until))
	}
	little.PutUint32(b[atVersion:], pinsVersion)
	little.PutUint32(b[atHeaderBytes:], uint32(len(b)))
	little.PutUint32(b[atHeaderSum:], headerSum(b))
	return b
}

// DecodePins checks and parses a whole list. Every error wraps proto.ErrCorrupt.
func DecodePins(b []byte) ([]Pin, error) {
	switch {
	case len(b) < atPins || !bytes.HasPrefix(b, []byte(pinsMagic)):
		return nil, fmt.Errorf("%w: %w", proto.ErrCorrupt, ErrForeign)
	case little.Uint32(b[atVersion:]) > pinsVersion:
		return nil, fmt.Errorf("%w: %w", proto.ErrCorrupt, ErrNewer)
	case int64(little.Uint32(b[atHeaderBytes:])) != int64(len(b)) || (len(b)-atPins)%pinBytes != 0 || little.Uint32(b[atHeaderSum:]) != headerSum(b):
		return nil, corruptf("the list of pins fails its checksum")
	}
	pins := make([]Pin, (len(b)-atPins)/pinBytes)
	_, err := binary.Decode(b[atPins:], little, pins)
	return pins, err
}
