package owner

import (
	"cmp"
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
// It may outlive the lookup, so it shares no memory with it.
type search struct {
	keys     []proto.Key
	each     bool
	party    *party
	deadline time.Time
	// questions has each once, and alternatives has those of each.
	questions    []*question
	alternatives [][]*question
	// leading is the first that was asked.
	leading  *question
	answered sched.Signal
}

// A question is an alternative's shelves in one namespace. Those in another may be in another tier, or on another peer.
type question struct {
	shelves []proto.Shelf
	found   []bool
	sources []source
}

// A source is a tier for one question.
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
	o, s := l.owner, l.newSearch(sources)
	ctx, cancel := o.scheduler.WithTimeout(ctx, searchTime)
	defer cancel()
	for gap := s.nextGap(0); gap < len(s.keys) && o.life.Err() == nil; gap = s.nextGap(gap) {
		busy := false
		for _, q := range s.questions {
			wanted := !q.found[gap] || s.each && slices.Contains(q.found[gap:], false)
			for i := range q.sources {
				from := &q.sources[i]
				if wanted && !from.busy && from.lacks < gap && o.scheduler.Now().Before(s.deadline) {
					s.ask(q, from, gap)
				}
				busy = busy || from.busy
			}
		}
		if !busy || o.await(ctx, s.answered.Next()) != nil {
			return
		}
	}
}

func (l *lookup) newSearch(sources []source) *search {
	s := &search{each: l.Each, party: l.client.party, deadline: l.owner.scheduler.Now().Add(findTime), alternatives: make([][]*question, 1+len(l.Others))}
	l.match(true)
	for k, t := range l.tiers {
		if t == proto.NoTier {
			s.keys = append(s.keys, l.Keys[k])
		}
	}
	// Splits may have shares in common.
	known := map[proto.Shelf]*question{}
	for rest := l.shelves; len(rest) > 0; {
		var shelves []proto.Shelf
		for _, next := range rest {
			if next.alternative != rest[0].alternative || next.Namespace != rest[0].Namespace {
				break
			}
			shelves = append(shelves, next.Shelf)
		}
		q := known[shelves[0]]
		if q == nil || !slices.Equal(q.shelves, shelves) {
			q = &question{shelves: shelves, found: l.indexed(rest[:len(shelves)], s.keys), sources: slices.Clone(sources)}
			known[shelves[0]], s.questions = q, append(s.questions, q)
		}
		s.alternatives[rest[0].alternative] = append(s.alternatives[rest[0].alternative], q)
		rest = rest[len(shelves):]
	}
	return s
}

// indexed reports which of the keys that the lookup has missed are whole on some of its shelves.
func (l *lookup) indexed(shelves []offer, keys []proto.Key) []bool {
	found := make([]bool, len(keys))
	if len(shelves) == len(l.shelves) {
		return found
	}
	for k := range keys {
		found[k] = true
		for i := 0; i < len(shelves) && found[k]; i++ {
			found[k] = l.owner.index.find(&shelves[i].shelf, &keys[k]).tier(shelves[i].AllRanks()) != proto.NoTier
		}
	}
	return found
}

// nextGap returns the first key from one on that no alternative is known to have, or the number of keys.
func (s *search) nextGap(key int) int {
	has := func(alternative []*question) bool {
		return !slices.ContainsFunc(alternative, func(q *question) bool { return !q.found[key] })
	}
	for key < len(s.keys) && slices.ContainsFunc(s.alternatives, has) {
		key++
	}
	return key
}

// ask starts a tier's answer for the keys from gap on. It runs on if the lookup stops waiting: cancelling would cost the tier its connections.
func (s *search) ask(about *question, from *source, gap int) {
	o, t, q := from.owner, from.openTier, tier.Query{Shelves: about.shelves, Keys: s.keys[gap:], Each: s.each, Expiring: from.owner.expiries.met}
	first, erased := from.lacks < 0, o.erasures.ended
	from.lacks = len(s.keys)
	if t.level.stats.Lookups++; !t.finds.Admits(s.party, 0) {
		t.level.stats.FailedLookups++
		return
	}
	t.finds.Take(s.party, 0)
	// One slow moment must not count against a tier once for each question.
	s.leading = cmp.Or(s.leading, about)
	aside := about != s.leading
	from.busy = true
	o.spawn(func() {
		ctx, cancel := o.scheduler.WithTimeout(o.life, s.deadline.Sub(o.scheduler.Now()))
		defer cancel()
		overdue := o.after(t.findPatience(), func() { t.judgeFind(errSlowFind, aside) })
		found, err := t.Find(ctx, q)
		inTime := overdue.Stop()
		found = found[:min(len(found), len(q.Keys))]

		o.mu.Lock()
		defer o.unlock()
		t.finds.Give(s.party, 0)
		if inTime {
			// Only a lookup's first question has the full time.
			t.judgeFind(err, aside || errors.Is(err, context.DeadlineExceeded) && (!first || len(found) > 0))
		}
		if t.state == down || o.erasures.ended != erased {
			found = nil
		}
		t.remember(q, found)
		if from.busy = false; !q.Each {
			from.lacks = gap + len(found)
		}
		for i, hit := range found {
			about.found[gap+i] = about.found[gap+i] || hit
		}
		s.answered.Raise()
	})
}

// findPatience is when a Find that has not returned counts as failed.
// One that ends with its context, however late on a busy host, then tells whether it was only throttled.
func (t *openTier) findPatience() time.Duration {
	if t.level.punctual {
		return t.owner.config.retryPause() + searchTime
	}
	return searchTime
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
