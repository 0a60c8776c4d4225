package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/sys/mounts"
	"github.com/telpher-io/telpher/internal/units"
)

// A drive's rate is that of a file which is written in pieces for so long, and up to so many.
const (
	ratePieceBytes, ratePieces = 16 << 20, 32
	rateTime                   = time.Second
	leastFreeBytes             = 1 << 30
)

// A place is a directory, which need not exist yet.
type place struct {
	dir    string
	shared bool
	// nearest is the deepest folder of its path that exists, and path the whole without links.
	nearest, path string
	mount         mounts.Entry
	space         vfs.Space
}

func (e *examination) checkDirs(keysKnown bool) {
	var places, drives []*place
	for _, dir := range e.Cache.Dirs {
		places = append(places, &place{dir: dir})
	}
	if e.Cache.SharedDir != "" {
		places = append(places, &place{dir: e.Cache.SharedDir, shared: true})
	}
	for _, p := range places {
		if !e.check("mount "+p.dir, func(context.Context) Check { return e.checkMount(p) }) {
			continue
		}
		if e.check("directory "+p.dir, func(ctx context.Context) Check { return e.checkDir(ctx, p, keysKnown) }) {
			e.check("drive "+p.dir, func(ctx context.Context) Check { return e.checkDrive(ctx, p) })
		}
		if !p.shared {
			drives = append(drives, p)
		}
	}
	if len(drives) > 0 && len(drives) == len(e.Cache.Dirs) && e.Cache.CapacityBytes > 0 {
		e.check("capacity", func(context.Context) Check { return e.checkCapacity(drives) })
	}
}

func (p *place) locate() (err error) {
	absolute, err := filepath.Abs(p.dir)
	for at := absolute; err == nil; at = filepath.Dir(at) {
		if p.nearest, err = filepath.EvalSymlinks(at); errors.Is(err, fs.ErrNotExist) {
			err = nil
		} else if err == nil {
			p.path = filepath.Join(p.nearest, absolute[len(at):])
			p.space, err = vfs.OS{}.Space(p.nearest)
			break
		}
	}
	return err
}

func (e *examination) checkMount(p *place) Check {
	if err := p.locate(); err != nil {
		return fail("Mend the path or its mount, or let this user enter it.", "%v", err)
	}
	mounted := e.host.read("proc/self/mounts")
	p.mount = mounts.Of(mounted, p.path)
	detail := fmt.Sprintf("%s at %s, with %s free of %s", p.mount.Kind, p.mount.Point, units.Size(p.space.FreeBytes), units.Size(p.space.TotalBytes))
	switch missing := mounts.Missing(e.host.read("etc/fstab"), mounted, p.path); {
	case missing != "":
		return fail("Mount it, or the cache fills the file system below.", "/etc/fstab has a file system at %s, which is not mounted", missing)
	case p.mount.Kind == "tmpfs" || p.mount.Kind == "ramfs":
		return fail("Name a directory on a drive, and give that memory to --ram.", "it is in memory: %s", detail)
	case p.mount.Kind == "overlay":
		return fail("Mount a volume there.", "it is in the container's own layer, and goes with that: %s", detail)
	case !p.shared && slices.Contains([]string{"nfs", "nfs4", "cifs", "smb3", "lustre", "ceph", "gpfs", "beegfs"}, p.mount.Kind):
		return fail("Give it as --shared-dir, which several hosts can use at once.", "it is on the network: %s", detail)
	}
	return pass("%s", detail)
}

