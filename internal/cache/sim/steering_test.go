package sim

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

func (s site) tryPin(p prompt, duration time.Duration) (tally proto.Tally, err error) {
	s.in(s.client.process, func() {
		tally, err = s.client.pin(proto.Pinning{Target: proto.Target{Query: p.query()}, For: duration})
	})
	return tally, err
}

func (s site) pin(p prompt, duration time.Duration) proto.Tally {
	s.Helper()
	return testutil.Must(s.tryPin(p, duration))(s)
}

func (s site) prefetch(target proto.Target) (tally proto.Tally) {
	s.Helper()
	s.in(s.client.process, func() { tally = testutil.Must(s.client.prefetch(target))(s) })
	return tally
}

// flood stores 8 MiB that nobody uses, under names from one on.
func (s site) flood(from int) {
	for n := range 32 {
		s.keep(chunks(from+n, 4))
	}
}

func TestAPinOutlastsFloodsAndCrashes(t *testing.T) {
	play(t, func(s scene) {
		disk := newDisk()
		a, hot, early, removed := s.open(owner.Config{RAMBytes: MiB, CapacityBytes: 4 * MiB}, disk), chunks(1, 3), chunks(2, 2), chunks(3, 2)
		a.keep(hot)
		a.keep(removed)
		testutil.Equal(t, "a pin", a.pin(hot, time.Hour), proto.Tally{Chunks: 3, Bytes: 3 * (chunkBytes + 4*KiB)})
		testutil.Equal(t, "a pin before its store", a.pin(early, 2*time.Hour), proto.Tally{Absent: 2})
		a.pin(removed, time.Hour)
		a.keep(early)
		disk.Sync()
		testutil.Equal(t, "unpinned", a.pin(removed, 0).Chunks, 2)
		a.kill()
		disk.CutPower(s.random)
		a.reopen().flood(100)
		testutil.Equal(t, "after a power cut and a flood", a.tiers(hot)+a.tiers(early)+a.tiers(removed), "dddddnn")
		s.sleep(time.Hour + time.Second)
		a.flood(200)
		testutil.Equal(t, "after an hour", a.tiers(hot)+a.tiers(early), "nnndd")

		a.fail(unix.EIO, calls(vfs.OpRename, "pins"))
		testutil.WantError(t, testutil.ErrOf(a.tryPin(hot, time.Hour)), unix.EIO, "would not outlast a restart")
	})
}

func TestAPinKeepsAChunkWhoseWriteHasFailed(t *testing.T) {
	play(t, func(s scene) {
		disk := newDisk()
		a, hot, beyond := s.open(owner.Config{RAMBytes: 16 * chunkBytes}, disk), chunks(1, 3), chunks(2, 3)
		a.fail(unix.ENOSPC, calls(vfs.OpRename, ".kv"))
		a.store(hot)
		a.store(beyond)
		testutil.WantError(t, a.flush(), unix.ENOSPC)
		testutil.Equal(t, "pinned", a.pin(hot, time.Hour).Chunks, 3)
		testutil.WantError(t, testutil.ErrOf(a.tryPin(beyond, time.Hour)), proto.ErrLimit, "2 of the pinned chunks may be lost")
		for n := range 16 {
			a.store(chunks(100+n, 4))
			s.sleep(time.Second)
		}
		testutil.Equal(t, "after a flood", a.tiers(hot)+a.tiers(beyond), "rrrrnn")
		a.mend()
		a.soon(stall, "their files", func() bool { return len(chunkFiles(disk)) == 4 })
		a.reopen().load(hot, proto.Disk)
	})
}

func TestPinsStayWithinTheirShare(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{RAMBytes: 32 * chunkBytes, Quotas: map[proto.Tenant]proto.Quota{bob: {RAMBytes: 6 * chunkBytes}}})
		a.store(chunks(1, 4).of(bob))
		a.store(chunks(2, 6))
		testutil.WantError(t, testutil.ErrOf(a.tryPin(chunks(1, 4).of(bob), time.Hour)), proto.ErrLimit, "half its quota")
		a.pin(chunks(1, 3).of(bob), time.Hour)
		testutil.WantError(t, testutil.ErrOf(a.tryPin(chunks(2, 6), time.Hour)), proto.ErrLimit, "a quarter of the RAM")
		// Pins that come first get no more.
		a.pin(chunks(3, 20), time.Hour)
		a.store(chunks(3, 20))
		a.store(chunks(4, 6).of(bob))
		a.flood(100)
		testutil.Equal(t, "what has stayed", a.tiers(chunks(1, 4).of(bob))+a.tiers(chunks(2, 1)), "rrrnn")
		testutil.Equal(t, "and of the pins that came first", strings.Count(a.tiers(chunks(3, 20)), "r"), 5)
	})
}

