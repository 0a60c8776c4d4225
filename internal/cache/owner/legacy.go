package owner

import (
	"context"
	"errors"
	"math/bits"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

const (
	// An owner that is being replaced gives the granted leases this long to end, and its writes after that.
	drainTime, flushTime = 200 * time.Millisecond, 100 * time.Millisecond
	drainPoll            = time.Millisecond
	// reconnectTime is left to the clients before the arena is warmed, which holds up whatever maps memory.
	reconnectTime = 100 * time.Millisecond
	// copiers is how many extents are copied at once.
	copiers = 8
	// heirloomAges is how many ages the inherited chunks are spread over. Each costs the policy as much as a request does.
	heirloomAges = 4096
)

// A Legacy is what an owner leaves to its successor. All but the arena may pass between releases, by the names of its fields.
type Legacy struct {
	// Arena is the holder's to release.
	Arena *arena.Arena
	Estate
	// extents has those of all chunks in their order in the arena, once it has been checked.
	extents []arena.Extent
}

// An Estate describes what lies in an arena.
type Estate struct {
	// Busy lists the segments that a client or stuck I/O may still touch. The successor only reads from them.
	Busy []int
	// Chunks has the least valuable first.
	Chunks  Heirlooms
	Labels  map[proto.Stem]string
	Records []proto.Record
	Pins    []format.Pin
	// Ties keep the successor from taking what lies below a mount point for a directory whose drive is away.
	Ties map[string]drive.Tie
	// Tombstones are those that hold for the chunks already.
	Tombstones []proto.Tombstone
}

// An Heirloom is a chunk in the arena.
type Heirloom struct {
	Shelf proto.Shelf
	Key   proto.Key
	Parts []HeirloomPart
}

// An HeirloomPart is one of its ranks.
type HeirloomPart struct {
	Rank       uint8
	Form       proto.Form
	PlainBytes int64
	Extents    []arena.Extent
	// Unwritten has a bit for each proto.Tier that is still to get it.
	Unwritten uint8
}

func (h *Heirloom) bytes() (total int64) {
	for _, part := range h.Parts {
		total += proto.RoundUp(part.Form.Bytes)
	}
	return total
}

// Freeze grants no more leases, and waits a moment for the granted ones to end. Nothing undoes it.
func (o *Owner) Freeze(ctx context.Context) {
	o.mu.Lock()
	defer o.unlock()
	o.frozen = true
	ctx, cancel := o.scheduler.WithTimeout(ctx, drainTime)
	defer cancel()
	leased := func() bool {
		return slices.ContainsFunc(slices.Collect(o.clients.all.All), func(c *Client) bool { return c.party.granted.Parts > 0 && !c.abandoned })
	}
	for leased() && ctx.Err() == nil {
		o.outside(func() { _ = sched.Sleep(ctx, o.scheduler, drainPoll) }) // ctx tells.
	}
}

// Bequeath is Close for an owner that is frozen, and whose clients have been disconnected. The writes that it gives up are the successor's.
// Other hosts go on knowing of this one until Withdraw, so that an erasure meanwhile lists it as not reached.
func (o *Owner) Bequeath(ctx context.Context) *Legacy {
	for _, t := range o.tiers.all {
		if member, listed := t.Tier.(tier.Member); listed {
			o.withdrawals = append(o.withdrawals, member.Stay())
		}
	}
	o.arena.Retain()
	ctx, cancel := o.scheduler.WithTimeout(ctx, flushTime)
	defer cancel()
	if err := o.Close(ctx); err != nil {
		o.config.Log.Debug("closing for a successor", "error", err)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	legacy := &Legacy{Arena: o.arena, Estate: Estate{Labels: map[proto.Stem]string{}, Pins: o.pins.list(), Ties: o.config.ties.All(), Tombstones: o.tombstones.obeyed()}}
	for _, id := range o.identities.sorted() {
		legacy.Labels[id.namespace.Stem()] = id.name()
		for _, r := range id.records {
			legacy.Records = append(legacy.Records, *r.Record)
		}
	}
	// Whatever is allocated and is no idle part may be in use, whoever has it.
	inUse := o.ram.space.UsedBytes()
	var parts stock[HeirloomPart]
	legacy.Chunks = make(Heirlooms, 0, o.ram.policy.Len())
	add := func(e *entry) {
		e.handles[inRAM], e.flags = policy.None, e.flags&^(aside<<inRAM)
		if h := o.heirloom(e, inUse, &parts); len(h.Parts) > 0 {
			legacy.Chunks = append(legacy.Chunks, h)
		}
	}
	for ref := range o.ram.policy.Drain {
		if e := o.index.at(ref); !e.is(pinned | favoured) {
			add(e)
		}
	}
	for e := range o.index.all {
		if o.ram.knows(e) {
			add(e)
		}
	}
	for segment, bytes := range inUse {
		if bytes > 0 {
			legacy.Busy = append(legacy.Busy, segment)
		}
	}
	return legacy
}

// Withdraw follows Bequeath, once a successor has taken this owner's place among the hosts, or none will. It needs no mutex.
func (o *Owner) Withdraw() {
	var tasks sched.Group
	for _, withdraw := range o.withdrawals {
		tasks.Go(o.scheduler, withdraw)
	}
	ctx, cancel := o.scheduler.WithTimeout(context.Background(), o.config.Stall)
	defer cancel()
	_ = tasks.Wait(ctx, o.scheduler) // Failing that, the others find it dead.
}

// heirloom describes an entry, and takes its idle parts off each segment's bytes in use.
func (o *Owner) heirloom(e *entry, inUse []int64, parts *stock[HeirloomPart]) Heirloom {
	h := Heirloom{Shelf: e.shelf.Value(), Key: e.key, Parts: parts.take(bits.OnesCount64(e.inRAM))[:0]}
	for r := e.residents; r != nil; r = r.next {
		for _, extent := range r.extents() {
			if segment, _ := o.arena.Locate(extent); r.pins == 0 {
				inUse[segment] -= extent.Size
			}
		}
		if !r.loadable() {
			continue
		}
		part := HeirloomPart{Rank: r.rank, Form: o.formOf(e, r), PlainBytes: r.plainBytes, Extents: r.extents()}
		if !e.hasFile(r.rank) {
			part.Unwritten = 1 << proto.Disk
		}
		for _, w := range o.tiers.writers {
			if r.owed&w.bit != 0 || r.writeBy(w) != nil {
				part.Unwritten |= 1 << w.label
			}
		}
		h.Parts = append(h.Parts, part)
	}
	return h
}

// check refuses a legacy that would break the books.
func (l *Legacy) check() error {
	extents, names, sound := make([]arena.Extent, 0, len(l.Chunks)), make([]uint64, 0, len(l.Chunks)), true
	var hasher index
	var s shelf
	for i := range l.Chunks {
		h := &l.Chunks[i]
		if i == 0 || h.Shelf != s.Shelf {
			s.Shelf, s.hash = h.Shelf, hasher.hashShelf(h.Shelf)
		}
		for _, part := range h.Parts {
			left := proto.RoundUp(part.Form.Bytes)
			for _, extent := range part.Extents {
				extents, left = append(extents, extent), left-extent.Size
			}
			sound = sound && left == 0 && part.Form.Holds(part.PlainBytes) && h.Shelf.Valid() && part.Rank < h.Shelf.Ranks
			names = append(names, hasher.hash(&s, &h.Key)+uint64(part.Rank))
		}
	}
	slices.Sort(names)
	l.extents, sound = extents, sound && len(names) == len(slices.Compact(names))
	for _, r := range l.Records {
		sound = sound && r.Check() == nil
	}
	if !sound || !arena.NewAllocator(l.Arena.Geometry).Occupy(extents) {
		return errors.New("the running server's account of its RAM does not add up")
	}
	return nil
}

// Inherit takes in as many of the predecessor's chunks as fit, the most valuable first, and starts serving. From then on that
// legacy is no longer true. Until then, nothing has been written to the arena. It returns how many chunks it has taken.
func (o *Owner) Inherit() (kept int) {
	o.mu.Lock()
	defer o.unlock()
	legacy := o.config.Predecessor
	chunks := o.rehouse(legacy, o.survivors(legacy))
	var s shelf
	var label string
	for i := range chunks {
		if i == 0 || s.Shelf != chunks[i].Shelf {
			s, label = o.index.shelf(chunks[i].Shelf), legacy.Labels[chunks[i].Shelf.Namespace.Stem()]
		}
		o.adoptHeirloom(&chunks[i], &s, label, i%(len(chunks)/heirloomAges+1) > 0)
		if i%sweepBatch == sweepBatch-1 {
			o.outside(func() {})
		}
	}
	for _, r := range legacy.Records {
		o.identities.learn(r)
	}
	o.pins.restore(legacy.Pins)
	o.config.Predecessor, o.frozen = nil, false
	o.warm(reconnectTime)
	return len(chunks)
}

// survivors overwrites the legacy's list.
func (o *Owner) survivors(legacy *Legacy) []Heirloom {
	left, taken, first := o.config.RAMBytes, map[proto.Tenant]int64{}, len(legacy.Chunks)
	missed := beyond(legacy.Tombstones, o.tombstones.known)
	erased := searchForModelsOf(missed).inEstate(&legacy.Estate).plots(missed)
	for _, h := range slices.Backward(legacy.Chunks) {
		tag, bytes := h.Shelf.Tenant, h.bytes()
		quota, _ := o.tenants.quota(tag)
		if bytes > left || quota.RAMBytes > 0 && taken[tag]+bytes > quota.RAMBytes || len(erased) > 0 && erased.covers(h.Shelf) {
			continue
		} else if quota.RAMBytes > 0 {
			taken[tag] += bytes
		}
		first, left = first-1, left-bytes
		legacy.Chunks[first] = h
	}
	return legacy.Chunks[first:]
}

// rehouse leaves the extents that are in shared segments where they are, and copies the others.
func (o *Owner) rehouse(legacy *Legacy, chunks []Heirloom) []Heirloom {
	stays := func(e arena.Extent) bool {
		segment, _ := legacy.Arena.Locate(e)
		return o.config.sharedSegments[segment]
	}
	moves := func(e arena.Extent) bool { return !stays(e) }
	staying := legacy.extents
	if len(chunks) < len(legacy.Chunks) {
		staying = staying[:0]
		for i := range chunks {
			for _, part := range chunks[i].Parts {
				staying = append(staying, part.Extents...)
			}
		}
	}
	assert(o.ram.space.Occupy(slices.DeleteFunc(staying, moves)), "a legacy has been checked")
	var copies [][2][]byte
	for _, h := range chunks {
		for i, part := range h.Parts {
			if !slices.ContainsFunc(part.Extents, moves) {
				continue
			}
			var extents []arena.Extent
			for _, from := range part.Extents {
				if stays(from) {
					extents = append(extents, from)
					continue
				}
				data := legacy.Arena.Slice(from)
				for _, to := range o.ram.space.Allocate(arena.Need{Bytes: from.Size}) {
					extents, copies, data = append(extents, to), append(copies, [2][]byte{o.arena.Slice(to), data}), data[to.Size:]
				}
			}
			h.Parts[i].Extents = extents
		}
	}
	o.outside(func() {
		_ = sched.Each(o.scheduler, len(copies), copiers, func(i int) error { copy(copies[i][0], copies[i][1]); return nil }) // None fails.
	})
	return chunks
}

// adoptHeirloom takes along as a policy.Chunk has it.
func (o *Owner) adoptHeirloom(h *Heirloom, s *shelf, label string, along bool) {
	e, unwritten := o.obtain(s, &h.Key), false
	for _, part := range h.Parts {
		r := &resident{next: e.residents, bytes: part.Form.Bytes, plainBytes: part.PlainBytes, tokens: part.Form.Tokens, rank: part.Rank, codec: part.Form.Codec}
		r.setExtents(part.Extents)
		e.residents, e.inRAM, o.ram.savedBytes = r, e.inRAM|1<<r.rank, o.ram.savedBytes+r.savedBytes()
		o.identities.count(e, label, holdings{parts: 1, ramBytes: r.size()})
		o.expiries.limit(e, shortest(part.Form.Expiry, o.expiries.after(o.tenants.of(e).TTL)))
		for _, w := range o.tiers.writers {
			if lacks := part.Unwritten>>w.label&1 != 0; lacks {
				if unwritten = true; !w.local() {
					r.owed |= w.bit
				}
			}
		}
	}
	// The policy hears of its parent at its first lookup, as after a scan.
	if o.ram.enrolAlong(e, s, new(proto.Key), along); unwritten {
		o.rewrite(e, s, origin{client: o.clients.own, label: label})
	}
	o.settle(e)
}
