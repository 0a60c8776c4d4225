package drive

import (
	"cmp"
	"context"
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

func (f Folder) tombstonePath(t proto.Tombstone) string {
	return f.root + "/" + format.TombstoneName(t)
}

// erasedPath is that of an empty file which comes before any tombstone, so that an owner of a folder without one lists nothing when it opens.
func (f Folder) erasedPath() string { return f.root + "/erased" }

// Tombstones implements tier.Graveyard.
func (d *Drive) Tombstones(context.Context) (found []proto.Tombstone, err error) {
	if _, err := d.system.Stat(d.erasedPath()); vfs.IsGone(err) {
		return nil, d.CheckClaim()
	}
	names, err := d.system.List(d.root)
	for _, name := range names {
		if t, ok := format.ParseTombstoneName(name); ok {
			found = append(found, t)
		}
	}
	return found, cmp.Or(d.CheckClaim(), err)
}

// Bury implements tier.Graveyard.
func (d *Drive) Bury(ctx context.Context, added, removed []proto.Tombstone, progress func()) error {
	paths := []string{d.erasedPath()}
	for _, t := range added {
		paths = append(paths, d.tombstonePath(t))
	}
	for _, path := range paths {
		progress()
		if err := cmp.Or(context.Cause(ctx), d.CheckClaim()); err != nil {
			return err
		} else if err := vfs.WriteFile(d.system, path, unix.O_CREAT|unix.O_EXCL, nil); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	if err := cmp.Or(d.measureFolder(rootSlot, d.root), d.system.Sync(d.root), d.CheckClaim()); err != nil {
		return err
	}
	for _, t := range removed {
		progress()
		_ = d.system.Remove(d.tombstonePath(t)) // Failing that, the next erasure does.
	}
	return nil
}
