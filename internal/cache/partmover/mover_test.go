package partmover

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func (r *rig) rounds(native int) int {
	if strings.HasSuffix(r.Name(), "emulated") {
		return native / 10
	}
	return native
}

func TestRandomPartsComeBack(t *testing.T) {
	everywhere(t, 4<<20, func(r *rig) {
		for round := range r.rounds(100) {
			r.localUsed, r.pinnedUsed = 0, 0
			var chunks []*chunk
			for i := range 2 {
				pages := make([]int64, 1+r.random.IntN(3))
				for i := range pages {
					pages[i] = []int64{1, 15, 48, 4096, 4096, 4101, 8192, 20_016, 48_000, 1 + r.random.Int64N(30_000)}[r.random.IntN(10)]
				}
				g := r.group(codec.Type((round+i)%5), 1+r.random.IntN(5), 2, []int64{1, 16, 16}[r.random.IntN(3)], pages)
				chunks = append(chunks, r.chunks(g, []float64{0, 0, 0.5, 1}[r.random.IntN(4)])...)
			}
			r.random.Shuffle(len(chunks), func(i, j int) { chunks[i], chunks[j] = chunks[j], chunks[i] })
			r.roundTrip(chunks...)
		}
	})
}

// The sizes of a GPU, with slabs of one large page, of many small ones, and of the most that a block keeps.
func TestFullSizedSlabs(t *testing.T) {
	test := func(r *rig) {
		for _, g := range []*Group{
			r.group(codec.BFloat16, 1, 1, 16, []int64{256 << 10}), r.group(codec.Float8E4M3, 32, 1, 16, []int64{4 << 10}),
			r.group(codec.Float16, 300, 1, 16, []int64{16, 496}), r.group(codec.BFloat16, 256, 1, 2, []int64{510}),
		} {
			c := r.chunks(g, 0)[0]
			if r.roundTrip(c); c.Form.Codec == 0 {
				r.Errorf("pages of %d bytes were stored plain", g.strips[0].PageBytes)
			}
		}
	}
	devicetest.Each(t, func(t *testing.T, dev *device.Device) { test(newRig(t, dev, tuningFor(dev), 1<<20)) })
	t.Run("emulated", func(t *testing.T) {
		tune := onGPU
		tune.loadBytes, tune.storeBytes = 1<<20, 1<<20
		test(newEmulatedRig(t, tune, 1<<20))
	})
}

func TestPartLargerThanTheScratchIsTimed(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		tune := tuningFor(dev)
		r := newRig(t, dev, tune, 3*tune.storeBytes)
		c := r.chunks(r.group(codec.BFloat16, 5, 1, 16, []int64{tune.storeBytes / 4, tune.storeBytes / 4}), 0)[0]
		r.roundTrip(c)
		loading, _ := r.load(t.Context(), false, c)
		if result := loading.succeed(t)[0]; result.DMA <= 0 || result.Kernels <= 0 || float64(len(c.plain)) < 1.45*float64(c.Form.Bytes) {
			t.Errorf("%d bytes were stored as %+v, and loaded with %+v", len(c.plain), c.Form, result)
		}
	})
}

func TestTheFirstBatchDecidesTheForm(t *testing.T) {
	everywhere(t, 1<<20, func(r *rig) {
		g := r.group(codec.BFloat16, 16, 1, 16, []int64{8000, 8000})
		for _, noisyStart := range []bool{false, true} {
			c := r.chunks(g, 0)[0]
			noise := c.plain[len(c.plain)/2:]
			if noisyStart {
				noise = c.plain[:len(c.plain)/2]
			}
			codec.Generate(noise, codec.Shape{}, 1)
			if r.roundTrip(c); (c.Form.Codec == 0) != noisyStart {
				r.Errorf("noise in the first batch: %t; form: %+v", noisyStart, c.Form)
			}
		}
	})
}

