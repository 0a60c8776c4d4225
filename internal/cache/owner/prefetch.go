package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// prefetchBatch is how many chunks of a prefetch are under way at once.
const prefetchBatch = 16

// A prefetch loads chunks for the owner's own session, which ends each lease as it is granted.
// So all prefetches together have one client's budgets, and a tenant's count against its quota.
type prefetch struct {
	owner *Owner
	// roomBytes is what it may still bring or find in the arena. takenBytes is what it has for each tenant.
	roomBytes  int64
	takenBytes map[proto.Tenant]int64
	// seen has the first part of each chunk that it has come to.
	seen    map[proto.Part]bool
	tally   proto.Tally
	failure error
}

// A candidate is a chunk to prefetch.
type candidate struct {
	// Part is its first.
	proto.Part
	from     proto.Tier
	parent   proto.Key
	modified int64
	// headers has each rank's, or nil where that is in the arena or nowhere.
	headers []*format.Header
}

// Prefetch implements proto.Session.
func (c *Client) Prefetch(ctx context.Context, t proto.Target) (proto.Tally, error) {
	o := c.owner
	if err := t.Check(); err != nil {
		return proto.Tally{}, err
	}
	p := &prefetch{owner: o, roomBytes: o.config.RAMBytes / 8 * 7, takenBytes: map[proto.Tenant]int64{}, seen: map[proto.Part]bool{}}
	var prefix []candidate
	if t.Prefix() {
		// One request must not sweep the arena.
		p.roomBytes = o.config.RAMBytes / 2
		prefix, p.failure = p.locate(ctx, t.Query)
	}
	o.mu.Lock()
	defer o.unlock()
	if err := c.usable(); err != nil {
		return p.tally, err
	} else if t.Prefix() {
		p.fetchAll(ctx, prefix, false)
	} else {
		p.warm(ctx, &t)
	}
	return p.tally, cmp.Or(context.Cause(ctx), context.Cause(o.life), p.failure)
}

// locate needs no mutex.
func (p *prefetch) locate(ctx context.Context, q proto.Query) (prefix []candidate, err error) {
	q.Peek, q.Hold, q.HoldFor, q.UntilLoaded, q.Priority = true, 0, 0, false, proto.NoPriority
	answer, err := p.owner.clients.own.Lookup(ctx, q)
	for k, key := range q.Keys {
		if k >= len(answer.Tiers) || answer.Tiers[k] == proto.NoTier {
			p.tally.Absent += int64(len(q.Shelves))
			continue
		}
		next, shelves := candidate{from: answer.Tiers[k]}, q.Shelves
		if k > 0 && !q.Each {
			next.parent = q.Keys[k-1]
		}
		if answer.Choices != nil {
			shelves = q.Alternative(int(answer.Choices[k]))
		}
		for _, shelf := range shelves {
			next.Part = proto.Part{Shelf: shelf, Key: key}
			prefix = append(prefix, next)
		}
	}
	return prefix, err
}

// warm takes a selection from one level after the other, the newest chunks of each first.
func (p *prefetch) warm(ctx context.Context, target *proto.Target) {
	o, keys := p.owner, keySet(target.Query.Keys)
	fail := func(t *openTier, err error) { p.failure = cmp.Or(p.failure, fmt.Errorf("%s: %w", t.name, err)) }
	of := o.resolve(ctx, target.Selection, fail)
	for _, v := range o.tiers.levels {
		var mu sync.Mutex
		var found []candidate
		newest := func() []candidate {
			slices.SortStableFunc(found, func(a, b candidate) int { return cmp.Compare(b.modified, a.modified) })
			return found[:min(len(found), proto.MaxPrefetchParts)]
		}
		visit := func(file tier.Stored) error {
			mu.Lock()
			defer mu.Unlock()
			if file.Part.Rank == 0 && (len(keys) == 0 || keys[file.Part.Key]) {
				if found = append(found, candidate{Part: file.Part, from: v.label, modified: file.Modified}); len(found) == 2*proto.MaxPrefetchParts {
					found = newest()
				}
			}
			return nil
		}
		for _, t := range v.tiers {
			if _, browses := t.Tier.(tier.Browser); !browses || p.roomBytes <= 0 {
				continue
			} else if t.state == down {
				fail(t, t.failure)
			} else if err := o.attempt(ctx, t, func(op *operation) error { return t.walk(op, of, visit) }); err != nil {
				fail(t, err)
			}
		}
		var queue []candidate
		o.outside(func() {
			mu.Lock()
			defer mu.Unlock()
			queue = slices.Clone(newest())
		})
		p.fetchAll(ctx, queue, len(keys) == 0)
	}
}

// fetchAll goes on until the room is taken. With ancestors, a chunk's parent goes ahead of the rest, since it is useless without.
func (p *prefetch) fetchAll(ctx context.Context, queue []candidate, ancestors bool) {
	var urgent []candidate
	for len(queue)+len(urgent) > 0 && p.roomBytes > 0 && ctx.Err() == nil && p.owner.life.Err() == nil {
		batch, taken := urgent, min(len(queue), prefetchBatch-len(urgent))
		batch, queue, urgent = append(batch, queue[:taken]...), queue[taken:], nil
		batch = slices.DeleteFunc(batch, func(c candidate) bool {
			again := p.seen[c.Part]
			p.seen[c.Part] = true
			return again || p.takenBytes[c.Shelf.Tenant] == never
		})
		p.describe(ctx, batch)
		p.load(ctx, batch)
		for _, c := range batch {
			if first := c.headers[0]; ancestors && first != nil && first.Parent != (proto.Key{}) {
				urgent = append(urgent, candidate{Part: proto.Part{Shelf: c.Shelf, Key: first.Parent}, from: c.from})
			}
		}
	}
}

