package owner

import (
	"cmp"
	"time"

	"github.com/telpher-io/telpher/internal/cache/fair"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// tenants has an account for each that has an entry, or that a quota names.
type tenants struct {
	owner *Owner
	byTag map[proto.Tenant]*account
	// none is that of the chunks without a tenant, which stays.
	none *account
	// limited says whether any tenant has a quota in each place. If not, nobody pays for them.
	limited [rankings]bool
	// Unnamed tenants start with an order from rings. learning counts those that have got the configured policy since.
	rings    policy.Rings
	learning int
	// unnamed adds up the use of all that no quota names, and outlasts their accounts.
	unnamed usage
	// overfull has those of which a scan has found more than their quota.
	overfull fair.Queue[*account]
}

// An account is the books on one tenant.
type account struct {
	holdings
	usage
	proto.Quota
	tag     proto.Tenant
	named   bool
	entries int
	// orders has its own entries in each place where it has a quota, or nil. They are in that place's ranking too.
	orders [rankings]*ranking

	// keptBytes is what eviction cannot free of its room in the arena, and writingBytes what its running writes add to the directories.
	keptBytes, writingBytes int64
	// granted and awaited count its leases, of which one was last granted or ended when heard. writes counts the pending ones.
	granted, awaited, writes int
	heard                    time.Time
	// leased has both kinds, by party.
	leased fair.Budget[*party]
	place  fair.Place[*account]
}

// usage is what a tenant or an identity has got out of the cache.
type usage struct {
	hits, misses, storedPlainBytes, storedBytes int64
	saved                                       time.Duration
}

func (u *usage) add(more usage) {
	*u = usage{u.hits + more.hits, u.misses + more.misses, u.storedPlainBytes + more.storedPlainBytes, u.storedBytes + more.storedBytes, u.saved + more.saved}
}

func (s *tenants) open() {
	s.byTag = map[proto.Tenant]*account{}
	for tag := range s.owner.config.Quotas {
		s.add(tag)
	}
	s.none = s.add(proto.Tenant{})
	for _, a := range s.byTag {
		s.limited[inRAM] = s.limited[inRAM] || a.RAMBytes > 0 || s.owner.config.DefaultQuota.RAMBytes > 0
		s.limited[onDisk] = s.limited[onDisk] || a.DiskBytes > 0 || s.owner.config.DefaultQuota.DiskBytes > 0
	}
}

// quota returns a tenant's, whether or not it has an account.
func (s *tenants) quota(tag proto.Tenant) (q proto.Quota, named bool) {
	if q, named = s.owner.config.Quotas[tag]; !named {
		q = s.owner.config.DefaultQuota
	}
	q.TTL = cmp.Or(q.TTL, s.owner.config.TTL)
	return q, named
}

// ttl is a tier.TTL. It needs no mutex.
func (s *tenants) ttl(tag proto.Tenant) time.Duration {
	q, _ := s.quota(tag)
	return q.TTL
}

// add returns a tenant's account, which may be new.
func (s *tenants) add(tag proto.Tenant) *account {
	if a := s.byTag[tag]; a != nil {
		return a
	}
	a := &account{tag: tag}
	a.Quota, a.named = s.quota(tag)
	for place, limit := range [rankings]int64{a.RAMBytes, a.DiskBytes} {
		switch {
		case limit > 0 && a.lasting():
			a.orders[place] = s.newOrder(place, s.owner.config.newPolicy())
		case limit > 0:
			a.orders[place] = s.newOrder(place, s.rings.New())
		}
	}
	s.byTag[tag] = a
	return a
}

func (a *account) lasting() bool { return a.named || a.tag == proto.Tenant{} }

// find returns a tenant's account, or nil.
func (s *tenants) find(tag proto.Tenant) *account {
	if tag == (proto.Tenant{}) {
		return s.none
	}
	return s.byTag[tag]
}

func (s *tenants) of(e *entry) *account { return s.find(e.shelf.Value().Tenant) }

// leave follows the removal of one of an account's entries.
func (s *tenants) leave(a *account) {
	if a.entries--; a.entries > 0 || a.lasting() {
		return
	}
	for _, order := range a.orders {
		if order != nil && !s.rings.Free(order.policy) {
			s.learning--
		}
	}
	a.place.Leave()
	delete(s.byTag, a.tag)
}

// use adds to the figures of a shelf's tenant and identity.
func (o *Owner) use(s *proto.Shelf, more usage) {
	a := o.tenants.find(s.Tenant)
	if a != nil {
		a.add(more)
	}
	if a == nil || !a.lasting() {
		o.tenants.unnamed.add(more)
	}
	if id := o.identities.byStem[s.Namespace.Stem()]; id != nil {
		id.add(more)
	}
}
