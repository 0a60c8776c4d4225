package codec

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

var floatTypes = []Type{BFloat16, Float16, Float8E4M3, Float8E5M2}

const guardBytes = 64

func guards(size int) []byte { return bytes.Repeat([]byte{0xc3}, size) }

func generated(shape Shape, size int, seed uint64) []byte {
	plain := make([]byte, size)
	Generate(plain, shape, seed)
	return plain
}

// encoded returns the stored form, with no room after it.
func encoded(t testing.TB, plain []byte, shape Shape) []byte {
	t.Helper()
	dst := bytes.Repeat([]byte{0xa5}, len(plain))
	return slices.Clip(dst[:testutil.Must(Encode(dst, plain, shape))(t)])
}

func roundTrip(t testing.TB, plain []byte, shape Shape) (stored []byte) {
	t.Helper()
	stored = encoded(t, plain, shape)
	back := bytes.Repeat([]byte{0x5a}, len(plain))
	testutil.Check(t, Decode(back, stored))
	testutil.WantBytes(t, back, plain)
	return stored
}

type slab struct {
	shape Shape
	plain []byte
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// randomSlab favours sizes at the edges of groups and tiles, and data at the edge of shrinking.
func randomSlab(random *rand.Rand) slab {
	shape := Shape{pick(random, floatTypes...), pick(random, 0, 8, 24, 100, 128, 256, 576, 1024, 1032, -8)}
	size := pick(random, random.IntN(100), random.IntN(3000), random.IntN(50_000), (1+random.IntN(4))<<13+random.IntN(41)-20)
	plain := generated(shape, size, random.Uint64())
	from := random.IntN(size + 1)
	part := plain[from:][:random.IntN(size-from+1)]
	switch random.IntN(7) {
	case 0:
		clear(part)
	case 1:
		copy(part, testutil.RandomBytes(random.Uint64(), len(part)))
	case 2:
		for range size / 50 {
			plain[random.IntN(size)] = byte(random.Uint32())
		}
	case 3:
		copy(plain, bytes.Repeat([]byte{pick[byte](random, 0, 0x7f, 0x80, 0xff)}, size))
	case 4:
		shape.Type = Type(random.IntN(7))
	}
	return slab{shape, plain}
}

// damage returns stored with a fault, most often in what the decoder takes sizes from.
func damage(random *rand.Rand, stored []byte, size int) []byte {
	bad := slices.Clone(stored)
	l, err := readLayout(stored, size)
	if err != nil {
		return bad[:random.IntN(len(bad)+1)]
	}
	table, words := bad[l.strands:][:l.strandCount()], bad[l.words:]
	switch random.IntN(8) {
	case 0:
		bad = bad[:pick(random, random.IntN(len(bad)), random.IntN(headerBytes+1), len(bad)-wordBytes, l.words)]
	case 1:
		bad = append(bad, make([]byte, pick(random, 1, wordBytes, size))...)
	case 2:
		bad[random.IntN(headerBytes)] ^= 1 << random.IntN(8)
	case 3:
		table[random.IntN(len(table))] = byte(random.Uint32())
	case 4:
		random.Shuffle(len(table), func(i, j int) { table[i], table[j] = table[j], table[i] })
	case 5:
		copy(words, bytes.Repeat([]byte{0xff}, len(words))) // escapes, which run far past the end
	case 6:
		copy(bad[headerBytes:l.strands], testutil.RandomBytes(random.Uint64(), l.strands))
	case 7:
		words[random.IntN(len(words))] ^= 1 << random.IntN(8)
	}
	return slices.Clip(bad)
}

// everyValue returns a slab that shrinks, although it has each of the type's bit patterns, all in its first tiles.
func everyValue(typ Type) slab {
	size := types[typ].bytes
	plain := make([]byte, max(4*size<<(8*size), 20_000))
	for value := range 1 << (8 * size) {
		plain[value*size], plain[value*size+size-1] = byte(value), byte(value>>(8*size-8))
	}
	// The rest shrinks best if it is all alike.
	copy(plain[size<<(8*size):], bytes.Repeat([]byte{0x3c}, len(plain)))
	return slab{Shape{Type: typ}, plain}
}

// escapes returns a slab that shrinks, although its first and last tiles are zeros, which are escapes.
func escapes(typ Type) slab {
	const tiles = 20
	shape, tileBytes := Shape{typ, 576}, tileGroups*groupElements*types[typ].bytes
	plain := bytes.Repeat([]byte{0x3c}, tiles*tileBytes+5)
	clear(plain[:tileBytes])
	clear(plain[(tiles-1)*tileBytes:])
	return slab{shape, plain}
}

// shrinksUntilLate returns a slab that is found not to shrink only after many tiles have been written.
func shrinksUntilLate() slab {
	const tileBytes = tileGroups * groupElements * 2
	shape := Shape{Type: BFloat16}
	plain := generated(shape, 12*tileBytes, 2)
	clear(plain[7*tileBytes:])
	return slab{shape, plain}
}

// breaksEven returns a slab whose coded form would be as long as it is, and so be taken for raw.
func breaksEven() slab { return slab{Shape{Type: BFloat16}, make([]byte, 96)} }

// edgeSlabs are whole chunks, and the cases that chance would seldom give.
func edgeSlabs() []slab {
	slabs := []slab{
		{Shape{Type: BFloat16}, nil}, escapes(BFloat16), escapes(Float8E4M3), everyValue(Float8E5M2), shrinksUntilLate(), breaksEven(),
	}
	for _, typ := range floatTypes {
		shape := Shape{typ, 256}
		slabs = append(slabs, slab{shape, generated(shape, 256*256*types[typ].bytes, 1)})
	}
	return slabs
}
