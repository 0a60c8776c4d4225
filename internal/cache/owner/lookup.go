package owner

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/policy"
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
	owner  *Owner
	client *Client
	// shelves has those of all alternatives, in order.
	shelves []offer
	// since is the earliest sighting that counts.
	since moment
	// horizon is the Unix time until which a chunk has to live.
	horizon int64
	tiers   []proto.Tier
	// choices is nil without Others.
	choices []uint8
	// found has the entry of key k on shelf s at s*len(Keys)+k, or nil unless the key hit there and the entry is whole.
	found []*entry
}

// An offer is a shelf of one alternative.
type offer struct {
	shelf
	alternative uint8
}

// hit reports whether a key has been found in the alternative of a shelf.
func (l *lookup) hit(shelf, key int) bool {
	return l.tiers[key] != proto.NoTier && (l.choices == nil || l.choices[key] == l.shelves[shelf].alternative)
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
	l.match(l.Each)
	if sources := l.sources(); len(sources) > 0 {
		if !mayWait {
			return answer, nil, ErrWouldWait
		}
		l.search(ctx, sources)
		l.match(l.Each)
	}
	if err := c.hold(l); err != nil {
		return answer, nil, err
	}
	if l.Priority != proto.NoPriority {
		o.favours.apply(l)
	}
	now, removed, miss := o.scheduler.Now(), o.index.removed, proto.NoMiss
	if c.party.isClient() {
		miss = l.explain()
		o.config.Observe(StageLookup, now.Sub(began))
	}
	answer = proto.Answer{Tiers: l.tiers, Choices: l.choices, Rates: o.rates(now), RecordsVersion: o.identities.version, Miss: miss}
	return answer, func() {
		if l.Peek {
			return
		}
		o.mu.Lock()
		defer o.unlock()
		if !c.party.guest {
			l.countHits(miss)
		}
		if o.index.removed != removed {
			l.match(l.Each)
		}
		l.countUse()
	}, nil
}

