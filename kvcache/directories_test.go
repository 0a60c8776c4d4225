package kvcache_test

import (
	"fmt"
	"testing"
	"time"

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
