package mover

import (
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

// A workload is a paged cache, moved chunk by chunk from random blocks.
type workload struct {
	name                 string
	tensors, chunkBlocks int
	pageBytes            int64
}

var workloads = []workload{
	{"8b-tp1", 64, 16, 32 << 10},
	{"70b-tp8", 160, 16, 4 << 10},
	{"cross-layer", 1, 16, 2 << 20},
	{"odd-pages", 160, 16, 4101},
	{"16KiB-chunks", 4, 4, 1 << 10},
}

// A rig is device memory and registered shared memory of one size.
type rig struct {
	dev           *device.Device
	queue         *device.Queue
	local, shared device.Memory
}

func newRig(t testing.TB, driver string) *rig {
	size := map[string]int{"host": 128 << 20, "opencl": 128 << 20, "cuda": 2 << 30}[driver]
	devicetest.Open(t, driver) // skips before memory is mapped
	shared, dev := devicetest.SharedMemory(t, size), devicetest.Open(t, driver)
	return &rig{
		dev: dev, queue: testutil.Must(dev.NewQueue(device.QueueOptions{}))(t),
		local: testutil.Must(dev.Alloc(device.Local, int64(size)))(t), shared: testutil.Must(dev.Register(shared))(t),
	}
}

// moves covers nearly all of the rig, with chunks at random places on both sides.
func (r *rig) moves(t testing.TB, w workload, direction Direction) (moves []Move, bytes int64) {
	chunkBytes := int64(w.tensors*w.chunkBlocks) * w.pageBytes
	chunks := int(r.local.Size() / chunkBytes)
	tensors, tensorBytes := make([]Tensor, w.tensors), int64(chunks*w.chunkBlocks)*w.pageBytes
	for i := range tensors {
		tensors[i] = Tensor{testutil.Must(r.local.Slice(int64(i)*tensorBytes, tensorBytes))(t), w.pageBytes, w.pageBytes}
	}
	random := rand.New(rand.NewPCG(1, 2))
	blocks := random.Perm(chunks * w.chunkBlocks)
	for i, place := range random.Perm(chunks) {
		extent := testutil.Must(r.shared.Slice(int64(place)*chunkBytes, chunkBytes))(t)
		moves = append(moves, Move{Direction: direction, Tensors: tensors, Blocks: blocks[i*w.chunkBlocks:][:w.chunkBlocks], Host: []device.Memory{extent}})
	}
	return moves, int64(chunks) * chunkBytes
}

// timeCopy times the baseline: one contiguous copy.
func (r *rig) timeCopy(t testing.TB, direction Direction, bytes int64) time.Duration {
	dst, src := testutil.Must(r.shared.Slice(0, bytes))(t), testutil.Must(r.local.Slice(0, bytes))(t)
	if direction == ToDevice {
		dst, src = src, dst
	}
	began := time.Now()
	testutil.Check(t, r.queue.Copy(dst, src))
	testutil.Check(t, r.queue.Sync(t.Context()))
	return time.Since(began)
}

func timeMoves(t testing.TB, m *Mover, moves []Move) time.Duration {
	var pending sync.WaitGroup
	pending.Add(len(moves))
	began, ctx := time.Now(), t.Context()
	for _, move := range moves {
		m.Submit(ctx, move, func(r Result) {
			if r.Err != nil {
				t.Error(r.Err)
			}
			pending.Done()
		})
	}
	pending.Wait()
	return time.Since(began)
}

func (r *rig) measure(b *testing.B, m *Mover, moves []Move, bytes int64) {
	var moving, copying time.Duration
	for b.Loop() {
		moving += timeMoves(b, m, moves)
		copying += r.timeCopy(b, moves[0].Direction, bytes)
	}
	b.ReportMetric(float64(moving)/float64(b.N), "ns/op")
	b.ReportMetric(float64(bytes)*float64(b.N)/float64(moving), "GB/s")
	b.ReportMetric(float64(copying)/float64(moving), "of-one-copy")
}

func BenchmarkMove(b *testing.B) {
	for _, driver := range devicetest.Drivers {
		b.Run(driver, func(b *testing.B) {
			r := newRig(b, driver)
			m := start(b, r.dev, defaults)
			for _, w := range workloads {
				for _, direction := range []Direction{ToHost, ToDevice} {
					moves, bytes := r.moves(b, w, direction)
					name := w.name + "/" + direction.String()
					b.Run(name+"/all", func(b *testing.B) { r.measure(b, m, moves, bytes) })
					b.Run(name+"/one", func(b *testing.B) { r.measure(b, m, moves[:1], moves[0].Host[0].Size()) })
				}
			}
		})
	}
}
