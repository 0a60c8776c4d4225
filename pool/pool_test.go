package pool_test

import (
	"errors"
	"math"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/pool"
)

func TestSmallBlocksDoNotPinALargeOne(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		for _, limit := range []int64{100 * mib, gib} {
			for _, again := range []int64{limit * 70 / 100, limit * 80 / 100} {
				r := newRig(t, dev, device.Local, pool.Options{LimitBytes: limit})
				r.free(r.alloc(limit*70/100, r.a))
				small := []pool.Block{r.alloc(1, r.a), r.alloc(300*kib, r.a), r.alloc(mib, r.b), r.alloc(3*mib, r.a)}
				r.free(append(small, r.alloc(again, r.a))...)
				testutil.Check(t, r.Close())
			}
		}
	})
}

func TestSmallBlocksGetALargeSegmentInTheEnd(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, device.Local, pool.Options{LimitBytes: 64 * mib})
		r.free(r.alloc(64*mib, r.a))
		var blocks []pool.Block
		for range 64 {
			blocks = append(blocks, r.alloc(mib, r.a))
		}
		if r.free(blocks...); r.Stats().UpstreamAllocs != 1 {
			t.Errorf("%+v", r.Stats())
		}
	})
}

func TestInitialSegmentGivesWayToTheWholeLimit(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, device.Local, pool.Options{InitialBytes: 256 * mib, LimitBytes: gib})
		if got := r.Stats().ReservedBytes; got != 256*mib {
			t.Errorf("it starts with %d bytes", got)
		}
		r.free(r.alloc(gib, r.a))
	})
}

func TestAlternateBlocksOfTwoQueuesMerge(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		const count = 32
		for _, size := range []int64{4 * kib, mib} {
			for _, initial := range []int64{0, count * size} {
				r := newRig(t, dev, device.Local, pool.Options{InitialBytes: initial, LimitBytes: count * size})
				var blocks []pool.Block
				for range count {
					blocks = append(blocks, r.alloc(size, nil))
				}
				for i, block := range blocks {
					queue := []*device.Queue{r.a, r.b}[i%2]
					fill(t, queue, block, 1)
					testutil.Check(t, r.Free(block, queue))
				}
				all := r.alloc(count*size, r.a)
				fill(t, r.a, all, 2)
				wantFilled(t, r.a, all, 2)
				r.free(all)
			}
		}
	})
}

// Beside the ballast, the blocks are minor enough to be merged in batches.
func TestBlocksThatAwaitMergingAreNotLostNorTakenEarly(t *testing.T) {
	const ballast, size, count = gib, 128 * kib, 100
	r := newRig(t, devicetest.Open(t, "host"), device.Local, fixed(ballast+count*size))
	defer r.free(r.alloc(ballast, r.a))
	for _, heir := range []*device.Queue{r.a, r.b} {
		blocks := make([]pool.Block, count)
		for i := range blocks {
			blocks[i] = r.alloc(size, r.a)
		}
		release := spoilLater(t, r.a, blocks[count-1])
		for _, block := range blocks {
			r.free(block)
		}
		testutil.Check(t, r.Audit())
		whole := r.alloc(count*size, heir)
		wantIntact(t, heir, whole, release, r.a)
		r.free(whole)
	}
}

func TestPinnedMemoryIsNotRoundedToAPowerOfTwo(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, device.Pinned, pool.Options{})
		block := r.alloc(129*mib+mib/2, nil)
		if got := len(block.Memory().Bytes()); got != 129*mib+mib/2 || r.upstream.peak > 132*mib {
			t.Errorf("%d bytes reserve %d", got, r.upstream.peak)
		}
		r.free(block)
	})
}

