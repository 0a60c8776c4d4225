package pool_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/pool"
)

func TestOutOfMemorySaysHowThingsStand(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		for mention, limit := range map[string]int64{"limit of 4,194,304 bytes": 4 * mib, "the small device": 0} {
			r := newRig(t, dev, device.Local, pool.Options{InitialBytes: 4 * mib, LimitBytes: limit})
			r.upstream.beforeAlloc = capacity(4 * mib)
			first, middle := r.alloc(mib, r.a), r.alloc(mib, r.a)
			r.free(first)
			_, err := r.Alloc(t.Context(), 2_500_000, r.a)
			const state = "asked for 2,500,000 bytes, with 1,048,576 bytes used, 4,194,304 bytes reserved and a largest free block of 2,097,152 bytes"
			if !errors.Is(err, device.ErrOutOfMemory) || !strings.Contains(err.Error(), state) || !strings.Contains(err.Error(), mention) {
				t.Errorf("got %v", err)
			}
			r.free(middle, r.alloc(2*mib, r.a))
		}
	})
}

func TestOutOfMemoryNamesTheRounding(t *testing.T) {
	r := newRig(t, devicetest.Open(t, "host"), device.Local, pool.Options{LimitBytes: 699_050})
	testutil.WantError(t, testutil.ErrOf(r.Alloc(t.Context(), 699_050, nil)), device.ErrOutOfMemory, "counts as 699,136 bytes", "multiple of 256")
	r.free(r.alloc(698_880, nil))
}

func TestAFullUpstreamGetsIdleSegmentsBackAndIsAskedForLess(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, device.Local, pool.Options{})
		r.upstream.beforeAlloc = capacity(17 * mib)
		r.free(r.alloc(6*mib, r.a), r.alloc(6*mib, r.b))
		r.free(r.alloc(16*mib, r.a), r.alloc(mib, r.a))
		if s := r.Stats(); s.ReservedBytes != 17*mib || s.UpstreamFrees != 2 {
			t.Errorf("%+v", s)
		}
	})
}

func TestOtherUpstreamFailuresReachTheCaller(t *testing.T) {
	r, broken := newRig(t, devicetest.Open(t, "host"), device.Local, pool.Options{}), errors.New("the bus fell off")
	r.free(r.alloc(mib, nil))
	r.upstream.beforeAlloc = func(_, _ int64) error { return broken }
	r.upstream.beforeFree = func() error { return broken }
	testutil.WantErrorOf(t, "Alloc", testutil.ErrOf(r.Alloc(t.Context(), 8*mib, nil)), broken)
	if s := r.Stats(); s.UpstreamAllocs != 2 || s.UpstreamFrees != 0 {
		t.Errorf("it tried again: %+v", s)
	}
	testutil.WantErrorOf(t, "Trim", r.Trim(t.Context(), 0), broken)
}

func TestBypassedBlocksGoBackAfterTheirWork(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, device.Local, pool.Options{BypassBytes: mib})
		if r.free(r.alloc(mib+1, nil)); r.Stats().ReservedBytes != 0 || r.upstream.peak != mib+256 {
			t.Errorf("a block at rest: %+v", r.Stats())
		}
		released := make(chan struct{})
		r.upstream.beforeFree = func() error {
			select {
			case <-released:
				return nil
			default:
				return errors.New("freed under pending work")
			}
		}
		block := r.alloc(2*mib, r.a)
		release := spoilLater(t, r.b, block)
		testutil.Check(t, r.Free(block, r.b))
		<-briefly(t).Done()
		close(released)
		release()
		r.eventually("nothing reserved", func(s pool.Stats) bool { return s.ReservedBytes == 0 })
		if r.free(r.alloc(mib, r.a)); r.Stats().ReservedBytes == 0 {
			t.Error("a block of the very size was not pooled")
		}
	})
}

