package owner

import (
	"cmp"
	"context"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// browseBatch bounds the entries that one Browse looks at.
const browseBatch = 1 << 16

// A host is an owner as its peers see it.
type host struct{ *Owner }

// Erase implements tier.Host. The work goes on if the peer is lost, since its tombstone is known from the start and would not be obeyed.
func (h host) Erase(ctx context.Context, what proto.Erasure, report func(tier.Erased)) {
	what.Reach, what.Directory, what.Expired = proto.OwnTiers, 0, false
	reported := false
	erased, err := h.forget(h.life, what, func(erased proto.Erased) {
		reported = true
		report(tier.Erased{Erased: erased, Sharers: h.numbers()})
		_ = h.scheduler.Await(ctx, h.life.Done()) // Either ends the bar.
	})
	if !reported {
		erased.Leavef("%v", err)
		report(tier.Erased{Erased: erased})
	}
}

// numbers returns this host's in each Sharer.
func (h host) numbers() (all []uint32) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, t := range h.tiers.all {
		if sharer, shared := t.Tier.(tier.Sharer); shared {
			all = append(all, sharer.Number())
		}
	}
	return all
}

// Tombstones implements tier.Host.
func (h host) Tombstones() []proto.Tombstone {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(h.tombstones.known), func(t proto.Tombstone) bool { return !t.ForPeers })
}

// Browse implements tier.Host.
func (h host) Browse(of proto.Selection, from uint32, most int) (parts []tier.Stored, next uint32) {
	h.mu.Lock()
	defer h.mu.Unlock()
	of = h.resolveKnown(of)
	for next = max(from, 1); next <= h.index.refs; next++ {
		e := h.index.at(next)
		if next-from > browseBatch || len(parts)+proto.MaxRanks > most {
			return parts, next
		} else if !e.is(whole) || !of.Covers(e.shelf.Value()) {
			continue
		}
		for rank := range e.shelf.Value().Ranks {
			parts = append(parts, tier.Stored{Part: e.part(rank), Modified: int64(count(e.inRAM != 0))})
		}
	}
	return parts, 0
}

// Describe implements tier.Host.
func (h host) Describe(ctx context.Context, part proto.Part) (header *format.Header, err error) {
	h.mu.Lock()
	defer h.unlock()
	e := h.index.find(new(h.index.shelf(part.Shelf)), &part.Key)
	if r := e.resident(part.Rank); r != nil {
		return &format.Header{PlainBytes: r.plainBytes, Label: h.identities.byStem[part.Shelf.Namespace.Stem()].name()}, nil
	} else if !e.hasFile(part.Rank) {
		return nil, proto.ErrNotFound
	}
	t := h.disk.dirs[e.dir].openTier
	var found *format.Header
	err = h.attempt(ctx, t, func(op *operation) error {
		var read *format.Header
		err := op.call(func() (err error) { read, err = t.describe(op, part); return err })
		found = read
		return err
	})
	if found == nil {
		return nil, cmp.Or(err, proto.ErrNotFound)
	}
	return found, nil
}
