package partmover

import (
	"bytes"
	"slices"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/internal/testutil/rowtest"
)

// A worker is a tile in a rig's memory, with room for two chunks.
type worker struct {
	rowtest.Memory
	tile  Tile
	image []byte
}

// An interval is a range of layers or of heads.
type interval struct{ first, count int }

func (r *rig) worker(c *rowtest.Chunk, layers, heads interval, blockRows int, order rowtest.Order, grain int64) *worker {
	w := &worker{Memory: rowtest.Memory{
		FirstLayer: layers.first, FirstHead: heads.first, Counts: [4]int{layers.count, 2 * c.Rows / blockRows, heads.count, blockRows}, RowBytes: c.RowBytes,
	}}
	w.Arrange(order, func() int64 { return grain * (r.random.Int64N(4) / 3) })
	start := slabs.Padded(r.localUsed) + grain
	r.localUsed, w.image = start+w.Bytes, r.want[start:][:w.Bytes]
	w.tile = Tile{FirstLayer: layers.first, FirstHead: heads.first, Heads: heads.count, BlockRows: blockRows, RowBytes: int64(c.RowBytes)}
	for i := range layers.count {
		offset, size := w.Tensor(i)
		t := HeadTensor{testutil.Must(r.local.Slice(start+offset, size))(r), w.Strides[rowtest.Block], w.Strides[rowtest.Head], w.Strides[rowtest.Row], layers.first + i}
		if w.tile.Tensors = append(w.tile.Tensors, t); !w.tile.Holds(&t) {
			r.Fatalf("%+v is refused", w.Memory)
		}
	}
	return w
}

func headsOf(c *rowtest.Chunk, layers, heads interval) slabs.Heads {
	return slabs.Heads{
		FirstLayer: uint32(layers.first), Layers: uint32(layers.count), FirstHead: uint32(heads.first), Heads: uint32(heads.count),
		Tokens: uint32(c.Rows), RowBytes: uint32(c.RowBytes),
	}
}

// plainPart returns what a part has to stand for.
func plainPart(c *rowtest.Chunk, layers, heads interval, rows int) (plain []byte) {
	for layer := range layers.count {
		for head := range heads.count {
			plain = append(plain, c.Head(layers.first+layer, heads.first+head)[:rows*c.RowBytes]...)
		}
	}
	return plain
}

// blocksFor returns random blocks for a chunk's first rows.
func (r *rig) blocksFor(w *worker, rows int) []int {
	return r.random.Perm(w.Counts[rowtest.Block])[:(rows+w.tile.BlockRows-1)/w.tile.BlockRows]
}

// storeTile stores a worker's part, and compares it with package slabs.
func (r *rig) storeTile(w *worker, whole *rowtest.Chunk, layers, heads interval, rows int, elements codec.Type) *chunk {
	r.Helper()
	g, plain := r.NewHeadGroup(&w.tile, headsOf(whole, layers, heads), elements), plainPart(whole, layers, heads, rows)
	c := &chunk{Part{Group: g, Blocks: r.blocksFor(w, rows), Rows: rows, Host: r.extents(int64(len(plain)))}, plain}
	w.Put(w.image, whole, 0, c.Blocks, rows)
	r.upload()
	want := plain
	if c.Form = r.store(r.Context(), c).succeed(r)[0].Form; c.Form.Codec != 0 {
		want, _ = slabs.Encode(plain, elements, g.cut.Short(rows))
	}
	testutil.Equal(r, "the stored size", c.Form.Bytes, int64(len(want)))
	testutil.WantBytes(r, c.hostBytes(), slices.Concat(want, bytes.Repeat([]byte{poison}, len(plain)-len(want))))
	return c
}

// around returns a random interval, of three layers or heads, that has some of another.
func (r *rig) around(other interval) interval {
	const count = 3
	shared := other.first + r.random.IntN(other.count)
	first := r.random.IntN(shared + 1)
	return interval{first, shared + 1 - first + r.random.IntN(count-shared)}
}

