package crc32c

import (
	"bytes"
	"errors"
	"hash/crc32"
	"math/rand/v2"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

func noise(size int) []byte { return testutil.RandomBytes(uint64(size), size) }

func TestKnownValue(t *testing.T) {
	if got := Update(Update(0, []byte("1234")), []byte("56789")); got != 0xE3069283 {
		t.Errorf("got %#x", got)
	}
}

func TestEqualsTheStandardLibrary(t *testing.T) {
	data, target, random := noise(2<<20), make([]byte, 2<<20), rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		start, piece := random.Uint32(), data[random.IntN(256):][:random.IntN(1<<random.IntN(21))]
		at := 32 * random.IntN(8)
		dst := target[at : at+len(piece)+1]
		clear(dst)
		want := crc32.Update(start, table, piece)
		if got, copied := Update(start, piece), Copy(start, dst, piece); got != want || copied != want {
			t.Fatalf("%d bytes after %#x: got %#x, and %#x while copying; want %#x", len(piece), start, got, copied, want)
		}
		if !bytes.Equal(dst[:len(piece)], piece) || dst[len(piece)] != 0 {
			t.Fatalf("%d bytes were not copied exactly to offset %d", len(piece), at)
		}
	}
	if !Wide() {
		testutil.Need(t, "avx512", errors.New("only the plain path ran, since the CPU lacks VPCLMULQDQ on 512 bits"))
	}
}

func BenchmarkUpdate(b *testing.B) {
	data := noise(512 << 10)
	for name, update := range map[string]func(){
		"ours":     func() { Update(0, data) },
		"standard": func() { crc32.Update(0, table, data) },
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(data)))
			for b.Loop() {
				update()
			}
		})
	}
}
