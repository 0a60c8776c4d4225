package sim

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

func (s site) announce(p prompt) {
	s.Helper()
	s.in(s.client.process, func() { testutil.Check(s, s.client.announce(p)) })
}

func (s site) known(p prompt) (known proto.Records) {
	s.in(s.client.process, func() { known = testutil.Must(s.client.records(p))(s) })
	return known
}

// splits spells those that the owner knows, the latest last, with ! after a false one.
func (s site) splits(p prompt) (digits string) {
	for _, r := range s.known(p).List {
		if digits += fmt.Sprint(r.Split[0]); r.Label == falseLabel {
			digits += "!"
		}
	}
	return digits
}

// choose spells the tier and the alternative of each hit.
func (s site) choose(q proto.Query) (letters string) {
	s.in(s.client.process, func() {
		answer, _, err := s.client.ask(q)
		testutil.Check(s, err)
		for i, t := range answer.Tiers {
			letters += fmt.Sprint(t.String()[:1], answer.Choices[i])
		}
	})
	return letters
}

func (s site) storeChunks(p prompt, numbers ...int) {
	s.Helper()
	for _, i := range numbers {
		testutil.Check(s, firstError(s.try(job{store: true, wait: true, parts: p.parts()[i*int(p.ranks):][:p.ranks]})))
	}
	testutil.Check(s, s.flush())
}

func (s site) identities() []proto.Identity { return testutil.Must(s.run.owner.Identities(0))(s) }

func TestEachKeyComesFromTheFirstAlternativeThatHasIt(t *testing.T) {
	play(t, func(s scene) {
		a, p := s.open(owner.Config{RAMBytes: 16 * chunkBytes}), chunks(1, 5)
		splits := []prompt{p, p.inSplit(1), p.inSplit(2)}
		a.storeChunks(splits[0], 1)
		a.storeChunks(splits[1], 0, 1)
		a.storeChunks(splits[2], 0, 2, 4)
		q := among(splits...)
		q.HoldFor = time.Hour
		testutil.Equal(s, "the prefix", a.choose(q), "r1r0r2")
		testutil.Equal(s, "hits and misses", [2]int64{a.stats().RAMHits, a.stats().Misses}, [2]int64{3, 2})
		q.Each, q.Peek, q.HoldFor = true, true, 0
		testutil.Equal(s, "each key", a.choose(q), "r1r0r2n0r2")

		for name := range 20 {
			a.store(chunks(2+name, 1))
		}
		testutil.Equal(s, "what was held", a.tiers(splits[0])+" "+a.tiers(splits[1])+" "+a.tiers(splits[2]), "nrnnn rnnnn nnrnn")
	})
}

func TestAChunkAfterAnotherSplitsIsNoOrphan(t *testing.T) {
	play(t, func(s scene) {
		a, p := s.open(owner.Config{RAMBytes: 3 * chunkBytes}), chunks(1, 2)
		a.announce(p)
		a.announce(p.inSplit(2))
		a.store(chunks(2, 1))
		a.storeChunks(p.inSplit(2), 0)
		a.storeChunks(p, 1)
		a.store(chunks(3, 1))
		testutil.Equal(s, "the prompt", a.choose(among(p, p.inSplit(2))), "r1r0")
	})
}

func TestAlternativesAndTheirSharesAreFoundInAnyTier(t *testing.T) {
	play(t, func(s scene) {
		p := chunks(1, 3)
		first, second, asker := s.site(owner.Config{}), s.site(owner.Config{SharedCapacityBytes: 8 * MiB}), s.site(owner.Config{SharedCapacityBytes: 8 * MiB})
		first.peers, asker.peers = true, true
		second.reopen().storeChunks(p.inSplit(2), 0, 1, 2)
		second.storeChunks(p.inSplit(4), 1)
		second.stop()
		first.reopen().storeChunks(p.inSplit(1), 0, 1)
		asker.reopen().storeChunks(p, 2)
		asker.storeChunks(p.inSplit(1), 2)

		// The other alternative has two shares, which no one place has both of.
		q := among(p, p.inSplit(1))
		q.Others[0] = append(q.Others[0], p.inSplit(2).shelf())
		testutil.Equal(s, "the prefix", asker.choose(q), "s1s1r0")
		testutil.Equal(s, "the hits", asker.stats().Shared.Hits, 2)

		asker.block(calls("", sharedMount))
		began := s.now
		asker.choose(among(chunks(2, 1), chunks(2, 1).inSplit(1), chunks(2, 1).inSplit(2), chunks(2, 1).inSplit(3)))
		if s.now-began > 600*time.Millisecond || asker.stats().Shared.Down {
			s.Errorf("one lookup beside a stalled tier has taken %v, and left it down: %v", s.now-began, asker.stats().Shared.Down)
		}
		asker.intercept = nil
	})
}

