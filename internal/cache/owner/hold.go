package owner

import (
	"fmt"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A hold keeps entries from leaving their last tier. It has no hold on what only a backend has.
type hold struct {
	entries []*entry
	expiry  *time.Timer
}

func (c *Client) hold(q *lookup) error {
	if err := c.usable(); err != nil || q.Hold == 0 {
		return err
	}
	if c.holds[q.Hold] != nil {
		return proto.Invalidf("hold %d exists already", q.Hold)
	}
	h := &hold{entries: make([]*entry, 0, len(q.tiers)*len(q.Shelves))}
	for s := range q.Shelves {
		for _, e := range q.hits(s) {
			if e != nil {
				h.entries = append(h.entries, e)
			}
		}
	}
	if len(h.entries) == 0 {
		return nil
	}
	if c.heldChunks+len(h.entries) > proto.MaxHeldChunks {
		return fmt.Errorf("%w: this client holds %d chunks, of at most %d; release what has been loaded",
			proto.ErrLimit, c.heldChunks, proto.MaxHeldChunks)
	}
	for _, e := range h.entries {
		e.holds++
	}
	id := q.Hold
	h.expiry = time.AfterFunc(q.HoldFor, func() { c.Release(id) })
	c.holds[id] = h
	c.heldChunks += len(h.entries)
	return nil
}

// Release implements proto.Session.
func (c *Client) Release(hold uint64) {
	c.owner.mu.Lock()
	defer c.owner.unlock()
	c.release(hold)
}

func (c *Client) release(id uint64) {
	h := c.holds[id]
	if h == nil {
		return
	}
	delete(c.holds, id)
	c.heldChunks -= len(h.entries)
	h.expiry.Stop()
	for _, e := range h.entries {
		if e.holds--; e.holds == 0 && !e.whole {
			c.owner.settle(e)
		}
	}
}
