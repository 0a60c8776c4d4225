package codec

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

func TestRandomSlabsComeBack(t *testing.T) {
	const count = 300
	random, shrunk := rand.New(rand.NewPCG(1, 0)), 0
	for range count {
		s := randomSlab(random)
		if stored := roundTrip(t, s.plain, s.shape); len(stored) < len(s.plain) {
			shrunk++
		}
	}
	if shrunk < count/2 {
		t.Errorf("only %d slabs of %d were coded", shrunk, count)
	}
}

func TestEverySmallSizeComesBack(t *testing.T) {
	for _, typ := range floatTypes {
		shape := Shape{typ, 8}
		plain := generated(shape, 1100, 1)
		for size := range plain {
			roundTrip(t, plain[:size:size], shape)
		}
	}
}

// NaNs with every payload, infinities, denormals and both zeros are among them.
func TestEveryValueComesBack(t *testing.T) {
	for _, typ := range floatTypes {
		for _, s := range []slab{everyValue(typ), escapes(typ)} {
			if stored := roundTrip(t, s.plain, s.shape); len(stored) == len(s.plain) {
				t.Errorf("%v was stored raw, which proves nothing", typ)
			}
		}
	}
}

func TestWhatDoesNotShrinkIsRaw(t *testing.T) {
	kv := generated(Shape{Type: BFloat16}, 1<<14, 1)
	slabs := []slab{{Shape{}, kv}, {Shape{Type: 200}, kv}, {Shape{Type: BFloat16}, kv[:31]}, shrinksUntilLate(), breaksEven()}
	for _, typ := range floatTypes {
		slabs = append(slabs, slab{Shape{Type: typ}, testutil.RandomBytes(1, 1<<14)})
	}
	for _, s := range slabs {
		testutil.WantBytes(t, roundTrip(t, s.plain, s.shape), s.plain)
	}
}

func TestEncodeKeepsToItsRoom(t *testing.T) {
	s := shrinksUntilLate()
	dst := guards(len(s.plain) + guardBytes)
	testutil.Must(Encode(dst, s.plain, s.shape))(t)
	testutil.WantBytes(t, dst[len(s.plain):], guards(guardBytes))
	testutil.WantError(t, testutil.ErrOf(Encode(dst[:9], s.plain[:10], s.shape)), io.ErrShortBuffer, "9 bytes", "10")
}

func TestGeneratedDataMeetsTheTargets(t *testing.T) {
	for typ, target := range targets {
		for _, row := range []int{128, 256, 576} {
			if ratio := generatedRatio(t, Shape{typ, row}); ratio < target || ratio > 1.1*target {
				t.Errorf("%v in rows of %d has a ratio of %.3f, want a little over %v", typ, row, ratio, target)
			}
		}
	}
}

// Rows of zeros cost escapes, but they must not spoil the other rows' bases.
func TestZerosDoNotMoveTheBases(t *testing.T) {
	shape := Shape{BFloat16, 256}
	plain := generated(shape, 256*512, 1)
	clear(plain[240*512:])
	if ratio := float64(len(plain)) / float64(len(roundTrip(t, plain, shape))); ratio < 1.35 {
		t.Errorf("the ratio is %.3f", ratio)
	}
}

func TestGenerateDependsOnlyOnItsArguments(t *testing.T) {
	for _, shape := range []Shape{{}, {BFloat16, 100}, {Float8E4M3, 0}} {
		again := guards(1001)
		Generate(again, shape, 1)
		testutil.WantBytes(t, again, generated(shape, len(again), 1))
		if bytes.Equal(again, generated(shape, len(again), 2)) {
			t.Errorf("%v: two seeds give the same data", shape)
		}
	}
}

func TestTruncate(t *testing.T) {
	for _, c := range []struct {
		typ  Type
		x    float64
		want uint64
	}{
		{BFloat16, -1.5, 0xbfc0}, {BFloat16, 0, 0}, {Float16, 1, 0x3c00}, {Float16, math.Exp2(-24), 1}, {Float16, 1e9, 0x7bff},
		{Float8E4M3, 1.99, 0x3f}, {Float8E4M3, -math.Exp2(-7), 0x84}, {Float8E5M2, 1.25, 0x3d},
	} {
		testutil.Equal(t, fmt.Sprint(c.x, " as ", c.typ), c.typ.truncate(c.x), c.want)
	}
}

