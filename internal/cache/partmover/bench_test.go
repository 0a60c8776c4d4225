package partmover

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

// A workload is a paged cache of bf16, and a change to the tuning that an idle mover can take.
type workload struct {
	name                 string
	tensors, chunkBlocks int
	pageBytes            int64
	random               bool
	retune               func(*tuning)
}

func workloads() []workload {
	vllm := func(name string, retune func(*tuning)) workload {
		return workload{name, 32, 4, 256 << 10, false, retune}
	}
	all := []workload{
		vllm("vllm", nil), {"8b-tp1", 64, 16, 32 << 10, false, nil}, {"70b-tp8", 160, 16, 4 << 10, false, nil},
		{"odd-pages", 160, 16, 4102, false, nil}, {"cross-layer", 1, 16, 2 << 20, false, nil}, {"16KiB-chunks", 4, 4, 1 << 10, false, nil},
	}
	for _, size := range []int64{8, 32, 64} {
		all = append(all, vllm(fmt.Sprintf("piece=%dMiB", size), func(t *tuning) { t.pieceBytes = size << 20 }))
	}
	for _, size := range []int64{16, 32} {
		all = append(all, vllm(fmt.Sprintf("batch=%dMiB", size), func(t *tuning) { t.batchBytes = min(t.batchBytes, size<<20) }))
	}
	return append(all,
		vllm("depth=2", func(t *tuning) { t.depth = 2 }),
		vllm("threads=128", func(t *tuning) { t.threads = 128 }),
		vllm("slab=64KiB", func(t *tuning) { t.slabBytes = 64 << 10 }),
		vllm("wave-copy=2MiB", func(t *tuning) { t.waveCopyBytes = 2 << 20 }),
		workload{"random", 32, 4, 256 << 10, true, nil}, workload{"random-odd-pages", 160, 16, 4101, true, nil})
}

// A bench is a mover with device and pinned memory of one size.
type bench struct {
	*Mover
	queue         *device.Queue
	local, pinned device.Memory
	parts         []Part
	bytes         int64
}

// BenchmarkMover moves 2 GiB some 400 times on a GPU with -benchtime 2x. Rates are of plain bytes.
func BenchmarkMover(b *testing.B) {
	for _, driver := range devicetest.Drivers {
		b.Run(driver, func(b *testing.B) {
			dev, size := devicetest.Open(b, driver), int64(64<<20)
			if driver == "cuda" {
				size = 2 << 30
			}
			began := time.Now()
			r := &bench{Mover: testutil.Must(New(dev, Options{Timing: true}))(b)}
			defer r.Close()
			b.Logf("the mover started in %v", time.Since(began))
			r.queue = testutil.Must(dev.NewQueue(device.QueueOptions{}))(b)
			r.local, r.pinned = testutil.Must(dev.Alloc(device.Local, size))(b), testutil.Must(dev.Alloc(device.Pinned, size))(b)
			for _, w := range workloads() {
				b.Run(w.name, func(b *testing.B) { r.run(b, w) })
			}
		})
	}
}

func (r *bench) run(b *testing.B, w workload) {
	if r.resources.tuning = tuningFor(r.resources.device); w.retune != nil {
		w.retune(&r.resources.tuning)
	}
	sample := r.lay(b, w)
	r.store(b)
	testutil.Check(b, r.queue.Fill(r.local, []byte{poison}))
	testutil.Check(b, r.queue.Sync(b.Context()))
	r.load(b, true, nil)
	got := make([]byte, len(sample))
	testutil.Check(b, r.queue.Read(b.Context(), got, testutil.Must(r.local.Slice(0, int64(len(got))))(b)))
	testutil.WantBytes(b, got, sample)

	load := func(b *testing.B) Result { return r.load(b, false, nil) }
	b.Run("store", func(b *testing.B) { r.measure(b, true, r.store) })
	b.Run("load", func(b *testing.B) { r.measure(b, false, load) })
	if w.tensors > 1 {
		b.Run("by-layer", func(b *testing.B) { r.measureLayers(b, w.tensors) })
	}
	if w.tensors == 32 && !w.random {
		b.Run("store-and-small-copies", func(b *testing.B) { r.measureNeighbour(b, true, r.store) })
		b.Run("load-and-small-copies", func(b *testing.B) { r.measureNeighbour(b, false, load) })
		b.Run("by-layer-and-small-copies", func(b *testing.B) {
			r.measureNeighbour(b, false, func(b *testing.B) Result { return r.load(b, true, nil) })
		})
	}
	// These go last, because their baseline spoils the other parts' pages.
	if w.retune == nil {
		one := *r
		one.parts, one.bytes = r.parts[:1], r.parts[0].Host[0].Size()
		b.Run("store-one", func(b *testing.B) { one.measure(b, true, one.store) })
		b.Run("load-one", func(b *testing.B) {
			one.measure(b, false, func(b *testing.B) Result { return one.load(b, false, nil) })
		})
	}
}