func TestBadFreesChangeNothing(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		for _, size := range []int64{100, mib, 9 * mib} { // cached, merged and bypassed
			opts := pool.Options{BypassBytes: 8 * mib}
			r, other := newRig(t, dev, device.Local, opts), newRig(t, dev, device.Local, opts)
			stale, foreign := r.alloc(size, nil), other.alloc(size, nil)
			r.free(stale)
			testutil.WantErrorOf(t, "twice", r.Free(stale), device.ErrClosed)
			heir := r.alloc(size, nil)
			if size < opts.BypassBytes && heir.Memory() != stale.Memory() {
				t.Fatal("the range was not handed out again")
			}
			before := r.Stats()
			testutil.WantErrorOf(t, "twice, after reuse", r.Free(stale), device.ErrClosed)
			testutil.WantErrorOf(t, "the wrong pool", r.Free(foreign), device.ErrInvalid)
			testutil.WantErrorOf(t, "no block", r.Free(pool.Block{}), device.ErrInvalid)
			testutil.WantErrorOf(t, "no real queue", r.Free(heir, r.a, new(device.Queue)), device.ErrInvalid)
			if after := r.Stats(); after != before {
				t.Errorf("%+v became %+v", before, after)
			}
			next := r.alloc(size, nil)
			if overlap(next, heir) {
				t.Error("a live block was handed out again")
			}
			r.free(heir, next)
			other.free(foreign)
		}
	})
}

func TestALoopCallsTheDriverOnce(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		for _, kind := range kinds(t, dev) {
			r := newRig(t, dev, kind, pool.Options{})
			owners, users := []*device.Queue{r.a, r.b, nil}, []*device.Queue{r.a, r.b, r.a}
			for i := range 90 {
				block, user := r.alloc(4*mib, owners[i/10%3]), users[i/10%3]
				testutil.Check(t, user.Fill(testutil.Must(block.Memory().Slice(0, 64))(t), []byte{1}))
				testutil.Check(t, errors.Join(r.Free(block, user), user.Sync(t.Context())))
			}
			want := pool.Stats{
				PeakUsedBytes: 4 * mib, ReservedBytes: 4 * mib, PeakReservedBytes: 4 * mib, Hits: 89, Misses: 1, UpstreamAllocs: 1,
			}
			if got := r.Stats(); got != want {
				t.Errorf("%s: got %+v, want %+v", kind, got, want)
			}
		}
	})
}

func TestBlocksAreAlignedAndSliceAnywhere(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, device.Local, pool.Options{})
		before, src, dst, after := r.alloc(1, r.a), r.alloc(400_001, r.a), r.alloc(400_001, r.a), r.alloc(1, r.a)
		for i, block := range []pool.Block{before, src, dst, after} {
			if fill(t, r.a, block, byte(i)); block.Memory().Address()%256 != 0 {
				t.Errorf("a block at %#x", block.Memory().Address())
			}
		}
		for _, cut := range [][2]int64{{0, 1}, {1, 64}, {64, 321_984}, {321_984, 400_001}} {
			part := func(b pool.Block) device.Memory { return testutil.Must(b.Memory().Slice(cut[0], cut[1]-cut[0]))(t) }
			testutil.Check(t, r.a.Copy(part(dst), part(src)))
		}
		wantFilled(t, r.a, before, 0)
		wantFilled(t, r.a, dst, 1)
		wantFilled(t, r.a, after, 3)
		r.free(before, src, dst, after)
	})
}

func TestWarmPoolLeavesTheHeapAlone(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		r, ctx := newRig(t, dev, device.Local, pool.Options{InitialBytes: 64 * mib, MaxIdleBytes: gib}), t.Context()
		var failure error
		allocations := testing.AllocsPerRun(1000, func() {
			for _, queue := range []*device.Queue{r.a, r.b, nil} {
				small, err1 := r.Alloc(ctx, 100, queue)
				large, err2 := r.Alloc(ctx, 4*mib, queue)
				failure = errors.Join(failure, err1, err2, r.Free(small), r.Free(large, queue))
			}
		})
		if testutil.Check(t, failure); allocations != 0 {
			t.Errorf("%v heap allocations a round", allocations)
		}
	})
}

func TestMergingInBatchesLeavesTheHeapAlone(t *testing.T) {
	r := newRig(t, devicetest.Open(t, "host"), device.Local, fixed(gib+mib))
	defer r.free(r.alloc(gib, r.a))
	pairs := func() {
		for range 100 { // the pool runs out every eighth time
			block, err := r.Alloc(t.Context(), 128*kib, r.a)
			if err != nil || r.Free(block) != nil {
				t.Fatal("a pair failed:", err)
			}
		}
	}
	if count := testing.AllocsPerRun(10, pairs); count != 0 {
		t.Errorf("%v heap allocations", count)
	}
}

