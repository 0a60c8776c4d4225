package pool_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/pool"
)

var errFlaky = errors.New("the upstream had a bad moment")

// A ledger is the model: the blocks that are live.
type ledger struct {
	mu     sync.Mutex
	live   []pool.Block
	served int64
}

func (l *ledger) add(block pool.Block) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if slices.ContainsFunc(l.live, func(other pool.Block) bool { return overlap(block, other) }) {
		return errors.New("two live blocks overlap")
	}
	l.live, l.served = append(l.live, block), l.served+1
	return nil
}

func (l *ledger) remove(block pool.Block) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.live = slices.DeleteFunc(l.live, func(other pool.Block) bool { return other == block })
}

// A tenant marks each block when it gets it and checks the mark before it
// frees it. It then leaves a write pending, which would spoil an heir's mark if
// the pool let that come first.
type tenant struct {
	*rig
	ledger  *ledger
	random  *rand.Rand
	queues  []*device.Queue // shared by all tenants
	ballast device.Memory   // fills of it keep a queue busy
	held    []holding
}

type holding struct {
	pool.Block
	queue *device.Queue // where it is marked
	mark  byte
}

func (u *tenant) anyQueue() *device.Queue { return u.queues[u.random.IntN(len(u.queues))] }

func (u *tenant) step(ctx context.Context) error {
	switch choice := u.random.IntN(100); {
	case choice == 0:
		return u.Trim(ctx, u.random.Int64N(mib))
	case choice < 5:
		return u.Audit()
	case choice < 55 || len(u.held) == 0:
		return u.take(ctx)
	}
	return u.giveBack(ctx)
}

func (u *tenant) take(ctx context.Context) error {
	h := holding{queue: u.anyQueue(), mark: byte(1 + u.random.IntN(255))}
	owner := h.queue
	if u.random.IntN(4) == 0 {
		owner = nil
	}
	impatient, cancel := context.WithTimeout(ctx, time.Duration(1<<u.random.IntN(30)))
	defer cancel()
	var err error
	h.Block, err = u.Alloc(impatient, 1+u.random.Int64N(1<<(8+u.random.IntN(13))), owner)
	if errors.Is(err, device.ErrOutOfMemory) || errors.Is(err, errFlaky) || errors.Is(err, context.DeadlineExceeded) {
		return nil
	}
	if err != nil {
		return err
	}
	u.held = append(u.held, h)
	return errors.Join(u.ledger.add(h.Block), h.queue.Fill(h.Memory(), []byte{h.mark}))
}

func (u *tenant) giveBack(ctx context.Context) error {
	i := u.random.IntN(len(u.held))
	h, last := u.held[i], u.anyQueue()
	u.held = slices.Delete(u.held, i, i+1)
	got := make([]byte, h.Memory().Size())
	if err := h.queue.Read(ctx, got, h.Memory()); err != nil {
		return err
	}
	if at := wrongByte(got, h.mark); at >= 0 {
		return fmt.Errorf("byte %d of a block of %d is %d, not %d", at, len(got), got[at], h.mark)
	}
	u.ledger.remove(h.Block)
	err := errors.Join(last.Fill(u.ballast, []byte{0}), last.Fill(h.Memory(), []byte{0}), u.Free(h.Block, last))
	if again := u.Free(h.Block); !errors.Is(again, device.ErrClosed) {
		return fmt.Errorf("a second Free returned %w", again)
	}
	return err
}

// wrongByte looks at each unit of allocation, which is all that a stray block can cover.
func wrongByte(got []byte, mark byte) int {
	for at := 0; at < len(got); at += 256 {
		if got[at] != mark {
			return at
		}
	}
	return -1
}

func TestRandomUseUnderConcurrencyAndFailures(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		for seed, opts := range []pool.Options{
			{}, fixed(3 * mib), {LimitBytes: 5*mib + 77}, {MaxIdleBytes: mib, TraceLeaks: true},
			{LimitBytes: 6 * mib, BypassBytes: 200 * kib, MaxIdleBytes: 300 * kib}, {BypassBytes: 1},
		} {
			t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { useAtRandom(newRig(t, dev, device.Local, opts), uint64(seed)) })
		}
	})
}

func useAtRandom(r *rig, seed uint64) {
	t, dev, faults := r.t, r.a.Device(), rand.New(rand.NewPCG(seed, 0))
	r.upstream.beforeAlloc = func(size, held int64) error {
		if faults.IntN(4) == 0 {
			return []error{errFlaky, device.ErrOutOfMemory}[faults.IntN(2)]
		}
		return capacity(8*mib)(size, held)
	}
	model, queues, ballast := &ledger{}, []*device.Queue{r.a, r.b, newQueue(t, dev)}, testutil.Must(dev.Alloc(device.Local, 256*kib))(t)
	var running sync.WaitGroup
	for i := range uint64(4) {
		u := &tenant{rig: r, ledger: model, random: rand.New(rand.NewPCG(seed, i+1)), queues: queues, ballast: ballast}
		running.Go(func() {
			for step := range 500 {
				if err := u.step(t.Context()); err != nil {
					t.Errorf("tenant %d, step %d: %v", i, step, err)
					return
				}
			}
		})
	}
	running.Wait()
	var used int64
	for _, block := range model.live {
		used += (block.Memory().Size() + 255) / 256 * 256
	}
	if s := r.Stats(); s.UsedBytes != used || s.Blocks != int64(len(model.live)) || s.Hits+s.Misses != model.served || model.served < 300 {
		t.Errorf("%+v, but %d blocks were served and %d live with %d bytes", s, model.served, len(model.live), used)
	}
	for _, block := range model.live {
		testutil.Check(t, r.Free(block, queues...))
	}
	testutil.Check(t, r.Audit())
}

func TestShortLivedQueuesAreForgotten(t *testing.T) {
	dev := devicetest.Open(t, "host")
	r := newRig(t, dev, device.Local, pool.Options{})
	var crowd []*device.Queue
	for range 150 {
		crowd = append(crowd, newQueue(t, dev))
	}
	kept := r.alloc(100, r.a)
	testutil.Check(t, r.Free(r.alloc(100, nil), crowd...))
	for range 500 {
		queue := newQueue(t, dev)
		r.free(r.alloc(100, queue))
		testutil.Check(t, queue.Close())
	}
	if r.free(kept); r.Stashes() > 128 || r.Stats().UpstreamAllocs != 1 {
		t.Errorf("%d queues are remembered: %+v", r.Stashes(), r.Stats())
	}
	testutil.Check(t, r.Audit())
}
