package offload

import (
	"errors"
	"path/filepath"
	"runtime"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/sys/hostmem"
	"github.com/telpher-io/telpher/internal/units"
	"github.com/telpher-io/telpher/kvcache"
)

// start measures how soon a large arena takes its first chunk, and what page-locking it does to another queue.
func (s *suite) start() error {
	ram := min(int64(s.pick(64<<30, 512<<20)), hostmem.Limit()*6/10&^(1<<20-1))
	probe, err := newProbe(s.ctx, s.Device, tokenBytes, true)
	if err != nil {
		return err
	}
	defer probe.close()
	pages, err := newPages(s.ctx, s.Device, s.workloads[0].share(s.workloads[0].chunks()))
	if err != nil {
		return err
	}
	r := &rig{pages: pages}
	defer r.close()
	var stored, ready time.Duration
	var locking, unlocking, idle probings
	p, began := newPrompt(1), time.Now()
	storeAndWait := func() error {
		err := r.store(p)
		stored = time.Since(began)
		err = errors.Join(err, r.worker.WaitReady(s.ctx))
		ready = time.Since(began)
		return err
	}
	err = steps(
		func() error { return r.attach(kvcache.Options{RAMBytes: ram}) },
		func() error { return probe.compare(&locking, &idle, storeAndWait) },
		func() error { return r.loadAll(p, kvcache.RAM) },
		r.checkAll,
		func() error { return probe.compare(&unlocking, &idle, r.worker.Close) })
	if err != nil {
		return err
	}
	const whole = "until the whole arena is page-locked"
	size := units.Size(ram)
	s.add("first store after opening "+size, stored.Seconds(), "s", whole, ready.Seconds())
	s.compare("worst wait of 32 B to the host while page-locking "+size, locking.worst(), "ms", idleCopy, idle[:1].worst())
	s.add("copies of 32 B to the host while page-locking "+size, locking[0].perSecond(), "a second", idleCopy, idle[0].perSecond())
	s.add("closing a worker, which unlocks "+size, unlocking[0].took.Seconds(), "s", whole, ready.Seconds())
	s.compare("worst wait of 32 B to the host while unlocking "+size, unlocking.worst(), "ms", idleCopy, idle[1:].worst())
	return nil
}

// memory measures what the cache takes beyond its arena.
func (s *suite) memory() error {
	if !(*gpu.Device)(s.Device).Can().HostMemory {
		if err := s.deviceMemory(s.workloads[0]); err != nil {
			return err
		}
	}
	count := s.pick(200_000, 4*promptChunks)
	baseline := mapBytes(count * 2 / 3)
	filled := int64(count) * proto.PageBytes
	dirs := []string{filepath.Join(s.Dir, "index")}
	for _, c := range []struct {
		where string
		opts  kvcache.Options
	}{
		// Half as many chunks again pass through, so that the policy remembers evicted ones.
		{"in RAM", kvcache.Options{RAMBytes: filled * 2 / 3}},
		{"in both tiers", kvcache.Options{RAMBytes: filled * 2 / 3, Dirs: []string{filepath.Join(s.Dir, "both")}, CapacityBytes: 2 * filled * 2 / 3}},
		// Last, because its stopped timers keep it in the heap for a while after it has closed.
		{"on disk", kvcache.Options{RAMBytes: filled / 64, Dirs: dirs, CapacityBytes: 2 * filled * 2 / 3}},
	} {
		before := heapBytes()
		t, err := openTiny(s.ctx, c.opts)
		if err != nil {
			return err
		}
		err = t.fill(count / promptChunks)
		used := heapBytes() - before
		stats, _ := t.cache.Stats(s.ctx) // An embedded cache always answers.
		if t.close(); err != nil {
			return err
		}
		s.add("index of a chunk "+c.where, used/float64(stats.Chunks), "bytes", "a Go map from key to parent's key", baseline)
	}
	return nil
}

func (s *suite) deviceMemory(w workload) error {
	var free [3]int64
	var r rig
	measure := func(i int) func() error {
		return func() (err error) { free[i], err = s.Device.FreeBytes(); return err }
	}
	err := steps(measure(0), func() (err error) { r.pages, err = newPages(s.ctx, s.Device, w); return err })
	if err != nil {
		return err
	}
	defer r.close()
	p := newPrompt(w.chunks())
	err = steps(measure(1),
		func() error { return r.attach(kvcache.Options{RAMBytes: 2 * w.bytes()}) },
		func() error { return r.worker.WaitReady(s.ctx) },
		func() error { return r.store(p) },
		func() error { return r.loadAll(p, kvcache.RAM) },
		measure(2), r.checkAll)
	if err == nil {
		s.add("device memory", float64(free[1]-free[2])/(1<<20), "MiB", "the benchmark's own tensors", float64(free[0]-free[1])/(1<<20))
	}
	return err
}

func heapBytes() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // The second frees what pools kept through the first.
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

func mapBytes(count int) float64 {
	before := heapBytes()
	parents := map[kvcache.Key]kvcache.Key{}
	for _, key := range newPrompt(count) {
		parents[key] = key
	}
	used := heapBytes() - before
	runtime.KeepAlive(parents)
	return used / float64(count)
}
