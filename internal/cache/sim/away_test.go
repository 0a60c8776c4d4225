package sim

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/sys/mounts"
	"github.com/telpher-io/telpher/internal/testutil"
)

func TestAReplacementWritesNothingBelowAMountPoint(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{CapacityBytes: 16 * MiB, SharedCapacityBytes: 16 * MiB}, newDisk())
		a.keep(chunks(1, 2))
		a.bequeath()
		// The world's checks see to what lies below.
		a.setAway(a.mounts[0], true)
		a.setAway(a.mounts[2], true)
		testutil.WantError(t, a.start(), drive.ErrAway)
		a.config.Resuming = true
		testutil.Check(t, a.start())
		a.store(chunks(2, 2))
		s.sleep(stall)
		testutil.Equal(t, "directories down", a.stats().DirsDown, 1)
		testutil.Equal(t, "changes below", a.root.Usage().Changes, a.below.Changes)
		a.mend()
		a.soon(stall/2, "the drive", func() bool { return a.stats().DirsDown+a.stats().DirsIndexing == 0 })
	})
}

// twoHosts returns two with a directory each, and one tier in common, which are no peers.
func (s scene) twoHosts(bucket bool) (a, b site) {
	config := owner.Config{SharedCapacityBytes: 16 * MiB}
	if bucket {
		config.SharedCapacityBytes = 0
	}
	a, b = s.site(config, newDisk()), s.site(config, newDisk())
	a.uploads, b.uploads = bucket, bucket
	return a.reopen(), b.reopen()
}

func tombstonesOn(disk *vfs.Disk) int {
	return len(slices.DeleteFunc(disk.Files(), func(path string) bool { return !strings.HasSuffix(path, ".erased") }))
}

func TestAnErasureReachesAHostThatWasAway(t *testing.T) {
	for _, bucket := range []bool{false, true} {
		play(t, func(s scene) {
			a, b := s.twoHosts(bucket)
			gone, kept := chunks(1, 3).of(alice), chunks(1, 3).of(bob)
			for range 2 {
				b.keep(gone)
				b.keep(kept)
				testutil.Equal(t, "what was stored after the last erasure", b.reopen().tiers(gone), "ddd")
				b.stop()
				testutil.Equal(t, "places left", len(a.erase(byTenant(alice)).Unreached), 0)
				testutil.Check(t, b.start())
				testutil.Equal(t, "on its return", b.tiers(gone)+b.tiers(kept), "nnnddd")
				testutil.Equal(t, "files", b.files(alice), 0)
			}
			testutil.Equal(t, "tombstones", tombstonesOn(s.shared)+tombstonesOn(s.bucket)+tombstonesOn(b.mounts[2].disk), 4)
		})
	}
}

func TestAnErasureReachesAHostThatSharesOnlyTheBucket(t *testing.T) {
	for _, replaced := range []bool{false, true} {
		play(t, func(s scene) {
			a, b := s.twoHosts(true)
			gone := chunks(1, 3).of(alice)
			b.keep(gone)
			testutil.WantWords(t, strings.Join(a.erase(byTenant(alice)).Unreached, ""), "share the bucket (1)")
			if replaced {
				b.bequeath()
				testutil.Check(t, b.start())
			} else {
				s.sleep(time.Minute + stall)
			}
			testutil.Equal(t, "its chunks", b.tiers(gone), "nnn")
			b.keep(gone)
			s.sleep(2 * time.Minute)
			testutil.Equal(t, "a later store", b.tiers(gone), "rrr")
		})
	}
}

func TestAPeerDoesNotEraseTwice(t *testing.T) {
	play(t, func(s scene) {
		a, b := s.everyTier(owner.Config{})
		a.erase(proto.Erasure{Everything: true})
		s.sleep(time.Second / 10)
		b.keep(chunks(1, 2))
		s.sleep(2 * time.Minute)
		testutil.Equal(t, "a later store", b.tiers(chunks(1, 2)), "rr")
	})
}

func TestAnErasureReachesADriveThatWasLeftOut(t *testing.T) {
	play(t, func(s scene) {
		a, gone := s.open(owner.Config{}, newDisk(), newDisk()), chunks(1, 8).of(alice)
		a.keep(gone)
		both := a.config.Dirs
		a.config.Dirs = both[:1]
		testutil.Equal(t, "places left", len(a.reopen().erase(byTenant(alice)).Unreached), 0)
		testutil.Equal(t, "the other drive has some", a.files(alice) > 0, true)
		a.config.Dirs = both
		testutil.Equal(t, "with both drives", a.reopen().tiers(gone), "nnnnnnnn")
	})
}

func TestAnErasureListsADriveThatWasNeverMounted(t *testing.T) {
	play(t, func(s scene) {
		missing := func(dir string) string { return mounts.Missing("/dev/a /mnt/0 xfs", "/dev/b / ext4", dir) }
		a := s.open(owner.Config{MissingMount: missing}, newDisk())
		testutil.WantWords(t, strings.Join(a.erase(byTenant(alice)).Unreached, ""), "at /mnt/0, which is not mounted")
	})
}

