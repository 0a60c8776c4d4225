package owner

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// peekTrust is how long a tier's word serves a lookup with Peek. Any other asks afresh.
const peekTrust = 2 * time.Second

// ErrWouldWait says that a lookup has to ask a lower tier, and has done nothing.
var ErrWouldWait = errors.New("the lookup would have to wait")

// A lookup is a query being answered.
type lookup struct {
	proto.Query
	owner   *Owner
	client  *Client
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
	began := o.scheduler.Now()
	if err := q.Check(); err != nil {
		return answer, nil, err
	}
	l := c.newLookup(q, began)

	o.mu.Lock()
	defer o.unlock()
	l.tiers = l.match(l.Each)
	if sources := l.sources(); len(sources) > 0 {
		if !mayWait {
			return answer, nil, ErrWouldWait
		}
		l.search(ctx, sources)
		l.tiers = l.match(l.Each)
	}
	if err := c.hold(l); err != nil {
		return answer, nil, err
	}
	now, removed := o.scheduler.Now(), o.index.removed
	if !c.party.guest {
		o.config.Observe(StageLookup, now.Sub(began))
	}
	return proto.Answer{Tiers: l.tiers, Rates: o.rates(now)}, func() {
		if l.Peek {
			return
		}
		o.mu.Lock()
		defer o.unlock()
		if !c.party.guest {
			l.countHits()
		}
		if o.index.removed != removed {
			l.tiers = l.match(l.Each)
		}
		l.countUse()
	}, nil
}

// newLookup needs no mutex.
func (c *Client) newLookup(q proto.Query, began time.Time) *lookup {
	l := &lookup{Query: q, owner: c.owner, client: c, shelves: make([]shelf, len(q.Shelves)), since: c.owner.momentOf(began), found: make([]*entry, len(q.Keys)*len(q.Shelves))}
	for i, s := range q.Shelves {
		l.shelves[i] = c.owner.index.shelf(s)
	}
	if q.Peek {
		l.since -= peekTrust
	}
	if c.party.guest {
		l.Local, l.Hold = true, 0
	}
	return l
}

func (o *Owner) rates(now time.Time) (rates [proto.Tiers]float64) {
	rates[proto.RAM] = o.ram.meter.rate(now)
	for _, v := range o.tiers.levels {
		rates[v.label] = v.meter.rate(now)
	}
	return rates
}

// match returns the tier of each key, up to the first miss unless each is set, and fills l.found that far.
func (l *lookup) match(each bool) []proto.Tier {
	tiers := make([]proto.Tier, len(l.Keys))
	for from := 0; from < len(l.Keys); from += probeBatch {
		to := min(from+probeBatch, len(l.Keys))
		for s := range l.shelves {
			l.matchShelf(s, from, tiers[from:to])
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
func (l *lookup) matchShelf(s, from int, tiers []proto.Tier) {
	o := l.owner
	shelf, keys, batch := &l.shelves[s], l.Keys[from:][:len(tiers)], l.found[s*len(l.Keys)+from:][:len(tiers)]
	allRanks, unindexed := shelf.AllRanks(), slices.ContainsFunc(o.tiers.all, func(t *openTier) bool { return t.mustAsk(!l.Local) })
	o.index.findAll(shelf, keys, batch)
	for i, e := range batch {
		t := e.tier(allRanks)
		if t == proto.NoTier {
			if batch[i] = nil; unindexed {
				t = o.tiers.sighted(o.index.hash(shelf, &keys[i]), l.since, !l.Local)
			}
		}
		if s == 0 || t == proto.NoTier || (tiers[i] != proto.NoTier && t > tiers[i]) {
			tiers[i] = t
		}
	}
}

// obtainHits returns the entries that a hold is to keep. It adds one for each hit that a scan has yet to index.
func (l *lookup) obtainHits() []*entry {
	entries := make([]*entry, 0, len(l.tiers)*len(l.shelves))
	for s := range l.shelves {
		for k, e := range l.hits(s) {
			if e == nil && l.tiers[k] == proto.Disk {
				e = l.owner.index.obtain(&l.shelves[s], &l.Keys[k])
			}
			if e != nil {
				entries = append(entries, e)
			}
		}
	}
	return entries
}

func (l *lookup) countHits() {
	var counts [proto.Tiers]int64
	for _, t := range l.tiers {
		counts[t]++
	}
	l.owner.stats.RAMHits += counts[proto.RAM]
	for _, v := range l.owner.tiers.levels {
		v.stats.Hits += counts[v.label]
	}
	l.owner.stats.Misses += int64(len(l.Keys)-len(l.tiers)) + counts[proto.NoTier]
}

// countUse tells the policies and the tiers what a lookup found.
func (l *lookup) countUse() {
	o := l.owner
	uploads := len(o.tiers.writers) > min(len(o.disk.dirs), 1)
	for s := range l.shelves {
		entries := l.hits(s)
		if o.ram.touch(entries, l.Each); len(o.tiers.all) == 0 {
			continue
		}
		o.disk.touch(entries, l.Each)
		l.touchTiers(s)
		for k, e := range entries {
			if e != nil && (uploads || e.lacksFile()) {
				var parent proto.Key
				if k > 0 && !l.Each {
					parent = l.Keys[k-1]
				}
				o.rewrite(e, &l.shelves[s], origin{client: l.client, parent: parent, label: l.Label})
			}
		}
	}
}

func (l *lookup) touchTiers(s int) {
	for _, t := range l.owner.tiers.all {
		toucher, ok := t.Tier.(tier.Toucher)
		if !ok || t.state == down || len(l.tiers) == 0 {
			continue
		}
		keys := make([]proto.Key, 0, len(l.tiers))
		for k, hit := range l.tiers {
			if hit != proto.NoTier {
				keys = append(keys, l.Keys[k])
			}
		}
		toucher.Touch(l.Shelves[s], keys)
	}
}
