package sim

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

func TestAnUnmountedDriveComesBackWhole(t *testing.T) {
	for _, stale := range []bool{false, true} {
		play(t, func(s scene) {
			disk := newDisk()
			a := s.site(owner.Config{RAMBytes: MiB, CapacityBytes: 5 * MiB}, disk)
			if stale {
				a.leaveStaleFolders()
			}
			a.reopen()
			for name := range 30 {
				a.keep(chunks(name, 4))
			}
			// The world's checks see to the cap, and to what lies below the mount.
			a.setAway(a.mounts[2], true)
			for name := range 12 {
				a.store(chunks(100+name, 4))
				s.sleep(time.Second / 2)
			}
			testutil.WantError(t, a.flush(), drive.ErrAway, "/mnt/0")
			testutil.Equal(t, "directories down", a.stats().DirsDown, 1)
			testutil.Equal(t, "locks that would keep the drive busy", disk.Usage().Open, 0)

			a.setAway(a.mounts[2], false)
			a.soon(stall/2, "the drive", func() bool { return a.stats().DirsDown+a.stats().DirsIndexing == 0 })
			a.load(chunks(29, 4), proto.Disk)
			for name := range 30 {
				a.keep(chunks(200+name, 4))
			}
			testutil.WantError(t, s.site(owner.Config{}, disk).start(), drive.ErrInUse)
		})
	}
}

func TestAnotherDriveInItsPlaceIsUsedOnlyOnRequest(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{}, newDisk())
		m := a.mounts[2]
		a.setAway(m, true)
		m.disk = newDisk()
		a.setAway(m, false)
		s.sleep(stall)
		testutil.Equal(t, "changes to the other drive", m.disk.Usage().Changes, 0)
		testutil.Equal(t, "the log has the remedy", a.logged("make the folder /mnt/0/kv/telpher-v1"), true)
		testutil.Check(t, a.system.MakeDir("/mnt/0/kv/telpher-v1"))
		a.soon(stall/2, "the drive", func() bool { return a.stats().DirsDown == 0 })
		a.keep(chunks(1, 1))
	})
}

func TestAnUnmountedSharedDirectoryDoesNotTurnPrivate(t *testing.T) {
	play(t, func(s scene) {
		config := owner.Config{RAMBytes: MiB, SharedCapacityBytes: 16 * MiB}
		a, b := s.open(config), s.open(config)
		b.keep(chunks(1, 2))
		a.setAway(a.mounts[0], true)
		for name := range 30 {
			a.store(chunks(100+name, 1))
			s.sleep(time.Second)
		}
		testutil.WantError(t, a.flush(), drive.ErrAway)
		testutil.Equal(t, "it is down, and the log says why", a.stats().Shared.Down && a.logged("not mounted at /mnt/shared"), true)

		a.setAway(a.mounts[0], false)
		a.soon(stall/2, "the directory", func() bool { return !a.stats().Shared.Down })
		a.load(chunks(1, 2), proto.Shared)
		a.keep(chunks(2, 2))
		b.load(chunks(2, 2), proto.Shared)
		testutil.WantError(t, testutil.ErrOf(a.system.LockDir(sharedMount+"/kv/telpher-v1", true)), vfs.ErrLocked)
	})
}

func accounts(disk *vfs.Disk) int { return len(disk.Files()) - len(chunkFiles(disk)) }

func TestASharedDirectoryOutlivesAnyNumberOfKills(t *testing.T) {
	play(t, func(s scene) {
		a := s.site(owner.Config{RAMBytes: chunkBytes, SharedCapacityBytes: 64 * MiB})
		for range 260 {
			a.reopen().kill()
		}
		a.reopen().keep(chunks(1, 2))
		a.kill()
		s.sleep(time.Minute)
		a.reopen().load(chunks(1, 2), proto.Shared)
		testutil.Equal(t, "accounts", accounts(s.shared), 1)
	})
}

