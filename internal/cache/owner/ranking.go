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
	index      *index
	identities *identities
	policy     policy.Policy
	number     int
	// asideCount is how many entries are aside.
	asideCount int
	// run is scratch space for the handles of one lookup.
	run []policy.Handle
}

func newRanking(o *Owner, number int) ranking {
	return ranking{index: &o.index, identities: &o.identities, policy: o.config.policies[number], number: number}
}

// keeps reports whether an entry has to stay.
func (k *ranking) keeps(e *entry) bool {
	if k.number == onDisk {
		return e.holds > 0 || e.fileUsers > 0
	}
	return e.holds > 0 && e.lacksFile() || e.busyInRAM()
}

// busyInRAM reports whether a lease, I/O or a protected write needs the entry in the arena.
func (e *entry) busyInRAM() bool {
	return e.anyResident(func(r *resident) bool { return r.pins > 0 }) || e.anyWrite(func(w *write) bool { return w.protected })
}

func (k *ranking) knows(e *entry) bool { return e.handles[k.number] != policy.None }

// enrol tells the policy of an entry, unless it knows it already.
func (k *ranking) enrol(e *entry, s *shelf, parentKey *proto.Key) {
	if k.knows(e) {
		return
	}
	newcomer := policy.Chunk{Ref: e.ref, ID: k.index.hash(s, &e.key)}
	if *parentKey != (proto.Key{}) {
		if parent := k.index.find(s, parentKey); parent != nil {
			newcomer.Parent = parent.handles[k.number]
		}
		newcomer.Orphan = newcomer.Parent == policy.None && !k.inOtherSplit(s, parentKey)
	}
	e.handles[k.number] = k.policy.Add(newcomer)
}

// inOtherSplit reports whether a chunk is here under another split of its identity. What follows it is then within a lookup's reach.
func (k *ranking) inOtherSplit(own *shelf, key *proto.Key) bool {
	id := k.identities.byStem[own.Namespace.Stem()]
	return id != nil && len(id.records) > 1 && slices.ContainsFunc(id.shelves, func(other shelf) bool {
		if other.Namespace == own.Namespace {
			return false
		}
		e := k.index.find(&other, key)
		return e != nil && k.knows(e)
	})
}

// update restores an entry that may go again, and takes one that has left out of the policy.
func (k *ranking) update(e *entry, present, kept bool) {
	if flag := aside << k.number; e.is(flag) && (!present || !kept) {
		e.flags &^= flag
		k.asideCount--
		k.policy.Restore(e.handles[k.number])
	}
	if !present && k.knows(e) {
		k.policy.Remove(e.handles[k.number])
		e.handles[k.number] = policy.None
	}
}

// victim takes the least valuable entry that may go, and that the caller wants, out of the policy. It may be nil.
func (k *ranking) victim(wanted func(*entry) bool) *entry {
	var unwanted []policy.Handle
	ref, ok := k.policy.Evict(func(ref uint32) bool {
		switch e := k.index.at(ref); {
		case k.keeps(e):
			e.flags |= aside << k.number
			k.asideCount++
		case wanted(e):
			return true
		default:
			unwanted = append(unwanted, e.handles[k.number])
		}
		return false
	})
	for _, h := range slices.Backward(unwanted) {
		k.policy.Restore(h)
	}
	if !ok {
		return nil
	}
	e := k.index.at(ref)
	e.handles[k.number] = policy.None
	return e
}

// touch passes a lookup's hits to the policy, in runs of parent and child, or apart if they are not known to be that.
func (k *ranking) touch(entries []*entry, apart bool) {
	run := k.run[:0]
	for i, e := range entries {
		known := e != nil && k.knows(e)
		if known {
			run = append(run, e.handles[k.number])
		}
		if len(run) > 0 && (apart || !known || i == len(entries)-1) {
			k.policy.Touch(run)
			run = run[:0]
		}
	}
	k.run = run
}