func TestAnyTileLoadsItsSliceOfAnyPart(t *testing.T) {
	everywhere(t, 4<<20, func(r *rig) {
		coded := 0
		for round := range r.rounds(120) {
			r.localUsed, r.pinnedUsed = 0, 0
			r.wipe()
			shape := [][2]int{{48, 256}, {96, 512}, {64, 1152}, {24, 102}, {600, 16}, {2, 20_016}, {12, 1}, {96, 128}}[round%8]
			chunkRows, elements, grain := shape[0], codec.Type(1+round/8%4), []int64{1, 16, 16}[r.random.IntN(3)]
			whole := rowtest.NewChunk(3, 3, chunkRows, shape[1], []codec.Type{elements, elements, codec.Bytes}[r.random.IntN(3)], uint64(round))
			newWorker := func(layers, heads interval) *worker {
				blockRows := 1 + r.random.IntN(chunkRows)
				for chunkRows%blockRows != 0 {
					blockRows--
				}
				return r.worker(whole, layers, heads, blockRows, rowtest.AnyOrder(r.random), grain)
			}
			rows := []int{chunkRows, 1 + r.random.IntN(chunkRows)}[r.random.IntN(2)]
			layers, heads := r.around(interval{0, 3}), r.around(interval{0, 3})
			c := r.storeTile(newWorker(layers, heads), whole, layers, heads, rows, []codec.Type{elements, elements, elements, codec.Bytes}[r.random.IntN(4)])
			if c.Form.Codec != 0 {
				coded++
			}

			w := newWorker(r.around(layers), r.around(heads))
			c.Group, c.Blocks = r.NewHeadGroup(&w.tile, headsOf(whole, layers, heads), elements), r.blocksFor(w, rows)
			if r.random.IntN(2) == 0 {
				c.First = r.random.IntN(len(c.Blocks))
				c.Blocks = c.Blocks[c.First:][:1+r.random.IntN(len(c.Blocks)-c.First)]
			}
			loading, _ := r.load(r.Context(), r.random.IntN(2) == 0, c)
			loading.succeed(r)
			w.Put(w.image, only(whole, layers, heads), c.First, c.Blocks, rows)
			r.verify()
		}
		if coded == 0 {
			r.Error("no part was coded")
		}
	})
}

// only returns a chunk that is poison outside one part.
func only(c *rowtest.Chunk, layers, heads interval) *rowtest.Chunk {
	part := *c
	part.Bytes = bytes.Repeat([]byte{poison}, len(c.Bytes))
	for layer := layers.first; layer < layers.first+layers.count; layer++ {
		for head := heads.first; head < heads.first+heads.count; head++ {
			copy(part.Head(layer, head), c.Head(layer, head))
		}
	}
	return &part
}

// The sizes of a GPU: vLLM's usual rows, latent attention's, and the most pages that a block keeps.
func TestFullSizedHeads(t *testing.T) {
	test := func(r *rig) {
		one, two := interval{0, 1}, interval{0, 2}
		for _, shape := range []struct{ rowBytes, rows, storedBlock, loadedBlock int }{{512, 256, 64, 1}, {1152, 200, 16, 128}} {
			r.localUsed, r.pinnedUsed = 0, 0
			r.wipe()
			whole := rowtest.NewChunk(1, 2, 256, shape.rowBytes, codec.BFloat16, 1)
			c := r.storeTile(r.worker(whole, one, two, shape.storedBlock, rowtest.TokenMajor, 16), whole, one, two, shape.rows, codec.BFloat16)
			if float64(len(c.plain)) < 1.45*float64(c.Form.Bytes) {
				r.Errorf("%d bytes were stored as %+v", len(c.plain), c.Form)
			}
			w := r.worker(whole, one, interval{1, 1}, shape.loadedBlock, rowtest.HeadMajor, 16)
			c.Group, c.Blocks = r.NewHeadGroup(&w.tile, headsOf(whole, one, two), codec.BFloat16), r.blocksFor(w, shape.rows)
			loading, _ := r.load(r.Context(), true, c)
			loading.succeed(r)
			w.Put(w.image, whole, 0, c.Blocks, shape.rows)
			r.verify()
		}
	}
	devicetest.Each(t, func(t *testing.T, dev *device.Device) { test(newRig(t, dev, tuningFor(dev), 2<<20)) })
	t.Run("emulated", func(t *testing.T) {
		tune := onGPU
		tune.loadBytes, tune.storeBytes = 1<<20, 1<<20
		test(newEmulatedRig(t, tune, 2<<20))
	})
}