func TestIdleMemoryIsBounded(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, device.Local, pool.Options{MaxIdleBytes: 9 * mib})
		r.free(r.alloc(4*mib, r.a), r.alloc(4*mib, r.b), r.alloc(4*mib, r.a), r.alloc(4*mib, nil))
		r.eventually("two segments", func(s pool.Stats) bool { return s.ReservedBytes == 8*mib })

		tight := newRig(t, dev, device.Local, pool.Options{MaxIdleBytes: 100_000})
		for range 10 {
			tight.free(tight.alloc(kib, tight.a))
		}
		if s := tight.Stats(); s.UpstreamAllocs != 1 || s.ReservedBytes > 100_000 {
			t.Errorf("%+v", s)
		}
	})
}

func TestTrimWaitsForWorkAndSparesLiveBlocks(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, device.Local, pool.Options{})
		live, busy := r.alloc(4*mib, r.a), r.alloc(4*mib, r.b)
		r.free(r.alloc(4*mib, nil), r.alloc(100, nil))
		if testutil.Check(t, r.Trim(t.Context(), 4*mib)); r.Stats().ReservedBytes != 12*mib {
			t.Errorf("keeping 4 MiB: %+v", r.Stats())
		}
		testutil.Check(t, r.Trim(t.Context(), 0))
		release := spoilLater(t, r.b, busy)
		r.free(busy)
		testutil.WantErrorOf(t, "while held", r.Trim(briefly(t), 0), context.DeadlineExceeded)
		if r.Stats().ReservedBytes != 8*mib {
			t.Errorf("while held: %+v", r.Stats())
		}
		release()
		r.eventually("the live block alone", func(s pool.Stats) bool { return s.ReservedBytes == 4*mib })
		r.free(live)
	})
}

func TestAStuckReleaseStopsNobodyElse(t *testing.T) {
	r := newRig(t, devicetest.Open(t, "host"), device.Local, pool.Options{LimitBytes: 16 * mib})
	stuck := make(chan struct{})
	defer close(stuck)
	r.upstream.beforeFree = func() error { <-stuck; return nil }
	r.free(r.alloc(8*mib, nil))
	testutil.WantErrorOf(t, "Trim", r.Trim(briefly(t), 0), context.DeadlineExceeded)
	r.free(r.alloc(mib, r.a), r.alloc(mib, r.b))
	testutil.WantErrorOf(t, "a block that needs the room", testutil.ErrOf(r.Alloc(briefly(t), 16*mib, nil)), context.DeadlineExceeded)
}

func TestAllocationsCannotOutrunReleases(t *testing.T) {
	r := newRig(t, devicetest.Open(t, "host"), device.Local, pool.Options{BypassBytes: mib})
	stuck := make(chan struct{})
	r.upstream.beforeFree = func() error { <-stuck; return nil }
	r.free(r.alloc(600*mib, r.a), r.alloc(600*mib, r.a), r.alloc(600*mib, r.a))
	r.eventually("a wait for the releases", func(pool.Stats) bool {
		block, err := r.Alloc(briefly(t), 2*mib, r.a)
		if err == nil {
			r.free(block)
		}
		return errors.Is(err, context.DeadlineExceeded)
	})
	close(stuck)
	r.free(r.alloc(2*mib, r.a))
}

func TestPoolsOverAPoolShareItsLimit(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		parent, ctx := newRig(t, dev, device.Local, fixed(8*mib)), t.Context()
		one, two := testutil.Must(pool.New(pool.FromPool(parent.Pool), pool.Options{}))(t), testutil.Must(pool.New(pool.FromPool(parent.Pool), pool.Options{}))(t)
		block := testutil.Must(one.Alloc(ctx, 6*mib, parent.a))(t)
		testutil.WantErrorOf(t, "the parent's Free", parent.Free(block), device.ErrInvalid)
		testutil.WantErrorOf(t, "beyond the parent", testutil.ErrOf(two.Alloc(ctx, 6*mib, parent.b)), device.ErrOutOfMemory)
		testutil.Check(t, errors.Join(one.Free(block), one.Close()))
		testutil.Check(t, errors.Join(two.Free(testutil.Must(two.Alloc(ctx, 6*mib, parent.b))(t)), two.Close()))
	})
}