// Zeros shrink with their number, so these parts pass from saving less than their table to saving more.
func TestAPartIsCodedAsSoonAsThatIsShorter(t *testing.T) {
	everywhere(t, 1<<20, func(r *rig) {
		var chunks []*chunk
		for size := int64(500); size < 1100; size += 14 {
			c := r.chunks(r.group(codec.BFloat16, 1, 1, 16, []int64{size, 17}), 0)[0]
			clear(c.plain)
			chunks = append(chunks, c)
		}
		r.roundTrip(chunks...)
		for _, c := range chunks {
			if _, want := slabs.Encode(c.plain, codec.BFloat16, c.Group.cut); c.Form.Codec != want {
				r.Errorf("%d bytes have the form %+v: want codec %d", len(c.plain), c.Form, want)
			}
		}
		if chunks[0].Form.Codec == chunks[len(chunks)-1].Form.Codec {
			r.Error("all parts fell on one side")
		}
	})
}

// The mover makes no such tasks yet: one head's rows, of three, in each of five pages.
func TestKernelsFollowRows(t *testing.T) {
	everywhere(t, 1<<20, func(r *rig) {
		if r.resources.staged() {
			r.Skip("the kernels do not reach the pages")
		}
		for _, rowBytes := range []int{256, 250} {
			const rows, pages = 12, 5
			plain := make([]byte, pages*rows*rowBytes)
			shape := codec.Shape{Type: codec.BFloat16, RowElements: rowBytes / 2}
			codec.Generate(plain, shape, 1)
			b := r.stores.backlog.free[0]
			b.arguments.scratch, b.arguments.sizes, b.arguments.launch = r.stores.scratch[0], r.stores.sizes, 1
			b.reset()
			r.wipe()
			for i, block := range r.random.Perm(pages) {
				page := (block*3*rows + 1) * rowBytes
				b.pages = append(b.pages, uint64(r.local.Address())+uint64(page))
				for row := range rows {
					copy(r.want[page+row*3*rowBytes:][:rowBytes], plain[(i*rows+row)*rowBytes:])
				}
			}
			r.upload()
			b.tasks = append(b.tasks, task{
				firstPage: b.pages[0], pageBytes: uint32(rows * rowBytes), rowBytes: uint32(rowBytes), rowGap: uint32(2 * rowBytes), size: uint32(len(plain)),
				elements: shape.Type, rowElements: uint16(shape.RowElements), aligned: rowBytes%16 == 0,
			})
			coded := make([]byte, len(plain))
			coded = coded[:testutil.Must(codec.Encode(coded, plain, shape))(r)]
			for kernel, want := range map[string][]byte{packKernel: plain, encodeKernel: coded} {
				b.tasks[0].storedSize = uint32(len(want))
				testutil.Check(r, r.stores.launch(kernel, b))
				got := make([]byte, len(want))
				testutil.Check(r, r.stores.kernelQueue.Read(r.Context(), got, testutil.Must(b.arguments.scratch.Slice(0, int64(len(got))))(r)))
				testutil.WantBytes(r, got, want)
				testutil.Check(r, errors.Join(r.stores.kernelQueue.Fill(r.local, []byte{poison}), r.stores.launch(decodeKernel, b)))
				testutil.Check(r, r.stores.kernelQueue.Sync(r.Context()))
				r.verify()
			}
		}
	})
}

func TestScratchIsWithinItsLimit(t *testing.T) {
	if total := int64(onGPU.slots)*(onGPU.loadBytes+onGPU.storeBytes) + bytesOf[uint64](onGPU.batchSlabs); total > 192<<20 {
		t.Errorf("a mover takes %d bytes of a GPU", total)
	}
}

