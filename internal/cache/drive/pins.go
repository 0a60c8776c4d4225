package drive

import (
	"cmp"
	"fmt"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// PinsPath returns where the list of pins lies.
func (f Folder) PinsPath() string { return f.root + "/pins" }

func (f Folder) unfinishedPinsPath() string { return f.PinsPath() + ".tmp" }

// ReadPins implements tier.Local. It also removes the list that an earlier owner left unfinished.
func (d *Drive) ReadPins() ([]format.Pin, error) {
	if _, err := d.plain.Stat(d.unfinishedPinsPath()); !vfs.IsGone(err) {
		if err := d.remove(d.unfinishedPinsPath(), 0); err != nil {
			return nil, err
		}
	}
	info, err := d.system.Stat(d.PinsPath())
	if vfs.IsGone(err) {
		return nil, d.CheckClaim()
	} else if err != nil {
		return nil, err
	}
	d.folderBytes[pinsSlot].Store(info.DiskBytes)
	if doubt := d.trusted.Load().doubt(info); doubt != "" {
		return nil, pathError("read", d.PinsPath(), fmt.Errorf("%w, or may be forged: %s", proto.ErrCorrupt, doubt))
	}
	b, err := vfs.ReadFile(d.system, d.PinsPath(), int(min(info.Bytes, format.MaxPinsBytes)))
	if err != nil {
		return nil, err
	}
	return format.DecodePins(b)
}

// WritePins implements tier.Local.
func (d *Drive) WritePins(encoded []byte) error {
	temp, diskBytes := d.unfinishedPinsPath(), format.DiskBytes(int64(len(encoded)))
	if err := d.CheckClaim(); err != nil {
		return err
	}
	made, err := d.create(temp, 0, func(file vfs.File) error { return vfs.WriteFull(file, encoded, 0) })
	if err == nil {
		err = d.system.Sync(temp)
	}
	if size := &d.folderBytes[pinsSlot]; err == nil {
		// Before, since a rename may succeed and lose its answer.
		size.Store(max(size.Load(), diskBytes))
		if err = d.system.Rename(temp, d.PinsPath()); err == nil {
			size.Store(diskBytes)
			return cmp.Or(d.measureFolder(rootSlot, d.root), d.system.Sync(d.root))
		}
	}
	if made {
		_ = d.remove(temp, diskBytes) // Tend tries again.
	}
	_ = d.measureFolder(rootSlot, d.root) // The next list measures again.
	return err
}