func TestCloseReportsLeaksAndKeepsThemValid(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		for trace, mention := range map[bool]string{false: "TraceLeaks", true: "2 with 1,024 bytes, allocated by"} {
			r := newRig(t, dev, device.Local, pool.Options{TraceLeaks: trace})
			r.free(r.alloc(300, r.a), r.alloc(8*mib, r.a))
			var leaked pool.Block
			for range 2 {
				leaked = r.alloc(500, r.a)
			}
			err := r.Close()
			if !errors.Is(err, pool.ErrLeak) || !strings.Contains(err.Error(), mention) ||
				trace != (strings.Count(err.Error(), "pool_test.go:") == 1) {
				t.Errorf("got %v", err)
			}
			if got := r.Stats().ReservedBytes; got != 2*mib {
				t.Errorf("%d bytes stay reserved, want only the leaks' segment", got)
			}
			fill(t, r.a, leaked, 7)
			wantFilled(t, r.a, leaked, 7)
			testutil.WantErrorOf(t, "Free", r.Free(leaked), device.ErrClosed)
			testutil.WantErrorOf(t, "Alloc", testutil.ErrOf(r.Alloc(t.Context(), 300, r.a)), device.ErrClosed)
			testutil.WantErrorOf(t, "Trim", r.Trim(t.Context(), 0), device.ErrClosed)
		}
	})
}

func TestTheDeviceMayCloseFirst(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, device.Local, pool.Options{})
		block := r.alloc(100, r.a)
		testutil.Check(t, dev.Close())
		testutil.WantErrorOf(t, "from a segment", testutil.ErrOf(r.Alloc(t.Context(), 100, r.a)), device.ErrClosed)
		testutil.WantErrorOf(t, "from the device", testutil.ErrOf(r.Alloc(t.Context(), gib, nil)), device.ErrClosed)
		r.free(block)
	})
}

func TestMistakesAreErrors(t *testing.T) {
	dev, ctx := devicetest.Open(t, "host"), t.Context()
	r, upstream := newRig(t, dev, device.Local, pool.Options{}), pool.FromDevice(dev, device.Local)
	var none *pool.Pool
	for what, err := range map[string]error{
		"no upstream":         testutil.ErrOf(pool.New(nil, pool.Options{})),
		"no device":           testutil.ErrOf(pool.New(pool.FromDevice(nil, device.Local), pool.Options{InitialBytes: 1})),
		"negative limit":      testutil.ErrOf(pool.New(upstream, pool.Options{LimitBytes: -1})),
		"initial above limit": testutil.ErrOf(pool.New(upstream, pool.Options{InitialBytes: 2, LimitBytes: 1})),
		"zero size":           testutil.ErrOf(r.Alloc(ctx, 0, nil)),
		"overflowing size":    testutil.ErrOf(r.Alloc(ctx, math.MaxInt64, nil)),
		"no real queue":       testutil.ErrOf(r.Alloc(ctx, 1, new(device.Queue))),
		"negative trim":       r.Trim(ctx, -1),
		"nil pool":            testutil.ErrOf(none.Alloc(ctx, 1, nil)),
		"zero pool":           new(pool.Pool).Free(pool.Block{}),
		"foreign to a parent": pool.FromPool(r.Pool).Free(device.Memory{}),
	} {
		testutil.WantErrorOf(t, what, err, device.ErrInvalid)
	}
	testutil.WantErrorOf(t, "more than any machine has", testutil.ErrOf(r.Alloc(ctx, 1<<56, nil)), device.ErrOutOfMemory)
	testutil.Check(t, none.Close())
}

func BenchmarkWarmPair(b *testing.B) {
	dev, ctx := devicetest.Open(b, "host"), b.Context()
	for name, size := range map[string]int64{"4KiB": 4 * kib, "4MiB": 4 * mib, "3MiB": 3 * mib} {
		b.Run(name, func(b *testing.B) {
			p, queue := testutil.Must(pool.New(pool.FromDevice(dev, device.Local), pool.Options{}))(b), newQueue(b, dev)
			defer p.Close()
			b.ReportAllocs()
			for b.Loop() {
				block, err := p.Alloc(ctx, size, queue)
				if err != nil || p.Free(block) != nil {
					b.Fatal("the pair failed: ", err)
				}
			}
		})
	}
}
