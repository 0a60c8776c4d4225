package mapped

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

var (
	withoutGPU = []string{"bytes", "shared", "file", "opencl/local", "opencl:1/local", "opencl/pinned"}
	withGPU    = []string{"bytes", "file", "cuda/local", "cuda/managed", "cuda/pinned"}
)

// scattered cuts size bytes into slots, and returns a piece of any length and alignment for each, whose remote side is in another slot.
func scattered(random *rand.Rand, size int64, slots, locals, remotes int) []transport.Piece {
	slot, pieces := size/int64(slots), make([]transport.Piece, slots)
	for from, to := range random.Perm(slots) {
		n := 1 + random.Int64N(slot)
		pieces[from] = transport.Piece{
			Local: random.Uint32N(uint32(locals)), Remote: random.Uint32N(uint32(remotes)), Size: n,
			LocalOffset: int64(from)*slot + random.Int64N(slot-n+1), RemoteOffset: int64(to)*slot + random.Int64N(slot-n+1),
		}
	}
	return pieces
}

// matchModel moves lists of every shape both ways, and compares all bytes of all areas, which are of one size, with plain copies.
func (a *agent) matchModel(locals []*memory.Area, remotes []transport.Remote, shapes ...int) {
	areas := slices.Clone(locals)
	for _, remote := range remotes {
		areas = append(areas, remote.Mapped())
	}
	random, model := rand.New(rand.NewPCG(1, 2)), make([][]byte, len(areas))
	for round, slots := range slices.Concat(shapes, shapes) {
		for i, area := range areas {
			model[i] = a.scramble(area, byte(round*len(areas)+i))
		}
		for _, direction := range []transport.Direction{transport.Put, transport.Get} {
			pieces := scattered(random, areas[0].Size, slots, len(locals), len(remotes))
			testutil.Check(a, a.move(newList(locals, remotes, pieces...), direction, round >= len(shapes)))
			for _, p := range pieces {
				dst, src := model[len(locals)+int(p.Remote)][p.RemoteOffset:][:p.Size], model[p.Local][p.LocalOffset:][:p.Size]
				if direction == transport.Get {
					dst, src = src, dst
				}
				copy(dst, src)
			}
		}
		for i, area := range areas {
			if !bytes.Equal(a.read(area), model[i]) {
				a.Fatalf("round %d, of %d pieces: area %d differs from the model", round, slots, i)
			}
		}
	}
}

func eachPair(t *testing.T, kinds []string, test func(a *agent, local, remote string)) {
	for _, local := range kinds {
		for _, remote := range kinds {
			t.Run(strings.ReplaceAll(local+" "+remote, "/", "-"), func(t *testing.T) { test(newAgent(t), local, remote) })
		}
	}
}

func TestEveryPairMatchesTheModel(t *testing.T) {
	test := func(a *agent, local, remote string) {
		const size = 1 << 19
		a.matchModel([]*memory.Area{a.area(local, size)}, []transport.Remote{a.borrow(a.area(remote, size))}, 1, 3, 100)
	}
	t.Run("cpu", func(t *testing.T) { eachPair(t, withoutGPU, test) })
	t.Run("cuda", func(t *testing.T) { eachPair(t, withGPU, test) })
}

func TestOneListOverEveryKind(t *testing.T) {
	for name, kinds := range map[string][]string{"cpu": withoutGPU, "cuda": withGPU} {
		t.Run(name, func(t *testing.T) {
			a, peer := newAgent(t), newAgent(t)
			var locals []*memory.Area
			var remotes []transport.Remote
			for _, kind := range kinds {
				_, o := peer.grant(byProcess, peer.area(kind, 1<<18))
				locals, remotes = append(locals, a.area(kind, 1<<18)), append(remotes, a.attach(o))
			}
			a.matchModel(locals, remotes, 1, 500)
		})
	}
}

