package owner

import (
	"context"
	"fmt"

	"github.com/telpher-io/telpher/internal/cache/fair"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/units"
)

// Stats returns the current figures.
func (o *Owner) Stats() proto.Stats {
	o.mu.Lock()
	defer o.mu.Unlock()
	s := o.stats
	s.RAMCapacityBytes, s.RAMBytes = o.config.RAMBytes, o.config.RAMBytes-o.ram.space.FreeBytes()
	s.RAMPlainBytes = s.RAMBytes + o.ram.savedBytes
	s.DiskCapacityBytes, s.Dirs = o.config.CapacityBytes, int64(len(o.disk.dirs))
	s.QueuedLoads, s.QueuedStores = int64(o.leases.hits.Len()), int64(o.leases.stores.Len()+o.leases.patientStores.Len())
	s.QueuedWrites, s.Clients = int64(o.backlog.pending), int64(o.clients.connected)
	for c := range o.clients.all.All {
		s.Holds += int64(len(c.holds))
	}
	for _, v := range o.tiers.levels {
		s.UnwrittenBytes += v.stats.UnwrittenBytes
		if f := &v.stats; v.local() {
			s.DiskHits, s.ReadBytes, s.WrittenBytes, s.DiskEvictions = f.Hits, f.ReadBytes, f.WrittenBytes, f.Evictions
			s.ReadPlainBytes, s.WrittenPlainBytes = f.ReadPlainBytes, f.WrittenPlainBytes
			s.CorruptParts, s.MissingParts = s.CorruptParts+f.CorruptParts, f.MissingParts
			s.FailedReads, s.FailedWrites, s.DroppedWrites = f.FailedReads, f.FailedWrites, f.DroppedWrites
		} else {
			*s.Backend(v.label) = v.tiers[0].figures()
		}
	}
	for _, t := range o.tiers.all {
		s.QueuedLoads += int64(t.loads.Len())
	}
	for _, d := range o.disk.dirs {
		s.DiskBytes += d.usedBytes + d.files.OverheadBytes()
		switch d.state {
		case down:
			s.DirsDown++
		case scanning:
			s.DirsIndexing++
		}
	}
	return s
}

func (t *openTier) figures() proto.TierStats {
	s := t.level.stats
	s.Enabled, s.Down = true, t.state == down
	if group, ok := t.Tier.(tier.Group); ok {
		known, down := group.Members()
		s.Members, s.MembersDown, s.MembersStale = int64(known), int64(down), group.Stale()
	}
	if capped, ok := t.Tier.(tier.Capped); ok {
		s.UsedBytes, s.CapacityBytes, s.Evictions = capped.Usage()
	}
	return s
}

// Ready says why clients cannot be served, if that is so. Tiers that are down only cost hits. But nothing can be
// loaded or stored once stalled clients and stuck I/O leave less of the arena than one of their parts takes.
func (o *Owner) Ready() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	var lost fair.Amount
	add := func(more fair.Amount) { lost.Parts, lost.Bytes = lost.Parts+more.Parts, lost.Bytes+more.Bytes }
	for c := range o.clients.all.All {
		if !c.party.guest && o.scheduler.Now().Sub(c.party.heard) >= stalledAfter {
			add(c.party.granted)
		}
	}
	for _, t := range o.tiers.all {
		add(t.stuck)
	}
	// Several leases may be on one part.
	if taken := min(lost.Bytes, o.ram.keptBytes); lost.Parts > 0 && o.config.RAMBytes-taken < lost.Bytes/int64(lost.Parts) {
		return fmt.Errorf("%w: clients that have stalled, or stuck I/O, keep %s of the arena's %s",
			proto.ErrUnavailable, units.Size(taken), units.Size(o.config.RAMBytes))
	}
	return context.Cause(o.life)
}
