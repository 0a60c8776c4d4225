package owner

import (
	"context"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/internal/kvcache/chunk"
	"github.com/telpher-io/telpher/internal/kvcache/policy"
	"github.com/telpher-io/telpher/internal/kvcache/session"
)

// A hold keeps entries from leaving their last tier.
type hold struct {
	entries []*entry
	expiry  *time.Timer
}

// Lookup implements session.Session.
func (c *Client) Lookup(ctx context.Context, q session.Query) (session.Answer, error) {
	answer, countUse, err := c.Answer(ctx, q)
	if err == nil {
		countUse()
	}
	return answer, err
}

// Answer is Lookup in two steps, so that a server can send the answer before it calls countUse.
func (c *Client) Answer(ctx context.Context, q session.Query) (answer session.Answer, countUse func(), err error) {
	o := c.owner
	began := time.Now()
	if err := q.Check(); err != nil {
		return answer, nil, err
	}
	shelves := make([]shelf, len(q.Shelves))
	for i, s := range q.Shelves {
		shelves[i] = o.index.shelf(s)
	}
	found := make([]*entry, len(q.Keys)*len(shelves))

	o.mu.Lock()
	defer o.mu.Unlock()
	tiers := o.match(&q, shelves, found)
	if o.anyScanning() && o.probeMisses(ctx, &q, tiers) {
		tiers = o.match(&q, shelves, found)
	}
	if err := c.hold(&q, tiers, found); err != nil {
		return answer, nil, err
	}
	now, removed := time.Now(), o.index.removed
	o.config.Observe(StageLookup, now.Sub(began))
	answer = session.Answer{Tiers: tiers, RAMRate: o.ramMeter.rate(now), DiskRate: o.diskMeter.rate(now)}
	return answer, func() {
		if q.Peek {
			return
		}
		o.mu.Lock()
		defer o.unlock()
		o.countHits(len(q.Keys), tiers)
		if o.index.removed != removed {
			tiers = o.match(&q, shelves, found)
		}
		o.countUse(&q, shelves, tiers, found)
	}, nil
}

// NeedsProbing reports whether a lookup might wait for a directory. It takes the mutex itself.
func (o *Owner) NeedsProbing() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.anyScanning()
}

// match returns the tier of each key, and leaves the entry of key k on shelf s in found[s*len(q.Keys)+k].
func (o *Owner) match(q *session.Query, shelves []shelf, found []*entry) []session.Tier {
	tiers := make([]session.Tier, len(q.Keys))
	for from := 0; from < len(q.Keys); from += probeBatch {
		to := min(from+probeBatch, len(q.Keys))
		for s := range shelves {
			batch, allRanks := found[s*len(q.Keys):][from:to], shelves[s].AllRanks()
			o.index.findAll(&shelves[s], q.Keys[from:to], batch)
			for i, e := range batch {
				t, sofar := e.tier(allRanks), &tiers[from+i]
				if s == 0 || t == session.NoTier || (*sofar != session.NoTier && t > *sofar) {
					*sofar = t
				}
			}
		}
		for k := from; k < to && !q.Each; k++ {
			if tiers[k] == session.NoTier {
				return tiers[:k]
			}
		}
	}
	return tiers
}

func (c *Client) hold(q *session.Query, tiers []session.Tier, found []*entry) error {
	if err := c.usable(); err != nil || q.Hold == 0 {
		return err
	}
	if c.holds[q.Hold] != nil {
		return chunk.Invalidf("hold %d exists already", q.Hold)
	}
	h := &hold{entries: make([]*entry, 0, len(tiers)*len(q.Shelves))}
	for s := range q.Shelves {
		for k, t := range tiers {
			if t != session.NoTier {
				h.entries = append(h.entries, found[s*len(q.Keys)+k])
			}
		}
	}
	if len(h.entries) == 0 {
		return nil
	}
	if c.heldChunks+len(h.entries) > session.MaxHeldChunks {
		return fmt.Errorf("%w: this client holds %d chunks, of at most %d; release what has been loaded",
			chunk.ErrLimit, c.heldChunks, session.MaxHeldChunks)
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

// Release implements session.Session.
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

func (o *Owner) countHits(keys int, tiers []session.Tier) {
	var counts [session.Disk + 1]int64
	for _, t := range tiers {
		counts[t]++
	}
	o.stats.RAMHits += counts[session.RAM]
	o.stats.DiskHits += counts[session.Disk]
	o.stats.Misses += int64(keys) - counts[session.RAM] - counts[session.Disk]
}

// countUse tells the policies what a lookup found.
func (o *Owner) countUse(q *session.Query, shelves []shelf, tiers []session.Tier, found []*entry) {
	for s := range shelves {
		entries := found[s*len(q.Keys):][:len(tiers)]
		o.touch(o.ram(), tiers, entries, q.Each)
		if len(o.dirs) == 0 {
			continue
		}
		o.touch(o.disk(), tiers, entries, q.Each)
		// A chunk in use deserves a file again, if its write was dropped or its file evicted.
		allRanks := shelves[s].AllRanks()
		for k, e := range entries {
			if tiers[k] != session.NoTier && e.onDisk != allRanks {
				var parent chunk.Key
				if k > 0 && !q.Each {
					parent = q.Keys[k-1]
				}
				o.rewrite(e, &shelves[s], origin{parent: parent, label: q.Label})
			}
		}
	}
}

// touch passes the hits to a tier's policy, in runs of parent and child, or apart if they are not known to be that.
func (o *Owner) touch(t tier, tiers []session.Tier, entries []*entry, apart bool) {
	run := o.run[:0]
	for k, e := range entries {
		handle := policy.None
		if tiers[k] != session.NoTier {
			handle = *t.handle(e)
		}
		if handle != policy.None {
			run = append(run, handle)
		}
		if len(run) > 0 && (apart || handle == policy.None || k == len(entries)-1) {
			t.policy.Touch(run)
			run = run[:0]
		}
	}
	o.run = run
}