func (e *examination) checkDir(ctx context.Context, p *place, keysKnown bool) Check {
	const remedy = "Name a folder that only the cache's user can write to, and run this as that user."
	if err := unix.Access(p.nearest+"/.", unix.W_OK|unix.X_OK); err != nil {
		return fail(remedy, "user %d cannot write to %s: %v", os.Getuid(), p.nearest, err)
	} else if p.nearest != p.path {
		return pass("it can be made")
	}
	d := drive.New(p.path, drive.Options{Keys: e.keys})
	if err := d.CheckVersion(); errors.Is(err, format.ErrNewer) {
		return fail("Use the release that wrote it, or name another directory.", "%v", err)
	} else if err := cmp.Or(err, d.CheckTrust(p.shared)); err != nil {
		return fail(remedy, "%v", err)
	}
	if accounts, _ := d.Accounts(); len(accounts) > 0 && !p.shared {
		return fail("Give it as --shared-dir.", "it is shared, by %d owners", len(accounts))
	} else if !keysKnown {
		return pass("it is private")
	}
	if _, err := d.CheckKeys(ctx, sched.Real{}, func() {}); seal.NeedsKey(err) {
		return fail("Give --key-file with that key, or give those chunks up with `telpher store rekey --remove`.", "it has chunks that are %v", err)
	} else if err != nil {
		return fail(remedy, "%v", err)
	}
	return pass("it is private, and its chunks need no other key")
}

func (e *examination) checkDrive(ctx context.Context, p *place) Check {
	if p.space.FreeBytes < min(leastFreeBytes, p.space.TotalBytes/40) {
		return fail("Free some space: the cache evicts to keep --min-free.", "only %s are free", units.Size(p.space.FreeBytes))
	}
	pieces := int(min(ratePieces, max(1, p.space.FreeBytes/ratePieceBytes/8)))
	write, read, err := measureDrive(ctx, p.nearest, pieces, unix.O_DIRECT)
	how := "with direct I/O"
	if errors.Is(err, unix.EINVAL) {
		how = "through the page cache, since it refuses direct I/O"
		write, read, err = measureDrive(ctx, p.nearest, pieces, 0)
	}
	if err != nil {
		return fail("See the kernel's log for the drive's or the mount's errors.", "%v", err)
	}
	detail := fmt.Sprintf("it writes %.2f GB/s and reads %.2f, %s", write, read, how)
	if read < e.host.leastDriveRate {
		return fail("Repeat this while it is idle. Then use a faster one, or none: engines decline loads that are slower than computing.", "%s: under %v", detail, e.host.leastDriveRate)
	}
	return pass("%s", detail)
}

// measureDrive uses a file that has no name any more, so that not even a kill leaves it behind.
func measureDrive(ctx context.Context, dir string, pieces, flags int) (write, read float64, err error) {
	path := fmt.Sprintf("%s/.telpher-doctor-%x", dir, rand.Uint64())
	file, err := vfs.OS{}.Open(path, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL|flags)
	_ = os.Remove(path) // A file system that refuses direct I/O may have made it.
	if err != nil {
		return 0, 0, err
	}
	defer file.Close()
	piece, err := unix.Mmap(-1, 0, ratePieceBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return 0, 0, err
	}
	defer unix.Munmap(piece)                       //nolint:errcheck // It was mapped just now.
	_, _ = rand.NewChaCha8([32]byte{}).Read(piece) // It never fails, and no file system can compress it.
	rate := func(move func(offset int64) error) float64 {
		began, done := time.Now(), 0
		for ; err == nil && done < pieces && time.Since(began) < rateTime; done++ {
			err = cmp.Or(context.Cause(ctx), move(int64(done)*ratePieceBytes))
		}
		pieces = done
		return gigabytesPerSecond(int64(done)*ratePieceBytes, time.Since(began))
	}
	write = rate(func(offset int64) error { return vfs.WriteFull(file, piece, offset) })
	read = rate(func(offset int64) error { _, err := vfs.ReadFull(file, piece, offset); return err })
	return write, read, err
}

func (e *examination) checkCapacity(drives []*place) Check {
	var total int64
	counted := map[string]bool{}
	for _, p := range drives {
		if !counted[p.mount.Source] {
			counted[p.mount.Source], total = true, total+p.space.TotalBytes
		}
	}
	if e.Cache.CapacityBytes > total {
		return fail("Give a smaller --capacity, or see that each drive is mounted.", "%s is more than the %s of the file systems", units.Size(e.Cache.CapacityBytes), units.Size(total))
	}
	return pass("%s of the file systems' %s", units.Size(e.Cache.CapacityBytes), units.Size(total))
}
