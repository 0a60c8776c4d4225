package kvcache

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/split"
)

var errSlowRecords = fmt.Errorf("%w: no records within %v", ErrUnavailable, announceTime)

// knowledge is the other splits that a session knew of a described identity, at one version of its records.
type knowledge struct {
	link    *link
	version uint64
	*others
}

// others is some splits, the latest first, and what follows from them.
type others struct {
	texts []string

	mu     sync.Mutex
	byHost map[int][]source
}

// known returns what the namespace has last learnt, unless that was in another session.
func (n *Namespace) known(ctx context.Context, l *link) (*knowledge, error) {
	if k := n.knowledge.Load(); k != nil && k.link == l {
		return k, nil
	}
	return n.learn(ctx, l)
}

// learn reads the identity's records. If its splits are the same as before, so is the result's others.
func (n *Namespace) learn(ctx context.Context, l *link) (*knowledge, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, announceTime, errSlowRecords)
	defer cancel()
	l.awaitAnnounced(ctx)
	records, err := l.Records(ctx, n.digest.Stem())
	if err != nil {
		return nil, err
	}
	k, own := &knowledge{l, records.Version, &others{byHost: map[int][]source{}}}, n.identity.split().String()
	for _, r := range slices.Backward(records.List) {
		if r.Digest == n.digest && r.Split != own {
			k.texts = append(k.texts, r.Split)
		}
	}
	if last := n.knowledge.Load(); last != nil && last.link == l && slices.Equal(last.texts, k.texts) {
		k.others = last.others
	}
	n.knowledge.Store(k)
	return k, nil
}

// sources returns what the other splits have for a host's workers. It leaves out those that could not be loaded here.
func (n *Namespace) sources(k *knowledge, host int) []source {
	k.mu.Lock()
	defer k.mu.Unlock()
	all, found := k.byHost[host]
	if found {
		return all
	}
	for _, text := range k.texts {
		theirs, err := split.Parse(text, n.identity.splitGroups())
		var s source
		if err == nil {
			s = n.sourceIn(theirs, host)
			err = n.checkFits(s, k.link.Caps())
		}
		if err == nil {
			all = append(all, s)
		} else {
			n.cache.log.Warn("chunks of another engine's shape will miss", "identity", n.digest, "error", err)
		}
	}
	k.byHost[host] = all
	return all
}

// A search is a query whose own shelves are set, and which is to have the other splits as its alternatives.
type search struct {
	proto.Query
	host      int
	shelvesOf func(source) []proto.Shelf
}

// A finding answers a search. sources has that of each alternative but the first.
type finding struct {
	proto.Answer
	sources []source
	// release gives the hold up, if there is one. It may be called twice.
	release func()
}

// find asks once, or again if something missed and a new split may have it.
func (n *Namespace) find(ctx context.Context, l *link, s search) (finding, error) {
	if !n.identity.described() {
		return n.ask(ctx, l, s, nil)
	}
	k, err := n.known(ctx, l)
	if err != nil {
		return finding{}, err
	}
	first, err := n.ask(ctx, l, s, n.sources(k, s.host))
	if err != nil || first.RecordsVersion == k.version {
		return first, err
	}
	fresh, err := n.learn(ctx, l)
	if err != nil || fresh.others == k.others || len(first.Tiers) == len(s.Keys) && !slices.Contains(first.Tiers, NoTier) {
		return first, nil
	}
	second, err := n.ask(ctx, l, s, n.sources(fresh, s.host))
	if err != nil {
		return first, nil
	}
	if first.release != nil {
		first.release()
	}
	return second, nil
}

// among returns the query in as many of the sources as its limits allow, and those.
func (s *search) among(sources []source) (q proto.Query, taken []source) {
	q, total := s.Query, len(s.Shelves)
	for _, source := range sources {
		shelves := s.shelvesOf(source)
		same := func(other []proto.Shelf) bool { return slices.Equal(other, shelves) }
		fits := len(shelves) <= proto.MaxGroups && len(q.Others)+1 < proto.MaxAlternatives && len(q.Keys)*(total+len(shelves)) <= proto.MaxLookupKeys
		if fits && !same(q.Shelves) && !slices.ContainsFunc(q.Others, same) {
			q.Others, taken, total = append(q.Others, shelves), append(taken, source), total+len(shelves)
		}
	}
	return q, taken
}

// ask makes one lookup.
func (n *Namespace) ask(ctx context.Context, l *link, s search, sources []source) (f finding, err error) {
	q, taken := s.among(sources)
	if f.sources = taken; q.HoldFor != 0 {
		q.Hold = n.cache.numbers.Add(1)
		hold := q.Hold
		f.release = func() { l.Release(hold) }
	}
	if f.Answer, err = l.Lookup(ctx, q); err != nil && f.release != nil {
		f.release() // The owner may have made the hold all the same.
	}
	return f, err
}
