package drive

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

var somePart = proto.Part{Shelf: proto.Shelf{Ranks: 1}, Key: proto.Key{1}}

// cut splits b at random page boundaries, as a fragmented arena would.
func cut(b []byte, random *rand.Rand) (buffers [][]byte) {
	for len(b) > 0 {
		size := min(len(b), (1+random.IntN(200))*proto.PageBytes)
		buffers, b = append(buffers, b[:size]), b[size:]
	}
	return buffers
}

func memory(buffers [][]byte) tier.Memory { return tier.Memory{Buffers: buffers, Progress: func() {}} }

// meeting makes each read of data wait until some number of them are under way.
type meeting struct {
	vfs.OS
	vfs.File
	wanted, arrived *atomic.Int64
}

func (m meeting) Open(path string, flags int) (file vfs.File, err error) {
	m.File, err = m.OS.Open(path, flags)
	return m, err
}

func (m meeting) Read(b []byte, offset int64) (int, error) {
	if offset > 0 {
		m.arrived.Add(1)
	}
	for began := time.Now(); offset > 0 && m.arrived.Load() < m.wanted.Load(); time.Sleep(time.Millisecond) {
		if time.Since(began) > 10*time.Second {
			return 0, errors.New("no other thread came")
		}
	}
	return m.File.Read(b, offset)
}

func TestOneFileIsReadBySeveralThreads(t *testing.T) {
	system := meeting{wanted: new(atomic.Int64), arrived: new(atomic.Int64)}
	system.wanted.Store(4)
	d := New(t.TempDir(), Options{FS: system, Threads: 4, Log: slog.Default()})
	testutil.Check(t, d.Prepare(context.Background(), func() {}))
	defer d.Close()
	random := rand.New(rand.NewPCG(1, 1))
	const size = 9*format.PieceBytes + 5
	written, read := make([]byte, proto.RoundUp(size)), make([]byte, proto.RoundUp(size))
	_, _ = rand.NewChaCha8([32]byte{}).Read(written[:size])

	err := d.Write(t.Context(), format.Header{Part: somePart, Form: proto.Form{Bytes: size}, PlainBytes: size}, memory(cut(written, random)))
	testutil.Check(t, err)
	defer func(usual bool) { stagedReads = usual }(stagedReads)
	for _, stagedReads = range []bool{false, true} {
		clear(read)
		_, err = d.Read(t.Context(), somePart, size, memory(cut(read, random)))
		testutil.Check(t, err)
		if !bytes.Equal(read, written) {
			t.Errorf("other bytes were read, with stagedReads %v", stagedReads)
		}
	}
	if _, err = d.Read(t.Context(), somePart, size-1, memory(cut(read, random))); !errors.Is(err, proto.ErrCorrupt) {
		t.Errorf("a file of another length gave %v", err)
	}
	_, err = d.Read(t.Context(), somePart, size, memory(cut(read[proto.PageBytes:], random)))
	testutil.WantError(t, err, proto.ErrCorrupt, "has grown")
}

func TestCancelledWriteLeavesNothing(t *testing.T) {
	d := New(t.TempDir(), Options{FS: vfs.OS{}, Threads: 1, Log: slog.Default()})
	testutil.Check(t, d.Prepare(context.Background(), func() {}))
	defer d.Close()
	for steps := 1; steps <= 5; steps++ {
		ctx, cancel := context.WithCancel(t.Context())
		left := steps
		err := d.Write(ctx, format.Header{Part: somePart, Form: proto.Form{Bytes: 2 * format.PieceBytes}, PlainBytes: 2 * format.PieceBytes}, tier.Memory{Buffers: [][]byte{make([]byte, 2*format.PieceBytes)}, Progress: func() {
			if left--; left == 0 {
				cancel()
			}
		}})
		cancel()
		listing, listErr := d.List(t.Context(), sched.Real{}, func() {})
		if !errors.Is(err, context.Canceled) || listErr != nil || len(listing.Files)+len(listing.Temporary) > 0 {
			t.Errorf("cancelled at step %d: %v, leaving %+v, %v", steps, err, listing, listErr)
		}
	}
}

func TestOldestTaskGoesFirstAndCancelledOnesAreSkipped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := &readers{scheduler: sched.Real{}, threads: 1}
		var order []byte
		var tasks sync.WaitGroup
		for _, name := range []byte("abc") {
			ctx, cancel := context.WithTimeout(t.Context(), map[byte]time.Duration{'a': time.Hour, 'b': time.Millisecond, 'c': time.Hour}[name])
			defer cancel()
			tasks.Go(func() {
				err := r.run(ctx, 0, func(i int) int {
					time.Sleep(10 * time.Millisecond)
					order = append(order, name, '0'+byte(i))
					return 2 * max(0, 1-i)
				})
				if (err != nil) != (name == 'b') {
					t.Errorf("task %c: %v", name, err)
				}
			})
			synctest.Wait()
		}
		if tasks.Wait(); string(order) != "a0a1a2c0c1c2" {
			t.Errorf("order %s", order)
		}
	})
}

func TestPartiesTakeTurnsAtTheReaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := &readers{scheduler: sched.Real{}, threads: 1}
		var order []byte
		var tasks sync.WaitGroup
		for _, name := range []byte("abcX") {
			tasks.Go(func() {
				testutil.Check(t, r.run(t.Context(), uint64(name/'a'), func(i int) int {
					time.Sleep(10 * time.Millisecond)
					order = append(order, name)
					return max(0, 1-i)
				}))
			})
			synctest.Wait()
		}
		tasks.Wait()
		testutil.Equal(t, "order", string(order), "aXaXbbcc")
	})
}

func TestWritersGiveWayToReadersButNotForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := &readers{scheduler: sched.Real{}, threads: 1}
		pause := func() time.Duration {
			began := time.Now()
			r.giveWay()
			return time.Since(began)
		}
		idle := pause()
		go r.run(t.Context(), 0, func(int) int { time.Sleep(writerPause + time.Millisecond); return 0 }) //nolint:errcheck // Its context outlasts it.
		synctest.Wait()
		if busy, brief := pause(), pause(); idle != 0 || busy != writerPause || brief != time.Millisecond {
			t.Errorf("paused for %v, %v and %v", idle, busy, brief)
		}
	})
}
