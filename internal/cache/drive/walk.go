package drive

import (
	"cmp"
	"context"
	"fmt"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// Walk implements tier.Browser, a shard at a time.
func (d *Drive) Walk(ctx context.Context, _ proto.Selection, progress func(), visit func([]tier.Stored) error) error {
	for shard := range format.Shards {
		var listing Listing
		progress()
		// A shard that has left with its file system lists as empty.
		err := cmp.Or(d.CheckClaim(), d.listShard(ctx, shard, &listing, progress), d.CheckClaim())
		if err == nil {
			err = visit(listing.Files)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Describe implements tier.Browser.
func (d *Drive) Describe(_ context.Context, part proto.Part) (*format.Header, error) {
	header, err := d.Header(part)
	if vfs.IsGone(err) {
		err = cmp.Or(d.checkMiss(), fmt.Errorf("%w: %w", proto.ErrNotFound, err))
	}
	return header, err
}

// Erase implements tier.Walker.
func (d *Drive) Erase(_ context.Context, file tier.Stored) error {
	if d.sharer == nil {
		return d.Remove(file.Part, format.DiskBytes(file.Bytes))
	}
	err := d.CheckClaim()
	if err == nil {
		err = d.system.Remove(d.Path(file.Part))
	}
	if vfs.IsGone(err) {
		return d.CheckClaim()
	}
	return err
}

// Settle implements tier.Walker.
func (d *Drive) Settle(progress func()) error {
	for shard := range format.Shards {
		progress()
		if err := d.system.Sync(d.shardPath(shard)); err != nil {
			return err
		}
	}
	return d.CheckClaim()
}
