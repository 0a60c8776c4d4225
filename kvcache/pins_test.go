package kvcache

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/sys/memfd"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

// In these tests a page stands for a piece, and the clock is synctest's.
const (
	testPiece = arena.PageBytes
	// callTime is what CUDA takes for a real piece.
	callTime = 1900 * time.Microsecond
)

// A slowDriver is the host device, with registrations that take time and are recorded.
type slowDriver struct {
	*device.Device
	node int
	// before, if set, can delay or fail the call of that number.
	before func(call int) error

	mu    sync.Mutex
	calls []registration
}

type registration struct {
	first        *byte
	began, ended time.Time
	memory       device.Memory
}

func newSlowDriver(t *testing.T) *slowDriver { return &slowDriver{Device: devicetest.Open(t, "host")} }

func (d *slowDriver) Info() device.Info { return device.Info{NUMANode: d.node} }

func (d *slowDriver) Register(b []byte) (m device.Memory, err error) {
	began := time.Now()
	time.Sleep(callTime)
	if d.before != nil {
		err = d.before(d.count())
	}
	if err == nil {
		m, err = d.Device.Register(b)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.calls = append(d.calls, registration{&b[0], began, time.Now(), m})
	return m, err
}

func (d *slowDriver) count() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.calls)
}

// wantPauses demands that each call began at least this long after the one before had ended.
func (d *slowDriver) wantPauses(t *testing.T, least time.Duration) {
	t.Helper()
	for i := 1; i < len(d.calls); i++ {
		if pause := d.calls[i].began.Sub(d.calls[i-1].ended); pause < least {
			t.Fatalf("a pause of %v before call %d, want %v", pause, i, least)
		}
	}
}

func (d *slowDriver) wantAllFreed(t *testing.T) {
	t.Helper()
	if i := slices.IndexFunc(d.calls, func(r registration) bool { return r.memory.Bytes() != nil }); i >= 0 {
		t.Errorf("registration %d of %d was left", i, len(d.calls))
	}
}

// testArena maps an arena, as a client does whose server has taken all the memory.
func testArena(t *testing.T, pieces, segmentPieces int64, nodes ...int) *arena.Arena {
	g := arena.Geometry{Bytes: pieces * testPiece, SegmentBytes: segmentPieces * testPiece, Nodes: nodes}
	var files []*os.File
	for i := range nodes {
		file := testutil.Must(memfd.Create("test", g.Segment(i).Size))(t)
		testutil.Check(t, unix.Fallocate(int(file.Fd()), 0, 0, g.Segment(i).Size))
		files = append(files, file)
	}
	a := testutil.Must(arena.Open(g, files))(t)
	t.Cleanup(a.Release)
	return a
}

func pieceRange(first, count int64) []arena.Extent {
	return []arena.Extent{{Offset: first * testPiece, Size: count * testPiece}}
}

func TestPageLockingTakesAThirdOfTheDriversTime(t *testing.T) {
	for name, c := range map[string]struct{ caches, pieces int64 }{"64 GiB": {1, 2048}, "1 TiB": {1, 32768}, "three caches": {3, 100}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				driver, pacer, began := newSlowDriver(t), newPacer(), time.Now()
				var all []*pins
				for range c.caches {
					all = append(all, startPacedPins(t.Context(), testArena(t, c.pieces, c.pieces/2, 0, 0), driver, pacer, testPiece))
				}
				for _, p := range all {
					testutil.Check(t, p.awaitAll(t.Context()))
				}
				if took, most := time.Since(began), time.Duration(c.caches*c.pieces)*3*callTime; took > most {
					t.Errorf("it took %v, want %v", took, most)
				}
				for _, p := range all {
					p.close()
				}
				testutil.Equal(t, "the calls", int64(driver.count()), c.caches*c.pieces)
				driver.wantPauses(t, 2*callTime)
				driver.wantAllFreed(t)
			})
		})
	}
}

func TestPiecesThatJobsNeedGoFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const needed = 64
		driver, pacer := newSlowDriver(t), newPacer()
		other := startPacedPins(t.Context(), testArena(t, 512, 512, 0), driver, pacer, testPiece)
		p := startPacedPins(t.Context(), testArena(t, 2048, 1024, 0, 0), driver, pacer, testPiece)
		time.Sleep(callTime / 2)
		began := time.Now()
		var jobs sync.WaitGroup
		// Two want the same pieces, and one those that the background is about to take.
		for _, first := range []int64{2000, 2000, 1} {
			jobs.Go(func() {
				if _, err := p.memory(t.Context(), pieceRange(first, needed/2)); err != nil {
					t.Error(err)
				}
			})
		}
		jobs.Wait()
		if took, most := time.Since(began), callTime+needed*(urgentPause+callTime); took > most {
			t.Errorf("the jobs waited for %v, want %v", took, most)
		}
		testutil.Check(t, errors.Join(p.awaitAll(t.Context()), other.awaitAll(t.Context())))
		p.close()
		other.close()
		testutil.Equal(t, "the calls", driver.count(), 2048+512)
		driver.wantPauses(t, urgentPause)
	})
}

func TestNearSegmentsArePageLockedFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		driver, a := newSlowDriver(t), testArena(t, 7, 2, 0, 1, 0, 1)
		driver.node = 1
		p := startPacedPins(t.Context(), a, driver, newPacer(), testPiece)
		defer p.close()
		testutil.Check(t, p.awaitAll(t.Context()))
		for call, piece := range []int64{2, 3, 6, 0, 1, 4, 5} {
			testutil.Equal(t, "the address", driver.calls[call].first, &a.Slice(pieceRange(piece, 1)[0])[0])
		}
	})
}

func TestFaultingInRunsAheadOfAStuckDriver(t *testing.T) {
	a := testutil.Must(arena.Create(257 << 20))(t)
	defer a.Release()
	driver, stuck := newSlowDriver(t), make(chan struct{})
	driver.before = func(int) error { <-stuck; return nil }
	p := startPacedPins(t.Context(), a, driver, newPacer(), pinBytes)
	defer p.close()
	defer close(stuck)
	testutil.Eventually(t, "the second segment's pages", func() bool {
		var stat unix.Stat_t
		testutil.Check(t, unix.Fstat(a.Descriptors()[1], &stat))
		return stat.Blocks*512 >= a.Segment(1).Size
	})
}

func TestAPieceThatFailsFailsOnlyItsJobs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		driver := newSlowDriver(t)
		driver.before = func(call int) error { return map[int]error{2: device.ErrOutOfMemory}[call] }
		p := startPacedPins(t.Context(), testArena(t, 8, 8, 0), driver, newPacer(), testPiece)
		testutil.WantError(t, p.awaitAll(t.Context()), device.ErrOutOfMemory, "page-locking", "8192")
		testutil.WantError(t, testutil.ErrOf(p.memory(t.Context(), pieceRange(1, 2))), device.ErrOutOfMemory)
		testutil.Must(p.memory(t.Context(), pieceRange(3, 5)))(t)
		p.close()
		driver.wantAllFreed(t)
	})
}

func TestWaitsEndWhileTheDriverIsStuck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		driver := newSlowDriver(t)
		driver.before = func(int) error { time.Sleep(time.Hour); return nil }
		p := startPacedPins(t.Context(), testArena(t, 8, 8, 0), driver, newPacer(), testPiece)
		time.Sleep(time.Second)
		brief, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		testutil.WantError(t, testutil.ErrOf(p.memory(brief, pieceRange(5, 1))), context.DeadlineExceeded)
		ready := make(chan error)
		go func() { ready <- p.awaitAll(t.Context()) }()
		p.close()
		testutil.WantError(t, <-ready, ErrClosed)
		testutil.Equal(t, "the calls", driver.count(), 1)
		driver.wantAllFreed(t)
	})
}

func TestOneSlowCallDoesNotHoldTheRestUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		driver := newSlowDriver(t)
		driver.before = func(call int) error { time.Sleep(map[int]time.Duration{0: time.Minute}[call]); return nil }
		p := startPacedPins(t.Context(), testArena(t, 2, 2, 0), driver, newPacer(), testPiece)
		defer p.close()
		testutil.Check(t, p.awaitAll(t.Context()))
		testutil.Equal(t, "the pause", driver.calls[1].began.Sub(driver.calls[0].ended), longestPause)
	})
}

func TestExtentsAreCutAtThePiecesBorders(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		// The pieces do not divide the segments: they are pages 0-1, 2-3, 4; 5-6, 7.
		a := testArena(t, 8, 5, 0, 0)
		p := startPacedPins(t.Context(), a, dev, newPacer(), 2*testPiece)
		defer p.close()
		extents := slices.Concat(pieceRange(6, 2), pieceRange(1, 4), pieceRange(0, 1))
		memory := testutil.Must(p.memory(t.Context(), extents))(t)

		queue := testutil.Must(dev.NewQueue(device.QueueOptions{}))(t)
		local := testutil.Must(dev.Alloc(device.Local, 7*testPiece))(t)
		want := testutil.RandomBytes(1, 7*testPiece)
		testutil.Check(t, queue.Write(t.Context(), local, want))
		var sizes []int64
		var at int64
		for _, m := range memory {
			testutil.Check(t, queue.Copy(m, testutil.Must(local.Slice(at, m.Size()))(t)))
			sizes, at = append(sizes, m.Size()/testPiece), at+m.Size()
		}
		testutil.Check(t, errors.Join(queue.Sync(t.Context()), queue.Close(), local.Free()))
		if !slices.Equal(sizes, []int64{1, 1, 1, 2, 1, 1}) {
			t.Errorf("ranges of %v pages", sizes)
		}
		testutil.WantBytes(t, slices.Concat(a.Slices(extents)...), want)
	})
}