func TestOnlyWantedSlabsCrossAndEachRunIsOneCopy(t *testing.T) {
	tune := onGPU
	tune.loadBytes, tune.storeBytes = 8<<20, 1<<20
	r, all := newRig(t, devicetest.Open(t, "host"), tune, 8<<20), interval{0, 4}
	whole := rowtest.NewChunk(4, 4, 256, 512, codec.BFloat16, 1)
	for _, elements := range []codec.Type{codec.BFloat16, codec.Bytes} {
		for _, want := range []struct {
			layers, heads interval
			copies        int
		}{{all, all, 1}, {interval{1, 2}, all, 1}, {all, interval{1, 2}, 4}, {interval{2, 2}, interval{3, 1}, 2}} {
			r.localUsed = 0
			w := r.worker(whole, want.layers, want.heads, 64, rowtest.HeadMajor, 16)
			c := &chunk{Part{Group: r.NewHeadGroup(&w.tile, headsOf(whole, all, all), elements), Blocks: []int{3, 0, 5, 1}, Host: []device.Memory{r.pinned}}, whole.Bytes}
			encode(c)
			m, b := &move{Part: c.Part, ctx: t.Context(), progress: r.NewProgress(1, 1, false)}, r.loads.backlog.free[0]
			testutil.Check(t, r.loads.prepare(m))
			b.reset()
			b.arguments.scratch = r.loads.scratch[0]
			take(r.loads, b, m)
			m.kept.Release()

			var crossed, wanted int64
			for _, piece := range b.crossing.host {
				crossed += piece.Size()
			}
			for _, task := range b.tasks {
				wanted += slabs.Padded(int64(task.storedSize))
			}
			if len(b.tasks) != want.layers.count*want.heads.count || len(b.crossing.host) != want.copies || crossed != wanted {
				t.Errorf("%v, %+v: %d slabs of %d bytes took %d copies of %d", elements, want, len(b.tasks), wanted, len(b.crossing.host), crossed)
			}
		}
	}
}

func TestATableThatDoesNotFitItsPartIsDamaged(t *testing.T) {
	r, two, four := newRig(t, devicetest.Open(t, "host"), tiny, 1<<20), interval{0, 2}, interval{0, 4}
	whole := rowtest.NewChunk(4, 4, 32, 256, codec.BFloat16, 1)
	w := r.worker(whole, four, four, 16, rowtest.HeadMajor, 16)
	due := headsOf(whole, two, four)
	for name, cut := range map[string]*slabs.Cut{
		"other layers":      slabs.NewHeadCut(headsOf(whole, interval{2, 2}, four), tiny.slabBytes),
		"layers for heads":  slabs.NewHeadCut(headsOf(whole, four, two), tiny.slabBytes),
		"other rows":        slabs.NewHeadCut(slabs.Heads{Layers: 2, Heads: 4, Tokens: 64, RowBytes: 128}, tiny.slabBytes),
		"another slab size": slabs.NewHeadCut(due, 4096),
		"opaque pages":      slabs.NewCut(slices.Repeat([]int64{256}, 8), 32, tiny.slabBytes),
	} {
		c := &chunk{Part: Part{Group: r.NewHeadGroup(&w.tile, due, codec.BFloat16), Blocks: []int{0, 1}, Host: r.extents(cut.PlainBytes)}}
		c.hold(slabs.Encode(whole.Bytes[:cut.PlainBytes], codec.BFloat16, cut))
		r.wipe()
		loading, _ := r.load(t.Context(), false, c)
		testutil.WantErrorOf(t, name, (<-loading[0]).Err, slabs.ErrDamaged)
		r.verify()
	}
}

func TestATileCannotStoreMoreThanItHas(t *testing.T) {
	r, one := newRig(t, devicetest.Open(t, "host"), tiny, 1<<20), interval{0, 1}
	whole := rowtest.NewChunk(1, 2, 32, 256, codec.Bytes, 1)
	w := r.worker(whole, one, one, 16, rowtest.HeadMajor, 16)
	g := r.NewHeadGroup(&w.tile, headsOf(whole, one, interval{0, 2}), codec.Bytes)
	c := &chunk{Part: Part{Group: g, Blocks: []int{0, 1}, Host: r.extents(g.cut.PlainBytes)}}
	testutil.WantError(t, (<-r.store(t.Context(), c)[0]).Err, proto.ErrInvalid, "only some of its heads")
}