func TestListsLongerThanAShareOrAStage(t *testing.T) {
	for _, c := range []struct {
		local, remote string
		size          int64
		pieces        int
	}{
		{"bytes", "shared", 1 << 20, 3 * maxSharePieces},
		{"shared", "bytes", 8 * inlineBytes, 3},
		{"bytes", "file", 8 * fileShareBytes, 3},
		{"file", "opencl/local", 2 * memory.StageBytes, 3},
		{"cuda/local", "cuda/local", 8 << 20, 400_000},
		{"cuda/local", "cuda/local", 8 << 20, 2000},
		{"cuda/local", "shared", 80 << 20, 30_000},
	} {
		t.Run(c.remote+"/"+c.local, func(t *testing.T) {
			a := newAgent(t)
			a.matchModel([]*memory.Area{a.area(c.local, c.size)}, []transport.Remote{a.borrow(a.area(c.remote, c.size))}, c.pieces)
		})
	}
}

// Short copies share helpers in host memory, and launches on a GPU.
func TestManyShortCopiesAtOnce(t *testing.T) {
	const senders, slot = 12, inlineBytes - 4096
	for _, kind := range []string{"shared", "cuda/local"} {
		t.Run(kind, func(t *testing.T) {
			a := newAgent(t)
			a.paths[byProcess].(*process).crew.helpers = crewHelpers
			local, remote := a.area(kind, senders*slot), a.borrow(a.area(kind, senders*slot))
			here, there := a.scramble(local, 1), a.scramble(remote.Mapped(), 2)
			want, ended := slices.Clone(there), testutil.Within(t, 0)
			var wg sync.WaitGroup
			for i := range int64(senders) {
				piece := transport.Piece{LocalOffset: i * slot, RemoteOffset: i * slot, Size: slot}
				direction, ctx := transport.Direction(i%2), t.Context()
				switch {
				case i%5 == 0:
					ctx = ended
				case direction == transport.Put:
					copy(want[i*slot:], here[i*slot:][:slot])
				default:
					copy(here[i*slot:], there[i*slot:][:slot])
				}
				plan := testutil.Must(a.link().Plan(between(local, remote, piece), true))(t)
				wg.Go(func() {
					defer plan.Close()
					for range 5 {
						if err := start(ctx, plan, direction); !errors.Is(err, ctx.Err()) {
							t.Errorf("sender %d: %v", i, err)
						}
					}
				})
			}
			if wg.Wait(); !bytes.Equal(a.read(local), here) || !bytes.Equal(a.read(remote.Mapped()), want) {
				t.Error("the bytes differ from the model")
			}
		})
	}
}

func TestAPieceMayNotOverlapItself(t *testing.T) {
	for _, kind := range []string{"bytes", "file", "opencl/local", "cuda/local"} {
		for _, size := range []int64{100, 2 << 20} {
			t.Run(fmt.Sprint(kind, size), func(t *testing.T) {
				a := newAgent(t)
				area := a.area(kind, 2*size)
				want, alias := a.scramble(area, 1), newArea(area.Kind, area.Backing, area.Size)
				for _, remote := range []transport.Remote{a.borrow(area), a.borrow(alias)} {
					for _, piece := range []transport.Piece{{RemoteOffset: size - 1, Size: size}, {LocalOffset: size - 1, Size: size}} {
						testutil.WantError(t, a.move(between(area, remote, piece), transport.Put, false), fault.ErrInvalid, "overlap")
					}
				}
				testutil.Check(t, a.move(between(area, a.borrow(area), transport.Piece{RemoteOffset: size, Size: size}), transport.Put, true))
				if copy(want[size:], want[:size]); !bytes.Equal(a.read(area), want) {
					t.Error("a refused piece changed bytes, or its neighbour did not arrive")
				}
			})
		}
	}
}

