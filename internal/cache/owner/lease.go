package owner

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/internal/cache/fair"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A lease is a client's request for one part and, once granted, its right to that part's extents.
type lease struct {
	proto.Request
	owner  *Owner
	client *Client
	party  *party
	batch  *batch
	shelf  shelf
	// place is where it waits, and order its place among its client's.
	place, order fair.Place[*lease]
	// bytes is what its part takes, as far as that is known. It stays the same while it is charged.
	bytes int64
	// charged is the amount of its party that counts it, if any.
	charged *fair.Amount
	// account is its tenant's while it is charged, if there are quotas of RAM.
	account *account
	// tried are the tiers that have failed a load, which ends with failure if no other has its part.
	tried   []*openTier
	failure error
	// It has waited for other clients' stores since a moment, and looks again when due. passed is the last that took too long.
	since, due moment
	passed     *Client

	// These are set by the grant. entry is stale once resident is detached.
	entry    *entry
	resident *resident
	granted  time.Time
	moving   bool
	// reserved has a bit for each writer in whose budget a store has a place.
	reserved uint8
	// voided is set for a store that is never to appear.
	voided bool
}

// A batch is what the leases of one Begin share.
type batch struct {
	proto.Batch
	deliver func(proto.Grant)
	began   time.Time
}

func (l *lease) size() int64 { return proto.RoundUp(l.bytes) }

func (l *lease) find() *entry { return l.owner.index.find(&l.shelf, &l.Part.Key) }

func (l *lease) origin() origin {
	return origin{client: l.client, stored: l.batch.Store, job: l.batch.Job, parent: l.Parent, label: l.batch.Label}
}

// Begin implements proto.Session.
func (c *Client) Begin(b proto.Batch, deliver func(proto.Grant)) error {
	o := c.owner
	began := o.scheduler.Now()
	o.mu.Lock()
	defer o.unlock()
	if err := c.usable(); err != nil {
		return err
	}
	if c.party.guest && b.Store {
		return proto.Invalidf("a store on behalf of another host")
	} else if err := proto.CheckTTL(b.TTL); err != nil {
		return err
	}
	c.begin(b, began, deliver)
	return nil
}

func (c *Client) begin(b proto.Batch, began time.Time, deliver func(proto.Grant)) {
	o, requests := c.owner, b.Requests
	b.Requests = nil
	shared := &batch{b, deliver, began}
	var s shelf
	for _, request := range requests {
		if err := c.checkRequest(&request); err != nil {
			deliver(proto.Grant{Lease: request.Lease, Err: err})
			continue
		}
		if s.Shelf != request.Part.Shelf {
			s = o.index.shelf(request.Part.Shelf)
		}
		l := &lease{Request: request, owner: o, client: c, party: c.party, batch: shared, shelf: s, bytes: request.Bytes}
		c.leases[l.Lease] = l
		c.leaseOrder.Push(l, &l.order)
		l.route()
	}
}

func (c *Client) checkRequest(r *proto.Request) error {
	switch {
	case !r.Part.Shelf.Valid() || r.Part.Rank >= r.Part.Shelf.Ranks:
		return proto.Invalidf("rank %d of %d", r.Part.Rank, r.Part.Shelf.Ranks)
	case c.leases[r.Lease] != nil:
		return proto.Invalidf("lease %d exists already", r.Lease)
	case len(c.leases) >= proto.MaxLeases:
		return fmt.Errorf("%w: this client has %d parts under way", proto.ErrLimit, len(c.leases))
	}
	return format.CheckFits(c.Caps(), r.Part.Shelf, r.Bytes)
}

