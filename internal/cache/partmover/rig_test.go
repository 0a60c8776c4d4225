package partmover

import (
	"bytes"
	"context"
	"math/rand/v2"
	"slices"
	"testing"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// tiny makes small parts meet every limit.
var tiny = tuning{
	slabBytes: 20_000, threads: 64, directBytes: 45_000,
	slots: 2, loadBytes: 90_000, storeBytes: 100_000, depth: 3, pieceBytes: 33_000,
	batchBytes: 110_000, batchSlabs: 12, batchPages: slabs.CutPages + 40, batchCopies: 16,
	aheadBatches: 6, aheadCopies: 40, waveCopyBytes: 10_000, waveBytes: 30_000,
}

// A rig is a mover with device and pinned memory, beside what the device's must hold.
type rig struct {
	*testing.T
	*Mover
	random        *rand.Rand
	queue         *device.Queue
	local, pinned device.Memory
	want          []byte
	// These are how much of each has been handed out.
	localUsed, pinnedUsed int64
}

func newRig(t *testing.T, dev *device.Device, tune tuning, size int64) *rig {
	r := newMemory(t, dev, size)
	r.start(tune, hostKernels)
	return r
}

func newMemory(t *testing.T, dev *device.Device, size int64) *rig {
	return &rig{
		T: t, random: rand.New(rand.NewPCG(1, 2)), queue: testutil.Must(dev.NewQueue(device.QueueOptions{}))(t), want: make([]byte, size),
		local: testutil.Must(dev.Alloc(device.Local, size))(t), pinned: testutil.Must(dev.Alloc(device.Pinned, size))(t),
	}
}

func (r *rig) start(tune tuning, onHost map[string]device.HostKernel) {
	m := testutil.Must(newTuned(r.queue.Device(), Options{Timing: true}, tune, onHost))(r)
	r.Cleanup(func() { testutil.Check(r, m.Close()) })
	r.Mover = m
}

// everywhere runs a test with the tiny tuning on every driver, and on kernels.cu in the emulator.
func everywhere(t *testing.T, size int64, test func(r *rig)) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) { test(newRig(t, dev, tiny, size)) })
	t.Run("emulated", func(t *testing.T) { test(newEmulatedRig(t, tiny, size)) })
}

const poison = 0xEE

// wipe poisons the device's memory.
func (r *rig) wipe() {
	copy(r.want, bytes.Repeat([]byte{poison}, len(r.want)))
	r.upload()
}

func (r *rig) upload() { testutil.Check(r, r.queue.Write(r.Context(), r.local, r.want)) }

func (r *rig) download() []byte {
	got := make([]byte, len(r.want))
	testutil.Check(r, r.queue.Read(r.Context(), got, r.local))
	return got
}

func (r *rig) verify() {
	r.Helper()
	testutil.WantBytes(r, r.download(), r.want)
}

// group lays tensors out with a gap of some grains before each and after every page. Tensor i is of layer i, unless layers are given.
func (r *rig) group(elements codec.Type, chunkBlocks, chunks int, grain int64, pageBytes []int64, layers ...int) *Group {
	var tensors []Tensor
	for i, page := range pageBytes {
		stride := page + grain*r.random.Int64N(3)
		at, size := slabs.Padded(r.localUsed)+grain*(1+r.random.Int64N(16)), int64(chunkBlocks*chunks-1)*stride+page
		tensors = append(tensors, Tensor{testutil.Must(r.local.Slice(at, size))(r), stride, page, i})
		if r.localUsed = at + size; layers != nil {
			tensors[i].Layer = layers[i]
		}
	}
	return r.NewGroup(tensors, chunkBlocks, elements)
}

// A chunk is a part with its plain bytes.
type chunk struct {
	Part
	plain []byte
}

// chunks fills a group's blocks with chunks of KV, of which about this share of the slabs is random bytes instead.
func (r *rig) chunks(g *Group, noise float64) (chunks []*chunk) {
	for blocks := range slices.Chunk(r.random.Perm(g.pages), g.cut.Blocks) {
		c := &chunk{Part{Group: g, Blocks: blocks, Host: r.extents(g.cut.PlainBytes)}, make([]byte, g.cut.PlainBytes)}
		for s := range g.cut.All() {
			shape := g.storeAs
			if r.random.Float64() < noise {
				shape.Type = codec.Bytes
			}
			codec.Generate(c.plain[s.Offset:][:s.Bytes()], shape, r.random.Uint64())
		}
		chunks = append(chunks, c)
	}
	return chunks
}

