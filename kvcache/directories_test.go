package kvcache_test

import (
	"fmt"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

func TestWritesRestoreASmallerCapAndEvictNoMore(t *testing.T) {
	const fileBytes, capacity = chunkBytes + 4*KiB, 4 * MiB
	for _, policy := range []string{"lru", "adaptive"} {
		t.Run(policy, func(t *testing.T) {
			everywhere(t, func(s *site) {
				s.stall = time.Hour
				s.openDir(kvcache.Options{})
				e := s.attach(model(), 0, 200)
				e.store(prompt("old", 200))
				s.flush()

				// The writes all start at the scan's end, and no removal returns before each has chosen its victims.
				_, list := s.faults.block(func(c call) bool { return c.op == "list" && c.path != s.dir })
				defer list()
				s.open(kvcache.Options{Dirs: []string{s.dir}, CapacityBytes: capacity, Policy: policy})
				e.reattach()
				for i := range 8 {
					e.store(prompt(fmt.Sprint(i), 1))
				}
				removing, remove := s.faults.block(func(c call) bool { return c.op == "remove" })
				defer remove()
				list()
				s.await("the writes", func() bool { return removing.Load() >= s.stats().QueuedWrites })
				remove()
				s.flush()
				if used := s.usage().DiskBytes; used > capacity || used < capacity-12*fileBytes {
					s.Fatalf("the directory takes %d bytes of %d", used, capacity)
				}
			})
		})
	}
}

func TestScanBringsNoRemovedFileBack(t *testing.T) {
	everywhere(t, func(s *site) {
		s.stall = time.Hour
		s.openDir(kvcache.Options{})
		e, keys := s.attach(model(), 0, 1), prompt("a", 1)
		e.store(keys)
		s.flush()
		path := s.fileOf(keys[0])
		flipByte(s, path, 5000)
		// A scan removes unfinished files between listing the others and indexing them.
		unfinished := path + ".1f.tmp"
		testutil.Check(s, os.WriteFile(unfinished, nil, 0o600))
		listed, release := s.faults.block(func(c call) bool { return c.path == unfinished })
		defer release()
		s.open(kvcache.Options{Dirs: []string{s.dir}})
		e.reattach()
		s.await("the listing", func() bool { return listed.Load() > 0 })
		_, err := e.tryLoad(e.chunks(keys))
		testutil.WantError(s, err, kvcache.ErrCorrupt)
		s.await("the removal", func() bool { return len(s.usage().Files) == 0 })

		release()
		s.await("the index", func() bool { return s.stats().DirsIndexing == 0 })
		testutil.Equal(s, "the next lookup", e.tiers(keys), "n")
	})
}

func TestDefaultCapacityCountsAFileSystemOnce(t *testing.T) {
	everywhere(t, func(s *site) {
		s.openDir(kvcache.Options{Dirs: []string{s.dir + "/a", s.dir + "/b"}})
		testutil.Equal(s, "capacity", s.stats().DiskCapacityBytes, testutil.Must(s.faults.system().Space(s.dir))(s).TotalBytes/2)
	})
}

func TestWriteDoesNotWaitForAllOfALongTrim(t *testing.T) {
	everywhere(t, func(s *site) {
		s.stall = time.Hour
		s.openDir(kvcache.Options{})
		folder := drive.NewFolder(vfs.OS{}, s.dir)
		for _, key := range prompt("old", 1600) {
			testutil.Check(s, os.WriteFile(folder.Path(proto.Part{Shelf: proto.Shelf{Ranks: 1}, Key: key}), []byte("x"), 0o600))
		}
		_, list := s.faults.block(func(c call) bool { return c.op == "list" && c.path != s.dir })
		defer list()
		s.open(kvcache.Options{Dirs: []string{s.dir}, CapacityBytes: MiB})
		e := s.attach(model(), 0, 1)
		e.store(prompt("new", 1))

		// Only the first round of removals returns.
		var removals atomic.Int64
		_, remove := s.faults.block(func(c call) bool { return c.op == "remove" && removals.Add(1) > 1024 })
		defer remove()
		list()
		s.await("the write", func() bool { return s.stats().WrittenBytes == chunkBytes })
	})
}
