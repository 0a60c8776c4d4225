package owner

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

const (
	// searchTime bounds how long a lookup or a load waits to hear where a chunk is.
	searchTime = 500 * time.Millisecond
	// findTime is shorter, so that what a tier has learnt when its time is up still arrives.
	findTime = searchTime - 50*time.Millisecond
	// maxFinds bounds the lookups that one backend works on. Further ones do without it.
	maxFinds = 256
)

// A source is a place that a lookup can ask: a backend or, if that is nil, the directories being indexed.
type source struct {
	backend *backend
	busy    bool
	// lacks is the last key that the source is known to lack, or -1 until it has been asked.
	lacks int
}

// A finding is a source's answer for the keys from the given one on.
type finding struct {
	source *source
	from   int
	found  []bool
}

// sourcesFor returns those worth asking about what a lookup has missed.
func (o *Owner) sourcesFor(l *lookup) (sources []source) {
	if len(l.tiers) == len(l.Keys) && !slices.Contains(l.tiers, proto.NoTier) {
		return nil
	}
	if o.anyScanning() {
		sources = append(sources, source{lacks: -1})
	}
	for _, b := range o.backends {
		if b.failure == nil && !l.Local {
			sources = append(sources, source{backend: b, lacks: -1})
		}
	}
	return sources
}

// missed returns the question for the sources. It may outlive the lookup, so it shares no memory with it.
func (o *Owner) missed(l *lookup) tier.Query {
	q := tier.Query{Shelves: slices.Clone(l.Shelves), Each: l.Each}
	for k, t := range o.match(l, true) {
		if t == proto.NoTier {
			q.Keys = append(q.Keys, l.Keys[k])
		}
	}
	return q
}

// search asks all sources at once, and leaves what they find in the index and the sightings.
// Where one carries a prefix past a key that another lacks, that other is asked for the rest.
// It gives the mutex up while it waits.
func (o *Owner) search(ctx context.Context, q tier.Query, sources []source) {
	deadline := time.Now().Add(findTime)
	ctx, cancel := context.WithTimeout(ctx, searchTime)
	defer cancel()
	findings := make(chan finding, len(sources))
	found := make([]bool, len(q.Keys))
	for gap := 0; gap < len(q.Keys) && o.life.Err() == nil; {
		for i := range sources {
			if s := &sources[i]; !s.busy && s.lacks < gap && time.Now().Before(deadline) {
				o.ask(s, q, gap, deadline, findings)
			}
		}
		if !slices.ContainsFunc(sources, func(s source) bool { return s.busy }) {
			return
		}
		o.mu.Unlock()
		select {
		case f := <-findings:
			f.enter(found, q.Each)
		case <-ctx.Done():
			gap = len(q.Keys)
		}
		o.mu.Lock()
		for gap < len(found) && found[gap] {
			gap++
		}
	}
}

func (f finding) enter(found []bool, each bool) {
	f.source.busy, f.source.lacks = false, f.from+len(f.found)
	if each {
		f.source.lacks = len(found)
	}
	for i, hit := range f.found {
		found[f.from+i] = found[f.from+i] || hit
	}
}

// ask starts one source's answer. It runs on if the lookup stops waiting: cancelling would cost a tier its connections.
func (o *Owner) ask(s *source, q tier.Query, from int, deadline time.Time, findings chan<- finding) {
	b, first := s.backend, s.lacks < 0
	s.lacks, q.Keys = len(q.Keys), q.Keys[from:]
	if b != nil {
		if b.stats.Lookups++; b.finds >= maxFinds {
			b.stats.FailedLookups++
			return
		}
		b.finds++
	}
	s.busy = true
	o.spawn(func() {
		ctx, cancel := context.WithDeadline(o.life, deadline)
		defer cancel()
		if b == nil {
			findings <- finding{s, from, o.probeAll(ctx, q)}
		} else {
			findings <- finding{s, from, o.find(ctx, b, q, first)}
		}
	})
}

var errSlowFind = fmt.Errorf("no answer to a lookup within %v: %w", searchTime, context.DeadlineExceeded)

// find calls a backend, and takes the mutex itself. Only a lookup's first
// question has the full time, so only its lateness is held against the backend.
func (o *Owner) find(ctx context.Context, b *backend, q tier.Query, first bool) []bool {
	// A call into a stalled mount does not return to be judged.
	overdue := time.AfterFunc(searchTime, func() {
		o.mu.Lock()
		defer o.unlock()
		b.stats.FailedLookups++
		o.judgeBackend(b, errSlowFind)
	})
	found, err := b.Find(ctx, q)
	judged := !overdue.Stop()
	found = found[:min(len(found), len(q.Keys))]

	o.mu.Lock()
	defer o.unlock()
	b.finds--
	if !judged && err != nil {
		b.stats.FailedLookups++
	}
	if excused := errors.Is(err, context.DeadlineExceeded) && (!first || len(found) > 0); !judged && !excused {
		o.judgeBackend(b, err)
	}
	if b.failure != nil {
		return nil
	}
	o.remember(b, q.Shelves, q.Keys, found)
	return found
}

func (o *Owner) remember(b *backend, shelves []proto.Shelf, keys []proto.Key, found []bool) {
	now := momentOf(time.Now())
	for _, of := range shelves {
		s := o.index.shelf(of)
		for k, hit := range found {
			if hit {
				b.seen.add(o.index.hash(&s, &keys[k]), now)
			}
		}
	}
}
