package owner

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/chaos"
	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

// These tests are about I/O that began before a directory went down, and ends after it is back.

func openOneDir(t *testing.T, system drive.System) *Owner {
	t.Helper()
	o := testutil.Must(Open(t.Context(), Config{RAMBytes: 16 << 20, Dirs: []string{t.TempDir()}, System: system, Stall: 2 * time.Second}))(t)
	t.Cleanup(func() { _ = o.Close(context.Background()) })
	<-o.indexed
	return o
}

func storeBlank(t *testing.T, o *Owner, part proto.Part) {
	t.Helper()
	c := o.Connect()
	defer c.Close()
	testutil.Check(t, c.Begin(proto.Batch{Store: true, Requests: []proto.Request{{Lease: 1, Part: part, Bytes: 2 << 20}}}, func(proto.Grant) {}))
	testutil.Check(t, c.End(t.Context(), []proto.Ending{{Lease: 1, Moved: true}}))
}

// bounce takes the directory down, and waits until it is back.
func bounce(t *testing.T, o *Owner) {
	t.Helper()
	o.mu.Lock()
	o.takeDown(o.dirs[0], errors.New("bounced"))
	o.unlock()
	for began := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		if s := o.Stats(); s.DirsDown+s.DirsIndexing == 0 {
			return
		} else if time.Since(began) > time.Minute {
			t.Fatal("the directory stays down")
		}
	}
}

func checkAllIsCounted(t *testing.T, o *Owner) {
	t.Helper()
	if usage := testutil.Must(chaos.Measure(o.config.Dirs))(t); usage.DiskBytes > o.Stats().DiskBytes {
		t.Fatalf("the cap counts %d bytes, and the disk has %+v", o.Stats().DiskBytes, usage)
	}
}

func TestFilesOfAnAbandonedRemovalAreCounted(t *testing.T) {
	o, part := openOneDir(t, drive.OS{}), proto.Part{Shelf: proto.Shelf{Ranks: 1}, Key: proto.Key{1}}
	storeBlank(t, o, part)
	testutil.Check(t, o.awaitWrites(t.Context()))
	o.mu.Lock()
	s := o.index.shelf(part.Shelf)
	files := o.takeFiles(o.index.find(&s, &part.Key))
	o.mu.Unlock()
	bounce(t, o)
	if o.removeFiles([]removal{files}, func() {}, nil) == nil {
		t.Fatal("a removal from an earlier term claims to have succeeded")
	}
	checkAllIsCounted(t, o)
}

// lateFile hands control to the test before it makes its next file, and before it closes that.
type lateFile struct {
	drive.OS
	armed *atomic.Bool
	turns chan struct{}
}

type lateClose struct {
	drive.File
	turns chan struct{}
}

func handOver(turns chan struct{}) {
	turns <- struct{}{}
	<-turns
}

func (s lateFile) Open(path string, flags int) (drive.File, error) {
	if !s.armed.Swap(false) {
		return s.OS.Open(path, flags)
	}
	handOver(s.turns)
	file, err := s.OS.Open(path, flags)
	if err == nil {
		_, err = file.Write(make([]byte, 1<<20), 0)
	}
	return lateClose{file, s.turns}, err
}

func (f lateClose) Close() error {
	handOver(f.turns)
	return f.File.Close()
}

func TestLateWriteIsCounted(t *testing.T) {
	system := lateFile{armed: new(atomic.Bool), turns: make(chan struct{})}
	o := openOneDir(t, system)
	system.armed.Store(true)
	storeBlank(t, o, proto.Part{Shelf: proto.Shelf{Ranks: 1}, Key: proto.Key{1}})
	<-system.turns
	bounce(t, o)
	handOver(system.turns)
	defer close(system.turns)
	checkAllIsCounted(t, o)
}
