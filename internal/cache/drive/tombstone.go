package drive

import (
	"cmp"
	"context"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

func (f Folder) tombstonePath(t proto.Tombstone) string {
	return f.root + "/" + format.TombstoneName(t)
}

// Tombstones implements tier.Graveyard.
func (d *Drive) Tombstones(context.Context) (found []proto.Tombstone, err error) {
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
	for _, t := range added {
		progress()
		if err := cmp.Or(context.Cause(ctx), d.CheckClaim()); err != nil {
			return err
		} else if err := vfs.WriteFile(d.system, d.tombstonePath(t), unix.O_CREAT, nil); err != nil {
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
