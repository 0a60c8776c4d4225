package kvcache

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A Namespace holds the chunks of one [Identity]. It needs no device and no closing.
type Namespace struct {
	cache    *Cache
	identity Identity
	label    string
	digest   proto.Namespace
	// own is what the identity's own split has for its Host.
	own       source
	knowledge atomic.Pointer[knowledge]
}

// Namespace returns the namespace of an identity. It refuses one whose chunks are larger than a tier.
//
// The cache is told of the identity and its split in the background. The first lookup or job in
// described groups waits for that, which takes half a second at most if other hosts have to be asked.
func (c *Cache) Namespace(identity Identity) (*Namespace, error) {
	if c.zero() {
		return nil, errNoCache
	}
	identity, err := identity.complete()
	if err != nil {
		return nil, err
	}
	label := proto.LabelOf(identity.Label)
	n := &Namespace{cache: c, identity: identity, label: label, digest: identity.digest()}
	n.own = n.ownSource(identity.Host)
	if caps, known := c.caps(); known {
		if err := n.checkFits(n.own, caps); err != nil {
			return nil, err
		}
	}
	c.announce(n.record())
	return n, nil
}

// String returns the identity's digest, as `telpher store ls` shows it.
func (n *Namespace) String() string {
	if n.zero() {
		return ""
	}
	return n.digest.String()
}

// LookupOptions configure a lookup. The zero value finds the longest prefix, and holds nothing.
type LookupOptions struct {
	// Each looks every key up for itself, instead of stopping at the first miss.
	// It suits groups such as sliding windows, whose chunks are useful alone and need no parent.
	Each bool
	// Groups lists the groups that a hit must have. The default is all.
	Groups []int
	// Hold keeps the hits from being evicted until [Match.Release], or for this long,
	// an hour at most. A hold takes no room in the arena: a held chunk may move to disk.
	// It does not reach the tiers that other hosts share. Beside other clients of a server, a
	// client's holds keep half of the capacity, or without files half of the arena: later ones are cut short.
	Hold time.Duration
	// UntilLoaded ends the hold sooner, chunk by chunk, as another Cache or a peer loads every rank's share. It suits a
	// hand-over, whose receiver cannot call Release. This Cache's own loads do not count.
	// Any other's does, even if it is for another request, or by a worker of the same engine that has its own Cache.
	UntilLoaded bool
	// Peek keeps the lookup from counting as a use of its chunks, as suits a repeated one.
	// Other hosts are then not asked again for a hit that they reported in the last 2 seconds.
	Peek bool
	// Local looks only in this host's RAM and directories, and so waits for no other host.
	Local bool
	// Tenant is whose chunks to look for.
	Tenant Tenant
	// Priority is given to the hits in RAM, to steer their eviction. [High] and [Waiting] last for PriorityFor, an hour
	// at most. Unlike a hold they yield, when nothing else can leave and beyond half of RAM. With Peek and Local it is a mere hint.
	// For [Low], set Peek, or this lookup is itself a later use, and leave out the keys that other requests share.
	Priority    Priority
	PriorityFor time.Duration
}

// A Match is the result of a lookup. A chunk is a hit only if every rank has stored it or,
// with described groups, if the engines of one split have stored all that this host's workers need of it.
type Match struct {
	// Prefix is the number of leading keys that hit.
	Prefix int
	// Tiers has the slowest tier that loading each key would use. It has Prefix
	// entries, or with [LookupOptions.Each] one for every key.
	Tiers []Tier
	// Miss is why the first key that missed did.
	Miss Miss

	rates   [proto.Tiers]float64
	release func()
}

// Rate returns the bytes a second, over all ranks, at which a tier has lately served
// loads, so that a caller can decline a hit that is slower than recomputing.
// It is 0 if the tier has served none for a minute.
func (m Match) Rate(tier Tier) float64 {
	if int(tier) >= len(m.rates) {
		return 0
	}
	return m.rates[tier]
}

// Release ends the match's hold, if it has one. Call it once every rank has loaded the chunks.
func (m Match) Release() {
	if m.release != nil {
		m.release()
	}
}

// Lookup finds the chunks of a request, whose keys are given in order. It counts as
// their use, which is what keeps chunks in the cache. Keys times groups may be 262,144 at most.
//
// What this host lacks is asked of the tiers that it shares with others, for half a second at most.
// While the server is down or does not answer within a second, every key misses.
//
// Only lookups count as use, so look a request's whole prefix up even where the GPU still has it.
func (n *Namespace) Lookup(ctx context.Context, keys []Key, opts LookupOptions) (Match, error) {
	if n.zero() {
		return Match{}, errNoNamespace
	}
	if err := n.checkGroups(opts.Groups); err != nil {
		return Match{}, err
	}
	s := n.searchFor(proto.Query{
		Keys: keys, Each: opts.Each, Peek: opts.Peek, Local: opts.Local, HoldFor: opts.Hold, UntilLoaded: opts.UntilLoaded,
		Priority: opts.Priority, PriorityFor: opts.PriorityFor,
	}, opts.Tenant, opts.Groups)
	if err := s.Check(); err != nil {
		return Match{}, err
	}
	answer, err := n.lookup(ctx, s)
	if errors.Is(err, ErrUnavailable) {
		answer.Answer = proto.Answer{Miss: ServerDown}
		if opts.Each {
			answer.Tiers = make([]Tier, len(keys))
		}
	} else if err != nil {
		return Match{}, err
	}
	m := Match{Tiers: answer.Tiers, Miss: answer.Miss, rates: answer.Rates, release: answer.release}
	if m.Prefix = slices.Index(m.Tiers, NoTier); m.Prefix < 0 {
		m.Prefix = len(m.Tiers)
	}
	return m, nil
}

// searchFor completes a query with a tenant's shelves in some groups.
func (n *Namespace) searchFor(q proto.Query, tenant Tenant, groups []int) search {
	shelvesOf := func(s source) []proto.Shelf { return ownedBy(tenant, s.shelves(groups)) }
	q.Shelves, q.Label = shelvesOf(n.own), n.label
	return search{q, n.identity.Host, shelvesOf}
}

func (n *Namespace) lookup(ctx context.Context, s search) (finding, error) {
	l, err := n.cache.acquire()
	if err != nil {
		return finding{}, err
	}
	defer l.users.Done()
	return n.find(ctx, l, s)
}

func (n *Namespace) checkGroups(groups []int) error {
	for _, group := range groups {
		if group < 0 || group >= len(n.own) {
			return proto.Invalidf("group %d: the identity has groups 0 to %d", group, len(n.own)-1)
		}
	}
	if len(n.own.shelves(groups)) == 0 {
		return proto.Invalidf("host %d has no layer of the groups that are looked up", n.identity.Host)
	}
	return nil
}