// route answers a lease if that takes no room in the arena, and otherwise puts
// it in the line for what it needs. A lease that is in that line keeps its place.
func (l *lease) route() {
	o, e := l.owner, l.find()
	switch r := e.resident(l.Part.Rank); {
	case l.client.abandoned:
		l.withdraw()
	case o.erasures.refuses(l):
		l.turnAway(errErasing)
	case o.expiries.overdue(e):
		l.turnAway(errExpiring)
	case r != nil && r.plainBytes != l.Bytes:
		l.refuse(proto.Invalidf("the cache has %d bytes for this part, not %d", r.plainBytes, l.Bytes))
	case r != nil && r.is(damaged) && l.batch.Store:
		l.drop(errStillDamaged)
	case r != nil && r.is(damaged):
		l.refuse(errUndecodable)
	case l.batch.Store && r != nil && r.fill == nil:
		o.rewrite(e, &l.shelf, l.origin())
		l.answer(proto.Grant{Tier: proto.RAM})
	case l.batch.Store && e.hasFile(l.Part.Rank):
		l.answer(proto.Grant{Tier: proto.Disk})
	case r != nil && r.fill == nil:
		l.hit(e, r, proto.Grant{Tier: proto.RAM})
	case r != nil:
		l.awaitFill(e, r)
	case l.batch.Store && l.batch.Wait:
		l.join(&o.leases.patientStores)
	case l.batch.Store:
		l.join(&o.leases.stores)
	default:
		if t := l.nextTier(e); t != nil {
			l.join(&t.loads)
		} else {
			l.refuse(cmp.Or(l.failure, proto.ErrNotFound))
		}
	}
}

// turnAway answers a lease whose chunk is on its way out.
func (l *lease) turnAway(cause error) {
	if l.batch.Store {
		l.refuse(fmt.Errorf("%w: %w", proto.ErrDropped, cause))
	} else {
		l.refuse(fmt.Errorf("%w: %w", proto.ErrNotFound, cause))
	}
}

func (l *lease) join(in *line) { in.Join(l.party, l, &l.place) }

// hit grants a load whose part is in the arena, unless its party has to return others first.
func (l *lease) hit(e *entry, r *resident, from proto.Grant) {
	s, admitted := &l.owner.leases, l.charged != nil
	l.charge(nil)
	l.bytes = r.bytes
	if first := s.hits.Head(l.party); !l.owner.frozen && (admitted || (first == nil || first == l) && s.mayPin(l, false)) {
		l.owner.ram.pin(e, r)
		l.grant(e, r, from)
	} else {
		l.join(&s.hits)
	}
}

// awaitFill has a lease wait for a part that is on its way. Another client's store gets only a moment:
// that client may have stopped. Its store then goes on aside, and the first copy to arrive counts.
func (l *lease) awaitFill(e *entry, r *resident) {
	if l.party.guest && r.fill.source != nil && r.fill.source.dir == nil {
		l.refuse(proto.ErrNotFound) // Two hosts could be waiting for each other.
		return
	}
	r.fill.waiters.Push(l, &l.place)
	if storer := r.fill.storer; storer != nil && storer != l.client && !l.waitFor(storer) {
		for waiter := range r.fill.waiters.All {
			waiter.passed = storer
		}
		l.owner.ram.discard(e, r)
	}
}

// waitFor reports whether another client's store has time left, and has the lease routed afresh when it is up.
func (l *lease) waitFor(storer *Client) bool {
	o := l.owner
	now := o.momentOf(o.scheduler.Now())
	if l.due == 0 {
		l.since = now
	}
	due := l.since + precedence
	if l.batch.Store && l.passed != nil && l.passed != storer {
		// Two copies are under way. Without this, each rank that stores a replicated part would evict for its own.
		due = l.since + stalledAfter
	}
	if now < due && due != l.due {
		l.due = due
		o.after(due-now, func() {
			if l.place.Queued() && l.charged == nil {
				l.route()
			}
		})
	}
	return now < due
}

// charge moves the lease to one of its party's amounts, or with nil out of both.
func (l *lease) charge(to *fair.Amount) {
	limited := l.owner.tenants.limited[inRAM]
	if l.charged != nil {
		*l.charged = l.charged.Minus(l.size())
		if l.owner.leases.chargedBytes -= l.size(); limited {
			l.chargeTenant(-1)
		}
	}
	if l.charged = to; to != nil {
		*to = to.Plus(l.size())
		if l.owner.leases.chargedBytes += l.size(); limited {
			l.chargeTenant(1)
		}
	}
}