func TestFileErrorsNameTheFile(t *testing.T) {
	for _, kind := range []string{"bytes", "file", "opencl/local"} {
		t.Run(kind, func(t *testing.T) {
			a, piece := newAgent(t), transport.Piece{Size: 4096}
			local, file := a.area(kind, 4096), a.area("file", 4096)
			testutil.Check(t, file.File.Truncate(100))
			for _, direction := range []transport.Direction{transport.Put, transport.Get} {
				testutil.WantError(t, a.move(between(local, a.borrow(file), piece), direction, false), fault.ErrInvalid, file.File.Name()+" has shrunk")
			}
			full := testutil.Must(os.OpenFile("/dev/full", os.O_RDWR, 0))(t)
			defer full.Close()
			remote := a.borrow(newArea(memory.File, memory.Backing{File: full}, 4096))
			testutil.WantError(t, a.move(between(local, remote, piece), transport.Put, false), unix.ENOSPC, "/dev/full")
		})
	}
}

func TestMemoryThatIsGoneIsAnError(t *testing.T) {
	const size = 4 << 20
	a := newAgent(t)
	local := a.area("bytes", size)
	m := testutil.Must(devicetest.Open(t, "host").Alloc(device.Local, size))(t)
	freed := a.borrow(newArea(memory.Device, memory.Backing{Bytes: m.Bytes(), Memory: m}, size))
	testutil.Check(t, m.Free())
	locked := a.area("shared", size)
	testutil.Check(t, unix.Mprotect(locked.Bytes, unix.PROT_NONE))
	for _, piece := range []transport.Piece{{Size: 8}, {Size: size}} {
		testutil.WantError(t, a.move(between(local, freed, piece), transport.Put, false), fault.ErrStale, "freed")
		testutil.WantError(t, a.move(between(local, a.borrow(locked), piece), transport.Put, false), fault.ErrInvalid, "unmapped")
	}
	_, err := a.atomic(a.borrow(locked), 0, memory.Atomic{})
	testutil.WantError(t, err, fault.ErrInvalid, "unmapped")
}

func TestALongCopyStopsWithItsContext(t *testing.T) {
	const size = 8 << 20
	for _, kind := range []string{"bytes", "file", "opencl/local", "cuda/local"} {
		t.Run(kind, func(t *testing.T) {
			a := newAgent(t)
			// These 400 GiB would take far longer than the test allows.
			pieces := slices.Repeat([]transport.Piece{{Size: size}}, 50_000)
			plan := testutil.Must(a.link().Plan(between(a.area(kind, size), a.borrow(a.area("shared", size)), pieces...), true))(t)
			defer plan.Close()
			testutil.WantError(t, start(testutil.Within(t, 10*time.Millisecond), plan, transport.Put), context.DeadlineExceeded, "")
		})
	}
}

func (a *agent) checkAtomics(remote transport.Remote) {
	const adders, each = 4, 200
	var wg sync.WaitGroup
	var seen sync.Map
	for range adders {
		wg.Go(func() {
			for range each {
				old, err := a.atomic(remote, 8, memory.Atomic{Value: 3})
				if _, twice := seen.LoadOrStore(old, true); err != nil || twice {
					a.Errorf("fetched %d, twice: %v, error: %v", old, twice, err)
				}
			}
		})
	}
	wg.Wait()
	const sum = 3 * adders * each
	for _, step := range []struct{ compare, value, old uint64 }{{1, 2, sum}, {sum, 1 << 63, sum}, {0, 0, 1 << 63}} {
		if old := testutil.Must(a.atomic(remote, 8, memory.Atomic{Swap: true, Compare: step.compare, Value: step.value}))(a); old != step.old {
			a.Errorf("%+v fetched %d", step, old)
		}
	}
}