// lay fills the device with repeats of a sample, and covers nearly all of it with chunks in random blocks.
func (r *bench) lay(b *testing.B, w workload) (sample []byte) {
	shape := codec.Shape{Type: codec.BFloat16}
	if w.random {
		shape.Type = codec.Bytes
	}
	sample = make([]byte, 2<<20)
	codec.Generate(sample, shape, 1)
	slice := func(m device.Memory, offset, size int64) device.Memory {
		return testutil.Must(m.Slice(offset, size))(b)
	}
	testutil.Check(b, r.queue.Write(b.Context(), slice(r.local, 0, int64(len(sample))), sample))
	for filled := int64(len(sample)); filled < r.local.Size(); filled *= 2 {
		testutil.Check(b, r.queue.Copy(slice(r.local, filled, filled), slice(r.local, 0, filled)))
	}
	testutil.Check(b, r.queue.Sync(b.Context()))

	partBytes := int64(w.tensors*w.chunkBlocks) * w.pageBytes
	chunks := int(r.local.Size() / partBytes)
	tensors, tensorBytes := make([]Tensor, w.tensors), int64(chunks*w.chunkBlocks)*w.pageBytes
	for i := range tensors {
		tensors[i] = Tensor{slice(r.local, int64(i)*tensorBytes, tensorBytes), w.pageBytes, w.pageBytes, i}
	}
	g := r.NewGroup(tensors, w.chunkBlocks, codec.BFloat16)
	r.parts, r.bytes = nil, 0
	for blocks := range slices.Chunk(rand.New(rand.NewPCG(1, 2)).Perm(g.pages), w.chunkBlocks) {
		r.parts = append(r.parts, Part{Group: g, Blocks: blocks, Host: []device.Memory{slice(r.pinned, r.bytes, partBytes)}})
		r.bytes += partBytes
	}
	return sample
}

// move returns the parts' times added up.
func (r *bench) move(b *testing.B, start func()) (total Result) {
	results := make(chan Result, len(r.parts))
	for i := range r.parts {
		r.parts[i].Done = func(result Result) {
			if result.Form.Bytes != 0 {
				r.parts[i].Form = result.Form
			}
			results <- result
		}
	}
	start()
	for range r.parts {
		result := <-results
		testutil.Check(b, result.Err)
		total.Kernels, total.DMA = total.Kernels+result.Kernels, total.DMA+result.DMA
	}
	return total
}

func (r *bench) store(b *testing.B) Result {
	return r.move(b, func() { r.Store(b.Context(), r.parts...) })
}

func (r *bench) load(b *testing.B, byLayer bool, follow func(*Progress)) Result {
	return r.move(b, func() {
		progress := r.NewProgress(len(r.parts), len(r.parts[0].Group.strips), byLayer)
		if r.Load(b.Context(), progress, r.parts...); follow != nil {
			follow(progress)
		}
	})
}

// timeCopy times the baseline: one plain copy. It spoils what it writes.
func (r *bench) timeCopy(b *testing.B, toHost bool) time.Duration {
	dst, src := testutil.Must(r.local.Slice(0, r.bytes))(b), testutil.Must(r.pinned.Slice(0, r.bytes))(b)
	if toHost {
		dst, src = src, dst
	}
	began := time.Now()
	testutil.Check(b, r.queue.Copy(dst, src))
	testutil.Check(b, r.queue.Sync(b.Context()))
	return time.Since(began)
}

func (r *bench) measure(b *testing.B, toHost bool, move func(*testing.B) Result) {
	var moving, copying, kernels, dma time.Duration
	for b.Loop() {
		copying += r.timeCopy(b, toHost)
		began := time.Now()
		result := move(b)
		moving, kernels, dma = moving+time.Since(began), kernels+result.Kernels, dma+result.DMA
	}
	var stored int64
	for _, part := range r.parts {
		stored += part.Form.Bytes
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(r.bytes)*float64(b.N)/float64(moving), "GB/s")
	b.ReportMetric(float64(copying)/float64(moving), "of-one-copy")
	b.ReportMetric(float64(r.bytes)/float64(stored), "ratio")
	b.ReportMetric(100*float64(kernels)/float64(moving), "%-in-kernels")
	b.ReportMetric(100*float64(dma)/float64(moving), "%-in-DMA")
}

