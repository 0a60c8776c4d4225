package mover

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// tiny makes small moves meet every limit of a batch.
var tiny = tuning{slots: 2, slotBytes: 50_001, slotPieces: 24, directBytes: 20_000, maxQueued: MaxQueued}

func start(t testing.TB, dev *device.Device, tune tuning) *Mover {
	t.Helper()
	m := testutil.Must(newTuned(dev, tune))(t)
	t.Cleanup(func() { testutil.Check(t, m.Close()) })
	return m
}

func submit(ctx context.Context, m *Mover, move Move) <-chan Result {
	results := make(chan Result, 1)
	m.Submit(ctx, move, func(r Result) { results <- r; close(results) }) // a second call panics
	return results
}

// hold keeps a direction's copies from starting.
func hold(t *testing.T, m *Mover, direction Direction) (release func()) {
	return devicetest.Hold(t, m.pipelines[direction].dma)
}

// awaitFullSlots returns once a held pipeline has issued all the batches it can.
// The oldest is then being waited for, and the rest are in line.
func awaitFullSlots(m *Mover, direction Direction) {
	for l := m.pipelines[direction]; len(l.free) > 0 || len(l.inFlight) != cap(l.inFlight)-1; {
		time.Sleep(time.Millisecond)
	}
	time.Sleep(20 * time.Millisecond)
}

func TestRandomMovesMatchTheModel(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		const atOnce = 16
		memory, random := newModel(t, dev, atOnce*roomBytes), rand.New(rand.NewPCG(1, 2))
		for _, tune := range []tuning{defaults, tiny} {
			m := start(t, dev, tune)
			for range 12 {
				var callers sync.WaitGroup
				for i := range int64(atOnce) {
					move := memory.expect(memory.randomMove(t, random, i*roomBytes))
					callers.Go(func() {
						if err := (<-submit(t.Context(), m, move)).Err; err != nil {
							t.Error(err)
						}
					})
				}
				callers.Wait()
				memory.verify(t)
			}
		}
	})
}

func TestEveryAlignmentAndSmallSize(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		const sizes, cell = 64, 96
		memory, m := newModel(t, dev, 2*16*16*sizes*cell), testutil.Must(New(dev, Options{}))(t)
		var moves []Move
		for i := range int64(2 * 16 * 16 * sizes) {
			moves = append(moves, memory.expect(memory.span(t, Direction(i%2), i*cell+i/2%16, i*cell+i/32%16, 1+i/512)))
		}
		results := make(chan error, len(moves))
		for _, move := range moves {
			m.Submit(t.Context(), move, func(r Result) { results <- r.Err })
		}
		if testutil.Check(t, m.Close()); len(results) != len(moves) {
			t.Fatalf("Close returned after %d of %d moves", len(results), len(moves))
		}
		for range moves {
			testutil.Check(t, <-results)
		}
		memory.verify(t)
	})
}

// A memory checker sees any access beyond a page that is a whole allocation.
func TestPagesAreNotOverrun(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		m := start(t, dev, tiny)
		for _, size := range []int{17, 37, 4101} {
			memory := newModel(t, dev, size)
			for i := range int64(32) {
				move := memory.span(t, Direction(i%2), i/2, 0, int64(size)-i/2)
				testutil.Check(t, (<-submit(t.Context(), m, memory.expect(move))).Err)
			}
			memory.verify(t)
		}
	})
}

func TestMoveLargerThanTheScratch(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		const page = 4100
		tune := defaults
		if (*gpu.Device)(dev).Can().HostMemory {
			tune.slotBytes = 2 << 20 // the host has no scratch, and is slower
		}
		blocks := rand.New(rand.NewPCG(3, 4)).Perm(int(tune.slotBytes) * 5 / 2 / page)
		memory, m := newModel(t, dev, len(blocks)*page), start(t, dev, tune)
		move := Move{Tensors: []Tensor{{memory.local, page, page}}, Blocks: blocks, Host: []device.Memory{memory.pinned}}
		for _, move.Direction = range []Direction{ToHost, ToDevice} {
			testutil.Check(t, (<-submit(t.Context(), m, memory.expect(move))).Err)
			memory.verify(t)
			blocks[0], blocks[len(blocks)-1] = blocks[len(blocks)-1], blocks[0]
		}
	})
}

func TestMemoryIsWithinItsLimitAndGoesBack(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		r := &resources{device: dev}
		for range 2 * defaults.slots {
			r.memory(device.Local, defaults.slotBytes)
		}
		testutil.Check(t, r.err)
		if reserved := r.pools[device.Local].Stats().ReservedBytes; reserved != 240<<20 {
			t.Errorf("the scratch reserves %d bytes, want 240 MiB", reserved)
		}
		if r.memory(device.Local, 17<<20); !errors.Is(r.err, device.ErrOutOfMemory) {
			t.Errorf("beyond 256 MiB: %v", r.err)
		}
		if testutil.Check(t, r.release()); r.pools[device.Local].Stats().ReservedBytes != 0 {
			t.Error("memory stayed reserved")
		}
	})
}

