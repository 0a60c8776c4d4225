package shared

import (
	"context"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// ListRecords implements tier.Recorder.
func (d *directory) ListRecords(ctx context.Context, of *proto.Stem) ([]tier.StoredRecord, error) {
	return d.drive.ListRecords(ctx, of)
}

// ReadRecord implements tier.Recorder.
func (d *directory) ReadRecord(ctx context.Context, name proto.RecordName) (proto.Record, error) {
	return d.drive.ReadRecord(ctx, name)
}

// WriteRecord only marks a record as used that another host has written already.
func (d *directory) WriteRecord(ctx context.Context, r *proto.Record, progress func()) error {
	if found, err := d.ReadRecord(ctx, r.Name()); err == nil && found.Equal(r) && d.drive.CheckClaim() == nil && d.FS.Touch(d.drive.RecordPath(r.Name())) == nil {
		return nil
	}
	bytes := format.DiskBytes(int64(len(format.EncodeRecord(r))))
	return d.within(ctx, bytes, progress, func() error { return d.drive.WriteRecord(ctx, r, progress) })
}

// pruneRecords removes those whose identity has no file, and the oldest beyond the limits. It returns the space of the rest.
// The records were listed first, and a record is written after a part, so one that is new finds its part.
func (d *directory) pruneRecords(listing drive.Listing) (keptBytes int64) {
	splits, kept := map[proto.Stem]int{}, 0
	for _, file := range listing.Files {
		splits[file.Part.Shelf.Namespace.Stem()] = 0
	}
	tier.NewestFirst(listing.Records)
	for _, r := range listing.Records {
		stem, bytes := r.Name.Digest.Stem(), format.DiskBytes(r.Bytes)
		if count, used := splits[stem]; used && count < proto.MaxSplits && kept < proto.MaxRecords && keptBytes+bytes <= d.CapacityBytes/tier.RecordsDivisor {
			splits[stem]++
			kept, keptBytes = kept+1, keptBytes+bytes
		} else if d.steps.Add(1); !d.removeRecord(r.Name) {
			keptBytes += bytes
		}
	}
	return keptBytes
}

func (d *directory) removeRecord(name proto.RecordName) (gone bool) {
	err := d.FS.Remove(d.drive.RecordPath(name))
	return err == nil || vfs.IsGone(err)
}
