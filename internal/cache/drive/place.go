package drive

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// ErrAway says that the file system of a directory is not mounted where it was.
var ErrAway = tier.Outage(errors.New("its file system is not mounted"))

var errReplaced = tier.Outage(errors.New("its folder has been removed, replaced or mounted afresh"))

// A place is where a directory is found.
type place struct {
	mountPoint string
	vfs.Volume
}

// A claimed folder is the very one that was locked.
type claimed struct {
	vfs.Volume
	inode uint64
}

// locate finds the file system that the directory is on, or would be made on.
func (d *Drive) locate() (place, error) {
	for path := d.root; ; path = filepath.Dir(path) {
		point, top, err := d.mountPoint(path)
		if !errors.Is(err, fs.ErrNotExist) || path == filepath.Dir(path) {
			return place{point, top.Volume}, err
		}
	}
}

// mountPoint returns the top folder of the mount that path is on, or the highest that can be seen.
func (d *Drive) mountPoint(path string) (point string, top vfs.Info, err error) {
	if point, err = d.plain.Resolve(path); err == nil {
		top, err = d.plain.Stat(point)
	}
	for err == nil && point != filepath.Dir(point) {
		var parent vfs.Info
		if parent, err = d.plain.Stat(filepath.Dir(point)); errors.Is(err, fs.ErrPermission) || err == nil && parent.Volume != top.Volume {
			// Mounts that change during the walk make any folder look like a mount point.
			again, err := d.plain.Stat(point)
			if err == nil && again.Volume != top.Volume {
				err = errReplaced
			}
			return point, top, err
		}
		point, top = filepath.Dir(point), parent
	}
	return point, top, err
}

// checkMounted returns where the directory is now, or an error that wraps ErrAway.
func (d *Drive) checkMounted() (place, error) {
	now, err := d.locate()
	was := d.tie.Load()
	if was == nil {
		was = d.ties.inherited(d.dir, now)
	}
	switch {
	case err != nil || was == nil || now.mountPoint == was.mountPoint && now.FileSystem == was.FileSystem:
	case now.mountPoint == was.mountPoint:
		// A file system may get another number each time that it is mounted. Then its folder vouches for it.
		if _, err = d.plain.Stat(d.root); vfs.IsGone(err) {
			err = fmt.Errorf("%w at %s; to use the one that is there now, make the folder %s", ErrAway, was.mountPoint, d.root)
		}
	case !strings.HasPrefix(now.mountPoint, strings.TrimSuffix(was.mountPoint, "/")+"/"):
		err = fmt.Errorf("%w at %s", ErrAway, was.mountPoint)
	}
	return now, err
}

// CheckClaim returns an error unless the directory's path still leads to the folder that Prepare claimed.
func (d *Drive) CheckClaim() error {
	info, err := d.plain.Stat(d.root + "/.")
	if folder := d.claimed.Load(); err == nil && folder != nil && *folder == (claimed{info.Volume, info.Inode}) {
		return d.holder.lost()
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if _, err := d.checkMounted(); errors.Is(err, ErrAway) {
		return err
	}
	return errReplaced
}

// checkMiss returns ErrAway if that is why a file is missing.
func (d *Drive) checkMiss() error {
	if err := d.CheckClaim(); errors.Is(err, ErrAway) {
		return err
	}
	return nil
}

// claim locks the folder: two owners would each fill it to the cap. Sharers lock out only those that do not share.
func (d *Drive) claim(ctx context.Context, on vfs.Volume, progress func()) error {
	alone := d.sharer == nil
	if alone {
		if err := d.checkUnshared(); err != nil {
			return err
		}
	}
	// Before the lock, so that a folder which is swapped meanwhile fails the first check.
	info, err := d.plain.Stat(d.root + "/.")
	if err != nil {
		return err
	} else if info.Volume != on {
		return errReplaced
	}
	unlock, err := d.system.LockDir(d.root, alone)
	unlockable := errors.Is(err, errors.ErrUnsupported)
	switch {
	case errors.Is(err, vfs.ErrLocked):
		return ErrInUse
	case unlockable:
		unlock = func() {}
	case err != nil:
		return err
	}
	d.mu.Lock()
	d.unlock = unlock
	d.mu.Unlock()
	space, err := d.Space()
	if err == nil && alone && (space.Networked || unlockable) {
		d.folderBytes[holderSlot].Store(proto.PageBytes)
		err = d.holder.take(ctx, progress)
	}
	if err == nil {
		d.claimed.Store(&claimed{info.Volume, info.Inode})
	}
	return err
}

// release gives the lock up, which also lets the file system be unmounted.
func (d *Drive) release() {
	d.claimed.Store(nil)
	d.holder.pause()
	d.mu.Lock()
	unlock := d.unlock
	d.unlock = nil
	d.mu.Unlock()
	if unlock != nil {
		unlock()
	}
}
