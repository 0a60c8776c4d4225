package drive

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// RecordPath returns where a record's file lies.
func (f Folder) RecordPath(name proto.RecordName) string {
	return f.root + "/" + format.RecordName(name)
}

// listTop lists the records of one identity, or with nil of all, and their unfinished files.
func (f Folder) listTop(ctx context.Context, of *proto.Stem) (top Listing, err error) {
	names, err := f.system.List(f.root)
	if err != nil {
		return top, unlessGone(err)
	}
	for _, text := range names {
		name, ok := format.ParseRecordName(text)
		if format.IsRecordTemp(text) {
			top.Temporary = append(top.Temporary, f.root+"/"+text)
		}
		if !ok || of != nil && name.Digest.Stem() != *of {
			continue
		}
		info, err := f.system.Stat(f.RecordPath(name))
		if err == nil && info.Regular {
			top.Records = append(top.Records, tier.StoredRecord{Name: name, Bytes: info.Bytes, Modified: info.Modified.UnixNano()})
		} else if vfs.IsGone(err) {
			err = nil
		}
		if err = cmp.Or(err, context.Cause(ctx)); err != nil {
			return Listing{}, err
		}
	}
	return top, nil
}

// Record returns a checked record.
func (f Folder) Record(name proto.RecordName) (r proto.Record, err error) {
	path := f.RecordPath(name)
	file, err := f.system.Open(path, unix.O_RDONLY)
	if err != nil {
		return r, err
	}
	defer file.Close()
	info, err := file.Info()
	if err != nil {
		return r, pathError("read", path, err)
	} else if doubt := f.trust.doubt(info); doubt != "" {
		return r, pathError("read", path, fmt.Errorf("%w, or may be forged: %s", proto.ErrCorrupt, doubt))
	}
	b := make([]byte, min(info.Bytes, format.MaxRecordBytes+1))
	n, err := vfs.ReadFull(file, b, 0)
	if err == nil {
		r, err = format.DecodeNamedRecord(name, b[:n])
	}
	if err != nil {
		return r, pathError("read", path, err)
	}
	return r, nil
}

// ListRecords implements tier.Recorder.
func (d *Drive) ListRecords(ctx context.Context, of *proto.Stem) ([]tier.StoredRecord, error) {
	top, err := d.listTop(ctx, of)
	for _, r := range top.Records {
		d.countRecord(r.Name, format.DiskBytes(r.Bytes))
	}
	return top.Records, err
}

// ReadRecord implements tier.Recorder.
func (d *Drive) ReadRecord(ctx context.Context, name proto.RecordName) (proto.Record, error) {
	r, err := d.guarded().Record(name)
	if vfs.IsGone(err) {
		err = fmt.Errorf("%w: %w", proto.ErrNotFound, err)
	}
	return r, cmp.Or(context.Cause(ctx), err)
}

// WriteRecord implements tier.Recorder. As with a part, nothing is synced, and the file does not appear once ctx has ended.
func (d *Drive) WriteRecord(ctx context.Context, r *proto.Record, progress func()) error {
	name, b := r.Name(), format.EncodeRecord(r)
	diskBytes := format.DiskBytes(int64(len(b)))
	progress()
	if err := cmp.Or(context.Cause(ctx), d.CheckClaim()); err != nil {
		return err
	}
	temp := d.RecordPath(name) + d.tempSuffix()
	made, err := d.create(temp, 0, func(file vfs.File) error { return vfs.WriteFull(file, b, 0) })
	if err = cmp.Or(err, context.Cause(ctx)); err == nil {
		// Before, since a rename may succeed and lose its answer.
		d.countRecord(name, diskBytes)
		err = d.system.Rename(temp, d.RecordPath(name))
	}
	if err != nil && made {
		_ = d.remove(temp, diskBytes) // Tend tries again.
	}
	_ = d.measureFolder(rootSlot, d.root) // The next record measures again.
	return err
}

// RemoveRecord implements tier.Local.
func (d *Drive) RemoveRecord(name proto.RecordName) error {
	err := d.CheckClaim()
	if err == nil {
		// A file that is missing may have left with its file system.
		err = errors.Join(unlessGone(d.system.Remove(d.RecordPath(name))), d.CheckClaim())
	}
	if err == nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.recordBytes.Add(-d.records[name])
		delete(d.records, name)
	}
	return err
}

// countRecord keeps the most that a record's file has been known to take. A shared directory has accounts for that.
func (d *Drive) countRecord(name proto.RecordName, diskBytes int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if grown := diskBytes - d.records[name]; grown > 0 && d.sharer == nil {
		d.recordBytes.Add(grown)
		d.records[name] = diskBytes
	}
}
