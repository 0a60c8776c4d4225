package mapped

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// pages returns count pieces of size bytes, shuffled on both sides.
func pages(count int, size int64) []transport.Piece {
	random, pieces := rand.New(rand.NewPCG(1, 2)), make([]transport.Piece, count)
	from, to := random.Perm(count), random.Perm(count)
	for i := range pieces {
		pieces[i] = transport.Piece{LocalOffset: int64(from[i]) * size, RemoteOffset: int64(to[i]) * size, Size: size}
	}
	return pieces
}

// race times puts of a list, one in flight, and then as many calls of a baseline that moves as many bytes.
func race(a *agent, b *testing.B, l *transport.List, reused bool, baseline func()) {
	want, plan := a.scramble(l.Locals[0], 1), testutil.Must(a.link().Plan(l, true))(b)
	defer plan.Close()
	testutil.Check(b, start(b.Context(), plan, transport.Put))
	b.SetBytes(l.Bytes)
	for b.Loop() {
		if reused {
			testutil.Check(b, start(b.Context(), plan, transport.Put))
		} else {
			testutil.Check(b, a.move(l, transport.Put, false))
		}
	}
	got := a.read(l.Remotes[0].Mapped())
	for _, p := range l.Pieces {
		if !bytes.Equal(got[p.RemoteOffset:][:p.Size], want[p.LocalOffset:][:p.Size]) {
			b.Fatalf("%+v did not arrive", p)
		}
	}
	began := time.Now()
	for range b.N {
		baseline()
	}
	b.ReportMetric(time.Since(began).Seconds()/b.Elapsed().Seconds(), "of-baseline")
}

// The baseline is one copy on one core, between the same memories.
func BenchmarkShm(b *testing.B) {
	for _, c := range [][2]int64{{1, 8}, {1, 256 << 10}, {1, 512 << 10}, {1, 1 << 20}, {1, 2 << 20}, {1, 4 << 20}, {1, 256 << 20}, {100_000, 4096}} {
		b.Run(fmt.Sprintf("%dx%d", c[0], c[1]), func(b *testing.B) {
			a, size := newAgent(b), c[0]*c[1]
			local, remote := a.area("shared", size), a.attach(startChild(b).offer(byShm, size, size))
			race(a, b, between(local, remote, pages(int(c[0]), c[1])...), true, func() { copy(remote.Mapped().Bytes, local.Bytes) })
		})
	}
}

// The baseline is one contiguous copy by the driver to the same memory, from the GPU's or from pinned memory, and a wait for it.
func BenchmarkIPC(b *testing.B) {
	const most = 512 << 20
	dev, a := devicetest.Open(b, "cuda"), newAgent(b)
	queue, remote := testutil.Must(dev.NewQueue(device.QueueOptions{}))(b), a.attach(startChild(b).offer(byIPC, most, most))
	for _, c := range []struct {
		local       string
		count, size int64
		reused      bool
	}{
		{"cuda/local", 1, 8, false}, {"cuda/local", 8, 4096, false}, {"cuda/local", 64, 4096, false},
		{"cuda/local", 1, 1 << 20, false}, {"cuda/local", 1, most, false}, {"cuda/local", 256, 2 << 20, true},
		{"cuda/local", 100_000, 4096, true}, {"cuda/local", 100_000, 4099, true}, {"cuda/local", 100_000, 4096, false},
		{"cuda/pinned", 1, most, false}, {"cuda/pinned", 100_000, 4096, true},
		{"shared", 1, 8, false}, {"shared", 1, most, false}, {"file", 1, 64 << 20, false},
	} {
		b.Run(fmt.Sprintf("%s/%dx%d/reused=%v", c.local, c.count, c.size, c.reused), func(b *testing.B) {
			a, size := &agent{b, a.engine, a.paths}, c.count*c.size
			local := a.area(c.local, size)
			source := local.Memory
			if source.Size() == 0 {
				source = a.area("cuda/pinned", size).Memory
			}
			target := testutil.Must(remote.Mapped().Memory.Slice(0, size))(b)
			front := a.borrow(newArea(memory.Device, memory.Backing{Memory: target}, size))
			race(a, b, between(local, front, pages(int(c.count), c.size)...), c.reused, func() {
				testutil.Check(b, queue.Copy(target, source))
				testutil.Check(b, queue.Sync(b.Context()))
			})
		})
	}
	b.Run("fetch-add", func(b *testing.B) {
		for b.Loop() {
			testutil.Must((&agent{b, a.engine, a.paths}).atomic(remote, 0, memory.Atomic{Value: 1}))(b)
		}
	})
}
