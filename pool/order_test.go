package pool_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/pool"
)

// fixed is a pool that cannot grow, so that it has to reuse.
func fixed(size int64) pool.Options { return pool.Options{InitialBytes: size, LimitBytes: size} }

// spoilLater holds the queue with a write to the block's second half pending.
func spoilLater(t *testing.T, queue *device.Queue, block pool.Block) (release func()) {
	half := block.Memory().Size() / 2
	second := testutil.Must(block.Memory().Slice(half, half))(t)
	// On a GPU the first fill may load code, which would wait for the hold.
	testutil.Check(t, errors.Join(queue.Fill(second, []byte{0}), queue.Sync(t.Context())))
	release = devicetest.Hold(t, queue)
	testutil.Check(t, queue.Fill(second, []byte{0xBD}))
	return release
}

// wantIntact writes a block for its new owner, gives that write time to
// overtake the held ones, and only then releases those.
func wantIntact(t *testing.T, owner *device.Queue, block pool.Block, release func(), held ...*device.Queue) {
	t.Helper()
	fill(t, owner, block, 1)
	time.Sleep(20 * time.Millisecond)
	release()
	for _, queue := range held {
		testutil.Check(t, queue.Sync(t.Context()))
	}
	wantFilled(t, owner, block, 1)
}

func TestAFurtherQueuesPendingWriteHarmsNobody(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		for _, size := range []int64{kib, 2 * mib} {
			for _, opts := range []pool.Options{{}, fixed(size)} {
				r := newRig(t, dev, device.Local, opts)
				first := r.alloc(size, r.a)
				release := spoilLater(t, r.b, first)
				testutil.Check(t, r.Free(first, r.b))
				second := r.alloc(size, r.a)
				if overlap(first, second) != (opts.LimitBytes > 0) {
					t.Error("a busy block is for a pool that cannot grow, and only for that")
				}
				wantIntact(t, r.a, second, release, r.b)
				r.free(second)
			}
		}
	})
}

func TestTheSameQueueReusesAtOnceAndOthersLater(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, device.Local, pool.Options{InitialBytes: 4 * mib})
		first := r.alloc(2*mib, r.a)
		release := spoilLater(t, r.a, first)
		r.free(first)
		again := r.alloc(2*mib, r.a)
		r.free(again)
		other := r.alloc(2*mib, r.b)
		if again.Memory() != first.Memory() || overlap(other, first) {
			t.Error("only the held queue may have its block")
		}
		fill(t, r.b, other, 1)
		wantFilled(t, r.b, other, 1) // nothing waits for the held queue
		release()
		testutil.Check(t, r.a.Sync(t.Context()))
		later := r.alloc(2*mib, r.b)
		if later.Memory() != first.Memory() || r.Stats().UpstreamAllocs != 1 {
			t.Errorf("the block was not reused after its work: %+v", r.Stats())
		}
		r.free(other, later)
	})
}

func TestABusyQueueJoinsItsBlockToFreshMemory(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, device.Local, pool.Options{InitialBytes: 4 * mib})
		first := r.alloc(3*mib, r.a)
		spoilLater(t, r.a, first)
		r.free(first)
		if r.free(r.alloc(4*mib, r.a)); r.Stats().UpstreamAllocs != 1 {
			t.Errorf("%+v", r.Stats())
		}
	})
}

func TestMergedNeighboursWaitForEveryQueue(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		for slow := range 2 {
			r, third := newRig(t, dev, device.Local, fixed(2*mib)), newQueue(t, dev)
			queues, blocks := []*device.Queue{r.a, r.b}, []pool.Block{r.alloc(mib, r.a), r.alloc(mib, r.b)}
			release := spoilLater(t, queues[slow], blocks[slow])
			r.free(blocks...)
			both := r.alloc(2*mib, third)
			wantIntact(t, third, both, release, queues...)
			r.free(both)
		}
	})
}

func TestFreeingUnusedPassesTheWaitOn(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		r, third := newRig(t, dev, device.Local, fixed(mib)), newQueue(t, dev)
		first := r.alloc(mib, r.a)
		release := spoilLater(t, r.a, first)
		r.free(first)
		r.free(r.alloc(mib, r.b)) // b now only waits for a
		last := r.alloc(mib, third)
		wantIntact(t, third, last, release, r.a)
		r.free(last)
	})
}

