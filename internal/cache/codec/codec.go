// Package codec compresses slabs of KV cache without loss. It gives each
// exponent a short code, relative to its channel's mean, and keeps every other bit.
//
// docs/reference/formats.md has the format. encode.cuh and decode.cuh are the same codec for
// a GPU, and have to give the same bytes.
package codec

import (
	"errors"
	"fmt"
)

// ErrDamaged is wrapped by every error of Decode.
var ErrDamaged = errors.New("codec: damaged slab")

// Type is the type of a slab's elements, which are little-endian. Its values are stored.
type Type uint8

// The types. A slab of any other type is stored raw, as one of Bytes is.
const (
	Bytes Type = iota
	BFloat16
	Float16
	Float8E4M3
	Float8E5M2
)

var types = [...]struct {
	name         string
	bytes        int
	exponentBits uint
}{
	Bytes:      {name: "bytes"},
	BFloat16:   {"bf16", 2, 8},
	Float16:    {"fp16", 2, 5},
	Float8E4M3: {"e4m3", 1, 4},
	Float8E5M2: {"e5m2", 1, 5},
}

func (t Type) String() string {
	if int(t) >= len(types) {
		return fmt.Sprintf("type %d", uint8(t))
	}
	return types[t].name
}

// IsFloat reports whether the codec can shrink elements of this type.
func (t Type) IsFloat() bool { return t != Bytes && int(t) < len(types) }

// Shape describes a slab to the encoder. A wrong shape costs room, and never a bit.
type Shape struct {
	Type Type
	// RowElements is the number of elements that each token has, or 0 if that is unknown.
	RowElements int
}

// ShapeOfRows returns the shape of a slab whose rows have this size, which is 0 if it is unknown.
func (t Type) ShapeOfRows(rowBytes int) Shape {
	if !t.IsFloat() || rowBytes%types[t].bytes != 0 || rowBytes/types[t].bytes > maxChannels {
		return Shape{Type: t}
	}
	return Shape{t, rowBytes / types[t].bytes}
}
