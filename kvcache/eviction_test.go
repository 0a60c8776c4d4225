package kvcache_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

func TestUnusedTailsLeaveFirst(t *testing.T) {
	everywhere(t, func(s *site) {
		s.open(kvcache.Options{RAMBytes: 8 * chunkBytes})
		e, a, b, c := s.attach(model(), 0, 12), prompt("a", 4), prompt("b", 4), prompt("c", 3)
		e.store(a)
		e.store(b)
		e.lookup(a, kvcache.LookupOptions{})
		e.lookup(b, kvcache.LookupOptions{Peek: true})
		e.store(c)
		testutil.Equal(s, "tiers", e.tiers(a)+" "+e.tiers(b)+" "+e.tiers(c), "rrrr rnnn rrr")

		long := prompt("long", 12)
		results, err := e.tryStore(long, kvcache.JobOptions{Wait: true})
		testutil.WantError(s, err, kvcache.ErrDropped, "4 of 12")
		testutil.WantError(s, results[8].Err, kvcache.ErrDropped)
		testutil.Equal(s, "a request longer than the cache", e.tiers(long), "rrrrrrrrnnnn")
		testutil.Equal(s, "dropped", s.stats().DroppedStores, 4)
	})
}

func TestRanksLeaveTogether(t *testing.T) {
	everywhere(t, func(s *site) {
		identity := model()
		identity.Ranks = 2
		s.open(kvcache.Options{RAMBytes: 4 * chunkBytes})
		ranks := []*engine{s.attach(identity, 0, 1), s.attach(identity, 1, 1)}
		for _, name := range []string{"a", "b"} {
			ranks[0].store(prompt(name, 1))
			ranks[1].store(prompt(name, 1))
		}
		ranks[0].store(prompt("c", 1))
		testutil.Equal(s, "RAM in use", s.stats().RAMBytes, 3*chunkBytes)
		for _, e := range ranks {
			_, err := e.tryLoad(e.chunks(prompt("a", 1)))
			testutil.WantError(s, err, kvcache.ErrNotFound)
		}
	})
}

func TestHoldKeepsChunksUntilReleasedOrExpired(t *testing.T) {
	everywhere(t, func(s *site) {
		s.open(kvcache.Options{RAMBytes: 2 * chunkBytes})
		e, a, b := s.attach(model(), 0, 2), prompt("a", 2), prompt("b", 2)
		e.store(a)
		match := e.lookup(a, kvcache.LookupOptions{Hold: time.Hour})
		_, err := e.tryStore(b, kvcache.JobOptions{})
		testutil.WantError(s, err, kvcache.ErrDropped, "held")
		e.load(a, kvcache.RAM)
		match.Release()
		match.Release()
		e.store(b)
		testutil.Equal(s, "after the release", e.tiers(a)+e.tiers(b), "nnrr")

		e.lookup(b, kvcache.LookupOptions{Hold: 50 * time.Millisecond})
		e.store(a) // It waits for the hold to expire.
		testutil.Equal(s, "after the expiry", e.tiers(a)+e.tiers(b), "rrnn")
		testutil.Equal(s, "holds", s.stats().Holds, 0)
	})
}

func TestHoldTakesNoRoomInTheArena(t *testing.T) {
	everywhere(t, func(s *site) {
		s.openDir(kvcache.Options{RAMBytes: 4 * chunkBytes, CapacityBytes: MiB})
		e, held := s.attach(model(), 0, 4), prompt("held", 4)
		e.store(held)
		defer e.lookup(held, kvcache.LookupOptions{Hold: time.Hour}).Release()
		for i := range 10 {
			e.store(prompt(fmt.Sprint(i), 4))
			s.flush()
		}
		testutil.Equal(s, "tiers", e.tiers(held)+" "+e.tiers(prompt("0", 4)), "dddd nnnn")
		e.load(held, kvcache.Disk)
	})
}

