package owner

import (
	"unique"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// An entry is one key of one shelf, with all its ranks. There is one for each
// chunk in any tier, so every field counts.
type entry struct {
	key   proto.Key
	shelf unique.Handle[proto.Shelf]
	// inRAM and onDisk have a bit for each rank that can be loaded from there.
	inRAM, onDisk uint64
	residents     *resident

	ref                   uint32
	ramHandle, diskHandle policy.Handle
	// diskPages is the space that its files take.
	diskPages uint32
	holds     int32
	// fileUsers counts running reads and writes, which keep the files from eviction.
	fileUsers uint8
	// removals counts files' removals under way. A write waits for them, or they would remove its file.
	removals uint8
	// dir is where the files are. It has a meaning only while there are files or fileUsers.
	dir uint8
	// whole is what lookups find, and what subscribers were last told.
	whole bool
}

// A resident is one rank's part in the arena.
type resident struct {
	next    *resident
	extents []arena.Extent
	// writes has the part's pending or running write, if any, in each writer's slot.
	// It is nil while there is none, which keeps a resident within 64 bytes.
	writes *[writerSlots]*write
	bytes  int64
	// pins counts the leases and the I/O that use the extents.
	pins int32
	rank uint8
	// filled is false while a store or a read is still writing to the extents.
	filled bool
	// fetched is set if the bytes come from a backend.
	fetched bool
	// protected has a bit for each writer whose unwritten budget keeps the part here until it is written,
	// and owed one for each whose backend did not get it.
	protected, owed uint8
	// A detached resident belongs to no entry. It only keeps its extents from reuse until its pins are gone.
	detached bool
}

func (r *resident) writeIn(slot int) *write {
	if r.writes == nil {
		return nil
	}
	return r.writes[slot]
}

// setWrite fills a slot, or with nil empties it.
func (r *resident) setWrite(slot int, w *write) {
	if r.writes == nil {
		r.writes = new([writerSlots]*write)
	}
	if r.writes[slot] = w; *r.writes == [writerSlots]*write{} {
		r.writes = nil
	}
}

func (e *entry) part(rank uint8) proto.Part {
	return proto.Part{Shelf: e.shelf.Value(), Key: e.key, Rank: rank}
}

// resident returns a rank's part in the arena. e may be nil.
func (e *entry) resident(rank uint8) *resident {
	if e == nil {
		return nil
	}
	r := e.residents
	for r != nil && r.rank != rank {
		r = r.next
	}
	return r
}

// hasFile reports whether a rank is on disk. e may be nil.
func (e *entry) hasFile(rank uint8) bool { return e != nil && e.onDisk>>rank&1 != 0 }

// tier returns the slowest tier that loading all ranks would use. e may be nil.
func (e *entry) tier(allRanks uint64) proto.Tier {
	switch {
	case e == nil || !e.whole:
		return proto.NoTier
	case e.inRAM == allRanks:
		return proto.RAM
	}
	return proto.Disk
}

// boundForDisk reports whether the entry has files, or may be about to.
func (e *entry) boundForDisk() bool {
	for r := e.residents; r != nil; r = r.next {
		if r.writeIn(fileSlot) != nil || !r.filled {
			return true
		}
	}
	return e.onDisk != 0
}

// settle brings the policies, the subscribers and the index in line with a changed entry.
// It may remove the entry, so the caller must not use it afterwards.
func (o *Owner) settle(e *entry) {
	if whole := e.inRAM|e.onDisk == e.shelf.Value().AllRanks(); whole != e.whole {
		e.whole = whole
		o.announce(e)
	}
	if e.residents == nil && e.ramHandle != policy.None {
		o.ramPolicy.Remove(e.ramHandle)
		e.ramHandle = policy.None
	}
	if e.diskHandle != policy.None && !e.boundForDisk() {
		o.diskPolicy.Remove(e.diskHandle)
		e.diskHandle = policy.None
	}
	if e.residents == nil && e.onDisk == 0 && e.holds == 0 && e.fileUsers == 0 && e.removals == 0 {
		o.index.remove(e)
	}
}

func (o *Owner) announce(e *entry) {
	event := proto.Event{Kind: proto.Stored, Shelf: e.shelf.Value(), Key: e.key}
	if e.whole {
		o.stats.Chunks++
	} else {
		o.stats.Chunks--
		event.Kind = proto.Evicted
	}
	for client := range o.clients {
		if client.notify != nil {
			client.notify(event)
		}
	}
}

// A ranking pairs a policy with the entry field that holds its handle.
type ranking struct {
	policy policy.Policy
	handle func(*entry) *policy.Handle
}

func (o *Owner) ram() ranking {
	return ranking{o.ramPolicy, func(e *entry) *policy.Handle { return &e.ramHandle }}
}

func (o *Owner) disk() ranking {
	return ranking{o.diskPolicy, func(e *entry) *policy.Handle { return &e.diskHandle }}
}

// enrol tells a tier's policy of an entry, unless it knows it already.
func (o *Owner) enrol(t ranking, e *entry, s *shelf, parentKey *proto.Key) {
	if *t.handle(e) != policy.None {
		return
	}
	newcomer := policy.Chunk{Ref: e.ref, ID: o.index.hash(s, &e.key)}
	if *parentKey != (proto.Key{}) {
		if parent := o.index.find(s, parentKey); parent != nil {
			newcomer.Parent = *t.handle(parent)
		}
		newcomer.Orphan = newcomer.Parent == policy.None
	}
	*t.handle(e) = t.policy.Add(newcomer)
}

// victim takes the entry that a tier values least, among those that may go, out of its policy.
func (o *Owner) victim(t ranking, mayGo func(*entry) bool) *entry {
	ref, ok := t.policy.Evict(func(ref uint32) bool { return mayGo(o.index.at(ref)) })
	if !ok {
		return nil
	}
	e := o.index.at(ref)
	*t.handle(e) = policy.None
	return e
}