// grant gives the lease a resident that has been pinned for it.
func (l *lease) grant(e *entry, r *resident, grant proto.Grant) {
	assert(l.batch.Store == (r.fill != nil) && !r.is(detached), "a load gets a whole part, and a store one that nobody can load")
	o := l.owner
	l.place.Leave()
	l.entry, l.resident, l.granted, l.moving = e, r, o.scheduler.Now(), l.party.isClient()
	if l.party.granted.Parts == 0 {
		l.party.heard = l.granted
	}
	l.charge(&l.party.granted)
	if l.batch.Store {
		o.config.Observe(StageStoreWait, l.granted.Sub(l.batch.began))
	} else if l.moving {
		o.config.Observe(StageLoadWait, l.granted.Sub(l.batch.began))
		o.ram.meter.start(l.granted)
	}
	grant.Lease, grant.Extents = l.Lease, r.extents()
	if !l.batch.Store {
		grant.Form = o.formOf(e, r)
	}
	l.batch.deliver(grant)
}

// answer ends a lease with a reply that gives it no extents.
func (l *lease) answer(reply proto.Grant) {
	l.withdraw()
	reply.Lease = l.Lease
	l.batch.deliver(reply)
}

func (l *lease) refuse(cause error) { l.answer(proto.Grant{Err: cause}) }

// withdraw takes the lease out of all queues and budgets.
func (l *lease) withdraw() {
	l.place.Leave()
	l.order.Leave()
	l.charge(nil)
	delete(l.client.leases, l.Lease)
}

// End implements proto.Session.
func (c *Client) End(_ context.Context, endings []proto.Ending) (err error) {
	o := c.owner
	o.mu.Lock()
	defer o.unlock()
	if err := c.usable(); err != nil {
		return err
	}
	c.party.heard = o.scheduler.Now()
	for _, ending := range endings {
		l := c.leases[ending.Lease]
		if l == nil {
			continue
		}
		if ending.Form.Tokens = l.Tokens; ending.Form.Codec == 0 && ending.Form.Bytes == 0 {
			ending.Form.Bytes = l.Bytes
		}
		if f := ending.Form; l.batch.Store && ending.Moved && !f.Holds(l.Bytes) {
			ending.Moved, err = false, cmp.Or(err, proto.Invalidf("a part of %d bytes cannot be stored in %d with codec %d", l.Bytes, f.Bytes, f.Codec))
		}
		l.end(ending)
	}
	return err
}

func (l *lease) end(how proto.Ending) {
	if l.withdraw(); l.resident == nil {
		return
	}
	moved := how.Moved && !how.Damaged
	if !l.batch.Store {
		how.Form = l.resident.form()
	}
	if l.stopMoving(moved, how); moved && !l.batch.Store {
		l.owner.holds.noteLoad(l, how.SliceBytes)
	}
	switch {
	case l.party.guest && moved:
		l.owner.stats.ServedBytes += l.bytes
		l.owner.stats.ServedPlainBytes += l.Bytes
	case l.batch.Store && moved && !l.voided:
		l.commit(how.Form)
	case !l.batch.Store && how.Damaged:
		l.condemn()
	default:
		l.void()
	}
	l.owner.ram.unpin(l.entry, l.resident)
}

// stopMoving takes a granted lease out of the figures for what is under way.
func (l *lease) stopMoving(moved bool, how proto.Ending) {
	if !l.moving {
		return
	}
	o := l.owner
	now, bytes := o.scheduler.Now(), int64(0)
	stage, plain, encoded := StageLoadMove, &o.stats.LoadedBytes, &o.stats.LoadedEncodedBytes
	if l.batch.Store {
		stage, plain, encoded = StageStoreMove, &o.stats.StoredBytes, &o.stats.StoredEncodedBytes
	}
	if l.moving = false; moved {
		if bytes = l.Bytes; !l.batch.Store && how.SliceBytes > 0 && how.SliceBytes < bytes {
			bytes, how.Form.Bytes = how.SliceBytes, int64(float64(how.Form.Bytes)*float64(how.SliceBytes)/float64(bytes))
		}
		if *encoded += how.Form.Bytes; l.batch.Saves > 0 {
			o.use(&l.shelf.Shelf, usage{saved: l.batch.Saves})
		}
		o.config.Observe(stage, now.Sub(l.granted))
	}
	if *plain += bytes; !l.batch.Store {
		o.ram.meter.stop(now, bytes)
	}
}
