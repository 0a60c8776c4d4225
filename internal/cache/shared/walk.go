package shared

import (
	"cmp"
	"context"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

var _ interface {
	tier.Walker
	tier.Graveyard
	tier.Member
	tier.Sharer
} = (*directory)(nil)

// Walk implements tier.Browser.
func (d *directory) Walk(ctx context.Context, of proto.Selection, progress func(), visit func([]tier.Stored) error) error {
	return d.drive.Walk(ctx, of, progress, visit)
}

// Describe implements tier.Browser.
func (d *directory) Describe(ctx context.Context, part proto.Part) (*format.Header, error) {
	return d.drive.Describe(ctx, part)
}

// Erase implements tier.Walker.
func (d *directory) Erase(ctx context.Context, file tier.Stored) error {
	return d.drive.Erase(ctx, file)
}

// Settle implements tier.Walker. A census finds the space that has been freed.
func (d *directory) Settle(progress func()) error {
	d.mu.Lock()
	d.startCensus()
	d.mu.Unlock()
	return d.drive.Settle(progress)
}

// Tombstones implements tier.Graveyard.
func (d *directory) Tombstones(ctx context.Context) ([]proto.Tombstone, error) {
	return d.drive.Tombstones(ctx)
}

// Bury implements tier.Graveyard.
func (d *directory) Bury(ctx context.Context, added, removed []proto.Tombstone, progress func()) error {
	return d.drive.Bury(ctx, added, removed, progress)
}

// Stay implements tier.Member. The drive has closed by the time of the withdrawal, which only writes to the account that is there.
func (d *directory) Stay() (withdraw func()) {
	d.staying.Store(true)
	return func() {
		// Failing that, it is removed as a dead owner's.
		_ = d.inTurn(context.Background(), func() {}, func() error {
			if b := d.closeBooks(); b != nil {
				return d.publish(b, 0, 0)
			}
			return nil
		})
	}
}

// Number implements tier.Sharer.
func (d *directory) Number() uint32 { return d.id() }

// Others implements tier.Sharer. It looks twice: between one listing and its reads, a successor may join and its predecessor close.
func (d *directory) Others(ctx context.Context, progress func()) (open []uint32, err error) {
	look := func() error {
		b, err := d.exchange(0)
		if err != nil {
			return err
		}
		for id, m := range b.others {
			if !m.closed && !slices.Contains(open, id) {
				open = append(open, id)
			}
		}
		return nil
	}
	err = d.inTurn(ctx, progress, func() error { return cmp.Or(look(), look()) })
	return open, err
}