// extents returns poisoned pinned memory, in pieces of any size and order.
func (r *rig) extents(size int64) (extents []device.Memory) {
	for size > 0 {
		piece := testutil.Must(r.pinned.Slice(r.pinnedUsed, min(size, []int64{30, 4096, 50_000, size}[r.random.IntN(4)])))(r)
		copy(piece.Bytes(), bytes.Repeat([]byte{poison}, int(piece.Size())))
		extents, size, r.pinnedUsed = append(extents, piece), size-piece.Size(), r.pinnedUsed+piece.Size()
	}
	r.random.Shuffle(len(extents), func(i, j int) { extents[i], extents[j] = extents[j], extents[i] })
	return extents
}

// pages calls visit with each of a chunk's pages in an image of the device's memory, and with what belongs there.
func (r *rig) pages(image []byte, c *chunk, visit func(t Tensor, page, plain []byte)) {
	plain := c.plain
	for _, t := range c.Group.strips {
		for i, block := range c.Blocks {
			at := int64(t.Memory.Address()-r.local.Address()) + int64(block)*t.Stride
			visit(t.Tensor, image[at:][:t.PageBytes], plain[int64(c.First+i)*t.PageBytes:][:t.PageBytes])
		}
		plain = plain[int64(c.Group.cut.Blocks)*t.PageBytes:]
	}
}

func (r *rig) expect(chunks ...*chunk) {
	for _, c := range chunks {
		r.pages(r.want, c, func(_ Tensor, page, plain []byte) { copy(page, plain) })
	}
}

func (c *chunk) hostBytes() (all []byte) {
	for _, extent := range c.Host {
		all = append(all, extent.Bytes()...)
	}
	return all
}

// hold puts a stored form into the chunk's extents.
func (c *chunk) hold(stored []byte, codecNumber uint8) {
	host := newExtents(c.Host)
	host.writeStart(stored)
	c.Form = proto.Form{Codec: codecNumber, Bytes: int64(len(stored))}
}

// encode stores chunks without the mover.
func encode(chunks ...*chunk) {
	for _, c := range chunks {
		c.hold(slabs.Encode(c.plain, c.Group.storeAs.Type, c.Group.cut))
	}
}

// A pending has a channel for each part's result.
type pending []chan Result

func partsOf(chunks []*chunk) (parts []Part, p pending) {
	for _, c := range chunks {
		part, result := c.Part, make(chan Result, 1)
		part.Done = func(r Result) { result <- r; close(result) } // a second call panics
		parts, p = append(parts, part), append(p, result)
	}
	return parts, p
}

func (p pending) succeed(t testing.TB) (results []Result) {
	t.Helper()
	for _, result := range p {
		results = append(results, <-result)
		testutil.Check(t, results[len(results)-1].Err)
	}
	return results
}

func (r *rig) store(ctx context.Context, chunks ...*chunk) pending {
	parts, p := partsOf(chunks)
	r.Store(ctx, parts...)
	return p
}

const maxTestLayers = 16

func (r *rig) load(ctx context.Context, byLayer bool, chunks ...*chunk) (pending, *Progress) {
	parts, p := partsOf(chunks)
	progress := r.NewProgress(len(parts), maxTestLayers, byLayer)
	r.Load(ctx, progress, parts...)
	return p, progress
}

// roundTrip stores chunks, compares that with package slabs, and loads a random run of each one's blocks.
func (r *rig) roundTrip(chunks ...*chunk) {
	r.Helper()
	r.wipe()
	r.expect(chunks...)
	r.upload()
	for i, result := range r.store(r.Context(), chunks...).succeed(r) {
		c := chunks[i]
		c.Form = result.Form
		want := c.plain
		if c.Form.Codec != 0 {
			want, _ = slabs.Encode(c.plain, c.Group.storeAs.Type, c.Group.cut)
		}
		if c.Form.Bytes != int64(len(want)) || (c.Form.Codec != 0) != (len(want) < len(c.plain)) {
			r.Fatalf("chunk %d, of %d bytes, has the form %+v: want %d bytes", i, len(c.plain), c.Form, len(want))
		}
		testutil.WantBytes(r, c.hostBytes(), slices.Concat(want, bytes.Repeat([]byte{poison}, len(c.plain)-len(want))))
		if r.random.IntN(2) == 0 {
			c.First = r.random.IntN(len(c.Blocks))
			c.Blocks = c.Blocks[c.First:][:1+r.random.IntN(len(c.Blocks)-c.First)]
		}
	}
	r.verify()
	r.wipe()
	loading, _ := r.load(r.Context(), r.random.IntN(2) == 0, chunks...)
	loading.succeed(r)
	r.expect(chunks...)
	r.verify()
}
