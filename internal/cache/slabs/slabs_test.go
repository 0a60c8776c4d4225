package slabs

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/testutil"
)

func generated(t codec.Type, size int64) []byte {
	plain := make([]byte, size)
	codec.Generate(plain, codec.Shape{Type: t}, 1)
	return plain
}

func TestCutsTileTheirParts(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 300 {
		blocks, pages := 1+random.IntN([]int{4, 40, 700}[random.IntN(3)]), make([]int64, 1+random.IntN(3))
		for i := range pages {
			pages[i] = []int64{1, 15, 4101, CutBytes, CutBytes + 1, 2 * CutBytes, 1 + random.Int64N(1<<20)}[random.IntN(7)]
		}
		cut := NewCut(pages, blocks, CutBytes)
		table := NewTable(codec.BFloat16, cut.Count)
		var count int
		var plain, padded int64
		for s := range cut.All() {
			if s.Number != count || s.Offset != plain || s.Bytes() < 1 || s.Bytes() > CutBytes || s.Pages > CutPages || s.InPage%alignment != 0 {
				t.Fatalf("%d blocks of %v: %+v follows %d slabs of %d bytes", blocks, pages, s, count, plain)
			}
			count, plain, padded = count+1, plain+s.Bytes(), padded+Padded(s.Bytes())
			table.Add(uint32(s.Bytes()), 1)
		}
		testutil.Check(t, cut.Check(table))
		table.Entries[random.IntN(count)].PlainBytes++
		testutil.WantError(t, cut.Check(table), ErrDamaged)
		if count != cut.Count || plain != cut.PlainBytes || padded != cut.PaddedBytes {
			t.Fatalf("%d blocks of %v: %d slabs of %d and %d bytes in %+v", blocks, pages, count, plain, padded, cut)
		}

		first := random.IntN(blocks)
		wanted := 1 + random.IntN(blocks-first)
		from, to := cut.Covering(0, first, wanted)
		_, all := cut.Covering(0, 0, blocks)
		for i := range all {
			if s := cut.Slab(0, i); (s.FirstPage < first+wanted && first < s.FirstPage+s.Pages) != (from <= i && i < to) {
				t.Fatalf("%d blocks from %d on are said to be in slabs %d to %d, but here is %+v", wanted, first, from, to, s)
			}
		}
	}
}

func TestCutsAtTheLimits(t *testing.T) {
	for _, c := range []struct {
		pages         []int64
		blocks, count int
		codable       bool
	}{
		{slices.Repeat([]int64{256 << 10}, 32), 4, 256, true},
		{[]int64{16 << 30}, 1, 1 << 17, true},
		{slices.Repeat([]int64{16 << 10}, 1<<16), 16, 1 << 17, true},
		{slices.Repeat([]int64{4}, 1<<16), 1 << 16, 1 << 24, false},
		{[]int64{1}, 1, 1, false},
	} {
		if cut := NewCut(c.pages, c.blocks, CutBytes); cut.Count != c.count || cut.Codable() != c.codable {
			t.Errorf("%d blocks of %d pages of %d: %d slabs, codable: %t", c.blocks, len(c.pages), c.pages[0], cut.Count, cut.Codable())
		}
	}
}

func TestPartsComeBack(t *testing.T) {
	cut := NewCut([]int64{300_002, 4096, 6, 4101}, 3, CutBytes)
	for typ := codec.Bytes; typ <= codec.Float8E5M2; typ++ {
		for _, data := range []codec.Type{typ, codec.Bytes} {
			plain := generated(data, cut.PlainBytes)
			stored, number := Encode(plain, typ, cut)
			if number != uint8(data) || (number != 0) != (len(stored) < len(plain)) {
				t.Errorf("%v as %v: codec %d, and %d bytes for %d", data, typ, number, len(stored), len(plain))
			}
			got := make([]byte, len(plain))
			testutil.Check(t, errors.Join(Decode(number, stored, got), Verify(number, stored, cut.PlainBytes)))
			testutil.WantBytes(t, got, plain)
		}
	}
}

