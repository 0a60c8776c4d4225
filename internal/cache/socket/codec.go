package socket

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"unsafe"
)

// A codec either appends fields to b or reads them from it, so that each
// message lists its fields once and the two directions cannot drift apart.
type codec struct {
	b       []byte
	reading bool
	err     error
}

func (c *codec) failf(format string, args ...any) {
	if c.err == nil {
		c.err = fmt.Errorf(format, args...)
	}
	c.b = nil
}

// raw codes exactly len(p) bytes.
func (c *codec) raw(p []byte) {
	switch {
	case !c.reading:
		c.b = append(c.b, p...)
	case len(c.b) < len(p):
		c.failf("it ends inside a field")
	default:
		c.b = c.b[copy(p, c.b):]
	}
}

// number codes an integer in width bytes, little-endian. Only a width of 8 keeps a sign.
func number[T ~uint8 | ~uint32 | ~uint64 | ~int | ~int64 | ~uintptr](c *codec, width int, p *T) {
	var b [8]byte
	if !c.reading {
		binary.LittleEndian.PutUint64(b[:], uint64(*p))
	}
	if c.raw(b[:width]); c.reading {
		*p = T(binary.LittleEndian.Uint64(b[:]))
	}
}

func (c *codec) float(p *float64) {
	bits := math.Float64bits(*p)
	if number(c, 8, &bits); c.reading {
		*p = math.Float64frombits(bits)
	}
}

func (c *codec) flag(p *bool) {
	var b uint8
	if *p {
		b = 1
	}
	if number(c, 1, &b); b > 1 {
		c.failf("a flag of %d", b)
	} else if c.reading {
		*p = b == 1
	}
}

// length codes the length of a list and, when reading, makes the list. It refuses
// more items than the rest of the message could hold at itemBytes each.
func length[T any](c *codec, p *[]T, itemBytes, most int) {
	n := len(*p)
	if number(c, 4, &n); !c.reading || n == 0 {
		return
	}
	if n > most || n > len(c.b)/itemBytes {
		c.failf("a list of %d items, in %d bytes and with a limit of %d", n, len(c.b), most)
		return
	}
	*p = slices.Grow(*p, n)[:n]
}

func list[T any](c *codec, p *[]T, itemBytes, most int, item func(*codec, *T)) {
	length(c, p, itemBytes, most)
	for i := range *p {
		item(c, &(*p)[i])
	}
}

// byteList is list in one copy, for items that are only bytes.
func byteList[T ~uint8 | ~[32]byte](c *codec, p *[]T, most int) {
	itemBytes := int(unsafe.Sizeof(*new(T)))
	length(c, p, itemBytes, most)
	c.raw(unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(*p))), len(*p)*itemBytes))
}

// text codes a string, cut to most bytes.
func (c *codec) text(p *string, most int) {
	b := []byte((*p)[:min(len(*p), most)])
	if byteList(c, &b, most); c.reading {
		*p = string(b)
	}
}
