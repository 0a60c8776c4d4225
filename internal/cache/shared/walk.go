package shared

import (
	"context"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

var _ tier.Walker = (*directory)(nil)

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