func TestTheOwnerAfterTheLimitGivesWay(t *testing.T) {
	play(t, func(s scene) {
		config := owner.Config{RAMBytes: chunkBytes, SharedCapacityBytes: 64 * MiB}
		first := s.open(config)
		// The others are copies of the first one's account, which changes with each beat.
		owners := sharedMount + "/kv/telpher-v1/owners/"
		original := owners + testutil.Must(first.system.List(owners))(t)[0]
		var late site
		for beat := range 4 {
			account := testutil.Must(vfs.ReadFile(first.system, original, 100))(t)
			for id := range 255 {
				testutil.Check(t, vfs.WriteFile(first.system, fmt.Sprintf("%s%08x", owners, id), unix.O_CREAT, account))
			}
			if beat == 3 {
				late = s.open(config)
				s.sleep(stall / 2)
			}
			s.sleep(stall + time.Second/2)
			if beat == 3 {
				testutil.Equal(t, "it has given way to accounts that stand still", late.logged("share it already"), false)
				account = testutil.Must(vfs.ReadFile(first.system, original, 100))(t)
				for id := range 255 {
					testutil.Check(t, vfs.WriteFile(first.system, fmt.Sprintf("%s%08x", owners, id), 0, account))
				}
			}
		}
		s.sleep(stall)
		late.store(chunks(1, 1))
		testutil.WantError(t, late.flush(), proto.ErrLimit, "256 owners share it already")
		first.keep(chunks(2, 1))
	})
}

func TestOneNetworkFolderOnTwoHosts(t *testing.T) {
	play(t, func(s scene) {
		nfs := vfs.NewDisk(largeDiskBytes, true)
		a, b := s.open(owner.Config{}, nfs), s.site(owner.Config{}, nfs)
		a.keep(chunks(1, 2))
		testutil.WantError(t, b.start(), drive.ErrInUse, "--shared-dir")
		testutil.Check(t, a.system.Remove(drive.NewFolder(a.system, a.config.Dirs[0]).HolderPath()))
		s.sleep(stall)
		testutil.WantError(t, b.start(), drive.ErrInUse)
		testutil.Equal(t, "a cleaner has taken the directory down", a.logged("is down"), false)
		a.keep(chunks(2, 2))

		// One that is stopped is taken for dead, and gives the directory up when it goes on.
		a.run.stop()
		b.reopen()
		a.run.proceed()
		a.soon(stall/2, "the first to give up", func() bool { return a.stats().DirsDown == 1 })
		s.sleep(time.Minute)
		testutil.Equal(t, "directories down", [2]int64{a.stats().DirsDown, b.stats().DirsDown}, [2]int64{1, 0})
		b.load(chunks(1, 2), proto.Disk)

		b.kill()
		a.soon(stall, "the first to take over", func() bool { return a.stats().DirsDown+a.stats().DirsIndexing == 0 })
		a.stop()
		began := s.now
		b.reopen()
		testutil.Equal(t, "a start after a clean stop does not wait", s.now-began < time.Second/2, true)
	})
}

func TestADamagedAccountIsNotANewerOne(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{SharedCapacityBytes: 16 * MiB})
		a.kill()
		path := sharedMount + s.shared.Files()[0]
		testutil.Check(t, vfs.WriteFile(a.system, path, 0, []byte("TELPHOW\n\x21")))
		a.reopen().keep(chunks(1, 1))
	})
}

func TestStalledMountDelaysNothingInRAM(t *testing.T) {
	play(t, func(s scene) {
		a, far := s.open(owner.Config{RAMBytes: 16 * chunkBytes, SharedCapacityBytes: 64 * MiB}), chunks(1, 2)
		a.keep(far)
		_, release := a.reopen().block(calls("", ""))
		for name := range 16 {
			near := chunks(10+name, 4)
			wantPrompt(t, "a store", a.try(job{store: true, parts: near.parts()}))
			testutil.Equal(t, "tiers", a.lookup(near.query()), "rrrr")
			a.load(near, proto.RAM)
		}
		for range 3 {
			testutil.Equal(t, "tiers of what only the mount has", a.tiers(far), "nn")
		}
		a.soon(time.Second, "the tier to be down", func() bool { return a.stats().Shared.Down })
		release()
		a.soon(stall, "the tier to be back", func() bool { return a.tiers(far) == "ss" })
		a.load(far, proto.Shared)
	})
}

