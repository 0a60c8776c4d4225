package kvcache_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

func isWrite(c call) bool { return c.op == "write" }

func TestStalledWritesStopNothingElse(t *testing.T) {
	everywhere(t, func(s *site) {
		s.stall = time.Hour
		opts := kvcache.Options{RAMBytes: 64 * chunkBytes}
		s.openDir(opts)
		e, onDisk, hot := s.attach(model(), 0, 4), prompt("on disk", 4), prompt("hot", 4)
		e.store(onDisk)
		s.openDir(opts)
		e.reattach()
		_, release := s.faults.block(isWrite)
		defer release()
		e.store(hot)

		// Not one write returns until the end, so whatever ends before that has not waited for one.
		const stores = 2000
		chunk := e.chunks(hot[:1])[0]
		var jobs []*kvcache.Job
		for i := range stores {
			chunk.Key = prompt(fmt.Sprint(i), 1)[0]
			jobs = append(jobs, testutil.Must(e.worker.Store(s.Context(), []kvcache.Chunk{chunk}, kvcache.JobOptions{}))(s))
			if i%10 == 0 {
				jobs[i].Cancel()
			}
		}
		var accepted int64
		for _, job := range jobs {
			if _, err := job.Wait(s.Context()); err == nil {
				accepted++
			} else {
				testutil.WantError(s, err, context.Canceled)
			}
		}
		e.load(hot, kvcache.RAM)
		e.load(onDisk, kvcache.Disk)
		soon, cancel := context.WithTimeout(s.Context(), 10*time.Millisecond)
		defer cancel()
		testutil.WantError(s, s.cache.Flush(soon), context.DeadlineExceeded, "not written yet")

		release()
		err := s.cache.Flush(s.Context())
		dropped := s.stats().DroppedWrites
		testutil.WantError(s, err, kvcache.ErrDropped, fmt.Sprint(dropped, " stored parts"), "too slow")
		testutil.Equal(s, "written and dropped", int64(len(s.usage().Files))+dropped, accepted+8)
	})
}

func TestPatientStoreWaitsAndCloseDoesNot(t *testing.T) {
	everywhere(t, func(s *site) {
		s.stall = time.Hour
		s.openDir(kvcache.Options{RAMBytes: 4 * chunkBytes, Timeout: time.Second})
		_, release := s.faults.block(isWrite)
		defer release()
		e := s.attach(model(), 0, 3)
		results, err := e.tryStore(prompt("a", 3), kvcache.JobOptions{Wait: true})
		testutil.WantError(s, err, context.DeadlineExceeded, "no progress for 1s")
		testutil.Equal(s, "those within the budget", fmt.Sprint(results[:2]), "[{<nil> ram} {<nil> ram}]")
		testutil.WantError(s, s.cache.Close(s.Context()), context.DeadlineExceeded, "not written yet")
	})
}

func TestConcurrentLoadsShareOneRead(t *testing.T) {
	everywhere(t, func(s *site) {
		s.openDir(kvcache.Options{})
		keys := prompt("a", 1)
		engines := []*engine{s.attach(model(), 0, 1), s.attach(model(), 0, 1), s.attach(model(), 0, 1)}
		engines[0].store(keys)
		s.openDir(kvcache.Options{})
		opened, release := s.faults.block(func(c call) bool { return c.op == "open" })
		defer release()
		jobs, chunks := make([]*kvcache.Job, 3), engines[0].chunks(keys)
		for i, e := range engines {
			e.reattach()
			e.compute(nil)
			jobs[i] = testutil.Must(e.worker.Load(s.Context(), chunks, kvcache.JobOptions{}))(s)
			s.await("the read", func() bool { return opened.Load() > 0 })
		}
		// The load that started the read leaves, and the others still get it.
		jobs[0].Cancel()
		<-jobs[0].Done()
		release()
		for i, e := range engines[1:] {
			testutil.Must(jobs[i+1].Wait(s.Context()))(s)
			e.verify(chunks)
		}
		testutil.Equal(s, "files opened", opened.Load(), 1)
	})
}