func TestBadPartsAreRefusedWhole(t *testing.T) {
	dev := devicetest.Open(t, "host")
	r := newRig(t, dev, tiny, 1<<20)
	g, freed := r.group(codec.BFloat16, 2, 1, 16, []int64{4096}), testutil.Must(dev.Alloc(device.Pinned, 8192))(t)
	testutil.Check(t, freed.Free())
	r.wipe()
	for mention, spoil := range map[string]func(*chunk){
		"blocks [0 2]":       func(c *chunk) { c.Blocks = []int{0, 2} },
		"blocks [-1 0]":      func(c *chunk) { c.Blocks = []int{-1, 0} },
		"from block 1":       func(c *chunk) { c.First = 1 },
		"extents of 0 bytes": func(c *chunk) { c.Host = nil },
		"want pinned":        func(c *chunk) { c.Host = []device.Memory{r.local} },
		"already closed":     func(c *chunk) { c.Host = []device.Memory{freed} },
	} {
		c := r.chunks(g, 0)[0]
		encode(c)
		spoil(c)
		loading, progress := r.load(t.Context(), true, c)
		for _, result := range append(loading, r.store(t.Context(), c)...) {
			if err := (<-result).Err; err == nil || !strings.Contains(err.Error(), mention) {
				t.Errorf("got %v, want an error about %q", err, mention)
			}
		}
		testutil.Check(t, progress.WaitLayer(t.Context(), r.queue, 0))
	}
	r.verify()
}

// awaitIssued waits until a held lane has issued so many batches, gives it a moment to go further, and returns how many it has.
func awaitIssued(t *testing.T, l *lane, atLeast int) int {
	t.Helper()
	flying := func() int {
		l.backlog.mu.Lock()
		defer l.backlog.mu.Unlock()
		return l.backlog.flyingBatches
	}
	testutil.Eventually(t, "the lane to issue its batches", func() bool { return flying() >= atLeast })
	time.Sleep(30 * time.Millisecond)
	return flying()
}

func TestCancellationWaitsForWhatStarted(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, tiny, 4<<20)
		chunks := r.chunks(r.group(codec.BFloat16, 16, 3, 16, slices.Repeat([]int64{8192}, 8)), 0)
		for _, l := range []*lane{r.loads.lane, r.stores.lane} {
			encode(chunks...)
			submit := func(ctx context.Context, c *chunk) chan Result {
				if l == r.stores.lane {
					return r.store(ctx, c)[0]
				}
				loading, _ := r.load(ctx, false, c)
				return loading[0]
			}
			release, reason := devicetest.Hold(t, l.kernelQueue), errors.New("the request left")
			ctx, cancel := context.WithCancelCause(t.Context())
			started, waiting, innocent := submit(ctx, chunks[0]), submit(ctx, chunks[1]), submit(t.Context(), chunks[2])
			awaitIssued(t, l, 1)
			cancel(reason)
			if time.Sleep(20 * time.Millisecond); len(started) > 0 {
				t.Fatal("a part was reported while its kernel was still queued")
			}
			release()
			if a, b := (<-started).Err, (<-waiting).Err; !errors.Is(a, reason) || !errors.Is(b, reason) {
				t.Errorf("got %v and %v, want the context's cause", a, b)
			}
			testutil.Check(t, (<-innocent).Err)
		}
	})
}

func TestFailureIsReportedOnlyOnceNothingRuns(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, tiny, 1<<20)
		c := r.chunks(r.group(codec.BFloat16, 1, 1, 16, []int64{4096}), 0)[0]
		encode(c)
		release := devicetest.Hold(t, r.loads.bus.next())
		testutil.Check(t, r.loads.kernelQueue.Close())
		loading, progress := r.load(t.Context(), true, c)
		if time.Sleep(20 * time.Millisecond); len(loading[0]) > 0 {
			t.Fatal("a failure was reported while a copy could still read the extents")
		}
		release()
		if err := (<-loading[0]).Err; !errors.Is(err, device.ErrClosed) {
			t.Errorf("got %v, want the closed queue's error", err)
		}
		testutil.Check(t, progress.WaitLayer(t.Context(), r.queue, 0))
	})
}

func TestClosedMoverAndDeviceFailParts(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		for _, end := range []func(*rig) error{(*rig).Close, func(*rig) error { return dev.Close() }} {
			r := newRig(t, dev, tiny, 1<<20)
			c := r.chunks(r.group(codec.BFloat16, 1, 1, 16, []int64{4096}), 0)[0]
			testutil.Check(t, end(r))
			if err := (<-r.store(t.Context(), c)[0]).Err; !errors.Is(err, device.ErrClosed) {
				t.Errorf("a store got %v", err)
			}
		}
		if _, err := New(dev, Options{}); !errors.Is(err, device.ErrClosed) {
			t.Errorf("New got %v", err)
		}
	})
}