// sourcesOf returns the tiers that may describe a part which the arena lacks.
func (p *prefetch) sourcesOf(c *candidate, e *entry, rank uint8) (sources []*openTier) {
	if e.resident(rank) != nil {
		return nil
	} else if e.hasFile(rank) {
		return []*openTier{p.owner.disk.dirs[e.dir].openTier}
	}
	for _, t := range p.owner.tiers.all {
		if _, browses := t.Tier.(tier.Browser); browses && t.mustAsk(true) && t.level.label <= c.from {
			sources = append(sources, t)
		}
	}
	slices.Reverse(sources) // The faster ones are for a chunk whose shelves are in different tiers.
	return sources
}

// describe asks the tiers for the parts' sizes, since a load of any other would pass for damage.
func (p *prefetch) describe(ctx context.Context, batch []candidate) {
	type question struct {
		part    proto.Part
		sources []*openTier
		answer  **format.Header
	}
	o := p.owner
	var questions []question
	for i := range batch {
		c := &batch[i]
		c.headers = make([]*format.Header, c.Shelf.Ranks)
		e := o.index.find(new(o.index.shelf(c.Shelf)), &c.Key)
		for rank := range c.Shelf.Ranks {
			if sources := p.sourcesOf(c, e, rank); sources != nil {
				questions = append(questions, question{proto.Part{Shelf: c.Shelf, Key: c.Key, Rank: rank}, sources, &c.headers[rank]})
			}
		}
	}
	answers := make([]*format.Header, len(questions))
	err := o.attempt(ctx, nil, func(op *operation) error {
		return op.call(func() error {
			return sched.Each(o.scheduler, len(questions), walkers, func(i int) (err error) {
				for _, t := range questions[i].sources {
					if op.progress(); answers[i] == nil && err == nil {
						answers[i], err = t.describe(op, questions[i].part)
					}
				}
				return err
			})
		})
	})
	if err != nil {
		p.failure, p.roomBytes = cmp.Or(p.failure, err), 0
		return
	}
	for i, q := range questions {
		*q.answer = answers[i]
	}
}

// admit returns the requests for a chunk, and false if it is not all to be had, or does not fit.
func (p *prefetch) admit(c *candidate) (batch proto.Batch, admitted bool) {
	o := p.owner
	e := o.index.find(new(o.index.shelf(c.Shelf)), &c.Key)
	bytes, tag := e.ramBytes(), c.Shelf.Tenant
	for rank, header := range c.headers {
		if header == nil && e.resident(uint8(rank)) == nil || header != nil && header.Expired(o.scheduler.Now()) {
			p.tally.Absent++
			return batch, false
		} else if header != nil {
			o.clients.ownLeases++
			part := proto.Part{Shelf: c.Shelf, Key: c.Key, Rank: uint8(rank)}
			batch.Requests = append(batch.Requests, proto.Request{Lease: o.clients.ownLeases, Part: part, Parent: c.parent, Bytes: header.PlainBytes})
			batch.Label, bytes = header.Label, bytes+proto.RoundUp(cmp.Or(header.Form.Bytes, header.PlainBytes))
		}
	}
	if quota, _ := o.tenants.quota(tag); quota.RAMBytes > 0 && p.takenBytes[tag] > quota.RAMBytes-bytes {
		p.takenBytes[tag], p.tally.Full = never, true
		return batch, false
	} else if p.roomBytes -= bytes; p.roomBytes < 0 {
		p.tally.Full = true
		return batch, false
	}
	p.takenBytes[tag] += bytes
	return batch, true
}

// load returns once each of some chunks is in the arena or has failed, or ctx has ended.
func (p *prefetch) load(ctx context.Context, chunks []candidate) {
	o, own := p.owner, p.owner.clients.own
	var open []uint64
	var answered sched.Signal
	var admitted []*candidate
	unanswered := 0
	deliver := func(g proto.Grant) {
		if g.Err != nil && !errors.Is(g.Err, proto.ErrNotFound) && !errors.Is(g.Err, proto.ErrDropped) && !errors.Is(g.Err, proto.ErrCorrupt) {
			p.failure = cmp.Or(p.failure, g.Err)
		}
		unanswered--
		answered.Raise()
	}
	for i := 0; i < len(chunks) && p.roomBytes > 0; i++ {
		if batch, fits := p.admit(&chunks[i]); fits {
			for _, request := range batch.Requests {
				open, unanswered = append(open, request.Lease), unanswered+1
			}
			admitted = append(admitted, &chunks[i])
			own.begin(batch, o.scheduler.Now(), deliver)
		}
	}
	end := func(all bool) {
		for _, number := range open {
			if l := own.leases[number]; l != nil && (all || l.resident != nil) {
				l.end(proto.Ending{})
			}
		}
	}
	for end(false); unanswered > 0 && ctx.Err() == nil && o.life.Err() == nil; end(false) {
		next := answered.Next()
		o.outside(func() { sched.AwaitFor(ctx, o.scheduler, next, o.config.retryPause()) }) // An owner that closes answers none.
	}
	end(true)
	for _, c := range admitted {
		if e := o.index.find(new(o.index.shelf(c.Shelf)), &c.Key); e.tier(c.Shelf.AllRanks()) == proto.RAM {
			p.tally.Chunks, p.tally.Bytes = p.tally.Chunks+1, p.tally.Bytes+e.ramBytes()
		} else {
			p.tally.Absent++
		}
	}
}