func TestAHoldEndsWithOthersLoads(t *testing.T) {
	play(t, func(s scene) {
		prefill, far := s.site(owner.Config{RAMBytes: 32 * chunkBytes}), s.site(owner.Config{})
		prefill.peers, far.peers = true, true
		p, near := chunks(1, 3).inSplit(1), prefill.reopen().neighbour()
		far.reopen()
		prefill.store(p)
		q := p.query()
		q.HoldFor, q.UntilLoaded = time.Minute, true
		prefill.lookup(q)
		floods := 1
		flooded := func() string {
			for range 40 {
				floods++
				prefill.store(chunks(floods, 1))
			}
			q := p.query()
			q.Each, q.Peek, q.Local = true, true, true
			return prefill.lookup(q)
		}

		prefill.load(p, proto.RAM)
		near.try(job{parts: p.parts(), spoil: true})
		near.try(job{parts: p.parts()[:1]})
		near.try(job{parts: p.parts()[:1]})
		testutil.Equal(s, "after its own loads, failed ones, and one rank's", flooded(), "rrr")
		near.try(job{parts: p.parts()[1:2]})
		testutil.Check(s, firstError(far.try(job{parts: p.parts()[4:]})))
		testutil.Equal(s, "after another client's, and a peer's", flooded(), "nrn")
		testutil.Equal(s, "holds", prefill.stats().Holds, 1)
		s.sleep(time.Minute)
		testutil.Equal(s, "after its time", flooded(), "nnn")
	})
}

func TestARecordLivesAsLongAsItsIdentity(t *testing.T) {
	play(t, func(s scene) {
		disk, p := newDisk(), chunks(1, 2)
		a := s.open(owner.Config{CapacityBytes: MiB, RAMBytes: 4 * chunkBytes}, disk)
		before := a.known(p).Version
		a.announce(p)
		if a.known(p).Version == before || len(recordFiles(disk)) > 0 {
			s.Error("an announcement has to change the version, and make no file")
		}
		a.keep(p)
		a.reopen().announce(p.inSplit(1))
		testutil.Equal(s, "the splits after a restart", a.splits(p), "01")
		a.keep(p.inSplit(1))
		a.client.kill()
		a.reopen()
		testutil.Equal(s, "the listing", fmt.Sprint(a.identities()), fmt.Sprint([]proto.Identity{
			{Label: "model", Fields: p.record().Fields, Splits: 2, Chunks: 4, DiskBytes: 6 * (chunkBytes + 4*KiB)},
		}))

		for name := range 20 {
			a.keep(prompt{namespace: 1, ranks: 1, name: name, chunks: 1, partBytes: chunkBytes})
		}
		testutil.Equal(s, "the splits once its chunks are evicted", a.splits(p), "")
		a.soon(stall, "the files to go", func() bool { return len(recordFiles(disk)) == 0 })
	})
}

func TestDamagedAndFalseRecordsAreReplaced(t *testing.T) {
	play(t, func(s scene) {
		disk, p := newDisk(), chunks(1, 1)
		a := s.open(owner.Config{CapacityBytes: MiB}, disk)
		for split := range byte(3) {
			a.announce(p.inSplit(split))
		}
		a.keep(p)
		a.stop()
		path := func(split byte) string {
			return a.config.Dirs[0] + "/telpher-v1/" + format.RecordName(new(p.inSplit(split).record()).Name())
		}
		lie := p.record()
		lie.Label = falseLabel
		testutil.Check(s, errors.Join(
			vfs.WriteFile(a.system, path(0), unix.O_TRUNC, format.EncodeRecord(&lie)), vfs.WriteFile(a.system, path(1), 0, make([]byte, 16)), a.system.Remove(path(2))))
		testutil.Check(s, vfs.WriteFile(a.system, path(3), unix.O_CREAT, make([]byte, 2*MiB)))
		testutil.Equal(s, "the splits", a.reopen().splits(p), "0!")
		s.sleep(stall)
		testutil.Equal(s, "files, less the one that is longer than the cap", len(recordFiles(disk)), 2)
		testutil.Equal(s, "the chunk", a.tiers(p), "d")

		for split := range byte(3) {
			a.announce(p.inSplit(split))
		}
		a.keep(chunks(2, 1))
		if got := a.reopen().splits(p); len(got) != 3 || strings.Contains(got, "!") {
			s.Errorf("the splits are %s", got)
		}
	})
}

func TestChunksFromBeforeRecordsGetOne(t *testing.T) {
	play(t, func(s scene) {
		disk, p := newDisk(), chunks(1, 1)
		a := s.open(owner.Config{}, disk)
		a.keep(p)
		a.reopen().announce(p)
		filed := func() bool { return len(recordFiles(disk)) == 1 }
		a.soon(stall, "the record", filed)
		testutil.Check(s, a.system.Remove(a.mounts[2].path+recordFiles(disk)[0]))
		a.soon(stall, "the record to return", filed)
	})
}

