package spanmover

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
	"unsafe"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// tiny makes small moves meet every limit of a batch.
var tiny = tuning{slots: 2, slotBytes: 50_001, slotPieces: 24, directBytes: 20_000}

func start(t testing.TB, dev *device.Device, tune tuning) *Mover {
	t.Helper()
	kernels := testutil.Must(loadKernels(dev))(t)
	if tune == tiny && (*gpu.Device)(dev).Can().GoKernels {
		kernels = kernelsInGo(t, dev)
	}
	m := testutil.Must(newTuned(dev, kernels, tune))(t)
	t.Cleanup(m.Close)
	return m
}

// kernelsInGo lets the packer's tables be tested without a GPU.
func kernelsInGo(t testing.TB, dev *device.Device) (kernels [2]*device.Kernel) {
	for _, direction := range []Direction{ToHost, ToDevice} {
		run := func(block int, _ device.Grid, args []any) error {
			tiles := unsafe.Slice((*tile)(unsafe.Pointer(&args[0].(device.Memory).Bytes()[0])), args[1].(uint32))[block*tilesInBlock:]
			for _, tile := range tiles[:min(len(tiles), tilesInBlock)] {
				to, from := args[2].(device.Memory).Bytes()[tile.offset:][:tile.size], gpu.BytesAt(uintptr(tile.address), int64(tile.size))
				if direction == ToDevice {
					to, from = from, to
				}
				copy(to, from)
			}
			return nil
		}
		module := testutil.Must(dev.LoadModule(device.Source{Host: map[string]device.HostKernel{"copy": run}}))(t)
		kernels[direction] = testutil.Must(module.Kernel("copy"))(t)
	}
	return kernels
}

func submit(m *Mover, move Move) <-chan error {
	results := make(chan error, 1)
	m.Submit(move, func(err error) { results <- err; close(results) }) // a second call panics
	return results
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
						if err := <-submit(m, move); err != nil {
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
		memory, m := newModel(t, dev, 2*16*16*sizes*cell), testutil.Must(New(dev))(t)
		var moves []Move
		for i := range int64(2 * 16 * 16 * sizes) {
			moves = append(moves, memory.expect(memory.span(t, Direction(i%2), i*cell+i/2%16, i*cell+i/32%16, 1+i/512)))
		}
		results := make(chan error, len(moves))
		for _, move := range moves {
			m.Submit(move, func(err error) { results <- err })
		}
		if m.Close(); len(results) != len(moves) {
			t.Fatalf("Close returned after %d of %d moves", len(results), len(moves))
		}
		for range moves {
			testutil.Check(t, <-results)
		}
		testutil.WantError(t, <-submit(m, moves[0]), device.ErrClosed)
		memory.verify(t)
	})
}

// A memory checker sees any access beyond a span that is a whole allocation.
func TestSpansAreNotOverrun(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		m := start(t, dev, tiny)
		for _, size := range []int{17, 37, 4101} {
			memory := newModel(t, dev, size)
			for i := range int64(32) {
				move := memory.span(t, Direction(i%2), i/2, 0, int64(size)-i/2)
				testutil.Check(t, <-submit(m, memory.expect(move)))
			}
			memory.verify(t)
		}
	})
}

func TestMoveLargerThanTheScratch(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		const size = 4100
		places := rand.New(rand.NewPCG(3, 4)).Perm(int(defaults.slotBytes) * 5 / 2 / size)
		memory, m := newModel(t, dev, len(places)*size), start(t, dev, defaults)
		move := Move{Host: []device.Memory{memory.pinned}}
		for _, place := range places {
			move.Spans = append(move.Spans, testutil.Must(memory.local.Slice(int64(place)*size, size))(t))
		}
		for _, move.Direction = range []Direction{ToHost, ToDevice} {
			testutil.Check(t, <-submit(m, memory.expect(move)))
			memory.verify(t)
			slices.Reverse(move.Spans)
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
			"but 0 bytes of host memory": func(m *Move) { m.Host = nil },
			"want pinned":                func(m *Move) { m.Host[0] = memory.local },
			"host extent 0: memory":      func(m *Move) { m.Host[0] = freed },
			"the zero Memory":            func(m *Move) { m.Spans[0] = device.Memory{} },
			"host:1":                     func(m *Move) { m.Spans[0] = foreign },
		} {
			move := memory.span(t, ToDevice, 0, 0, 400)
			spoil(&move)
			if err := <-submit(m, move); err == nil || !strings.Contains(err.Error(), mention) {
				t.Errorf("got %v, want an error about %q", err, mention)
			}
		}
		memory.verify(t)
	})
}

func TestFailureIsReportedOnlyOnceThePackIsOver(t *testing.T) {
	for _, driver := range []string{"host", "cuda"} {
		t.Run(driver, func(t *testing.T) {
			dev := devicetest.Open(t, driver)
			memory, m := newModel(t, dev, 4096), start(t, dev, tiny)
			release := devicetest.Hold(t, m.pipelines[ToHost].kernels)
			testutil.Check(t, m.pipelines[ToHost].dma.Close())
			result := submit(m, memory.span(t, ToHost, 0, 0, 4096))
			if time.Sleep(20 * time.Millisecond); len(result) > 0 {
				t.Fatal("a failure was reported while the pack could still read the spans")
			}
			release()
			testutil.WantError(t, <-result, device.ErrClosed)
		})
	}
}

func TestClosedDeviceFailsMoves(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		memory, m := newModel(t, devicetest.Open(t, dev.Info().Name), 4096), start(t, dev, tiny)
		testutil.Check(t, dev.Close())
		_, newErr := New(dev)
		if err := <-submit(m, memory.span(t, ToHost, 0, 0, 4096)); !errors.Is(err, device.ErrClosed) || !errors.Is(newErr, device.ErrClosed) {
			t.Errorf("a move got %v and New %v", err, newErr)
		}
		memory.verify(t)
	})
}
