package sim

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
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

func (s site) forget() (err error) {
	s.in(s.run.process, func() { err = s.run.witness.forget(prompt{}.identity()) })
	return err
}

func TestReadThatNeverReturns(t *testing.T) {
	play(t, func(s scene) {
		// A part has enough pieces to take every reading thread.
		a, stuck, sound, later := s.open(owner.Config{Threads: 2}, newDisk()), sized(1, 1, MiB), sized(2, 1, MiB), sized(3, 7, MiB)
		a.keep(stuck)
		a.keep(sound)
		blocked, release := a.reopen().block(func(c *vfs.Call) bool { return calls(vfs.OpRead, stuck.key(0).String())(c) && c.Offset > 0 })
		patient := a.begin(job{parts: stuck.parts()})
		a.soon(time.Second/10, "both threads to be stuck", func() bool { return *blocked == 2 })
		a.load(sound, proto.Disk)
		testutil.WantError(t, firstError(patient()), context.DeadlineExceeded, "no answer for 10s")
		testutil.Equal(t, "the next lookup", a.tiers(stuck), "n")

		// Fill all the arena that can be had, and only then let the late bytes land.
		a.keep(later)
		testutil.Equal(t, "tiers", a.tiers(later), "rrrrrrr")
		release()
		a.soon(time.Second, "the late read", func() bool { return a.stats().RAMBytes == 7*MiB })
		a.load(later, proto.RAM)
	})
}

func TestFailedDriveBecomesMisses(t *testing.T) {
	play(t, func(s scene) {
		good, bad := newDisk(), newDisk()
		a, p := s.open(owner.Config{}, good, bad), chunks(1, 40)
		for p.chunks = 1; p.chunks < 40; p.chunks++ {
			a.keep(p)
		}
		a.keep(p)
		a.reopen().fail(unix.EIO, calls("", "/mnt/1"))
		failed := slices.DeleteFunc(a.try(job{parts: p.parts()}), func(it *item) bool { return it.err == nil })
		testutil.Equal(t, "failed loads, and drives down", [2]int{len(failed), int(a.stats().DirsDown)}, [2]int{20, 1})
		testutil.Equal(t, "misses", strings.Count(a.tiers(p), "n"), 20)
		a.keep(p)

		// It starts with the drive still broken, and takes it back with no second copies.
		testutil.Equal(t, "down", a.reopen().stats().DirsDown, 1)
		a.load(p, proto.Disk)
		a.mend()
		a.soon(stall/3, "the drive to be up", func() bool { return a.stats().DirsDown+a.stats().DirsIndexing == 0 })
		testutil.Equal(t, "files", len(chunkFiles(good))+len(chunkFiles(bad)), 40)
	})
}

func TestFullDriveAmongSeveralLosesNoWrite(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{Threads: 2}, newDisk(), newDisk())
		// As with a quota, only a write finds out. The drive with room is the slower to answer.
		a.intercept = func(p *process, c *vfs.Call) error {
			if calls(vfs.OpWrite, "/mnt/0")(c) {
				return unix.EDQUOT
			} else if c.Op == vfs.OpWrite {
				p.sleep(10 * time.Millisecond)
			}
			return nil
		}
		a.keep(chunks(1, 40))
		testutil.Equal(t, "bytes written", a.stats().WrittenBytes, 40*chunkBytes)
	})
}

func TestRemovedFolderIsMadeAgain(t *testing.T) {
	play(t, func(s scene) {
		a, p := s.open(owner.Config{}, newDisk()), chunks(1, 1)
		folder := filepath.Dir(drive.NewFolder(a.system, a.config.Dirs[0]).Path(p.parts()[0].Part))
		for _, removed := range []string{folder, a.config.Dirs[0]} {
			testutil.Check(t, errors.Join(a.forget(), a.system.RemoveAll(removed)))
			a.store(p)
			testutil.WantFailure(t, a.flush())
			a.soon(stall/3, "the folder", func() bool { return a.stats().DirsDown+a.stats().DirsIndexing == 0 })
			a.keep(p)
			testutil.Equal(t, "files in the folder", len(testutil.Must(a.system.List(folder))(t)), 1)
		}
	})
}

func TestFloorOfFreeSpace(t *testing.T) {
	play(t, func(s scene) {
		disk := vfs.NewDisk(4*MiB, false)
		a := s.open(owner.Config{CapacityBytes: 100 * MiB, MinFreeBytes: 2 * MiB}, disk)
		free := func() int64 { return testutil.Must(a.system.Space("/mnt/0"))(t).FreeBytes }
		for name := range 20 {
			a.keep(chunks(name, 4))
			testutil.Equal(t, "the floor is kept", free() >= 2*MiB, true)
		}
		testutil.Equal(t, "little more than the floor is free", free() <= 2*MiB+8*chunkBytes, true)
		a.reopen().load(chunks(19, 4), proto.Disk)

		disk.Resize(3 * MiB)
		a.soon(stall/3, "room for the disk's other user", func() bool { return free() >= 2*MiB })
		disk.Resize(MiB)
		a.store(chunks(100, 1))
		testutil.WantError(t, a.flush(), unix.ENOSPC, "2.0 MiB is to stay free")
	})
}

