package owner

import (
	"context"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/fair"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// sweepBatch bounds the leases, entries or files that one hold of the mutex deals with.
const sweepBatch = 1 << 10

// clients are the sessions, from their start until they can no longer touch the arena.
type clients struct {
	all fair.Queue[*Client]
	// guests is the one party of all sessions that act for other hosts.
	guests party
	// own is the owner's own session, for its prefetches and for the writes that it inherits.
	own       *Client
	ownLeases uint64
	parties   uint64
	// connected counts those that are neither guests, nor the owner's own, nor abandoned.
	connected int
}

// A party is who the budgets are kept for, and who takes turns: a client, or all guests.
type party struct {
	number     uint64
	guest, own bool
	// granted are its leases that have their extents, and awaited those that have started a read.
	granted, awaited fair.Amount
	// heard is when it last ended a lease, or got one while it had none.
	heard time.Time
}

func (p *party) isClient() bool { return !p.guest && !p.own }

// A Client is the owner's end of a session.
type Client struct {
	owner *Owner
	party *party
	place fair.Place[*Client]
	// The maps find leases and holds by their numbers, and the queues have them in order.
	leases     map[uint64]*lease
	leaseOrder fair.Queue[*lease]
	holds      map[uint64]*hold
	held       held
	// records are those that it has open.
	records []*record
	notify  func(proto.Event)
	// unwritten counts the writes that came to nothing since the last Flush, the first of them to this place and for this cause.
	unwritten      int
	unwrittenPlace string
	unwrittenCause error
	abandoned      bool
}

var _ proto.Session = (*Client)(nil)

// Connect starts a session.
func (o *Owner) Connect() *Client { return o.connect(new(party)) }

// ConnectGuest starts a session on behalf of other hosts, as tier.Env.Connect describes it.
func (o *Owner) ConnectGuest() *Client { return o.connect(&o.clients.guests) }

// connect takes the mutex itself.
func (o *Owner) connect(p *party) *Client {
	c := &Client{owner: o, party: p, leases: map[uint64]*lease{}, holds: map[uint64]*hold{}}
	o.mu.Lock()
	defer o.mu.Unlock()
	if p.isClient() {
		o.clients.parties++
		o.clients.connected++
		p.number = o.clients.parties
	}
	o.clients.all.Push(c, &c.place)
	return c
}

// Arena returns the owner's own mapping.
func (c *Client) Arena() *arena.Arena { return c.owner.arena }

// Caps returns the sizes of the tiers.
func (c *Client) Caps() proto.Caps { return c.owner.Caps() }

// Done closes when the owner does.
func (c *Client) Done() <-chan struct{} { return c.owner.life.Done() }

// Stats returns the owner's figures.
func (c *Client) Stats(context.Context) (proto.Stats, error) { return c.owner.Stats(), nil }

// Subscribe implements proto.Session.
func (c *Client) Subscribe(_ context.Context, notify func(proto.Event)) error {
	c.owner.mu.Lock()
	defer c.owner.mu.Unlock()
	c.notify = notify
	return c.usable()
}

func (c *Client) usable() error {
	if c.abandoned || c.owner.life.Err() != nil {
		return proto.ErrClosed
	}
	return nil
}

// Flush implements proto.Session.
func (c *Client) Flush(ctx context.Context) error {
	c.owner.mu.Lock()
	defer c.owner.unlock()
	if err := c.owner.backlog.await(ctx); err != nil {
		return err
	}
	count, cause := c.unwritten, c.unwrittenCause
	c.unwritten, c.unwrittenCause = 0, nil
	if count > 0 {
		return fmt.Errorf("%d stored parts did not reach %s; the first: %w", count, c.unwrittenPlace, cause)
	}
	return nil
}

// Abandon is for a client that is out of reach but may still be copying. It frees
// the client's holds and forgets its half-written parts, but keeps the extents
// of its leases from reuse until Close. It reports whether there are any.
func (c *Client) Abandon() (leased bool) {
	o := c.owner
	o.mu.Lock()
	defer o.unlock()
	if !c.abandoned && c.party.isClient() {
		o.clients.connected--
	}
	c.abandoned = true
	c.closeRecords(0)
	for c.held.order.Len() > 0 {
		c.release(c.held.order.Head())
		o.outside(func() {})
	}
	// Each lease that stays goes to the end.
	for left := c.leaseOrder.Len(); left > 0 && c.leaseOrder.Len() > 0; left-- {
		if l := c.leaseOrder.Head(); l.resident == nil {
			l.withdraw()
		} else {
			l.stopMoving(false, proto.Ending{})
			l.void()
			c.leaseOrder.Push(l, &l.order)
		}
		if left%sweepBatch == 0 {
			o.outside(func() {})
		}
	}
	return len(c.leases) > 0
}

// Close ends the session. Nothing in the client may touch the arena any more.
func (c *Client) Close() {
	c.Abandon()
	c.owner.mu.Lock()
	defer c.owner.unlock()
	for c.leaseOrder.Len() > 0 {
		c.leaseOrder.Head().end(proto.Ending{})
	}
	c.place.Leave()
}
