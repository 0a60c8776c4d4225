package owner

import (
	"slices"

	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// The places whose content the owner decides.
const (
	inRAM = iota
	onDisk
	rankings
)

// A ranking orders the entries of the arena, or of the directories, for eviction. An entry that has to
// stay is set aside the first time that it comes up, so holds and leases add nothing to later evictions.
type ranking struct {
	owner  *Owner
	policy policy.Policy
	// number is its place, or for a tenant's own order that plus rankings.
	place, number int
	// asideCount is how many entries are aside.
	asideCount int
	// settled says that a tenant's own order has been promoted.
	settled bool
	// run is scratch space for the handles of one lookup.
	run []policy.Handle
}

func newRanking(o *Owner, place int) ranking {
	return ranking{owner: o, policy: o.config.newPolicy(), place: place, number: place}
}

// handle returns where the entry's name in the policy is kept.
func (k *ranking) handle(e *entry) *policy.Handle {
	if k.number < rankings {
		return &e.handles[k.number]
	}
	return &k.owner.index.ownHandles.at(e.ref)[k.place]
}

// within returns the order of the entry's tenant in the same place, or nil if it has none or k is that. An entry is in both or in neither.
func (k *ranking) within(e *entry) *ranking {
	if s := &k.owner.tenants; s.limited[k.place] && k.number < rankings {
		return s.of(e).orders[k.place]
	}
	return nil
}

// keeps reports whether an entry has to stay.
func (k *ranking) keeps(e *entry) bool {
	if k.owner.pins.keep(e, k.place) {
		return true
	} else if k.place == onDisk {
		return e.holds > 0 || e.fileUsers > 0
	}
	return e.holds > 0 && e.lacksFile() || e.busyInRAM()
}

// spares reports whether an entry is to stay as long as any other can go.
func (k *ranking) spares(e *entry) bool { return e.is(favoured) && k.place == inRAM }

// busyInRAM reports whether a lease, I/O or a protected write needs the entry in the arena.
func (e *entry) busyInRAM() bool {
	return e.anyResident(func(r *resident) bool { return r.pins > 0 }) || e.anyWrite(func(w *write) bool { return w.protected })
}

func (k *ranking) knows(e *entry) bool { return *k.handle(e) != policy.None }

// enrol tells the policy of an entry, unless it knows it already.
func (k *ranking) enrol(e *entry, s *shelf, parentKey *proto.Key) {
	k.enrolAlong(e, s, parentKey, false)
}

func (k *ranking) enrolAlong(e *entry, s *shelf, parentKey *proto.Key, along bool) {
	if k.knows(e) {
		return
	}
	own := k.within(e)
	newcomer := policy.Chunk{Ref: e.ref, ID: k.owner.index.hash(s, &e.key), Along: along, Apart: own != nil}
	if *parentKey != (proto.Key{}) {
		if parent := k.owner.index.find(s, parentKey); parent != nil {
			newcomer.Parent = *k.handle(parent)
		}
		newcomer.Orphan = newcomer.Parent == policy.None && !k.inOtherSplit(s, parentKey)
	}
	*k.handle(e) = k.policy.Add(newcomer)
	if own != nil {
		k.owner.tenants.promote(k.owner.tenants.of(e), k.place)
		own.enrolAlong(e, s, parentKey, along)
	}
}

// inOtherSplit reports whether a chunk is here under another split of its identity. What follows it is then within a lookup's reach.
func (k *ranking) inOtherSplit(own *shelf, key *proto.Key) bool {
	id := k.owner.identities.byStem[own.Namespace.Stem()]
	return id != nil && len(id.records) > 1 && slices.ContainsFunc(id.shelves, func(other proto.Shelf) bool {
		if other.Tenant = own.Tenant; other.Namespace == own.Namespace {
			return false
		}
		e := k.owner.index.find(new(k.owner.index.shelf(other)), key)
		return e != nil && k.knows(e)
	})
}

// update restores an entry that may go again, and takes one that has left out of the policy.
func (k *ranking) update(e *entry, present, kept bool) {
	if flag := aside << k.number; e.is(flag) && (!present || !kept && !k.spares(e)) {
		e.flags &^= flag
		k.asideCount--
		k.policy.Restore(*k.handle(e))
	}
	if !present && k.knows(e) {
		k.policy.Remove(*k.handle(e))
		*k.handle(e) = policy.None
	}
	if own := k.within(e); own != nil {
		own.update(e, present, kept)
	}
}

// victim takes the least valuable entry that may go, and that the caller wants, out of the policy. It may be nil.
func (k *ranking) victim(wanted func(*entry) bool) *entry {
	e := k.take(wanted)
	for e == nil && k.place == inRAM && k.owner.favours.yield(k, wanted) {
		e = k.take(wanted)
	}
	if e == nil || !k.owner.tenants.limited[k.place] {
		return e
	}
	// It leaves the other of its two orders too. What a quota evicts is not to take the place's history.
	all := [rankings]*ranking{&k.owner.ram.ranking, &k.owner.disk.ranking}[k.place]
	if k != all {
		all.update(e, true, false)
		all.policy.Forget(*all.handle(e))
		*all.handle(e) = policy.None
	}
	all.update(e, false, false)
	return e
}

func (k *ranking) take(wanted func(*entry) bool) *entry {
	var unwanted []policy.Handle
	ref, ok := k.policy.Evict(func(ref uint32) bool {
		switch e := k.owner.index.at(ref); {
		case k.keeps(e) || k.spares(e):
			e.flags |= aside << k.number
			k.asideCount++
		case wanted(e):
			return true
		default:
			unwanted = append(unwanted, *k.handle(e))
		}
		return false
	})
	for _, h := range slices.Backward(unwanted) {
		k.policy.Restore(h)
	}
	if !ok {
		return nil
	}
	e := k.owner.index.at(ref)
	*k.handle(e) = policy.None
	return e
}

// tell passes a lookup's hits on one shelf to a method of the policy, in runs of parent and child, or apart if they are not known to be that.
func (k *ranking) tell(entries []*entry, apart bool, method func(policy.Policy, []policy.Handle)) {
	run := k.run[:0]
	var last *entry
	for i, e := range entries {
		handle := policy.None
		if e != nil {
			last, handle = e, *k.handle(e)
		}
		if handle != policy.None {
			run = append(run, handle)
		}
		if len(run) > 0 && (apart || handle == policy.None || i == len(entries)-1) {
			method(k.policy, run)
			run = run[:0]
		}
	}
	if k.run = run; last != nil && k.within(last) != nil {
		k.within(last).tell(entries, apart, method)
	}
}
