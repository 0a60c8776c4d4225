// Package seam lets Telpher's own tests and benchmarks reach inside kvcache.Open
// through its context, so that the public options need not carry them.
package seam

import (
	"context"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/drive"
)

// Hooks are all optional.
type Hooks struct {
	// System replaces an embedded owner's file system.
	System drive.System
	// Stall replaces the time after which an embedded owner gives I/O up as stuck.
	Stall time.Duration
	// Arena is told of each arena that the cache maps.
	Arena func(*arena.Arena)
}

type key struct{}

// With returns a context that carries hooks.
func With(ctx context.Context, hooks Hooks) context.Context {
	return context.WithValue(ctx, key{}, hooks)
}

// From returns the hooks of a context.
func From(ctx context.Context) Hooks {
	hooks, _ := ctx.Value(key{}).(Hooks)
	return hooks
}
