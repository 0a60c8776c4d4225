package kvcache

import (
	"context"
	"encoding/hex"
	"fmt"
	"strings"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// maxSteering bounds a cache's erasures, pins and prefetches under way, so that they leave its lookups room in a server.
const maxSteering = 256

// These are reports, whose fields are the keys of the commands' --json in Go's spelling. To read about one:
//
//	go doc github.com/telpher-io/telpher/internal/cache/proto.Status
type (
	// A Status is what `telpher status` shows.
	Status = proto.Status
	// A TierStatus is a row of its first table.
	TierStatus = proto.TierStatus
	// A ModelStatus is a row of its second.
	ModelStatus = proto.ModelStatus
	// A TenantStatus is a row of its third.
	TenantStatus = proto.TenantStatus
	// A Usage is what the rows of models and tenants have in common.
	Usage = proto.Usage
	// An Erased is what `telpher forget` shows.
	Erased = proto.Erased
	// A Tally is what `telpher pin` and `telpher prefetch` show.
	Tally = proto.Tally
)

// A Selection names chunks by whose they are. Its zero value names all.
type Selection struct {
	// Model and Identities, if either is set, name the identities: those whose Label or Model is that, and those with these digests. A digest's first 16 digits will do.
	Model      string
	Identities []string
	// Tenant, unless nil, is the only one. The zero Tenant names the chunks without any.
	Tenant *Tenant
	// Keys, if there are any, are the only ones. They are not for an erasure.
	Keys []Key
}

func (s *Selection) target() (t proto.Target, err error) {
	t.Query.Keys, t.Selection = s.Keys, proto.Selection{Model: s.Model, Tenant: s.Tenant}
	for _, digest := range s.Identities {
		b, err := hex.DecodeString(digest)
		if err != nil || len(b) < len(proto.Stem{}) || len(b) > len(proto.Namespace{}) {
			return t, proto.Invalidf("identity %q: want a digest, or its first 16 digits", digest)
		}
		t.Selection.Stems = append(t.Selection.Stems, proto.Stem(b))
	}
	return t, nil
}

// An Erasure says what to forget.
type Erasure struct {
	Selection
	// All has to be set to forget everything.
	All bool
	// Expired removes only what has expired, from the shared directory and the bucket. The cache does that by itself too, but seldom.
	Expired bool
	// ThisHost leaves the peers' RAM and directories, and those of other hosts that share a directory or a bucket, to their own erasures.
	ThisHost bool
}

// steer makes a call that may take long, and ends it if the session does.
func steer[T any](ctx context.Context, c *Cache, call func(context.Context, *link) (T, error)) (answer T, err error) {
	if c.zero() {
		return answer, errNoCache
	}
	defer c.steering.Add(-1)
	if c.steering.Add(1) > maxSteering {
		return answer, fmt.Errorf("%w: %d erasures, pins and prefetches are under way", ErrLimit, maxSteering)
	}
	l, err := c.acquire()
	if err != nil {
		return answer, err
	}
	defer l.users.Done()
	ctx, cancel := l.bound(ctx)
	defer cancel()
	l.awaitAnnounced(ctx)
	return call(ctx, l)
}

// Status describes the tiers, the models and the tenants, or returns [ErrUnavailable] while the server is down.
func (c *Cache) Status(ctx context.Context) (Status, error) {
	return steer(ctx, c, func(ctx context.Context, l *link) (Status, error) { return l.Status(ctx) })
}

// Forget erases chunks from RAM, the directories, the shared directory, the bucket and the peers, held and pinned or not.
// Stores that were submitted before it returns come to nothing. After a nil error none of them hits, even after a crash.
//
// If a place could not be reached, the report lists it, the error wraps [ErrUnavailable], and the call has to be repeated.
func (c *Cache) Forget(ctx context.Context, what Erasure) (Erased, error) {
	target, err := what.target()
	if err != nil {
		return Erased{}, err
	} else if len(what.Keys) > 0 {
		return Erased{}, proto.Invalidf("an erasure goes by tenant and model, and not by key")
	}
	erasure := proto.Erasure{Selection: target.Selection, Everything: what.All, Expired: what.Expired}
	if what.ThisHost {
		erasure.Reach = proto.OwnTiers
	}
	erased, err := steer(ctx, c, func(ctx context.Context, l *link) (Erased, error) { return l.Forget(ctx, erasure) })
	if err == nil && len(erased.Unreached) > 0 {
		err = fmt.Errorf("%w in part, so the chunks may still be served from:\n  %s", ErrUnavailable, strings.Join(erased.Unreached, "\n  "))
	}
	return erased, err
}

// Pin is [Namespace.Pin] for what this host has of a selection now.
func (c *Cache) Pin(ctx context.Context, of Selection, duration time.Duration) (Tally, error) {
	target, err := of.target()
	if err != nil {
		return Tally{}, err
	}
	return steer(ctx, c, func(ctx context.Context, l *link) (Tally, error) {
		return l.Pin(ctx, proto.Pinning{Target: target, For: duration})
	})
}

// Prefetch warms RAM with a selection: from the directories, then peers, the shared directory and the bucket, the newest chunks of each first.
// It stops at seven eighths of RAM, and for each tenant at its quota.
func (c *Cache) Prefetch(ctx context.Context, of Selection) (Tally, error) {
	target, err := of.target()
	if err != nil {
		return Tally{}, err
	}
	return steer(ctx, c, func(ctx context.Context, l *link) (Tally, error) { return l.Prefetch(ctx, target) })
}

// A Prefix names the chunks of a request.
type Prefix struct {
	Keys   []Key
	Tenant Tenant
	// Groups and Each are as in [LookupOptions].
	Groups []int
	Each   bool
}

// Pin keeps chunks on this host for a time, or with 0 ends their pins: in the directories, where pins outlast a restart, or without any in RAM.
// A chunk that is not here yet is pinned when it arrives. A pin does not stop a time to live or an erasure, nor shorten an earlier pin.
//
// Pins take a quarter of that place at most, and a tenant's half of its quota. Beyond that it returns [ErrLimit], and pins nothing.
// The same goes beyond 65,536 pinned chunks, or 16,384 of one tenant.
func (n *Namespace) Pin(ctx context.Context, prefix Prefix, duration time.Duration) (Tally, error) {
	return n.steer(ctx, prefix, func(ctx context.Context, l *link, t proto.Target) (Tally, error) {
		return l.Pin(ctx, proto.Pinning{Target: t, For: duration})
	})
}

// Prefetch brings a prefix into RAM from any tier, up to half of RAM and the tenant's quota, and returns when it is there. It needs no worker.
func (n *Namespace) Prefetch(ctx context.Context, prefix Prefix) (Tally, error) {
	return n.steer(ctx, prefix, func(ctx context.Context, l *link, t proto.Target) (Tally, error) { return l.Prefetch(ctx, t) })
}

func (n *Namespace) steer(ctx context.Context, prefix Prefix, call func(context.Context, *link, proto.Target) (Tally, error)) (Tally, error) {
	if n.zero() {
		return Tally{}, errNoNamespace
	} else if err := n.checkGroups(prefix.Groups); err != nil {
		return Tally{}, err
	}
	s := n.searchFor(proto.Query{Keys: prefix.Keys, Each: prefix.Each}, prefix.Tenant, prefix.Groups)
	return steer(ctx, n.cache, func(ctx context.Context, l *link) (Tally, error) {
		var sources []source
		if n.identity.described() {
			k, err := n.learn(ctx, l)
			if err != nil {
				return Tally{}, err
			}
			sources = n.sources(k, s.host)
		}
		q, _ := s.among(sources)
		return call(ctx, l, proto.Target{Query: q})
	})
}