func TestTheHostAndOtherDriversWaitForTheWork(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		askers := []*device.Queue{nil}
		if !(*gpu.Device)(dev).Can().HostMemory {
			askers = append(askers, newQueue(t, devicetest.Open(t, "host")))
		}
		for _, kind := range kinds(t, dev)[1:] {
			for _, asker := range askers {
				r := newRig(t, dev, kind, fixed(mib))
				first := r.alloc(mib, r.a)
				release := spoilLater(t, r.a, first)
				r.free(first)
				testutil.WantErrorOf(t, "while held", testutil.ErrOf(r.Alloc(briefly(t), mib, asker)), context.DeadlineExceeded)
				time.AfterFunc(20*time.Millisecond, release)
				second := r.alloc(mib, asker)
				if second.Memory().Bytes()[mib-1] != 0xBD {
					t.Errorf("%s memory came before the write to it", kind)
				}
				r.free(second)
			}
		}
	})
}

func TestClosedQueuesGiveUpTheirBlocks(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		r, never := newRig(t, dev, device.Local, fixed(mib)), newQueue(t, dev)
		first := r.alloc(mib, r.a)
		release := spoilLater(t, r.a, first)
		testutil.Check(t, errors.Join(never.Close(), r.Free(first, never)))
		go r.a.Close()
		for r.a.CopyBatch(nil, nil) == nil { // until the queue is closing, but not drained
			time.Sleep(time.Millisecond)
		}
		testutil.WantErrorOf(t, "while it drains", testutil.ErrOf(r.Alloc(briefly(t), mib, r.b)), context.DeadlineExceeded)
		release()
		r.free(r.alloc(mib, r.b))
	})
}

// The pool sees only one wrapper of a stream, and the work comes through another.
func TestClosingAWrappedStreamDoesNotHideItsWork(t *testing.T) {
	dev := devicetest.Open(t, "cuda")
	r := newRig(t, dev, device.Local, fixed(mib))
	framework, wrapper, unseen := testutil.Must(dev.WrapQueue(0))(t), testutil.Must(dev.WrapQueue(0))(t), testutil.Must(dev.WrapQueue(0))(t)
	first := r.alloc(mib, wrapper)
	release := spoilLater(t, framework, first)
	testutil.Check(t, unseen.Close())
	testutil.WantErrorOf(t, "a wrapper closed unseen", r.Free(first, unseen), device.ErrClosed)
	r.free(first)
	time.AfterFunc(200*time.Millisecond, release)
	testutil.Check(t, wrapper.Close())
	second := r.alloc(mib, r.a)
	wantIntact(t, r.a, second, release, framework)
	r.free(second)
}

func TestQueuesOfAnotherDeviceAreOrderedToo(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, device.Pinned, fixed(mib))
		elsewhere := newQueue(t, devicetest.Open(t, dev.Info().Driver))
		first := r.alloc(mib, elsewhere)
		release := spoilLater(t, elsewhere, first)
		r.free(first)
		second := r.alloc(mib, r.a)
		wantIntact(t, r.a, second, release, elsewhere)
		r.free(second)
	})
}

// The consumer lags by a few blocks for ever, so it is never idle.
func TestHandingOverToABusyQueueNeedsBoundedMemory(t *testing.T) {
	synctest.Test(t, handOverToABusyQueue)
}

func handOverToABusyQueue(t *testing.T) {
	dev := devicetest.Open(t, "host")
	r := newRig(t, dev, device.Local, pool.Options{})
	var releases []func()
	for i := range 400 {
		block := r.alloc(mib, r.a)
		releases = append(releases, devicetest.Hold(t, r.b))
		testutil.Check(t, r.Free(block, r.b))
		if i >= 4 {
			releases[i-4]()
		}
		synctest.Wait() // for the queue, and the pool's fence
	}
	if s := r.Stats(); s.ReservedBytes > 26*mib {
		t.Errorf("%+v", s)
	}
}

// Only the host can queue a second hold behind a running one.
func TestAnOldFenceDoesNotCoverALaterFree(t *testing.T) {
	dev := devicetest.Open(t, "host")
	for older := range 2 {
		r := newRig(t, dev, device.Pinned, fixed(2*mib))
		blocks := []pool.Block{r.alloc(mib, r.a), r.alloc(mib, r.a)}
		release := devicetest.Hold(t, r.a)
		r.free(blocks[older])
		testutil.WantErrorOf(t, "behind the first hold", testutil.ErrOf(r.Alloc(briefly(t), mib, nil)), context.DeadlineExceeded)
		devicetest.Hold(t, r.a)
		r.free(blocks[1-older])
		front := r.alloc(kib, r.a) // what is left of the merged pair must not forget either
		release()
		testutil.WantErrorOf(t, "behind the second hold", testutil.ErrOf(r.Alloc(briefly(t), mib+kib, nil)), context.DeadlineExceeded)
		r.free(front)
	}
}
