package owner

import (
	"context"
	"errors"
	"time"

	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// peekTrust is how long a backend's word serves a lookup with Peek. Any other asks afresh.
const peekTrust = 2 * time.Second

// ErrWouldWait says that a lookup has to ask a lower tier, and has done nothing.
var ErrWouldWait = errors.New("the lookup would have to wait")

// A lookup is a query being answered.
type lookup struct {
	proto.Query
	shelves []shelf
	// since is the earliest sighting that counts.
	since moment
	tiers []proto.Tier
	// found has the entry of key k on shelf s at s*len(Keys)+k, or nil unless the key hit and the entry is whole.
	found []*entry
}

func (l *lookup) hits(shelf int) []*entry { return l.found[shelf*len(l.Keys):][:len(l.tiers)] }

// Lookup implements proto.Session.
func (c *Client) Lookup(ctx context.Context, q proto.Query) (proto.Answer, error) {
	answer, countUse, err := c.Answer(ctx, q, true)
	if err == nil {
		countUse()
	}
	return answer, err
}

// Answer is Lookup in two steps, so that a server can send the answer before it calls countUse.
func (c *Client) Answer(ctx context.Context, q proto.Query, mayWait bool) (answer proto.Answer, countUse func(), err error) {
	o := c.owner
	began := time.Now()
	if err := q.Check(); err != nil {
		return answer, nil, err
	}
	l := c.newLookup(q, began)

	o.mu.Lock()
	defer o.mu.Unlock()
	l.tiers = o.match(l, l.Each)
	if sources := o.sourcesFor(l); len(sources) > 0 {
		if !mayWait {
			return answer, nil, ErrWouldWait
		}
		o.search(ctx, o.missed(l), sources)
		l.tiers = o.match(l, l.Each)
	}
	if err := c.hold(l); err != nil {
		return answer, nil, err
	}
	now, removed := time.Now(), o.index.removed
	if !c.guest {
		o.config.Observe(StageLookup, now.Sub(began))
	}
	return proto.Answer{Tiers: l.tiers, Rates: o.rates(now)}, func() {
		if l.Peek {
			return
		}
		o.mu.Lock()
		defer o.unlock()
		if !c.guest {
			o.countHits(l)
		}
		if o.index.removed != removed {
			l.tiers = o.match(l, l.Each)
		}
		o.countUse(l)
	}, nil
}

// newLookup needs no mutex.
func (c *Client) newLookup(q proto.Query, began time.Time) *lookup {
	l := &lookup{Query: q, shelves: make([]shelf, len(q.Shelves)), since: momentOf(began), found: make([]*entry, len(q.Keys)*len(q.Shelves))}
	for i, s := range q.Shelves {
		l.shelves[i] = c.owner.index.shelf(s)
	}
	if q.Peek {
		l.since -= peekTrust
	}
	if c.guest {
		l.Local, l.Hold = true, 0
	}
	return l
}

func (o *Owner) rates(now time.Time) (rates [proto.Tiers]float64) {
	rates[proto.RAM], rates[proto.Disk] = o.ramMeter.rate(now), o.diskMeter.rate(now)
	for _, b := range o.backends {
		rates[b.kind] = b.meter.rate(now)
	}
	return rates
}

// match returns the tier of each key, up to the first miss unless each is set, and fills l.found that far.
func (o *Owner) match(l *lookup, each bool) []proto.Tier {
	tiers := make([]proto.Tier, len(l.Keys))
	for from := 0; from < len(l.Keys); from += probeBatch {
		to := min(from+probeBatch, len(l.Keys))
		for s := range l.shelves {
			o.matchShelf(l, s, from, tiers[from:to])
		}
		for k := from; k < to; k++ {
			if tiers[k] != proto.NoTier {
				continue
			} else if !each {
				return tiers[:k]
			}
			for s := range l.shelves {
				l.found[s*len(l.Keys)+k] = nil
			}
		}
	}
	return tiers
}

// matchShelf lowers the tiers of a batch of keys to what one more shelf has.
func (o *Owner) matchShelf(l *lookup, s, from int, tiers []proto.Tier) {
	shelf, keys, batch := &l.shelves[s], l.Keys[from:][:len(tiers)], l.found[s*len(l.Keys)+from:][:len(tiers)]
	allRanks, remote := shelf.AllRanks(), len(o.backends) > 0 && !l.Local
	o.index.findAll(shelf, keys, batch)
	for i, e := range batch {
		t := e.tier(allRanks)
		if t == proto.NoTier {
			if batch[i] = nil; remote {
				t = o.sighted(o.index.hash(shelf, &keys[i]), l.since)
			}
		}
		if s == 0 || t == proto.NoTier || (tiers[i] != proto.NoTier && t > tiers[i]) {
			tiers[i] = t
		}
	}
}

func (o *Owner) countHits(l *lookup) {
	var counts [proto.Tiers]int64
	for _, t := range l.tiers {
		counts[t]++
	}
	o.stats.RAMHits += counts[proto.RAM]
	o.stats.DiskHits += counts[proto.Disk]
	for _, b := range o.backends {
		b.stats.Hits += counts[b.kind]
	}
	o.stats.Misses += int64(len(l.Keys)-len(l.tiers)) + counts[proto.NoTier]
}

// countUse tells the policies what a lookup found.
func (o *Owner) countUse(l *lookup) {
	for s := range l.shelves {
		entries := l.hits(s)
		o.touch(o.ram(), entries, l.Each)
		if len(o.dirs)+len(o.backends) == 0 {
			continue
		}
		o.touch(o.disk(), entries, l.Each)
		o.touchBackends(l, s)
		// A chunk in use deserves a write again, if that was dropped or its file evicted.
		allRanks := l.shelves[s].AllRanks()
		for k, e := range entries {
			if e != nil && (e.onDisk != allRanks || len(o.writers) > 1) {
				var parent proto.Key
				if k > 0 && !l.Each {
					parent = l.Keys[k-1]
				}
				o.rewrite(e, &l.shelves[s], origin{parent: parent, label: l.Label})
			}
		}
	}
}

// touch passes the hits to a tier's policy, in runs of parent and child, or apart if they are not known to be that.
func (o *Owner) touch(t ranking, entries []*entry, apart bool) {
	run := o.run[:0]
	for k, e := range entries {
		handle := policy.None
		if e != nil {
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

func (o *Owner) touchBackends(l *lookup, s int) {
	for _, b := range o.backends {
		toucher, ok := b.Tier.(tier.Toucher)
		if !ok || b.failure != nil || len(l.tiers) == 0 {
			continue
		}
		keys := make([]proto.Key, 0, len(l.tiers))
		for k, t := range l.tiers {
			if t != proto.NoTier {
				keys = append(keys, l.Keys[k])
			}
		}
		toucher.Touch(l.Shelves[s], keys)
	}
}