func TestPrefetch(t *testing.T) {
	play(t, func(s scene) {
		a, b := s.everyTier(owner.Config{Quotas: map[proto.Tenant]proto.Quota{bob: {RAMBytes: 4 * chunkBytes}}})
		p, long := prompt{ranks: 2, name: 1, chunks: 40, partBytes: 5000, tenant: alice}, chunks(2, 10).of(bob)
		a.keep(p)
		a.keep(long)
		testutil.Equal(t, "from a directory", a.reopen().prefetch(proto.Target{Query: p.query()}), proto.Tally{Chunks: 40, Bytes: 80 * 8 * KiB})
		testutil.Equal(t, "within a quota", a.prefetch(proto.Target{Query: long.query()}), proto.Tally{Chunks: 4, Bytes: 4 * chunkBytes, Full: true})
		testutil.Equal(t, "lookups", a.tiers(p)+a.tiers(long), strings.Repeat("r", 44)+"dddddd")
		testutil.Equal(t, "loads and hits in the figures", a.stats().LoadedBytes+a.stats().DiskHits, 0)

		a.stop()
		testutil.Equal(t, "a new host", b.prefetch(proto.Target{Selection: byTenant(alice).Selection}).Chunks, 40)
		b.load(p, proto.RAM)
	})
}

func TestPriorities(t *testing.T) {
	for _, name := range policy.Names() {
		t.Run(name, func(t *testing.T) {
			play(t, func(s scene) {
				a := s.open(owner.Config{RAMBytes: 16 * chunkBytes, Policy: name})
				hint := func(p prompt, priority proto.Priority) {
					q := p.query()
					q.Peek, q.Priority, q.PriorityFor = true, priority, time.Minute
					a.lookup(q)
				}
				session, queued, plain, ended := chunks(1, 4), chunks(2, 4), chunks(3, 4), chunks(4, 4)
				all := func() string { return fmt.Sprintln(a.tiers(session), a.tiers(queued), a.tiers(plain), a.tiers(ended)) }
				for _, p := range []prompt{session, queued, plain, ended} {
					a.store(p)
				}
				hint(session, proto.High)
				hint(queued, proto.Waiting)
				hint(ended, proto.Low)
				a.store(chunks(5, 4))
				testutil.Equal(t, "after one store", all(), "rrrr rrrr rrrr nnnn\n")
				a.flood(100)
				testutil.Equal(t, "after a flood", all(), "rrrr rrrr nnnn nnnn\n")
				// Beyond half of the arena the lowest yield, from their end.
				a.store(chunks(6, 2))
				hint(chunks(6, 2), proto.Waiting)
				a.flood(200)
				testutil.Equal(t, "with more than half", all(), "rrnn rrrr nnnn nnnn\n")
				s.sleep(time.Minute + time.Second)
				a.flood(300)
				testutil.Equal(t, "after their time", all(), "nnnn nnnn nnnn nnnn\n")
			})
		})
	}
}

func TestASuccessorKeepsTheArena(t *testing.T) {
	for ramBytes, want := range map[int64]string{2 * MiB: "rrrrrrrr", 4*MiB + 8*KiB: "rrrrrrrr", 6 * chunkBytes: "rrddrrrr"} {
		t.Run(fmt.Sprint(ramBytes), func(t *testing.T) {
			play(t, func(s scene) {
				disk := newDisk()
				a, cold, hot := s.site(owner.Config{RAMBytes: 2 * MiB}, disk), chunks(1, 4), chunks(2, 4).of(alice)
				a.segmentBytes = 3 * chunkBytes / 2
				a.reopen().keep(cold)
				// The writes of these are left to the successor.
				a.fail(unix.EIO, calls(vfs.OpRename, ".kv"))
				testutil.Check(t, firstError(a.try(job{store: true, parts: hot.parts(), ttl: time.Hour})))
				a.bequeath()
				a.mend()
				a.config.RAMBytes = ramBytes
				testutil.Check(t, a.start())
				s.sleep(time.Second / 10)
				testutil.Equal(t, "lookups", a.tiers(cold)+a.tiers(hot), want)
				a.load(hot, proto.RAM)
				testutil.Equal(t, "files", len(chunkFiles(disk)), 8)
				s.sleep(time.Hour + time.Second)
				testutil.Equal(t, "after their time to live", a.tiers(hot), "nnnn")
			})
		})
	}
}
