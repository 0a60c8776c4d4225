package owner

import (
	"fmt"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

var errDeclined = fmt.Errorf("%w: the arena is full of chunks that the policy values more", proto.ErrDropped)

// startStore gives a store its extents, drops it, or leaves it in its line.
func (l *lease) startStore() {
	o := l.owner
	if !o.leases.mayPin(l, false) {
		return
	}
	var behind uint8
	for _, w := range o.tiers.writers {
		if w.refusal() != nil {
			continue
		} else if l.batch.Wait && !w.mayReserve(l) {
			return
		}
		behind |= w.bit
	}
	// With nothing behind the arena, a newcomer competes for its place. Otherwise it has to pass through.
	var newcomer *entry
	if behind == 0 {
		newcomer = l.find()
	}
	if !o.ram.quotaAdmits(l, newcomer) {
		if !o.ram.quotaWillFree(l, l.batch.Wait) {
			l.drop(errRAMQuota)
		}
		return
	}
	if !o.ram.hasRoom(l, newcomer) {
		if l.batch.Wait || o.leases.willEnd(l.party) {
			o.leases.lack()
		} else {
			l.drop(errArenaTaken)
		}
		return
	}
	if behind == 0 {
		newcomer = o.obtain(&l.shelf, &l.Part.Key)
		o.ram.enrol(newcomer, &l.shelf, &l.Parent)
	}
	extents := o.ram.allocate(l, newcomer)
	if extents == nil {
		l.drop(errDeclined)
		return
	}
	for _, w := range o.tiers.writers {
		if l.batch.Wait && behind&w.bit != 0 {
			w.reserve(l)
		}
	}
	r := newResident(l, extents, fill{storer: l.client})
	l.grant(o.ram.attach(l, r), r, proto.Grant{Tier: proto.RAM})
}

func (l *lease) drop(cause error) {
	l.owner.stats.DroppedStores++
	l.owner.departures.note(l.owner.index.hash(&l.shelf, &l.Part.Key), proto.WasDropped)
	l.refuse(cause)
}

// commit makes a stored part visible, and queues its writes.
func (l *lease) commit(form proto.Form) {
	o := l.owner
	if l.resident.is(detached) && !l.overtake() {
		l.void()
		return
	}
	e, r := l.entry, l.resident
	o.ram.forecast.learn(l, form)
	form.Expiry = o.expiries.after(shortest(l.batch.TTL, o.tenants.of(e).TTL))
	o.use(&l.shelf.Shelf, usage{storedPlainBytes: l.Bytes, storedBytes: form.Bytes})
	waiters := o.ram.publish(e, r, form)
	for _, w := range o.tiers.writers {
		// The directories may have evicted it already.
		if promised := w.unreserve(l); !w.local() || o.disk.knows(e) {
			w.queue(e, r, l.origin(), promised)
		}
	}
	o.settle(e)
	o.leases.wake(waiters, (*lease).route)
}

// overtake puts a store that another client would not wait for back in its entry, unless the part has come meanwhile, or its tenant has no room.
func (l *lease) overtake() bool {
	e := l.find()
	rival := e.resident(l.Part.Rank)
	if e.hasFile(l.Part.Rank) || rival != nil && (rival.fill == nil || rival.fill.storer == nil) {
		return false
	} else if rival == nil && l.owner.tenants.find(l.shelf.Tenant).overRAM(l.resident.size()) {
		return false
	}
	l.entry = l.owner.ram.attach(l, l.resident)
	if rival != nil {
		// Those who wait for the rival get this copy.
		l.resident.fill, rival.fill = rival.fill, l.resident.fill
		l.owner.ram.discard(e, rival)
	}
	return true
}

// void makes sure that a granted store never appears. Its extents stay out of use until it ends.
func (l *lease) void() {
	if !l.batch.Store {
		return
	}
	l.voided = true
	for _, w := range l.owner.tiers.writers {
		w.unreserve(l)
	}
	if !l.resident.is(detached) {
		l.owner.ram.discard(l.entry, l.resident)
	}
}