// newLookup needs no mutex.
func (c *Client) newLookup(q proto.Query, began time.Time) *lookup {
	l := &lookup{Query: q, owner: c.owner, client: c, shelves: make([]offer, 0, len(q.Shelves)*(1+len(q.Others))), since: c.owner.momentOf(began)}
	for alternative := range 1 + len(q.Others) {
		for _, s := range q.Alternative(alternative) {
			l.shelves = append(l.shelves, offer{c.owner.index.shelf(s), uint8(alternative)})
		}
	}
	l.found = make([]*entry, len(q.Keys)*len(l.shelves))
	l.horizon = began.Add(min(q.HoldFor, loadMargin)).Unix()
	if q.Peek {
		l.since -= peekTrust
	}
	if c.party.guest {
		l.Local, l.Hold, l.Priority = true, 0, proto.NoPriority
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

// match finds the keys up to the first miss, or with each all of them. Its lists are new, since an answer may have the last.
func (l *lookup) match(each bool) {
	if l.tiers = make([]proto.Tier, len(l.Keys)); len(l.Others) > 0 {
		l.choices = make([]uint8, len(l.Keys))
	}
	for from := 0; from < len(l.Keys); from += probeBatch {
		to := min(from+probeBatch, len(l.Keys))
		for s := range l.Shelves {
			l.matchShelf(s, from, s == 0, l.tiers[from:to])
		}
		if l.choices != nil {
			l.matchOthers(from, to)
		}
		for k := from; k < to; k++ {
			if l.tiers[k] != proto.NoTier {
				continue
			} else if !each {
				l.tiers, l.choices = l.tiers[:k], l.choices[:min(k, len(l.choices))]
				return
			}
			for s := range l.shelves {
				l.found[s*len(l.Keys)+k] = nil
			}
		}
	}
}

// matchOthers tries further alternatives for a batch of keys, until this host has them all. It does not prefer the
// arena to a directory, so that a load's lookup makes the choices that were held, wherever the chunks have moved since.
func (l *lookup) matchOthers(from, to int) {
	elsewhere := func(t proto.Tier) bool { return t == proto.NoTier || t > proto.Disk }
	var batch [probeBatch]proto.Tier
	best, offered, s := l.tiers[from:to], batch[:to-from], len(l.Shelves)
	for other := 0; other < len(l.Others) && slices.ContainsFunc(best, elsewhere); other++ {
		for i := range l.Others[other] {
			l.matchShelf(s, from, i == 0, offered)
			s++
		}
		for i, t := range offered {
			if t != proto.NoTier && elsewhere(best[i]) && (best[i] == proto.NoTier || t < best[i]) {
				best[i], l.choices[from+i] = t, uint8(other+1)
			}
		}
	}
	for s := range l.shelves {
		for k := from; k < to; k++ {
			if !l.hit(s, k) {
				l.found[s*len(l.Keys)+k] = nil
			}
		}
	}
}

// matchShelf lowers the tiers of a batch of keys to what one more shelf has.
func (l *lookup) matchShelf(s, from int, first bool, tiers []proto.Tier) {
	o := l.owner
	shelf, keys, batch := &l.shelves[s].shelf, l.Keys[from:][:len(tiers)], l.found[s*len(l.Keys)+from:][:len(tiers)]
	allRanks, unindexed := shelf.AllRanks(), slices.ContainsFunc(o.tiers.all, func(t *openTier) bool { return t.mustAsk(!l.Local) })
	if o.frozen || o.erasures.bar(&shelf.Shelf) {
		clear(batch)
		clear(tiers)
		return
	}
	o.index.findAll(shelf, keys, batch)
	expiring := l.horizon >= o.expiries.due
	for i, e := range batch {
		t := e.tier(allRanks)
		if expiring && o.expiries.by(e, l.horizon) {
			t, batch[i] = proto.NoTier, nil
		} else if t == proto.NoTier {
			if batch[i] = nil; unindexed {
				t = o.tiers.sighted(o.index.hash(shelf, &keys[i]), l.since, !l.Local)
			}
		}
		if first || t == proto.NoTier || (tiers[i] != proto.NoTier && t > tiers[i]) {
			tiers[i] = t
		}
	}
}

// obtainHits returns the entries that a hold is to keep. It adds one for each hit that a scan has yet to index.
func (l *lookup) obtainHits() []*entry {
	entries := make([]*entry, 0, len(l.tiers)*len(l.shelves))
	for s := range l.shelves {
		for k, e := range l.hits(s) {
			if e == nil && l.tiers[k] == proto.Disk && l.hit(s, k) {
				e = l.owner.obtain(&l.shelves[s].shelf, &l.Keys[k])
			}
			if e != nil {
				entries = append(entries, e)
			}
		}
	}
	return entries
}

func (l *lookup) countHits(miss proto.Miss) {
	var counts [proto.Tiers]int64
	for _, t := range l.tiers {
		counts[t]++
	}
	l.owner.stats.RAMHits += counts[proto.RAM]
	for _, v := range l.owner.tiers.levels {
		v.stats.Hits += counts[v.label]
	}
	misses := int64(len(l.Keys)-len(l.tiers)) + counts[proto.NoTier]
	l.owner.stats.Misses += misses
	l.owner.departures.misses[miss]++
	l.owner.use(&l.Shelves[0], usage{hits: int64(len(l.Keys)) - misses, misses: misses})
}

// countUse tells the policies and the tiers what a lookup found.
func (l *lookup) countUse() {
	o := l.owner
	uploads := len(o.tiers.writers) > min(len(o.disk.dirs), 1)
	for s := range l.shelves {
		entries := l.hits(s)
		if o.ram.tell(entries, l.Each, policy.Policy.Touch); len(o.tiers.all) == 0 {
			continue
		}
		o.disk.tell(entries, l.Each, policy.Policy.Touch)
		l.touchTiers(s)
		for k, e := range entries {
			if e != nil && (uploads || e.lacksFile()) {
				var parent proto.Key
				if k > 0 && !l.Each {
					parent = l.Keys[k-1]
				}
				o.rewrite(e, &l.shelves[s].shelf, origin{client: l.client, parent: parent, label: l.Label})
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
		for k := range l.tiers {
			if l.hit(s, k) {
				keys = append(keys, l.Keys[k])
			}
		}
		if len(keys) > 0 {
			toucher.Touch(l.shelves[s].Shelf, keys)
		}
	}
}