func TestMountThatIsDownAtTheStart(t *testing.T) {
	play(t, func(s scene) {
		a := s.site(owner.Config{SharedCapacityBytes: 64 * MiB})
		_, release := a.block(calls("", ""))
		a.reopen()
		testutil.Equal(t, "the start has waited for 10 s at most", s.now < stall+time.Second, true)
		release()
		a.keep(chunks(1, 2))
		testutil.Equal(t, "bytes written", a.stats().Shared.WrittenBytes, 2*chunkBytes)
	})
}

func TestOwnDirectoryThatAnotherHostBeginsToShare(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{}, newDisk())
		account := drive.NewFolder(a.system, a.config.Dirs[0]).AccountPath(1)
		testutil.Check(t, errors.Join(a.system.MakeDir(filepath.Dir(account)), vfs.WriteFile(a.system, account, unix.O_CREAT, nil)))
		a.soon(stall/3, "the directory to be given up", func() bool { return a.stats().DirsDown == 1 })
		a.store(chunks(1, 1))
		testutil.WantError(t, a.flush(), proto.ErrUnavailable, "--shared-dir")
		testutil.Check(t, a.system.Remove(account))
		a.soon(stall/3, "the directory to be taken back", func() bool { return a.stats().DirsDown == 0 })
	})
}

func TestOnlyADeadOwnersTemporaryFileIsRemoved(t *testing.T) {
	play(t, func(s scene) {
		config := owner.Config{SharedCapacityBytes: 64 * MiB}
		temporary := func() bool { return strings.Contains(strings.Join(s.shared.Files(), " "), ".tmp") }
		members := func(of site) [2]int64 { return [2]int64{of.stats().Shared.Members, of.stats().Shared.MembersDown} }
		writer := s.open(config)
		writer.wallSkew = -1000 * time.Hour // Its files' times say nothing.
		_, release := writer.block(calls(vfs.OpRename, ""))
		writer.store(chunks(1, 1))
		other := s.open(config)
		s.sleep(45 * stall)
		late := s.open(config)
		late.soon(time.Second, "a newcomer's census", func() bool { return late.stats().Shared.UsedBytes > 0 })
		late.stop()
		testutil.Equal(t, "a live owner's file is there", temporary(), true)

		writer.run.stop()
		other.soon(5*stall, "the silent owner to count as down", func() bool { return members(other) == [2]int64{2, 1} })
		other.soon(33*stall, "its file to go", func() bool { return !temporary() })
		testutil.Equal(t, "members", members(other), [2]int64{1, 0})

		// It was only asleep.
		release()
		writer.run.proceed()
		testutil.WantFailure(t, writer.flush())
		s.sleep(stall)
		testutil.Equal(t, "files of the write that had lost its own", len(chunkFiles(s.shared)), 0)
		writer.keep(chunks(1, 1))
		other.load(chunks(1, 1), proto.Shared)
		other.soon(2*stall, "its new account", func() bool { return members(other) == [2]int64{2, 0} })
	})
}

func TestSmallestSharedCapHolds(t *testing.T) {
	play(t, func(s scene) {
		large := s.open(owner.Config{RAMBytes: MiB, SharedCapacityBytes: 16 * MiB})
		for name := range 128 {
			large.keep(chunks(name, 1))
		}
		testutil.Equal(t, "files below the cap", len(chunkFiles(s.shared)), 128)
		small := s.open(owner.Config{SharedCapacityBytes: 2 * MiB})
		small.soon(3*stall, "the excess to go", func() bool { return s.shared.Usage().Bytes <= 2*MiB })
		testutil.Equal(t, "the oldest and the newest", small.tiers(chunks(0, 1))+small.tiers(chunks(127, 1)), "ns")
	})
}