func TestADriveThatReturnsCatchesUp(t *testing.T) {
	play(t, func(s scene) {
		a, gone := s.open(owner.Config{}, newDisk()), chunks(1, 2).of(alice)
		a.keep(gone)
		a.setAway(a.mounts[2], true)
		s.sleep(stall)
		a.erase(byTenant(alice))
		a.mend()
		a.soon(stall/2, "the drive", func() bool { return a.stats().DirsDown+a.stats().DirsIndexing == 0 })
		testutil.Equal(t, "its chunks", a.tiers(gone), "nn")
	})
}

func TestAReplacementCompletesAnotherHostsErasure(t *testing.T) {
	play(t, func(s scene) {
		a, b := s.twoHosts(false)
		gone := chunks(1, 1).of(alice)
		s.sleep(stall / 2)
		// An erasure waits for a write that is under way.
		_, release := b.block(calls(vfs.OpWrite, b.mounts[2].dir()))
		b.store(gone)
		s.sleep(time.Second)
		a.erase(byTenant(alice))
		b.soon(stall, "its bar", func() bool { return b.tiers(gone) == "n" })
		testutil.Equal(t, "it has yet to erase", b.stats().RAMBytes > 0, true)
		b.bequeath()
		release()
		testutil.Check(t, b.start())
		testutil.Equal(t, "its chunks", b.tiers(gone), "n")
	})
}

func TestAClockThatRunsAheadMasksNoLaterErasure(t *testing.T) {
	for _, reach := range []proto.Reach{proto.Everywhere, proto.OwnTiers} {
		play(t, func(s scene) {
			a, b := s.twoHosts(true)
			gone, first := chunks(1, 3).of(alice), byTenant(alice)
			first.Reach = reach
			b.run.leap(24 * time.Hour)
			b.erase(first)
			s.sleep(time.Second)
			b.keep(gone)
			b.stop()
			testutil.Equal(t, "places left", len(a.erase(byTenant(alice)).Unreached), 0)
			testutil.Equal(t, "on its return", b.reopen().tiers(gone), "nnn")
		})
	}
}

func TestAModelsErasureReachesIdentitiesThatOnlyAnAbsentHostKnows(t *testing.T) {
	for name, hear := range map[string]func(b site){
		"a start":       func(b site) { b.reopen() },
		"a replacement": func(b site) { b.bequeath(); testutil.Check(b, b.start()) },
		"a tick":        func(b site) { b.sleep(time.Minute + stall) },
	} {
		for _, cold := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", cold ", cold), func(t *testing.T) {
				play(t, func(s scene) {
					a, b := s.twoHosts(true)
					gone, kept, spared := chunks(1, 2).of(alice), chunks(1, 2).of(alice), chunks(1, 2).of(bob)
					kept.namespace = 1
					// Nothing of them is in the bucket, as after its lifecycle rule.
					b.fail(unix.EACCES, calls(vfs.OpWrite, bucketMount))
					testutil.Check(t, firstError(b.try(job{store: true, wait: true, parts: append(gone.parts(), spared.parts()...), label: "llama"})))
					testutil.Check(t, firstError(b.try(job{store: true, wait: true, parts: kept.parts(), label: "llama 2"})))
					testutil.WantError(t, b.flush(), unix.EACCES)
					if cold {
						b.reopen()
					}
					testutil.Equal(t, "chunks found", a.erase(proto.Erasure{Selection: proto.Selection{Model: "llama", Tenant: &alice}}).Chunks, 0)
					hear(b)
					testutil.Equal(t, "the model's chunks", b.tiers(gone), "nn")
					testutil.Equal(t, "others' misses", strings.Count(b.tiers(kept)+b.tiers(spared), "n"), 0)
					testutil.Equal(t, "the tenant's files", b.files(alice), 2)
				})
			})
		}
	}
}

func TestAnErasureListsAHostThatWritesAndLeavesMeanwhile(t *testing.T) {
	play(t, func(s scene) {
		a, b := s.twoHosts(false)
		var erased proto.Erased
		a.keep(chunks(1, 1).of(alice))
		blocked, release := a.block(calls(vfs.OpSync, sharedMount))
		done := s.fork(a.run.process, func() { erased = testutil.Must(a.run.owner.Forget(context.Background(), byTenant(alice)))(t) })
		a.soon(time.Second, "the end of its walk", func() bool { return *blocked > 0 })
		b.keep(chunks(2, 1).of(alice))
		b.stop()
		release()
		s.join(done)
		testutil.Equal(t, "files left in the shared directory", len(chunkFiles(s.shared)), 1)
		testutil.WantWords(t, strings.Join(erased.Unreached, ""), "share the directory (1)")
	})
}

func TestATombstoneOutlastsABucketsLifecycleRule(t *testing.T) {
	play(t, func(s scene) {
		a, b := s.twoHosts(true)
		gone := chunks(1, 3).of(alice)
		b.keep(gone)
		b.stop()
		a.erase(byTenant(alice))
		for range 2 {
			s.sleep(time.Minute + stall)
			for _, path := range s.bucket.Files() {
				testutil.Check(t, a.system.Remove(bucketMount+path))
			}
		}
		s.sleep(time.Minute + stall)
		testutil.Equal(t, "on its return", b.reopen().tiers(gone), "nnn")
	})
}
