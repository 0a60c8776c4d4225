package pool_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/pool"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	kib = 1 << 10
	mib = 1 << 20
	gib = 1 << 30
)

var (
	each  = devicetest.Each
	kinds = devicetest.Kinds
)

// A meter is an upstream that counts for itself, and fails on request.
type meter struct {
	pool.Upstream
	beforeAlloc func(size, held int64) error
	beforeFree  func() error

	mu                        sync.Mutex
	held, peak, allocs, frees int64
}

func (m *meter) Alloc(ctx context.Context, size int64) (device.Memory, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.allocs++; m.beforeAlloc != nil {
		if err := m.beforeAlloc(size, m.held); err != nil {
			return device.Memory{}, err
		}
	}
	memory, err := m.Upstream.Alloc(ctx, size)
	m.held += memory.Size()
	m.peak = max(m.peak, m.held)
	return memory, err
}

func (m *meter) Free(memory device.Memory) (err error) {
	if m.beforeFree != nil {
		err = m.beforeFree()
	}
	err = errors.Join(err, m.Upstream.Free(memory))
	m.mu.Lock()
	defer m.mu.Unlock()
	m.held -= memory.Size()
	m.frees++
	return err
}

// capacity makes an upstream run out like a small device.
func capacity(bytes int64) func(size, held int64) error {
	return func(size, held int64) error {
		if held+size > bytes {
			return fmt.Errorf("the small device is %w", device.ErrOutOfMemory)
		}
		return nil
	}
}

// A rig is a pool with two queues. The test must leave it without blocks.
type rig struct {
	*pool.Pool
	t        *testing.T
	upstream *meter
	a, b     *device.Queue
}

func newRig(t *testing.T, dev *device.Device, kind device.Kind, opts pool.Options) *rig {
	t.Helper()
	r := &rig{t: t, upstream: &meter{Upstream: pool.FromDevice(dev, kind)}, a: newQueue(t, dev), b: newQueue(t, dev)}
	r.Pool = testutil.Must(pool.New(r.upstream, opts))(t)
	t.Cleanup(func() {
		testutil.Check(t, r.Close())
		if s, u := r.Stats(), r.upstream; s.ReservedBytes != u.held || s.UpstreamAllocs != u.allocs || s.UpstreamFrees != u.frees ||
			s.UsedBytes == 0 && u.held != 0 {
			t.Errorf("the pool counts %+v, but its upstream has %d bytes out after %d and %d calls", s, u.held, u.allocs, u.frees)
		}
		if opts.LimitBytes > 0 && r.upstream.peak > opts.LimitBytes {
			t.Errorf("the pool held %d bytes, above its limit", r.upstream.peak)
		}
	})
	return r
}

func newQueue(t testing.TB, dev *device.Device) *device.Queue {
	t.Helper()
	return testutil.Must(dev.NewQueue(device.QueueOptions{}))(t)
}

func (r *rig) alloc(size int64, queue *device.Queue) pool.Block {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), 20*time.Second)
	defer cancel()
	return testutil.Must(r.Alloc(ctx, size, queue))(r.t)
}

func (r *rig) free(blocks ...pool.Block) {
	r.t.Helper()
	for _, block := range blocks {
		testutil.Check(r.t, r.Free(block))
	}
}

// eventually waits for what happens in the background.
func (r *rig) eventually(what string, holds func(pool.Stats) bool) {
	r.t.Helper()
	for began := time.Now(); !holds(r.Stats()); time.Sleep(time.Millisecond) {
		if time.Since(began) > 20*time.Second {
			r.t.Fatalf("want %s, but the pool stays at %+v", what, r.Stats())
		}
	}
}

// briefly is for a call that must wait.
func briefly(t *testing.T) context.Context { return testutil.Within(t, 30*time.Millisecond) }

func fill(t testing.TB, queue *device.Queue, block pool.Block, value byte) {
	t.Helper()
	testutil.Check(t, queue.Fill(block.Memory(), []byte{value}))
}

func wantFilled(t testing.TB, queue *device.Queue, block pool.Block, value byte) {
	t.Helper()
	got := make([]byte, block.Memory().Size())
	testutil.Check(t, queue.Read(t.Context(), got, block.Memory()))
	if kept := bytes.Count(got, []byte{value}); kept != len(got) {
		t.Errorf("%d of a block's %d bytes were overwritten", len(got)-kept, len(got))
	}
}

func overlap(a, b pool.Block) bool {
	x, y := a.Memory(), b.Memory()
	return x.Address() < y.Address()+uintptr(y.Size()) && y.Address() < x.Address()+uintptr(x.Size())
}