func TestErasingTakesEverySplitWithOrWithoutItsRecord(t *testing.T) {
	play(t, func(s scene) {
		disks, p, other := []*vfs.Disk{newDisk(), newDisk()}, chunks(1, 4), prompt{namespace: 1, ranks: 1, chunks: 1, partBytes: 1}
		a := s.open(owner.Config{}, disks...)
		gone := a.neighbour()
		gone.announce(p.inSplit(1))
		gone.keep(p.inSplit(1))
		gone.client.kill()
		for _, each := range []prompt{p, other} {
			a.announce(each)
			a.keep(each)
		}
		a.keep(p.inSplit(2))
		s.in(a.run.process, func() { testutil.Check(s, a.run.witness.forget(p.identity())) })
		testutil.Equal(s, "chunks", a.stats().Chunks, 1)
		testutil.Equal(s, "the splits", a.splits(p), "0")
		testutil.Equal(s, "records", len(recordFiles(disks[0]))+len(recordFiles(disks[1])), 1)
		a.keep(p)
		testutil.Equal(s, "the splits after the next store, and a restart", a.reopen().splits(p), "0")
	})
}

func TestRecordsReachOtherHosts(t *testing.T) {
	for _, through := range []string{"peers", "shared", "bucket"} {
		t.Run(through, func(t *testing.T) {
			play(t, func(s scene) {
				host := func() site {
					a := s.site(owner.Config{SharedCapacityBytes: map[string]int64{"shared": 8 * MiB}[through]})
					a.peers, a.uploads = through == "peers", through == "bucket"
					return a
				}
				a, b, p := host(), host(), chunks(1, 1)
				a.reopen().announce(p)
				a.keep(p)
				b.reopen().announce(p.inSplit(1))
				testutil.Equal(s, "what the newcomer knows at once", b.splits(p), "10")
				b.keep(p.inSplit(1))
				a.soon(map[string]time.Duration{"peers": time.Second, "shared": 2 * stall, "bucket": 7 * stall}[through], "its record", func() bool { return a.splits(p) == "01" })
			})
		})
	}
}

func TestTheSharedDirectoryDropsRecordsWithoutChunks(t *testing.T) {
	play(t, func(s scene) {
		a, p := s.open(owner.Config{SharedCapacityBytes: MiB}), chunks(1, 1)
		a.announce(p)
		a.keep(p)
		testutil.Equal(s, "records", len(recordFiles(s.shared)), 1)
		for name := range 48 {
			a.keep(prompt{namespace: 1, ranks: 1, name: name, chunks: 1, partBytes: chunkBytes})
		}
		testutil.Equal(s, "records", len(recordFiles(s.shared)), 0)
	})
}

func TestNoLookupWaitsForARecord(t *testing.T) {
	play(t, func(s scene) {
		a, p := s.open(owner.Config{SharedCapacityBytes: MiB}), chunks(1, 1)
		blocked, release := a.block(func(c *vfs.Call) bool { return c.Op == vfs.OpList && strings.HasSuffix(c.Path, "telpher-v1") })
		began := s.now
		a.announce(p)
		announced := s.now
		if a.tiers(p); *blocked == 0 || announced-began > 600*time.Millisecond || s.now-announced > promptly {
			s.Errorf("beside %d stalled listings, announcing took %v and a lookup %v", *blocked, announced-began, s.now-announced)
		}
		release()
	})
}

func TestRecordsAreBounded(t *testing.T) {
	play(t, func(s scene) {
		disk, p := newDisk(), chunks(1, 1)
		a := s.open(owner.Config{CapacityBytes: MiB}, disk)
		for split := range byte(proto.MaxSplits) {
			a.announce(p.inSplit(split))
		}
		a.keep(p)
		testutil.Equal(s, "files, within a sixteenth of the capacity", len(recordFiles(disk)), 16)
		s.in(a.client.process, func() {
			if err := a.client.announce(p.inSplit(proto.MaxSplits)); !errors.Is(err, proto.ErrLimit) {
				s.Errorf("one split too many gave %v", err)
			}
		})
		a.client.kill()
		s.sleep(time.Second)
		a.announce(p.inSplit(proto.MaxSplits))
		testutil.Equal(s, "the oldest split", a.known(p).List[0].Split, "\x01")

		s.in(a.run.process, func() {
			guest := a.run.owner.ConnectGuest()
			defer guest.Close()
			testutil.Check(s, guest.Announce(context.Background(), proto.Record{Digest: proto.Namespace{9}}))
			testutil.Equal(s, "identities, after hearsay of one that is of no use", len(a.identities()), 1)
			var client *owner.Client
			for i := range proto.MaxRecords {
				if i%proto.MaxOpenRecords == 0 {
					client = a.run.owner.Connect()
					defer client.Close()
				}
				err := client.Announce(context.Background(), proto.Record{Digest: proto.Namespace{1, byte(i), byte(i >> 8)}})
				if errors.Is(err, proto.ErrLimit) != (i == proto.MaxRecords-1) {
					s.Errorf("record %d gave %v", i, err)
				}
			}
		})
	})
}
