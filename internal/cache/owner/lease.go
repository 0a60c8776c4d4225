package owner

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A lease is a client's request for one part and, once granted, its right to that part's extents.
type lease struct {
	proto.Request
	client *Client
	batch  *batch
	shelf  shelf
	place  place[*lease]
	probed bool
	// shares are those that a guest's lease counts against.
	shares []*share
	// tried has a bit for each tier that has failed a load, which ends with failure if no other has its part.
	tried   uint8
	failure error

	// These are set by the grant. entry is stale once resident is detached.
	entry    *entry
	resident *resident
	granted  time.Time
	moving   bool
}

// A batch is what the leases of one Begin share.
type batch struct {
	proto.Batch
	deliver func(proto.Grant)
	began   time.Time
}

func (l *lease) origin() origin {
	return origin{client: l.client, job: l.batch.Job, parent: l.Parent, label: l.batch.Label}
}

func (l *lease) hasTried(t proto.Tier) bool { return l.tried>>t&1 != 0 }

func (l *lease) noteFailure(t proto.Tier, cause error) {
	if l.tried |= 1 << t; l.failure == nil || errors.Is(cause, proto.ErrCorrupt) {
		l.failure = cause
	}
}

// Begin implements proto.Session.
func (c *Client) Begin(b proto.Batch, deliver func(proto.Grant)) error {
	o := c.owner
	requests := b.Requests
	b.Requests = nil
	shared := &batch{b, deliver, time.Now()}

	o.mu.Lock()
	defer o.unlock()
	if err := c.usable(); err != nil {
		return err
	}
	if c.guest && b.Store {
		return proto.Invalidf("a store on behalf of another host")
	}
	var s shelf
	for _, request := range requests {
		if err := c.checkRequest(&request); err != nil {
			deliver(proto.Grant{Lease: request.Lease, Err: err})
			continue
		}
		if s.Shelf != request.Part.Shelf {
			s = o.index.shelf(request.Part.Shelf)
		}
		l := &lease{Request: request, client: c, batch: shared, shelf: s}
		l.place.item = l
		if c.leases[l.Lease] = l; c.guest {
			o.queueGuest(l)
		} else {
			o.serve(l)
		}
	}
	return nil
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

// serve answers a lease if that takes no room in the arena, and otherwise puts
// it in the queue for what it needs. A lease that is in that queue keeps its place.
func (o *Owner) serve(l *lease) {
	e := o.index.find(&l.shelf, &l.Part.Key)
	r, hasFile := e.resident(l.Part.Rank), e.hasFile(l.Part.Rank)
	switch {
	case r != nil && r.bytes != l.Bytes:
		o.refuse(l, proto.Invalidf("the cache has %d bytes for this part, not %d", r.bytes, l.Bytes))
	case l.batch.Store && r != nil && r.filled:
		o.rewrite(e, &l.shelf, l.origin())
		o.answer(l, proto.Grant{Tier: proto.RAM})
	case l.batch.Store && hasFile:
		o.answer(l, proto.Grant{Tier: proto.Disk})
	case r != nil && r.filled:
		o.grant(l, e, r, proto.RAM, proto.Timing{})
	case r != nil && r.fetched && l.client.guest:
		o.refuse(l, proto.ErrNotFound) // Two hosts could be waiting for each other.
	case r != nil:
		o.awaitFill(l, r)
	case l.batch.Store && l.batch.Wait:
		l.join(&o.patientStores)
	case l.batch.Store:
		l.join(&o.stores)
	case hasFile && !l.hasTried(proto.Disk):
		l.join(&o.dirs[e.dir].loads)
	case !l.probed && l.tried == 0 && o.anyScanning():
		l.place.leave()
		o.probeForLoad(l)
	default:
		if b := o.backendFor(l); b != nil {
			l.join(&b.loads)
		} else {
			o.refuse(l, cmp.Or(l.failure, proto.ErrNotFound))
		}
	}
}

func (l *lease) join(q *queue[*lease]) {
	if l.place.in != q {
		q.push(&l.place)
	}
}

func (o *Owner) awaitFill(l *lease, r *resident) {
	if o.waiters[r] == nil {
		o.waiters[r] = new(queue[*lease])
	}
	l.join(o.waiters[r])
}

// wake calls visit, which must take the lease out of its queue, for each lease that waits for r.
func (o *Owner) wake(r *resident, visit func(*lease)) {
	waiters := o.waiters[r]
	delete(o.waiters, r)
	for l := waiters.head(); l != nil; l = waiters.head() {
		visit(l)
	}
}

// serveQueues hands out room in the arena: to loads first, and to stores only while no load lacks any.
func (o *Owner) serveQueues() {
	o.admitGuests()
	for _, d := range o.dirs {
		if o.drain(&d.loads, o.startLoad) == needsRoom {
			o.turnGuestsAway()
			return
		}
	}
	for _, b := range o.backends {
		if o.drain(&b.loads, func(l *lease) outcome { return o.startFetch(b, l) }) == needsRoom {
			return
		}
	}
	o.drain(&o.patientStores, o.startStore)
	o.drain(&o.stores, o.startStore)
}

// An outcome is what came of trying to start the lease at the head of a queue.
type outcome int

const (
	leftQueue outcome = iota
	needsRoom
	needsBudget
)

func (o *Owner) drain(q *queue[*lease], start func(*lease) outcome) outcome {
	for l := q.head(); l != nil; l = q.head() {
		// Its chunk may have come or gone while it waited.
		if o.serve(l); l.place.in != q {
			o.requeued = o.requeued || l.place.in != nil
			continue
		}
		if result := start(l); result != leftQueue {
			return result
		}
	}
	return leftQueue
}

// answer ends a lease with a reply that gives it no extents.
func (o *Owner) answer(l *lease, reply proto.Grant) {
	o.withdraw(l)
	reply.Lease = l.Lease
	l.batch.deliver(reply)
}

func (o *Owner) refuse(l *lease, cause error) { o.answer(l, proto.Grant{Err: cause}) }

// withdraw forgets a lease that has not been granted.
func (o *Owner) withdraw(l *lease) {
	l.place.leave()
	o.forget(l)
	// A store that waited for room may have left an empty entry.
	if e := o.index.find(&l.shelf, &l.Part.Key); e != nil {
		o.settle(e)
	}
}

func (o *Owner) grant(l *lease, e *entry, r *resident, from proto.Tier, read proto.Timing) {
	l.place.leave()
	l.entry, l.resident = e, r
	r.pins++
	if l.client.guest {
		o.guests.granted++
	} else {
		o.startMoving(l)
	}
	l.batch.deliver(proto.Grant{Lease: l.Lease, Tier: from, Extents: r.extents, Read: read})
}

func (o *Owner) startMoving(l *lease) {
	l.granted, l.moving = time.Now(), true
	o.moving++
	stage := StageStoreWait
	if !l.batch.Store {
		stage = StageLoadWait
		o.ramMeter.start(l.granted)
	}
	o.config.Observe(stage, l.granted.Sub(l.batch.began))
}