// Each word is named twice, so a GPU's threads meet on it.
func TestSums(t *testing.T) {
	for _, kind := range []string{"shared", "cuda/local", "cuda/managed", "cuda/pinned"} {
		t.Run(kind, func(t *testing.T) {
			const words = memory.MaxSums / 4
			a := newAgent(t)
			remotes := []transport.Remote{a.borrow(a.area(kind, 8*words)), a.borrow(a.area("shared", 8*words))}
			add := func(sums []transport.Sum) error {
				result := make(chan error, 1)
				a.link().Add(t.Context(), sums, func(err error) { result <- err })
				return <-result
			}
			var sums []transport.Sum
			var before []uint64
			for i := range 2 * words {
				s := transport.Sum{Remote: remotes[i%2], Offset: int64(i / 2 * 8), Delta: uint64(i+1)<<32 | 1}
				sums, before = append(sums, s), append(before, testutil.Must(a.atomic(s.Remote, s.Offset, memory.Atomic{}))(t))
			}
			testutil.WantError(t, add([]transport.Sum{sums[0], sums[1], {Remote: remotes[0], Offset: 4}}), fault.ErrInvalid, "not aligned")
			testutil.Check(t, errors.Join(add(slices.Concat(sums, sums)), add(sums[:33]), add(sums[33:])))
			for i, s := range sums {
				if got := testutil.Must(a.atomic(s.Remote, s.Offset, memory.Atomic{}))(t); got != before[i]+3*s.Delta {
					t.Fatalf("word %d went from %#x to %#x, after three sums of %#x", i, before[i], got, s.Delta)
				}
			}
		})
	}
}

func TestAtomics(t *testing.T) {
	for _, kind := range []string{"shared", "host/local", "cuda/local", "cuda/managed", "cuda/pinned"} {
		t.Run(kind, func(t *testing.T) {
			a := newAgent(t)
			remote := a.borrow(a.area(kind, 64))
			a.checkAtomics(remote)
			_, err := a.atomic(remote, 4, memory.Atomic{})
			testutil.WantError(t, err, fault.ErrInvalid, "not aligned")
		})
	}
	t.Run("opencl", func(t *testing.T) {
		a := newAgent(t)
		_, err := a.atomic(a.borrow(a.area("opencl/local", 64)), 0, memory.Atomic{})
		testutil.WantError(t, err, fault.ErrInvalid, "takes no atomic operations")
	})
}

// A kernel that posts transfers spins until they are done, so the first use of each route must not wait for it.
func TestCopiesGoOnBesideARunningKernel(t *testing.T) {
	const size = 1 << 20
	a, peer := newAgent(t), startChild(t)
	gpu := a.area("cuda/local", size)
	remotes := []transport.Remote{a.attach(peer.offer(byIPC, size, size)), a.attach(peer.offer(byShm, size, size))}
	for _, kind := range withGPU {
		remotes = append(remotes, a.borrow(a.area(kind, size)))
	}
	late := peer.offer(byIPC, size, size)
	queue := testutil.Must(gpu.Memory.Device().NewQueue(device.QueueOptions{}))(t)
	defer memory.KernelsMayWait()()
	release := devicetest.Hold(t, queue)
	defer time.AfterFunc(5*time.Second, release).Stop()
	defer release()
	random := rand.New(rand.NewPCG(3, 4))
	for i, remote := range remotes {
		for round, slots := range []int{1, 1, 4, 4, 12, 12, 1000, 1000} {
			for _, direction := range []transport.Direction{transport.Put, transport.Get} {
				testutil.Check(t, a.move(between(gpu, remote, scattered(random, size, slots, 1, 1)...), direction, round%2 == 1))
			}
			if testutil.Must(queue.Idle())(t) {
				t.Fatalf("%d pieces to remote %d, in round %d, waited for the kernel", slots, i, round)
			}
		}
	}
	goesOn := func(what string) {
		testutil.Check(t, a.move(between(gpu, remotes[1], scattered(random, size, 100, 1, 1)...), transport.Put, false))
		if testutil.Must(queue.Idle())(t) {
			t.Fatalf("%s waited for the kernel, or made a copy wait", what)
		}
	}
	testutil.Must(a.atomic(remotes[0], 0, memory.Atomic{}))(t)
	goesOn("an atomic operation")
	testutil.Check(t, a.move(between(gpu, remotes[0], scattered(random, size, 300_000, 1, 1)...), transport.Put, true))
	goesOn("taking memory for a table")
	a.attach(late)
	goesOn("opening a handle")
	remotes[0].Close()
	time.Sleep(brief) // for the driver to begin closing it
	goesOn("closing a handle")
}
