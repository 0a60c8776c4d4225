package owner

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

const (
	// searchTime bounds how long a lookup waits to hear where its chunks are.
	searchTime = 500 * time.Millisecond
	// findTime is shorter, so that what a tier has learnt when its time is up still arrives.
	findTime = searchTime - 50*time.Millisecond
)

var errSlowFind = fmt.Errorf("no answer to a lookup within %v: %w", searchTime, context.DeadlineExceeded)

// A search asks tiers, all at once, for what a lookup has missed, and leaves what they find in their sightings.
// Where one carries a prefix past a key that another lacks, that other is asked for the rest.
type search struct {
	// query may outlive the lookup, so it shares no memory with it.
	query    tier.Query
	party    *party
	deadline time.Time
	found    []bool
	answered sched.Signal
}

// A source is a tier in one search.
type source struct {
	*openTier
	busy bool
	// lacks is the last key that the tier is known to lack, or -1 until it has been asked.
	lacks int
}

// sources returns the tiers that are worth asking about what the lookup has missed.
func (l *lookup) sources() (sources []source) {
	if len(l.tiers) == len(l.Keys) && !slices.Contains(l.tiers, proto.NoTier) {
		return nil
	}
	for _, t := range l.owner.tiers.all {
		if t.mustAsk(!l.Local) {
			sources = append(sources, source{openTier: t, lacks: -1})
		}
	}
	return sources
}

func (l *lookup) search(ctx context.Context, sources []source) {
	o := l.owner
	s := &search{query: tier.Query{Shelves: slices.Clone(l.Shelves), Each: l.Each}, party: l.client.party, deadline: o.scheduler.Now().Add(findTime)}
	for k, t := range l.match(true) {
		if t == proto.NoTier {
			s.query.Keys = append(s.query.Keys, l.Keys[k])
		}
	}
	s.found = make([]bool, len(s.query.Keys))
	ctx, cancel := o.scheduler.WithTimeout(ctx, searchTime)
	defer cancel()
	for gap := slices.Index(s.found, false); gap >= 0 && o.life.Err() == nil; gap = slices.Index(s.found, false) {
		for i := range sources {
			if from := &sources[i]; !from.busy && from.lacks < gap && o.scheduler.Now().Before(s.deadline) {
				s.ask(from, gap)
			}
		}
		if !slices.ContainsFunc(sources, func(from source) bool { return from.busy }) || o.await(ctx, s.answered.Next()) != nil {
			return
		}
	}
}

// ask starts a tier's answer for the keys from gap on. It runs on if the lookup stops waiting: cancelling would cost the tier its connections.
func (s *search) ask(from *source, gap int) {
	o, t, q, first := from.owner, from.openTier, s.query, from.lacks < 0
	from.lacks, q.Keys = len(q.Keys), q.Keys[gap:]
	if t.level.stats.Lookups++; !t.finds.Admits(s.party, 0) {
		t.level.stats.FailedLookups++
		return
	}
	t.finds.Take(s.party, 0)
	from.busy = true
	o.spawn(func() {
		ctx, cancel := o.scheduler.WithTimeout(o.life, s.deadline.Sub(o.scheduler.Now()))
		defer cancel()
		// A call into a stalled mount does not return to be judged.
		overdue := o.after(searchTime, func() { t.judgeFind(errSlowFind, false) })
		found, err := t.Find(ctx, q)
		inTime := overdue.Stop()
		found = found[:min(len(found), len(q.Keys))]

		o.mu.Lock()
		defer o.unlock()
		t.finds.Give(s.party, 0)
		if inTime {
			// Only a lookup's first question has the full time.
			t.judgeFind(err, errors.Is(err, context.DeadlineExceeded) && (!first || len(found) > 0))
		}
		if t.state == down {
			found = nil
		}
		t.remember(q, found)
		if from.busy = false; !q.Each {
			from.lacks = gap + len(found)
		}
		for i, hit := range found {
			s.found[gap+i] = s.found[gap+i] || hit
		}
		s.answered.Raise()
	})
}

// judgeFind spares a directory, which is asked only while its scan keeps it busy.
func (t *openTier) judgeFind(err error, excused bool) {
	if err != nil {
		t.level.stats.FailedLookups++
	}
	if !excused && t.dir == nil {
		t.judge(t.owner.life, err)
	}
}

func (t *openTier) remember(q tier.Query, found []bool) {
	x, now := &t.owner.index, t.owner.momentOf(t.owner.scheduler.Now())
	for _, of := range q.Shelves {
		s := x.shelf(of)
		for k, hit := range found {
			if hit && t.mustAsk(true) {
				t.seen.add(x.hash(&s, &q.Keys[k]), now)
			}
		}
	}
}