func TestNoAllocation(t *testing.T) {
	for _, typ := range floatTypes {
		shape := Shape{typ, 128}
		plain := generated(shape, 20_001, 1)
		dst := make([]byte, len(plain))
		testutil.Equal(t, "allocations", testing.AllocsPerRun(3, func() {
			size, err := Encode(dst, plain, shape)
			if err != nil || Decode(plain, dst[:size]) != nil {
				t.Fail()
			}
		}), 0)
	}
}

func TestDecodeNamesTheDamage(t *testing.T) {
	shape := Shape{Float16, 64}
	plain := generated(shape, 4096, 1)
	stored := encoded(t, plain, shape)
	l := testutil.Must(readLayout(stored, len(plain)))(t)
	with := func(at int, value byte) []byte { return slices.Replace(slices.Clone(stored), at, at+1, value) }
	for words, bad := range map[string][]byte{
		"7 bytes cannot stand":    stored[:7],
		"4097 bytes cannot stand": make([]byte, 4097),
		"unknown type 0":          with(0, 0),
		"unknown type 258":        with(1, 1),
		"0 channels":              with(2, 0),
		"65 channels":             with(2, 65),
		"1088 channels":           with(3, 4),
		"4097 bytes, not 4096":    with(4, 1),
		"before its strands":      stored[:l.words-1],
		"ends within strand 31":   stored[:len(stored)-1],
		"strand 0 has 1 words":    with(l.strands, 0),
		"1 bytes follow":          append(slices.Clone(stored), 0),
	} {
		testutil.WantError(t, Decode(plain, bad), ErrDamaged, words)
	}
}

func TestDecodeSurvivesDamage(t *testing.T) {
	const count = 300
	random, refused := rand.New(rand.NewPCG(2, 0)), 0
	for range count {
		s := randomSlab(random)
		if decodeGuarded(t, damage(random, encoded(t, s.plain, s.shape), len(s.plain)), len(s.plain)) != nil {
			refused++
		}
	}
	if refused < count/2 {
		t.Errorf("only %d slabs of %d were refused", refused, count)
	}
}

// decodeGuarded decodes twice, with different bytes in and after the buffers, which must make no difference and stay.
func decodeGuarded(t *testing.T, stored []byte, size int) error {
	plain := make([]byte, size)
	err := Decode(plain, slices.Clip(stored))
	again := guards(size + guardBytes)
	errAgain := Decode(again[:size], slices.Concat(stored, guards(guardBytes))[:len(stored)])
	testutil.Equal(t, "the error", fmt.Sprint(errAgain), fmt.Sprint(err))
	testutil.WantBytes(t, again[size:], guards(guardBytes))
	if err == nil {
		testutil.WantBytes(t, again[:size], plain)
	} else {
		testutil.WantError(t, err, ErrDamaged)
	}
	return err
}

// FuzzCodec takes its input both as a stored slab and as a plain one.
func FuzzCodec(f *testing.F) {
	for _, typ := range floatTypes {
		shape := Shape{typ, 16}
		plain := generated(shape, 1203, 1)
		f.Add(encoded(f, plain, shape), uint16(len(plain)), uint8(typ), int16(0))
		f.Add(plain, uint16(0), uint8(typ), int16(shape.RowElements))
	}
	f.Fuzz(func(t *testing.T, data []byte, size uint16, typ uint8, row int16) {
		_ = decodeGuarded(t, data, int(size)) // either verdict will do
		roundTrip(t, data, Shape{Type(typ % 6), int(row)})
	})
}

// The samples are stored data, which nothing rewrites. Each is from Generate, with a few
// outliers. The first has two tiles, and between them they have both codes and every section.
func TestSamples(t *testing.T) {
	for _, c := range []struct {
		shape  Shape
		size   int
		sha256 string
	}{
		{Shape{BFloat16, 0}, 16987, "a3a3a27c8e17e759"},
		{Shape{Float16, 40}, 3203, "4e449caa66a1d48d"},
		{Shape{Float8E4M3, 0}, 3005, "065b50981a169440"},
		{Shape{Float8E5M2, 24}, 3301, "4bb32cb54d37404d"},
	} {
		stored := testutil.Must(os.ReadFile(fmt.Sprintf("testdata/%v.slab", c.shape.Type)))(t)
		plain := make([]byte, c.size)
		testutil.Check(t, Decode(plain, stored))
		testutil.Equal(t, "the digest", fmt.Sprintf("%.8x", sha256.Sum256(plain)), c.sha256)
		testutil.WantBytes(t, encoded(t, plain, c.shape), stored)
	}
}