func TestDiskFillsAndEmpties(t *testing.T) {
	everywhere(t, func(s *site) {
		s.openDir(kvcache.Options{})
		s.faults.set(func(c call) error {
			if isWrite(c) && c.offset == 0 {
				return unix.ENOSPC
			}
			return nil
		})
		e, first, second := s.attach(model(), 0, 20), prompt("a", 20), prompt("b", 3)
		e.store(first)
		testutil.WantError(s, s.cache.Flush(s.Context()), unix.ENOSPC, "20 stored parts", s.dir)
		usage := s.usage()
		testutil.Equal(s, "files left", len(usage.Files)+len(usage.Temporary), 0)
		e.load(first, kvcache.RAM)

		s.faults.clear()
		e.store(second)
		e.lookup(first[:2], kvcache.LookupOptions{}) // A hit gets its chunk another write.
		s.openDir(kvcache.Options{})
		e.reattach()
		testutil.Equal(s, "tiers", e.tiers(first[:3])+" "+e.tiers(second), "ddn ddd")
		e.load(second, kvcache.Disk)
	})
}

func TestHitsAreServedWhileIndexing(t *testing.T) {
	everywhere(t, func(s *site) {
		s.stall = time.Hour
		s.openDir(kvcache.Options{})
		e, a, b, c := s.attach(model(), 0, 4), prompt("a", 4), prompt("b", 2), prompt("c", 2)
		e.store(a[:3])
		e.store(b)
		e.store(c)
		s.flush()
		_, release := s.faults.block(func(c call) bool { return c.op == "list" && c.path != s.dir })
		defer release()
		s.open(kvcache.Options{Dirs: []string{s.dir}})
		e.reattach()
		testutil.Equal(s, "directories being indexed", s.stats().DirsIndexing, 1)
		testutil.Equal(s, "prefix", e.lookup(a, kvcache.LookupOptions{}).Prefix, 3)
		e.load(b, kvcache.Disk)
		e.store(a)
		e.store(c)
		testutil.Equal(s, "written before the directory's size is known", s.stats().WrittenBytes, 0)

		release()
		s.flush()
		testutil.Equal(s, "written", s.stats().WrittenBytes, chunkBytes)
		testutil.Equal(s, "chunks", s.stats().Chunks, 8)
		testutil.Equal(s, "bytes as the cache counts them", s.stats().DiskBytes, s.usage().DiskBytes)
	})
}

func TestCloseEndsAFlush(t *testing.T) {
	onHost(t, func(s *site) {
		s.stall = time.Hour
		s.openDir(kvcache.Options{})
		_, release := s.faults.block(isWrite)
		defer release()
		s.attach(model(), 0, 1).store(prompt("a", 1))
		flushed := make(chan error, 1)
		go func() { flushed <- s.cache.Flush(s.Context()) }()
		testutil.WantError(s, s.cache.Close(testutil.Within(s, 100*time.Millisecond)), context.DeadlineExceeded)
		testutil.WantError(s, <-flushed, kvcache.ErrClosed)
	})
}

func TestALoadThatGaveUpOnItsReadIsLeftAlone(t *testing.T) {
	everywhere(t, func(s *site) {
		s.stall = time.Hour
		s.openDir(kvcache.Options{})
		e, keys := s.attach(model(), 0, 1), prompt("a", 1)
		e.store(keys)
		s.openDir(kvcache.Options{})
		e.reattach()
		e.compute(nil)
		reading, release := s.faults.block(func(c call) bool { return c.op == "read" && c.offset > 0 })
		defer release()
		job := testutil.Must(e.worker.Load(s.Context(), e.chunks(keys), kvcache.JobOptions{}))(s)
		s.await("the read", func() bool { return reading.Load() > 0 })
		testutil.WantError(s, testutil.ErrOf(job.Wait(testutil.Within(s, 0))), context.DeadlineExceeded)
		release()
		s.await("the late read", func() bool { return s.stats().ReadBytes == chunkBytes })
		e.verify(nil)
	})
}
