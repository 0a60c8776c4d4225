package owner

import (
	"fmt"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/fair"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// slackDivisor sets the share of the arena that may lie free, beyond what a part
// needs, in the search for long extents.
const slackDivisor = 32

var errArenaTaken = fmt.Errorf("%w: everything in the arena is held or waits to be written", proto.ErrDropped)

// ram is what lies where in the arena.
type ram struct {
	owner *Owner
	ranking
	space *arena.Allocator
	// keptBytes is the space that eviction cannot free. detachedBytes of it only waits for a lease or stuck I/O to end.
	keptBytes, detachedBytes int64
	// savedBytes adds up the residents'.
	savedBytes int64
	forecast   forecast
	meter      meter
	// warned is when a damaged part was last logged.
	warned time.Time
}

// review follows any change to what keeps an entry in the arena.
func (m *ram) review(e *entry) {
	stays := m.keeps(e)
	for r := e.residents; r != nil; r = r.next {
		m.setKept(e, r, stays)
	}
	if e.is(favoured) && e.residents == nil {
		m.owner.favours.drop(e)
	}
	m.update(e, e.residents != nil, stays)
}

// setKept takes nil for the entry of a resident that is detached, which counts for no tenant.
func (m *ram) setKept(e *entry, r *resident, stays bool) {
	change := r.size()
	if stays == r.is(kept) {
		return
	} else if !stays {
		change = -change
	}
	if m.keptBytes += change; e != nil && m.owner.tenants.limited[inRAM] {
		m.owner.tenants.of(e).keptBytes += change
	}
	r.mark(kept, stays)
}

// hasRoom reports whether eviction can make room for a lease's part beside own, which may be nil.
// It is asked first, so that a part which cannot fit evicts nothing.
func (m *ram) hasRoom(l *lease, own *entry) bool {
	fits := func() bool { return m.leavesRoom(m.owner.config.RAMBytes-m.keptBytes, l, own) }
	if m.space.FreeBytes() < l.size() {
		m.owner.holds.curb(inRAM, m.owner.config.RAMBytes, l.party, !fits())
	}
	if !fits() {
		m.shed(l.party)
	}
	return fits()
}

// leavesRoom reports whether the bytes that are not kept can take a lease's part beside own, which may be nil.
func (m *ram) leavesRoom(bytes int64, l *lease, own *entry) bool {
	if own != nil && !m.keeps(own) {
		bytes -= own.ramBytes()
	}
	return bytes >= l.size()
}

// shed evicts the other ranks' parts of the chunks that silent clients have leases on. A lease keeps its whole chunk but
// is charged for one part, so one stopped rank could keep the whole arena. A part without a file gets longer.
func (m *ram) shed(asker *party) {
	o := m.owner
	for c := range o.clients.all.All {
		p := c.party
		if p == asker || p.granted.Parts == 0 || o.leases.waitUntil(p.heard.Add(precedence)) {
			continue
		}
		stalled := !o.leases.waitUntil(p.heard.Add(stalledAfter))
		for l := range c.leaseOrder.All {
			if l.resident == nil || l.resident.is(detached) {
				continue
			}
			e := l.entry
			for next := e.residents; next != nil; {
				r := next
				if next = r.next; r.pins == 0 && r.writes == nil && (e.hasFile(r.rank) || stalled && e.holds == 0) {
					m.remove(e, r)
				}
			}
		}
	}
}

// remove takes a part that has no writes out of its entry. Extents under a lease stay out of use until it ends.
func (m *ram) remove(e *entry, r *resident) {
	m.pin(e, r)
	m.discard(e, r)
	m.unpin(e, r)
}

// empty removes all parts of an entry that has no I/O under way, and settles it.
func (m *ram) empty(e *entry) {
	e.holds++ // It stays in the index until the last is gone.
	for r := e.residents; r != nil; r = e.residents {
		for r.writes != nil {
			r.writes.finish(errEvicted)
		}
		m.remove(e, r)
	}
	e.holds--
	m.owner.settle(e)
}

// allocate evicts until a lease's part fits, as hasRoom has said that it will. It returns
// nil if newcomer, which may be nil, is itself the entry to give up.
func (m *ram) allocate(l *lease, newcomer *entry) []arena.Extent {
	if !m.evictForQuota(l, newcomer) {
		return nil
	}
	need := arena.Need{Bytes: l.size(), LikelyBytes: m.forecast.bytes(l), Node: l.batch.Node}
	for size := need.Bytes; ; {
		if extents := m.space.AllocateLong(need); extents != nil {
			return extents
		}
		var victim *entry
		if free := m.space.FreeBytes(); free < size+m.owner.config.RAMBytes/slackDivisor {
			// The newcomer may lose only on its merits: not for tidiness, nor because a worse chunk is busy.
			victim = m.victim(func(e *entry) bool { return e != newcomer || free < size && m.asideCount == 0 })
		}
		if victim == nil {
			extents := m.space.Allocate(need)
			assert(extents != nil, "what is not kept can be evicted")
			return extents
		}
		if m.evict(victim); victim == newcomer {
			return nil
		}
	}
}

func (m *ram) evict(e *entry) {
	if e.residents != nil {
		m.owner.stats.RAMEvictions++
	}
	for r := e.residents; r != nil; r = r.next {
		for r.writes != nil {
			r.writes.finish(r.writes.writer.errTooSlow)
		}
	}
	for r := e.residents; r != nil; r = r.next {
		m.free(e, r)
		m.owner.identities.count(e, "", holdings{parts: -1, ramBytes: -r.size()})
	}
	e.residents, e.inRAM = nil, 0
	m.owner.settle(e)
}

func (m *ram) free(e *entry, r *resident) {
	assert(r.pins == 0, "an extent is reused only when nothing can still touch it")
	m.setKept(e, r, false)
	m.savedBytes -= r.savedBytes()
	m.space.Free(r.extents())
}

// attach makes a resident, which is pinned and yet to be filled, the lease's part.
func (m *ram) attach(l *lease, r *resident) *entry {
	o := m.owner
	e := o.obtain(&l.shelf, &l.Part.Key)
	if r.is(detached) {
		m.detachedBytes -= r.size()
		m.setKept(nil, r, false)
	}
	e.residents, r.next = r, e.residents
	r.mark(detached, false)
	o.identities.count(e, l.batch.Label, holdings{parts: 1, ramBytes: r.size()})
	m.enrol(e, &l.shelf, &l.Parent)
	if !e.hasFile(r.rank) {
		o.holds.noteGrowth(e, r.size())
		if len(o.disk.dirs) > 0 {
			// Now, because parts arrive in any order, and one that came before its parent would be an orphan.
			o.disk.enrol(e, &l.shelf, &l.Parent)
		}
	}
	m.review(e)
	return e
}

// publish makes a part that has arrived loadable, and frees the room that it did not need. The caller has to settle the entry.
func (m *ram) publish(e *entry, r *resident, form proto.Form) (waiters *fair.Queue[*lease]) {
	assert(form.Holds(r.plainBytes) && form.Bytes <= r.bytes, "a part fits the room that it was given")
	m.setKept(e, r, false)
	if proto.RoundUp(form.Bytes) < r.size() {
		m.owner.identities.count(e, "", holdings{ramBytes: proto.RoundUp(form.Bytes) - r.size()})
		r.setExtents(m.space.Trim(r.extents(), form.Bytes))
	}
	r.codec, r.tokens, r.bytes = form.Codec, form.Tokens, form.Bytes
	m.setKept(e, r, true)
	m.owner.expiries.limit(e, form.Expiry)
	// The padding goes into the part's file too, and must not show another chunk's bytes there.
	last := m.owner.arena.Slice(r.extents()[len(r.extents())-1])
	clear(last[int64(len(last))-(r.size()-r.bytes):])
	waiters, r.fill = &r.fill.waiters, nil
	e.inRAM |= 1 << r.rank
	m.savedBytes += r.savedBytes()
	return waiters
}

// discard takes a pinned resident that is not to be loaded out of its entry. Leases that wait for it are routed afresh.
func (m *ram) discard(e *entry, r *resident) {
	assert(r.pins > 0 && r.writes == nil, "a detached part is freed by its last pin, and is not written")
	link := &e.residents
	for *link != r {
		link = &(*link).next
	}
	*link, r.next = r.next, nil
	r.mark(detached, true)
	e.inRAM &^= 1 << r.rank
	m.owner.identities.count(e, "", holdings{parts: -1, ramBytes: -r.size()})
	m.detachedBytes += r.size()
	m.setKept(e, r, false)
	m.setKept(nil, r, true)
	m.owner.settle(e)
	if r.fill != nil {
		m.owner.leases.wake(&r.fill.waiters, (*lease).route)
	}
}

func (m *ram) pin(e *entry, r *resident) {
	r.pins++
	m.review(e)
}

// unpin settles the entry, which it does not look at if the resident is detached.
func (m *ram) unpin(e *entry, r *resident) {
	if r.pins--; !r.is(detached) {
		m.owner.settle(e)
	} else if r.pins == 0 {
		m.detachedBytes -= r.size()
		m.free(nil, r)
	}
}
