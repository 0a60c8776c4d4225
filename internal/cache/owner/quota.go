package owner

import (
	"fmt"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A tenant at its quota makes room among its own chunks, in an order of its own. When the whole place is full, its one ranking decides.

const (
	// The configured policy takes up to a megabyte, so only this many orders of unnamed tenants get it, and one more for so much RAM.
	baseLearning, bytesPerLearning = 64, 128 << 20
	// maxMoved bounds the chunks that change their policy in one hold of the mutex.
	maxMoved = 1 << 16
	// promptChunks of them are taken for one request.
	promptChunks = 16
)

var (
	errRAMQuota  = fmt.Errorf("%w: its tenant's quota of RAM is too small for it, or taken by chunks that are held, pinned or wait to be written", proto.ErrDropped)
	errDiskQuota = fmt.Errorf("%w: its tenant's quota of disk is too small for it, or taken by chunks that are held, pinned or in use", proto.ErrDropped)
)

func (s *tenants) newOrder(place int, p policy.Policy) *ranking {
	return &ranking{owner: s.owner, policy: p, place: place, number: rankings + place}
}

// promote gives an unnamed tenant the configured policy, if one is left. The first few go to whoever comes, since
// a policy learns best from the start. The rest are for those with a sixteenth of their quota, among many small ones.
func (s *tenants) promote(a *account, place int) {
	k := a.orders[place]
	used, quota := [rankings]int64{a.ramBytes, a.diskBytes}[place], [rankings]int64{a.RAMBytes, a.DiskBytes}[place]
	most := baseLearning + int(s.owner.config.RAMBytes/bytesPerLearning)
	if k.settled || a.lasting() || k.asideCount > 0 || s.learning == most || s.learning >= baseLearning/2 && used < quota/16 || k.policy.Len() > maxMoved {
		return
	}
	next := s.owner.config.newPolicy()
	for k.policy.Len() > 0 {
		ref, _ := k.policy.Evict(func(uint32) bool { return true }) // None is aside.
		e := s.owner.index.at(ref)
		*k.handle(e) = next.Add(policy.Chunk{Ref: ref, ID: s.owner.index.hashOf(e), Along: next.Len()%promptChunks > 0})
	}
	s.rings.Free(k.policy)
	k.policy, k.settled = next, true
	s.learning++
}

// victim returns the least valuable of the account's entries in a place, or nil.
func (a *account) victim(place int, wanted func(*entry) bool) *entry {
	return a.orders[place].victim(wanted)
}

// quotaAdmits is hasRoom for the quota of a lease's tenant.
func (m *ram) quotaAdmits(l *lease, own *entry) bool {
	s := &m.owner.tenants
	if !s.limited[inRAM] {
		return true
	}
	a := s.find(l.shelf.Tenant)
	if a == nil {
		limit := m.owner.config.DefaultQuota.RAMBytes
		return limit == 0 || l.size() <= limit
	}
	fits := func() bool { return a.RAMBytes == 0 || m.leavesRoom(a.RAMBytes-a.keptBytes, l, own) }
	if !fits() {
		m.shed(l.party)
	}
	return fits()
}

// quotaWillFree reports whether a lease that its quota does not admit is to wait. Only a patient one waits for I/O, since it holds up its client's others.
func (m *ram) quotaWillFree(l *lease, patient bool) bool {
	a := m.owner.tenants.find(l.shelf.Tenant)
	if a == nil || l.size() > a.RAMBytes {
		return false
	}
	return patient && !l.party.guest && a.awaited+a.writes > 0 ||
		a.granted > 0 && (l.party.granted.Parts > 0 || m.owner.leases.waitUntil(a.heard.Add(stalledAfter)))
}

// evictForQuota makes the room that quotaAdmits has promised, and returns false if newcomer is itself the entry to give up.
func (m *ram) evictForQuota(l *lease, newcomer *entry) bool {
	if !m.owner.tenants.limited[inRAM] {
		return true
	}
	for a := m.owner.tenants.find(l.shelf.Tenant); a.overRAM(l.size()); {
		victim := a.victim(inRAM, func(e *entry) bool { return e != newcomer || a.orders[inRAM].asideCount == 0 })
		assert(victim != nil, "what a tenant does not keep can be evicted")
		if m.evict(victim); victim == newcomer {
			return false
		}
	}
	return true
}

// overRAM reports whether bytes more would break the quota. a may be nil.
func (a *account) overRAM(bytes int64) bool {
	return a != nil && a.RAMBytes > 0 && a.ramBytes+bytes > a.RAMBytes
}

// mayLease is the budget for leases within a quota: a party gets half of what others' leases and the pins leave of it, or one part.
func (s *tenants) mayLease(l *lease, reading bool) bool {
	if !s.limited[inRAM] {
		return true
	}
	a := s.find(l.shelf.Tenant)
	if a == nil || a.RAMBytes == 0 {
		return true
	}
	own := a.leased.UsedBy(l.party)
	_, pinnedBytes := s.owner.pins.ramBytes(a.tag)
	left := a.RAMBytes - (a.leased.Used().Bytes - own.Bytes) - pinnedBytes
	// A slow read must not keep a hit waiting.
	return own.Parts == 0 || own.Bytes+l.size() <= left/2 || !reading && l.party.granted.Parts == 0
}

// chargeTenant follows a lease into its party's amount, with 1, or out of it, with -1.
func (l *lease) chargeTenant(change int) {
	if change > 0 {
		l.account = l.owner.tenants.find(l.shelf.Tenant)
		l.account.leased.Take(l.party, l.size())
	} else {
		l.account.leased.Give(l.party, l.size())
	}
	if a := l.account; l.charged == &l.party.awaited {
		a.awaited += change
	} else {
		a.granted, a.heard = a.granted+change, l.owner.scheduler.Now()
	}
}

func (w *write) diskBytes() int64 { return format.DiskBytes(w.resident.fileBytes()) }

// mayWrite keeps files that are being written, which cannot be evicted, from taking a whole quota.
func (a *account) mayWrite(w *write) bool {
	return a.DiskBytes == 0 || a.writingBytes == 0 || a.writingBytes+w.diskBytes() <= a.DiskBytes/4
}

// keepQuota evicts an account's files until those that are being written fit too. w, if not nil, is one of those writes, and its own entry may be the victim.
func (k *disk) keepQuota(op *operation, a *account, w *write) (err error) {
	var newcomer *entry
	switch {
	case a.DiskBytes == 0:
		return nil
	case w != nil && w.diskBytes() > a.DiskBytes:
		return errDiskQuota
	case w != nil:
		newcomer = w.entry
		newcomer.fileUsers-- // This write is no reason for it to stay.
		k.review(newcomer)
	}
	var removals []removal
	// Far above a smaller quota, a write frees only its own room, and the directory's ticks the rest.
	excess := a.diskBytes + a.writingBytes - a.DiskBytes
	if w != nil && a.place.Queued() {
		excess = min(excess, w.diskBytes())
	}
	for excess > 0 && err == nil && (w != nil || len(removals) < sweepBatch) {
		e := a.victim(onDisk, func(*entry) bool { return true })
		if e == nil {
			err = errDiskQuota
			break
		} else if e == newcomer {
			err = errEvicted
		}
		excess -= e.diskBytes()
		removals = k.evict(e, removals)
	}
	if w != nil {
		newcomer.fileUsers++
	}
	if failure := k.remove(op, removals); err == nil {
		err = failure
	}
	return err
}

// trimQuotas restores those that a smaller setting has broken.
func (k *disk) trimQuotas(op *operation) {
	overfull := &k.owner.tenants.overfull
	for left := overfull.Len(); left > 0 && overfull.Len() > 0 && op.ctx.Err() == nil; {
		if a := overfull.Head(); a.diskBytes <= a.DiskBytes {
			a.place.Leave()
			left--
		} else if overfull.Push(a, &a.place); k.keepQuota(op, a, nil) != nil {
			left--
		}
	}
}
