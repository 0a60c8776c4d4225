package replay

import (
	"bytes"
	"encoding/binary"

	"github.com/telpher-io/telpher/kvcache"
)

// contentVersion is part of the identity. Change it with anything in this file or in exponents.go,
// or what earlier runs stored would count as mismatches.
const contentVersion = "1"

const (
	golden = 0x9e3779b97f4a7c15
	// compareBytes at a time are generated and compared, which keeps them in the CPU's first cache.
	compareBytes = 4096
)

// A content is an endless run of bytes that depends only on its value.
type content uint64

// contentOf returns what one rank keeps under a key.
func contentOf(key kvcache.Key, rank int) content {
	x := binary.LittleEndian.Uint64(key[:]) + uint64(rank)
	x = (x ^ x>>30) * golden
	x = (x ^ x>>27) * golden
	return content(x ^ x>>31)
}

// page returns the content of a part's page number n. No two words of a part of up to 16 GiB are equal.
func (c content) page(n int, pageBytes int64) content {
	return c + content(int64(n)*((pageBytes+7)/8))*golden
}

func (c content) word() uint64 { return uint64(c ^ c>>32) }

// fill writes the content's start to b, and returns what follows if len(b) is a whole number of words.
func (c content) fill(b []byte) content {
	for ; len(b) >= 32; b = b[32:] {
		second := c + golden
		third := second + golden
		fourth := third + golden
		binary.LittleEndian.PutUint64(b, c.word())
		binary.LittleEndian.PutUint64(b[8:], second.word())
		binary.LittleEndian.PutUint64(b[16:], third.word())
		binary.LittleEndian.PutUint64(b[24:], fourth.word())
		c = fourth + golden
	}
	for ; len(b) > 0; c += golden {
		var word [8]byte
		binary.LittleEndian.PutUint64(word[:], c.word())
		b = b[copy(b, word[:]):]
	}
	return c
}

// matches reports whether b is the content's start.
func (c content) matches(b []byte, scratch *[compareBytes]byte) bool {
	for len(b) > 0 {
		want := scratch[:min(len(b), len(scratch))]
		if c = c.fill(want); !bytes.Equal(b[:len(want)], want) {
			return false
		}
		b = b[len(want):]
	}
	return true
}
