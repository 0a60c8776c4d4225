package replay

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"hash/crc32"
	"math"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/telpher-io/telpher/cmd/telpher/internal/model"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/kvcache"
)

func TestNoWordRepeats(t *testing.T) {
	seen := map[uint64]bool{}
	page := make([]byte, 520)
	for _, c := range chain(kvcache.Key{}, []uint64{0, 1, 2}) {
		for n := range 64 {
			contentOf(c.Key, n%2).page(n/2, int64(len(page))).fill(page)
			for word := range slices.Chunk(page, 8) {
				seen[binary.LittleEndian.Uint64(word)] = true
			}
		}
	}
	if want := 3 * 64 * len(page) / 8; len(seen) != want {
		t.Errorf("%d different words, of %d", len(seen), want)
	}
}

func TestEveryByteIsCompared(t *testing.T) {
	var scratch [compareBytes]byte
	for _, size := range []int{1, 7, 33, compareBytes + 45} {
		b := make([]byte, size)
		content(7).fill(b)
		for i := max(0, size-100); i < size; i++ {
			right := content(7).matches(b, &scratch)
			b[i] ^= 1
			if !right || content(7).matches(b, &scratch) {
				t.Fatalf("byte %d of %d is not told from a wrong one", i, size)
			}
			b[i] ^= 1
		}
	}
}

// Directories keep what earlier builds wrote, so the bytes may change only with contentVersion.
func TestContentIsStable(t *testing.T) {
	b := make([]byte, 12)
	contentOf(chain(kvcache.Key{}, []uint64{1})[0].Key, 1).page(3, 12).fill(b)
	if got := contentVersion + ":" + hex.EncodeToString(b); got != "1:2c992aa48981b508f96f058d" {
		t.Errorf("got %s", got)
	}
}

func TestContentCompressesAsPlanAssumes(t *testing.T) {
	var scratch [compareBytes]byte
	const pageBytes, blocks = 32 << 10, 16
	var sums []uint32
	for _, dataType := range []string{"bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"} {
		m, part := model.Model{DataType: dataType}, make([]byte, pageBytes*blocks)
		e := newExponents(m.Codec())
		for n := range blocks {
			e.fill(content(7).page(n, pageBytes), part[n*pageBytes:][:pageBytes])
		}
		stored, _ := slabs.Encode(part, m.Codec(), slabs.NewCut([]int64{pageBytes}, blocks, slabs.CutBytes))
		if ratio := float64(len(part)) / float64(len(stored)); math.Abs(ratio/m.Ratio()-1) > 0.03 {
			t.Errorf("%s shrinks by %.3f, where plan takes %v", dataType, ratio, m.Ratio())
		}
		sums = append(sums, crc32.ChecksumIEEE(part))
		for bit := range 16 {
			right := e.matches(7, part[:pageBytes], &scratch)
			part[pageBytes-1-bit/8] ^= 1 << (bit % 8)
			if !right || e.matches(7, part[:pageBytes], &scratch) {
				t.Fatalf("bit %d of %s is not told from a wrong one", bit, dataType)
			}
			part[pageBytes-1-bit/8] ^= 1 << (bit % 8)
		}
	}
	// These too may change only with contentVersion.
	testutil.Equal(t, "checksums", fmt.Sprintf("%x", sums), "[ec1c37ef cdac5280 4b6edf9b ef9f93b6]")
}

func TestCheckFindsFaultsOnTheDevice(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		ctx, shape := t.Context(), shapeOf(t, "tiny", 1, 0)
		cache := testutil.Must(kvcache.Open(ctx, kvcache.Options{RAMBytes: 1 << 20}))(t)
		defer cache.Close(ctx)
		r := testutil.Must(newRank(dev, testutil.Must(cache.Namespace(shape.identity()))(t), shape, 0, 3))(t)
		r.place(chain(kvcache.Key{}, []uint64{1, 2, 3}))
		page := func(tensor, position int) device.Memory {
			return testutil.Must(r.memory.Slice(int64(tensor)*r.tensorBytes+int64(r.blocks[position])*shape.PageBytes, shape.PageBytes))(t)
		}
		for name, test := range map[string]struct {
			fault func() error
			want  [4]bool // three chunks, and the blocks between them
		}{
			"none":                {func() error { return nil }, [4]bool{}},
			"nothing loaded":      {func() error { return r.poison(ctx) }, [4]bool{true, true, true}},
			"another block":       {func() error { return r.queue.Copy(page(0, 17), page(0, 18)) }, [4]bool{1: true}},
			"another tensor":      {func() error { return r.queue.Copy(page(7, 47), page(6, 47)) }, [4]bool{2: true}},
			"another chunk":       {func() error { return r.queue.Copy(page(3, 0), page(3, 16)) }, [4]bool{0: true}},
			"a block of no chunk": {func() error { return r.queue.Fill(page(7, 48), []byte{0}) }, [4]bool{3: true}},
		} {
			// A fill sends the whole mirror, so that has to be poisoned too.
			testutil.Check(t, r.poison(ctx))
			testutil.Check(t, r.copy(ctx, r.mirror, r.memory))
			testutil.Check(t, r.fill(ctx))
			testutil.Check(t, test.fault())
			wrong := make([]atomic.Bool, 3)
			strayed := testutil.Must(r.check(ctx, wrong))(t)
			if got := [4]bool{wrong[0].Load(), wrong[1].Load(), wrong[2].Load(), strayed}; got != test.want {
				t.Errorf("%s: found %v, want %v", name, got, test.want)
			}
		}
	})
}

func BenchmarkContent(b *testing.B) {
	var scratch [compareBytes]byte
	chunk, kv := make([]byte, 32<<20), newExponents(codec.BFloat16)
	for _, step := range []struct {
		name string
		run  func() bool
	}{
		{"limit: clear", func() bool { clear(chunk); return true }},
		{"fill", func() bool { return content(1).fill(chunk) != 1 }},
		{"fill, compressible", func() bool { kv.fill(1, chunk); return true }},
		{"check", func() bool { return content(1).matches(chunk, &scratch) }},
	} {
		content(1).fill(chunk)
		b.Run(step.name, func(b *testing.B) {
			b.SetBytes(int64(len(chunk)))
			for b.Loop() {
				if !step.run() {
					b.Fatal("wrong bytes")
				}
			}
		})
	}
}