// measureLayers waits for each layer as an engine does. Calls that block show in the total, and the median is a call's own cost.
func (r *bench) measureLayers(b *testing.B, layers int) {
	var first, waiting time.Duration
	var calls []time.Duration
	r.measure(b, false, func(b *testing.B) Result {
		began := time.Now()
		return r.load(b, true, func(progress *Progress) {
			testutil.Check(b, progress.WaitLayer(b.Context(), r.queue, 0))
			testutil.Check(b, r.queue.Sync(b.Context()))
			first += time.Since(began)
			for layer := 1; layer < layers; layer++ {
				called := time.Now()
				testutil.Check(b, progress.WaitLayer(b.Context(), r.queue, layer))
				calls = append(calls, time.Since(called))
				waiting += calls[len(calls)-1]
			}
			testutil.Check(b, r.queue.Sync(b.Context()))
		})
	})
	slices.Sort(calls)
	b.ReportMetric(first.Seconds()*1e3/float64(b.N), "ms-to-first-layer")
	b.ReportMetric(waiting.Seconds()*1e3/float64(b.N), "ms-in-waits")
	b.ReportMetric(calls[len(calls)/2].Seconds()*1e6, "µs-median-wait")
}

// measureNeighbour has another queue copy the same way, as an engine does with its tokens and its inputs.
func (r *bench) measureNeighbour(b *testing.B, toHost bool, move func(*testing.B) Result) {
	dev, size := r.resources.device, int64(128<<10)
	if toHost {
		size = 32
	}
	queue := testutil.Must(dev.NewQueue(device.QueueOptions{}))(b)
	defer queue.Close()
	dst, src := testutil.Must(dev.Alloc(device.Local, size))(b), testutil.Must(dev.Alloc(device.Pinned, size))(b)
	if toHost {
		dst, src = src, dst
	}
	var worst time.Duration
	r.measure(b, toHost, func(b *testing.B) Result {
		var copying sync.WaitGroup
		ctx, stop := context.WithCancel(b.Context())
		defer copying.Wait()
		defer stop()
		copying.Go(func() {
			for ctx.Err() == nil {
				began := time.Now()
				if err := cmp.Or(queue.Copy(dst, src), queue.Sync(b.Context())); err != nil {
					b.Error(err)
					return
				}
				worst = max(worst, time.Since(began))
			}
		})
		return move(b)
	})
	b.ReportMetric(worst.Seconds()*1e3, "ms-worst-wait")
}

// BenchmarkPlanning is the host's share of a load by layer of 2 GiB, with a GPU's tuning and no device work.
func BenchmarkPlanning(b *testing.B) {
	const tensorCount, pageBytes, heads = 32, 256 << 10, 8
	dev := devicetest.Open(b, "host")
	m := testutil.Must(newTuned(dev, Options{}, onGPU, hostKernels))(b)
	defer m.Close()
	tensors, tile := make([]Tensor, tensorCount), Tile{Heads: heads, BlockRows: 64, RowBytes: 512}
	for i := range tensors {
		tensors[i] = Tensor{testutil.Must(dev.Alloc(device.Local, 4*pageBytes))(b), pageBytes, pageBytes, i}
		tile.Tensors = append(tile.Tensors, HeadTensor{tensors[i].Memory, pageBytes, pageBytes / heads, 512, i})
	}
	part := slabs.Heads{Layers: tensorCount, Heads: heads, Tokens: 256, RowBytes: 512}
	b.Run("opaque", func(b *testing.B) { plan(b, m, m.NewGroup(tensors, 4, codec.BFloat16), tensorCount) })
	b.Run("described", func(b *testing.B) { plan(b, m, m.NewHeadGroup(&tile, part, codec.BFloat16), tensorCount) })
	tile.Heads = 1
	b.Run("an-eighth-of-each-part", func(b *testing.B) { plan(b, m, m.NewHeadGroup(&tile, part, codec.BFloat16), tensorCount) })
}

func plan(b *testing.B, m *Mover, g *Group, tensorCount int) {
	const chunks = 64
	c := &chunk{Part{Group: g, Blocks: []int{0, 1, 2, 3}}, make([]byte, g.cut.PlainBytes)}
	c.Host = append(c.Host, testutil.Must(m.resources.device.Alloc(device.Pinned, g.cut.PlainBytes))(b))
	encode(c)

	batch, moves := m.loads.backlog.free[0], make([]*move, chunks)
	batch.arguments.scratch = m.loads.scratch[0]
	var preparing, filling time.Duration
	for b.Loop() {
		began, progress := time.Now(), m.NewProgress(chunks, tensorCount, true)
		for i := range moves {
			moves[i] = &move{Part: c.Part, ctx: b.Context(), progress: progress}
			testutil.Check(b, m.loads.prepare(moves[i]))
		}
		preparing, began = preparing+time.Since(began), time.Now()
		for range g.byLayer {
			for _, move := range moves {
				take(m.loads, batch, move)
			}
			batch.reset()
			batch.shares = batch.shares[:0]
		}
		filling += time.Since(began)
		for _, move := range moves {
			move.kept.Release()
		}
	}
	b.ReportMetric(preparing.Seconds()*1e6/float64(b.N), "µs-before-the-first-batch")
	b.ReportMetric(filling.Seconds()*1e6/float64(b.N)/float64(tensorCount), "µs-for-each-layer")
}
