package owner

import (
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// slackDivisor sets the share of the arena that may lie free, beyond what a part
// needs, in the search for long extents.
const slackDivisor = 32

var (
	errArenaTaken = fmt.Errorf("%w: everything in the arena is held or waits to be written", proto.ErrDropped)
	errDeclined   = fmt.Errorf("%w: the arena is full of chunks that the policy values more", proto.ErrDropped)
)

// startStore gives a store its extents.
func (o *Owner) startStore(l *lease) outcome {
	var room [writerSlots]*writer
	behind := o.openWriters(room[:0])
	if l.batch.Wait && slices.ContainsFunc(behind, func(w *writer) bool { return !w.mayProtect(l.Bytes) }) {
		return needsBudget
	}
	// With nothing behind the arena, a newcomer competes for its place. Otherwise it has to pass through.
	var newcomer *entry
	if len(behind) == 0 {
		newcomer = o.index.obtain(&l.shelf, &l.Part.Key)
		o.enrol(o.ram(), newcomer, &l.shelf, &l.Parent)
	}
	extents, declined := o.allocate(l, newcomer)
	switch {
	case declined:
		o.dropStore(l, errDeclined)
	case extents != nil:
		e, r := o.attach(l, extents)
		if len(o.dirs) > 0 {
			o.enrol(o.disk(), e, &l.shelf, &l.Parent)
		}
		for i := 0; i < len(behind) && l.batch.Wait; i++ {
			behind[i].protect(r)
		}
		o.grant(l, e, r, proto.RAM, proto.Timing{})
	case l.batch.Wait || o.moving > 0:
		return needsRoom
	default:
		o.dropStore(l, errArenaTaken)
	}
	return leftQueue
}

func (o *Owner) dropStore(l *lease, cause error) {
	o.stats.DroppedStores++
	o.refuse(l, cause)
}

// allocate evicts until a lease's part fits. It returns no extents if too much has
// to stay, or if newcomer, which may be nil, is itself the entry to give up.
func (o *Owner) allocate(l *lease, newcomer *entry) (extents []arena.Extent, declined bool) {
	size, node := proto.RoundUp(l.Bytes), l.batch.Node
	for {
		if extents := o.space.AllocateLong(size, node); extents != nil {
			return extents, false
		}
		fits := o.space.FreeBytes() >= size
		var victim *entry
		if o.space.FreeBytes() < size+o.config.RAMBytes/slackDivisor {
			// The newcomer may lose only on its merits: not for tidiness, nor because a worse
			// chunk is busy, nor to extents that hold no chunk at all.
			spared := fits || size > o.config.RAMBytes-o.detachedBytes
			victim = o.victim(o.ram(), func(e *entry) bool {
				if e == newcomer {
					return !spared && e.mayLeaveRAM()
				}
				mayGo := e.mayLeaveRAM()
				spared = spared || !mayGo
				return mayGo
			})
		}
		if victim == nil {
			return o.space.Allocate(size, node), false
		}
		o.evictFromRAM(victim)
		if victim == newcomer {
			return nil, true
		}
	}
}

func (e *entry) mayLeaveRAM() bool {
	for r := e.residents; r != nil; r = r.next {
		if r.pins > 0 || r.protected != 0 {
			return false
		}
	}
	return e.holds == 0 || e.inRAM&^e.onDisk == 0
}

func (o *Owner) evictFromRAM(e *entry) {
	if e.residents != nil {
		o.stats.RAMEvictions++
	}
	for r := e.residents; r != nil; r = r.next {
		for slot := range int(writerSlots) {
			if w := r.writeIn(slot); w != nil {
				o.finishWrite(w, w.writer.errTooSlow)
			}
		}
		o.space.Free(r.extents)
		o.countParts(e.shelf.Value().Namespace, "", -1)
	}
	e.residents, e.inRAM = nil, 0
	o.settle(e)
}

// attach gives a lease's part a place in the arena, yet to be filled.
func (o *Owner) attach(l *lease, extents []arena.Extent) (*entry, *resident) {
	e := o.index.obtain(&l.shelf, &l.Part.Key)
	e.residents = &resident{next: e.residents, extents: extents, bytes: l.Bytes, rank: l.Part.Rank}
	o.countParts(l.shelf.Namespace, l.batch.Label, 1)
	o.enrol(o.ram(), e, &l.shelf, &l.Parent)
	return e, e.residents
}

// discard takes a resident that is not to be loaded out of its entry. Its extents stay
// out of use while it is pinned. Leases that wait for it are served afresh.
func (o *Owner) discard(e *entry, r *resident) {
	link := &e.residents
	for *link != r {
		link = &(*link).next
	}
	*link, r.next, r.detached = r.next, nil, true
	o.countParts(e.shelf.Value().Namespace, "", -1)
	o.detachedBytes += proto.RoundUp(r.bytes)
	for _, w := range o.writers {
		w.unprotect(r)
	}
	o.settle(e)
	o.wake(r, o.serve)
}

func (o *Owner) unpin(r *resident) {
	if r.pins--; r.pins == 0 && r.detached {
		o.detachedBytes -= proto.RoundUp(r.bytes)
		o.space.Free(r.extents)
	}
}