func TestCapHoldsOnDiskAcrossRestarts(t *testing.T) {
	for _, policy := range []string{"lru", "adaptive"} {
		t.Run(policy, func(t *testing.T) {
			everywhere(t, func(s *site) {
				const capacity = 10 * MiB
				opts := kvcache.Options{RAMBytes: 2 * MiB, CapacityBytes: capacity, Policy: policy}
				s.openDir(opts)
				e := s.attach(model(), 0, 16)
				for i := range 2 * 30 { // A prompt has 1 MiB.
					if i == 30 {
						s.openDir(opts)
						e.reattach()
					}
					e.store(prompt(fmt.Sprint(i), 16))
					s.flush()
					if used := s.usage().DiskBytes; used > capacity || i > 10 && used < capacity*9/10 {
						s.Fatalf("after %d MiB, the directory takes %d bytes", i+1, used)
					}
				}
				testutil.Equal(s, "the first", e.tiers(prompt("0", 16)), strings.Repeat("n", 16))
				e.load(prompt("55", 16), kvcache.Disk)

				opts.CapacityBytes = 3 * MiB
				s.openDir(opts)
				e.reattach()
				s.await("a smaller cap", func() bool { return s.stats().DiskBytes <= 3*MiB })
				testutil.Equal(s, "bytes as the cache counts them", s.usage().DiskBytes, s.stats().DiskBytes)
				e.load(prompt("59", 16), kvcache.Disk)
			})
		})
	}
}

func TestWritersShareTheWorkOfRestoringTheFloor(t *testing.T) {
	everywhere(t, func(s *site) {
		s.stall = time.Hour
		s.openDir(kvcache.Options{MinFreeBytes: 100 * MiB})
		e := s.attach(model(), 0, 60)
		e.store(prompt("old", 60))
		s.flush()
		// Someone has cut ten files' worth into the floor, and no removal shows until all writers have chosen theirs.
		s.faults.space.Store(new(func() vfs.Space {
			return vfs.Space{TotalBytes: 1 << 40, FreeBytes: 100*MiB - 10*(chunkBytes+4*KiB)}
		}))
		removing, release := s.faults.block(func(c call) bool { return c.op == "remove" })
		defer release()
		for i := range 4 {
			e.store(prompt(fmt.Sprint(i), 1))
			s.await("the writer", func() bool { return removing.Load() > int64(i) })
		}
		if evicted := s.stats().DiskEvictions; evicted > 10+4*2 {
			s.Errorf("%d chunks were evicted", evicted)
		}
	})
}

func TestWriteBudget(t *testing.T) {
	everywhere(t, func(s *site) {
		s.openDir(kvcache.Options{WriteBytesPerDay: 24 * (3*chunkBytes + KiB)})
		e, keys := s.attach(model(), 0, 5), prompt("a", 5)
		e.store(keys)
		testutil.WantError(s, s.cache.Flush(s.Context()), kvcache.ErrDropped, "2 stored parts", "write budget")
		testutil.Equal(s, "files", len(s.usage().Files), 3)
		e.load(keys, kvcache.RAM)
	})
}

func TestSubscriberHearsOfItsOwnNamespace(t *testing.T) {
	everywhere(t, func(s *site) {
		identity := model()
		identity.Ranks = 2
		s.open(kvcache.Options{RAMBytes: 2 * chunkBytes})
		first, second, other := s.attach(identity, 0, 1), s.attach(identity, 1, 1), s.attach(model(), 0, 1)
		subscription := testutil.Must(first.namespace.Subscribe(s.Context()))(s)
		keys := prompt("a", 1)
		other.store(prompt("other", 1))
		first.store(keys)
		second.store(keys)
		other.store(prompt("other", 1))

		var events []kvcache.Event
		for len(events) < 2 {
			events = append(events, testutil.Must(subscription.Next(s.Context()))(s)...)
		}
		testutil.Equal(s, "events", fmt.Sprint(events), fmt.Sprint([]kvcache.Event{{Kind: kvcache.Stored, Key: keys[0]}, {Kind: kvcache.Evicted, Key: keys[0]}}))
		time.AfterFunc(10*time.Millisecond, func() { subscription.Close() })
		_, err := subscription.Next(s.Context())
		testutil.WantError(s, err, kvcache.ErrClosed)
	})
}