// bounce takes the directory down by hiding it for a moment, and waits until it is back.
func (s site) bounce() {
	s.setAway(s.mounts[2], true)
	s.soon(stall/3, "the directory to go", func() bool { return s.stats().DirsDown == 1 })
	s.setAway(s.mounts[2], false)
	s.soon(stall/3, "the directory to return", func() bool { return s.stats().DirsDown+s.stats().DirsIndexing == 0 })
}

func TestFilesOfAnAbandonedRemovalAreCounted(t *testing.T) {
	play(t, func(s scene) {
		a, p := s.open(owner.Config{}, newDisk()), prompt{ranks: 2, name: 1, chunks: 1, partBytes: MiB}
		a.keep(p)
		first := true
		_, release := a.block(func(c *vfs.Call) (matches bool) {
			matches = first && calls(vfs.OpRemove, ".kv")(c)
			first = first && !matches
			return matches
		})
		var err error
		erased := s.fork(a.run.process, func() { err = a.run.witness.forget(p.identity()) })
		s.sleep(time.Second / 10)
		a.bounce()
		release()
		s.join(erased)
		testutil.WantError(t, err, proto.ErrUnavailable, "files may remain")
		testutil.Equal(t, "the cap counts all that is on the disk", a.stats().DiskBytes >= a.diskBytes(), true)
	})
}

func TestLateWriteIsCounted(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{}, newDisk())
		// The file is begun only after the next scan, and stays unfinished.
		opened, finished := false, false
		a.intercept = func(p *process, c *vfs.Call) error {
			for late := strings.Contains(c.Path, chunks(1, 1).key(0).String()); late && !finished && (c.Op == vfs.OpClose || !opened); {
				p.sleep(10 * time.Millisecond)
			}
			return nil
		}
		a.store(sized(1, 1, 2*MiB))
		s.sleep(time.Second / 10)
		a.bounce()
		opened = true
		a.soon(time.Second, "the late file", func() bool { return a.diskBytes() > 2*MiB })
		testutil.Equal(t, "the cap counts all that is on the disk", a.stats().DiskBytes >= a.diskBytes(), true)
		finished = true
	})
}

func TestAWriteWhoseDirectoryWentDownWhileItMadeRoomMakesNoFile(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{CapacityBytes: 7 * MiB}, newDisk(), newDisk())
		for name := range 3 {
			a.keep(sized(name, 1, 2*MiB))
		}
		// The next file is for the second directory, which is blamed when the removal of its victim in the first is stuck.
		victim, late, finished := sized(0, 1, 2*MiB), sized(3, 1, 2*MiB), false
		a.intercept = func(p *process, c *vfs.Call) error {
			for calls(vfs.OpRemove, victim.key(0).String())(c) && a.stats().DirsDown == 0 || calls(vfs.OpClose, late.key(0).String())(c) && !finished {
				p.sleep(10 * time.Millisecond)
			}
			return nil
		}
		a.store(late)
		a.soon(2*stall, "the directory to go", func() bool { return a.stats().DirsDown == 1 })
		s.sleep(time.Second / 10)
		a.store(sized(4, 1, 2*MiB))
		s.sleep(time.Second / 10)
		testutil.Equal(t, "files of 2 MiB", a.diskBytes()/(2*MiB), 3)
		finished = true
	})
}

func TestForgettingOutwaitsAScan(t *testing.T) {
	play(t, func(s scene) {
		disk := newDisk()
		a := s.open(owner.Config{}, disk)
		a.keep(chunks(1, 2))
		_, release := a.block(calls(vfs.OpList, "telpher-v1/"))
		a.reopen().load(chunks(1, 1), proto.Disk)
		s.script.soon(stall/2, release)
		testutil.Check(t, a.forget())
		testutil.Equal(t, "files", len(chunkFiles(disk)), 0)
	})
}

func TestAHoldTakenDuringAScanHolds(t *testing.T) {
	play(t, func(s scene) {
		a, held := s.open(owner.Config{RAMBytes: MiB, CapacityBytes: MiB}, newDisk()), chunks(1, 2)
		a.keep(held)
		_, release := a.block(calls(vfs.OpList, "telpher-v1/"))
		testutil.Equal(t, "tiers", a.reopen().hold(held), "dd")
		release()
		for name := range 30 {
			a.keep(chunks(2+name, 1))
		}
		a.load(held, proto.Disk)
	})
}

func TestForgettingFailsWhereAFileStays(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{}, newDisk())
		a.keep(chunks(1, 1))
		a.fail(unix.EACCES, calls(vfs.OpRemove, ".kv"))
		testutil.WantError(t, a.forget(), proto.ErrUnavailable, "permission denied", chunks(1, 1).key(0).String())

		a.mend()
		a.keep(chunks(2, 1))
		a.block(calls(vfs.OpRemove, ".kv"))
		testutil.WantError(t, a.forget(), proto.ErrUnavailable, "no answer for 10s")
		testutil.Equal(t, "the next lookup", a.tiers(chunks(2, 1)), "n")
	})
}

func TestWriteBudgetRefillsAndRunsIntoDebt(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{WriteBytesPerDay: 24 * MiB}, newDisk())
		a.keep(sized(1, 1, 3*MiB))
		s.sleep(2 * time.Hour)
		a.store(chunks(2, 1))
		testutil.WantError(t, a.flush(), proto.ErrDropped, "write budget")
		s.sleep(5 * time.Hour)
		a.store(chunks(3, 20))
		testutil.WantError(t, a.flush(), proto.ErrDropped, "4 stored parts")
	})
}
