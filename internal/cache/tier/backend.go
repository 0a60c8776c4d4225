package tier

import (
	"context"
	"log/slog"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/seal"
)

// ServingDivisor sets the share of the arena that the sessions of Env.Connect may pin between them.
const ServingDivisor = 8

// A Backend carries a Plugin through the public API. It has no methods, since users would see them.
type Backend struct{ plugin Plugin }

// NewBackend wraps a plug-in. It may be opened any number of times.
func NewBackend(p Plugin) Backend { return Backend{p} }

// PluginOf is the inverse of NewBackend. The zero Backend gives a Plugin without Open.
func PluginOf(b Backend) Plugin { return b.plugin }

// A Plugin is a tier that has not been opened. An owner takes one of each kind at most.
type Plugin struct {
	// Kind is proto.Peer, proto.Shared or proto.S3. Loads try the kinds in that order.
	Kind proto.Tier
	// ReadOnly says that Write returns ErrReadOnly, so the owner never calls it.
	ReadOnly bool
	// Open fails, and the cache's opening with it, only for a mistake in the options: a service
	// that is down is to give errors later, until it is back. ctx bounds only the opening.
	Open func(ctx context.Context, env Env) (Tier, error)
}

// An Env is what an owner lends to a tier, from Open until Close returns.
type Env struct {
	// Arena holds every Memory. Segment i is Arena.Slice(Arena.Segment(i)).
	Arena *arena.Arena
	Log   *slog.Logger
	// Keys are for a tier that keeps parts at rest.
	Keys *seal.Keys
	// TTL is for such a tier too, which may have parts from before it was set.
	TTL TTL
	// Scheduler is for a tier that a simulation is to run.
	Scheduler sched.Scheduler
	// Connect starts a session for serving other hosts, which the tier has to close.
	//
	// It sees only the owner's arena and Local tiers, so no question travels on, and it cannot store.
	// Its lookups hold nothing: only a lease keeps a part.
	// All such sessions together hold leases on 1/ServingDivisor of the arena, or on one part if
	// that is more; further requests wait their turn. Parts that have to be read take half of that at most,
	// and are refused if only a peer or a hold's end could make room. Their lookups and loads stay out of
	// the figures for hits, but a lookup without Peek counts as a use against eviction.
	Connect func() proto.Session
	// Resuming says that the options have served already, so that a refusal is an outage and no mistake in them.
	Resuming bool
	// Host is the rest of what the owner does for other hosts.
	Host Host
}

// A TTL gives each tenant's time to live, or 0. nil gives none.
type TTL func(proto.Tenant) time.Duration

// Applies reports whether a part has to expire.
func (t TTL) Applies(part proto.Part) bool { return t != nil && t(part.Shelf.Tenant) > 0 }

// Limit returns a part's expiry, which is 0 for none, given the one that it was written with and when that was.
func (t TTL) Limit(part proto.Part, expiry int64, written time.Time) int64 {
	if !t.Applies(part) {
		return expiry
	}
	latest := written.Add(t(part.Shelf.Tenant)).Unix() + 1
	if expiry == 0 {
		return latest
	}
	return min(expiry, latest)
}
