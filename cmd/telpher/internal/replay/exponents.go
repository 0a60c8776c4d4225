package replay

import (
	"bytes"
	"encoding/binary"

	"github.com/telpher-io/telpher/internal/cache/codec"
)

const (
	// exponentBytes of generated KV stay in the CPU's second cache.
	exponentBytes = 256 << 10
	// rowBytes is a whole number of generated rows, in any type.
	rowBytes = 512
)

// exponents make a content compress as KV does, at little more than the cost of copying it.
// The codec looks only at exponents, so they are taken from generated KV, and every other bit stays the content's own.
type exponents struct {
	// mask has their bits in a word. kv goes on for compareBytes beyond exponentBytes.
	mask uint64
	kv   []byte
}

func newExponents(t codec.Type) *exponents {
	masks := map[codec.Type]uint64{codec.BFloat16: 0x7f80, codec.Float16: 0x7c00, codec.Float8E4M3: 0x7878, codec.Float8E5M2: 0x7c7c}
	e := &exponents{mask: masks[t] * 0x0001000100010001, kv: make([]byte, exponentBytes+compareBytes)}
	codec.Generate(e.kv, codec.Shape{Type: t}, 1)
	return e
}

// impose overwrites the exponents in the whole words of b, which is up to compareBytes at some offset of a content.
func (e *exponents) impose(b []byte, c content, offset int) {
	kv := e.kv[(int(c.word()%exponentBytes)/rowBytes*rowBytes+offset)%exponentBytes:][:len(b)]
	for mask := e.mask; len(b) >= 8 && len(kv) >= 8; b, kv = b[8:], kv[8:] {
		binary.LittleEndian.PutUint64(b, binary.LittleEndian.Uint64(b)&^mask|binary.LittleEndian.Uint64(kv)&mask)
	}
}

// fill is content.fill, with these exponents.
func (e *exponents) fill(c content, b []byte) {
	for at, next := 0, c; at < len(b); at += compareBytes {
		piece := b[at:min(at+compareBytes, len(b))]
		next = next.fill(piece)
		e.impose(piece, c, at)
	}
}

// matches is content.matches, with these exponents.
func (e *exponents) matches(c content, b []byte, scratch *[compareBytes]byte) bool {
	for at, next := 0, c; at < len(b); at += compareBytes {
		want := scratch[:min(compareBytes, len(b)-at)]
		next = next.fill(want)
		if e.impose(want, c, at); !bytes.Equal(b[at:][:len(want)], want) {
			return false
		}
	}
	return true
}