// The sample is never rewritten: it is what users have stored.
func TestStoredSample(t *testing.T) {
	cut := NewCut([]int64{1024, 6, 2048}, 2, CutBytes)
	stored, plain := testutil.Must(os.ReadFile("testdata/bf16.part"))(t), make([]byte, cut.PlainBytes)
	testutil.Check(t, Decode(1, stored, plain))
	testutil.WantBytes(t, plain, generated(codec.BFloat16, cut.PlainBytes))
	testutil.Check(t, cut.Check(testutil.Must(ReadTable(1, bytes.NewReader(stored), int64(len(stored)), cut.PlainBytes))(t)))
}

func TestDamageIsNamed(t *testing.T) {
	cut := NewCut([]int64{4096, 8192}, 2, CutBytes)
	sound, _ := Encode(generated(codec.BFloat16, cut.PlainBytes), codec.BFloat16, cut)
	set := func(at int, value byte) []byte { return slices.Concat(sound[:at], []byte{value}, sound[at+1:]) }
	for mention, stored := range map[string][]byte{
		"reading its header": sound[:39],
		"version 2":          set(0, 2),
		"codec 3":            set(2, 3),
		"16777218 slabs":     set(7, 1),
		"24577 bytes":        set(8, 1),
		"with a shape":       set(20, 1),
		"slab 0 has":         set(headerBytes+6, 1),
		"stand for 24577":    set(headerBytes, 1),
		"its slabs end":      sound[:len(sound)-16],
		"slab 0: codec":      set(tableAlignment, 9),
	} {
		if err := Verify(1, stored, cut.PlainBytes); !errors.Is(err, ErrDamaged) || !strings.Contains(err.Error(), mention) {
			t.Errorf("got %v, want an error about %q", err, mention)
		}
	}
	if err := Verify(0, sound, cut.PlainBytes); !errors.Is(err, ErrDamaged) {
		t.Errorf("a short plain part: %v", err)
	}
}

func TestCutRefusesOtherSlabs(t *testing.T) {
	cut, table := NewCut([]int64{4096, 8192}, 1, CutBytes), NewTable(codec.Float16, 2)
	table.Add(4096, 100)
	table.Add(8192, 100)
	testutil.Check(t, cut.Check(table))
	for _, other := range [][]int64{{8192, 4096}, {12288}} {
		if err := NewCut(other, 1, CutBytes).Check(table); !errors.Is(err, ErrDamaged) {
			t.Errorf("pages of %v: %v", other, err)
		}
	}
	table.Heads = Heads{1, 2, 3, 4, 5, 6}
	read := testutil.Must(ReadTable(2, bytes.NewReader(table.Bytes()), table.End, cut.PlainBytes))(t)
	if read.Heads != table.Heads || cut.Check(read) == nil {
		t.Errorf("a table of heads came back as %+v, or passed for opaque pages", read.Heads)
	}
}

func FuzzDecode(f *testing.F) {
	cut := NewCut([]int64{700, 6, 1024}, 2, 1024)
	for typ := codec.BFloat16; typ <= codec.Float8E5M2; typ++ {
		stored, number := Encode(bytes.Repeat([]byte{0x3c}, int(cut.PlainBytes)), typ, cut)
		f.Add(number, stored, uint16(cut.PlainBytes))
	}
	f.Fuzz(func(t *testing.T, number uint8, stored []byte, size uint16) {
		plain := make([]byte, size)
		err := Decode(number, slices.Clip(stored), plain)
		if verdict := Verify(number, stored, int64(size)); (verdict == nil) != (err == nil) || err != nil && !errors.Is(err, ErrDamaged) {
			t.Fatalf("Decode says %v, and Verify %v", err, verdict)
		}
		if err != nil || size == 0 {
			return
		}
		again := make([]byte, size)
		stored, number = Encode(plain, codec.Type(number), NewCut([]int64{int64(size)}, 1, 1024))
		testutil.Check(t, Decode(number, stored, again))
		testutil.WantBytes(t, again, plain)
	})
}
