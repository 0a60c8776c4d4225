// Package slabs lays out a coded part: a table, and then slabs that package codec
// encodes one by one. docs/reference/formats.md has the format.
package slabs

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/codec"
)

// ErrDamaged is wrapped by every error about a part's stored bytes.
var ErrDamaged = errors.New("undecodable part")

func damaged(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrDamaged, fmt.Sprintf(format, args...))
}

// Encode returns the stored form of a part, which has the cut's size, and its codec.
// If coding would not make it shorter, they are plain itself and 0.
func Encode(plain []byte, t codec.Type, cut *Cut) (stored []byte, codecNumber uint8) {
	if !t.IsFloat() || !cut.Codable() {
		return plain, 0
	}
	table := cut.NewTable(t)
	stored = make([]byte, table.End+cut.PaddedBytes)
	for s := range cut.All() {
		room := stored[table.End:][:s.Bytes()]
		size, _ := codec.Encode(room, plain[s.Offset:][:s.Bytes()], cut.Shape(t)) // It has the room.
		clear(room[size:])
		table.Add(uint32(len(room)), uint32(size))
	}
	if table.End >= cut.PlainBytes {
		return plain, 0
	}
	copy(stored, table.Bytes())
	return stored[:table.End], uint8(t)
}

// Decode fills plain, which has the part's plain size, from its stored form. After an error it holds nothing of use.
func Decode(codecNumber uint8, stored, plain []byte) error {
	if codecNumber == 0 {
		copy(plain, stored)
	}
	return decode(codecNumber, stored, int64(len(plain)), func(size int) (next []byte) {
		next, plain = plain[:size], plain[size:]
		return next
	})
}

// Verify returns the error that Decode would, and needs room for only one slab.
// Like Decode it finds only damage to the structure. The rest is for a checksum to find.
func Verify(codecNumber uint8, stored []byte, plainBytes int64) error {
	var room []byte
	return decode(codecNumber, stored, plainBytes, func(size int) []byte {
		room = slices.Grow(room, size)
		return room[:size]
	})
}

func decode(codecNumber uint8, stored []byte, plainBytes int64, nextSlab func(size int) []byte) error {
	if codecNumber == 0 {
		if int64(len(stored)) != plainBytes {
			return damaged("%d plain bytes, where %d are due", len(stored), plainBytes)
		}
		return nil
	}
	table, err := ReadTable(codecNumber, bytes.NewReader(stored), int64(len(stored)), plainBytes)
	if err != nil {
		return err
	}
	for i, e := range table.Entries {
		if err := codec.Decode(nextSlab(int(e.PlainBytes)), stored[e.Offset:][:e.StoredBytes]); err != nil {
			return damaged("slab %d: %v", i, err)
		}
	}
	return nil
}
