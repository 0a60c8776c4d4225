package owner

import (
	"context"
	"fmt"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A Client is the owner's end of a session. Its exported methods take the owner's mutex themselves.
type Client struct {
	owner      *Owner
	leases     map[uint64]*lease
	holds      map[uint64]*hold
	heldChunks int
	notify     func(proto.Event)
	// unwritten counts the writes that came to nothing since the last Flush, the first of them to this place and for this cause.
	unwritten      int
	unwrittenPlace string
	unwrittenCause error
	abandoned      bool
	// A guest acts for other hosts.
	guest bool
}

var _ proto.Session = (*Client)(nil)

// Connect starts a session.
func (o *Owner) Connect() *Client { return o.newClient(false) }

func (o *Owner) newClient(guest bool) *Client {
	c := &Client{owner: o, guest: guest, leases: map[uint64]*lease{}, holds: map[uint64]*hold{}}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.clients[c] = struct{}{}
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
	if err := c.owner.awaitWrites(ctx); err != nil {
		return err
	}
	c.owner.mu.Lock()
	defer c.owner.mu.Unlock()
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
	c.abandoned = true
	delete(o.clients, c)
	for id := range c.holds {
		c.release(id)
	}
	for _, l := range c.leases {
		if l.resident == nil {
			o.withdraw(l)
		}
	}
	for _, l := range c.leases {
		o.stopMoving(l, false)
		if l.batch.Store && !l.resident.detached {
			o.discard(l.entry, l.resident)
		}
	}
	return len(c.leases) > 0
}

// Close ends the session. Nothing in the client may touch the arena any more.
func (c *Client) Close() {
	c.Abandon()
	c.owner.mu.Lock()
	defer c.owner.unlock()
	for _, l := range c.leases {
		c.owner.endLease(l, false)
	}
}