func TestBadMovesAreRefusedWhole(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		memory, m := newModel(t, dev, 400), start(t, dev, tiny)
		freed := testutil.Must(dev.Alloc(device.Pinned, 400))(t)
		testutil.Check(t, freed.Free())
		foreign := testutil.Must(devicetest.Open(t, "host:1").Alloc(device.Local, 400))(t)
		for mention, spoil := range map[string]func(*Move){
			"direction 7":                  func(m *Move) { m.Direction = 7 },
			"block -1":                     func(m *Move) { m.Blocks[3] = -1 },
			"block 4,":                     func(m *Move) { m.Blocks[3] = 4 },
			"block 9223372036854775807":    func(m *Move) { m.Blocks[3] = math.MaxInt },
			"pages of 0 bytes":             func(m *Move) { m.Tensors[0].PageBytes = 0 },
			"stride of 99":                 func(m *Move) { m.Tensors[0].Stride = 99 },
			"but 400 bytes of host memory": func(m *Move) { m.Blocks = m.Blocks[:3] },
			"want pinned":                  func(m *Move) { m.Host[0] = memory.local },
			"host extent 0: memory":        func(m *Move) { m.Host[0] = freed },
			"the zero Memory":              func(m *Move) { m.Tensors[0].Memory = device.Memory{} },
			"host:1":                       func(m *Move) { m.Tensors[0].Memory = foreign },
		} {
			move := Move{ToDevice, []Tensor{{memory.local, 100, 100}}, []int{0, 1, 2, 3}, []device.Memory{memory.pinned}, false}
			spoil(&move)
			if err := (<-submit(t.Context(), m, move)).Err; err == nil || !strings.Contains(err.Error(), mention) {
				t.Errorf("got %v, want an error about %q", err, mention)
			}
		}
		memory.verify(t)
	})
}

func TestCancellationWaitsForWhatStarted(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		memory, m := newModel(t, dev, 1<<20), start(t, dev, tiny)
		release, reason := hold(t, m, ToDevice), errors.New("the request left")
		ctx, cancel := context.WithCancelCause(t.Context())
		started := submit(ctx, m, memory.span(t, ToDevice, 0, 0, 500_000))
		waiting := submit(ctx, m, memory.span(t, ToDevice, 500_000, 0, 100))
		innocent := submit(t.Context(), m, memory.expect(memory.span(t, ToDevice, 600_000, 0, 100)))
		testutil.Check(t, (<-submit(ctx, m, memory.expect(memory.span(t, ToHost, 700_000, 700_000, 30_000)))).Err) // the other pipeline runs on
		awaitFullSlots(m, ToDevice)
		cancel(reason)
		if time.Sleep(20 * time.Millisecond); len(started) > 0 {
			t.Fatal("a move was reported while its copies were still queued")
		}
		release()
		if a, b := (<-started).Err, (<-waiting).Err; !errors.Is(a, reason) || !errors.Is(b, reason) {
			t.Errorf("got %v and %v, want the context's cause", a, b)
		}
		testutil.Check(t, (<-innocent).Err)
		memory.expect(memory.span(t, ToDevice, 0, 0, int64(tiny.slots)*tiny.slotBytes))
		memory.verify(t)
	})
}

func TestSubmitRefusesBeyondTheLimitAndAfterClose(t *testing.T) {
	dev, tune := devicetest.Open(t, "host"), tiny
	tune.maxQueued = 3
	memory, m := newModel(t, dev, 1<<20), start(t, dev, tune)
	release := hold(t, m, ToHost)
	move := memory.span(t, ToHost, 0, 0, 1<<20)
	accepted := []<-chan Result{submit(t.Context(), m, move)}
	awaitFullSlots(m, ToHost)
	for range tune.maxQueued {
		accepted = append(accepted, submit(t.Context(), m, move))
	}
	if err := (<-submit(t.Context(), m, move)).Err; !errors.Is(err, ErrFull) {
		t.Errorf("beyond the limit: %v", err)
	}
	release()
	for _, result := range accepted {
		testutil.Check(t, (<-result).Err)
	}
	testutil.Check(t, m.Close())
	if err := (<-submit(t.Context(), m, Move{})).Err; !errors.Is(err, device.ErrClosed) {
		t.Errorf("after Close: %v", err)
	}
}

func TestFailureIsReportedOnlyOnceThePackIsOver(t *testing.T) {
	dev := devicetest.Open(t, "cuda")
	memory, m := newModel(t, dev, 4096), start(t, dev, tiny)
	release := devicetest.Hold(t, m.pipelines[ToHost].kernels)
	testutil.Check(t, m.pipelines[ToHost].dma.Close())
	result := submit(t.Context(), m, memory.span(t, ToHost, 0, 0, 4096))
	if time.Sleep(20 * time.Millisecond); len(result) > 0 {
		t.Fatal("a failure was reported while the pack could still read the pages")
	}
	release()
	if err := (<-result).Err; !errors.Is(err, device.ErrClosed) {
		t.Errorf("got %v, want the closed queue's error", err)
	}
}

func TestClosedDeviceFailsMoves(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		memory, m := newModel(t, devicetest.Open(t, dev.Info().Name), 4096), start(t, dev, tiny)
		testutil.Check(t, dev.Close())
		_, newErr := New(dev, Options{})
		if err := (<-submit(t.Context(), m, memory.span(t, ToHost, 0, 0, 4096))).Err; !errors.Is(err, device.ErrClosed) || !errors.Is(newErr, device.ErrClosed) {
			t.Errorf("a move got %v and New %v", err, newErr)
		}
		memory.verify(t)
	})
}
