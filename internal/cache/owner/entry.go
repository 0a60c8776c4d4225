package owner

import (
	"cmp"
	"unique"
	"unsafe"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/fair"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// An entry is one key of one shelf, with all its ranks. There is one for each
// chunk in the arena or a directory, so every field counts.
type entry struct {
	key   proto.Key
	shelf unique.Handle[proto.Shelf]
	// inRAM and onDisk have a bit for each rank that can be loaded from there.
	inRAM, onDisk uint64
	residents     *resident

	ref uint32
	// handles are its names in the policy of each ranking.
	handles [rankings]policy.Handle
	// diskPages is the space that its files take.
	diskPages uint32
	holds     int32
	// fileUsers counts running reads and writes, which keep the files from eviction.
	fileUsers uint8
	// removals counts files' removals under way. A write waits for them, or they would remove its file.
	removals uint8
	// dir is where the files are. It has a meaning only while there are files or fileUsers.
	dir   uint8
	flags flags
}

type flags uint8

const (
	// whole is what lookups find, and what subscribers were last told.
	whole flags = 1 << iota
	// counted marks an entry during a count of one client's holds.
	counted
	// pinned and favoured mark one that has a pin or a favour.
	pinned
	favoured
	// aside, shifted by a ranking's number, says that its policy has set the entry aside.
	aside
)

func (e *entry) is(flag flags) bool { return e.flags&flag != 0 }

// A resident is one rank's part in the arena. It takes 64 bytes.
type resident struct {
	next *resident
	// firstExtent and extentCount are a slice, in half the space.
	firstExtent *arena.Extent
	// writes lists those that are queued, running or stuck: one for each writer at most.
	writes *write
	// fill is nil once the extents hold the part.
	fill *fill
	// bytes is what it takes as it is stored. While it is being filled, that is the most that it may take.
	bytes, plainBytes int64
	extentCount       int32
	// pins counts the leases and the I/O that use the extents.
	pins        int32
	tokens      uint32
	rank, codec uint8
	// owed has a bit for each writer that did not write it.
	owed  uint8
	marks marks
}

type marks uint8

const (
	// kept says that a resident counts among the bytes that eviction cannot free.
	kept marks = 1 << iota
	// A detached resident belongs to no entry. It only keeps its extents from reuse until its pins are gone.
	detached
	// A damaged resident cannot be loaded. It stays in its entry only until its running writes return.
	damaged
)

func (r *resident) is(mark marks) bool { return r.marks&mark != 0 }

func (r *resident) mark(mark marks, set bool) {
	if r.marks &^= mark; set {
		r.marks |= mark
	}
}

// A fill is the store or the read that is writing to a resident's extents.
type fill struct {
	storer  *Client
	source  *openTier
	waiters fair.Queue[*lease]
}

// newResident returns one that is pinned, and yet to be filled for a lease.
func newResident(l *lease, extents []arena.Extent, by fill) *resident {
	r := &resident{bytes: l.bytes, plainBytes: l.Bytes, rank: l.Part.Rank, pins: 1, fill: &by}
	r.setExtents(extents)
	return r
}

func (r *resident) extents() []arena.Extent { return unsafe.Slice(r.firstExtent, r.extentCount) }

func (r *resident) setExtents(to []arena.Extent) {
	r.firstExtent, r.extentCount = &to[0], int32(len(to))
}

func (r *resident) size() int64 { return proto.RoundUp(r.bytes) }

func (r *resident) form() proto.Form {
	return proto.Form{Codec: r.codec, Tokens: r.tokens, Bytes: r.bytes}
}

func (r *resident) fileBytes() int64 { return format.FileBytes(r.form(), r.plainBytes) }

// savedBytes is the room that its plain bytes would take beyond its own.
func (r *resident) savedBytes() int64 {
	if r.fill != nil {
		return 0
	}
	return proto.RoundUp(r.plainBytes) - r.size()
}

func (r *resident) loadable() bool { return r.fill == nil && !r.is(damaged) }

func (r *resident) writeBy(by *writer) *write {
	w := r.writes
	for w != nil && w.writer != by {
		w = w.next
	}
	return w
}

// anyWrite reports whether a resident of the entry has a write that matches.
func (e *entry) anyWrite(matches func(*write) bool) bool {
	for r := e.residents; r != nil; r = r.next {
		for w := r.writes; w != nil; w = w.next {
			if matches(w) {
				return true
			}
		}
	}
	return false
}

func (e *entry) anyResident(matches func(*resident) bool) bool {
	for r := e.residents; r != nil; r = r.next {
		if matches(r) {
			return true
		}
	}
	return false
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

// ramBytes returns the space that it takes in the arena. e may be nil.
func (e *entry) ramBytes() (total int64) {
	if e == nil {
		return 0
	}
	for r := e.residents; r != nil; r = r.next {
		total += r.size()
	}
	return total
}

func (e *entry) diskBytes() int64 { return int64(e.diskPages) * proto.PageBytes }

// hasFile reports whether a rank is on disk. e may be nil.
func (e *entry) hasFile(rank uint8) bool { return e != nil && e.onDisk>>rank&1 != 0 }

// lacksFile reports whether the arena has a rank that no directory has.
func (e *entry) lacksFile() bool { return e.inRAM&^e.onDisk != 0 }

// tier returns the slowest tier that loading all ranks would use. e may be nil.
func (e *entry) tier(allRanks uint64) proto.Tier {
	switch {
	case e == nil || !e.is(whole):
		return proto.NoTier
	case e.inRAM == allRanks:
		return proto.RAM
	}
	return proto.Disk
}

// obtain returns the entry of a key, adding an empty one if there is none.
func (o *Owner) obtain(s *shelf, key *proto.Key) *entry {
	before := o.index.count
	e := o.index.obtain(s, key)
	if o.index.count > before {
		a := o.tenants.find(s.Tenant)
		if a == nil {
			a = o.tenants.add(s.Tenant)
		}
		if a.entries++; o.pins.has(e) {
			e.flags |= pinned
		}
	}
	return e
}

// settle brings the policies, the subscribers and the index in line with a changed entry.
// It may remove the entry, so the caller must not use it afterwards.
func (o *Owner) settle(e *entry) {
	if (e.inRAM|e.onDisk == e.shelf.Value().AllRanks()) != e.is(whole) {
		e.flags ^= whole
		o.announce(e)
	}
	if e.is(pinned) {
		o.pins.review(e)
	}
	o.ram.review(e)
	if o.disk.review(e); e.residents != nil || e.onDisk != 0 {
		return
	}
	if o.expiries.clear(e); e.holds == 0 && e.fileUsers == 0 && e.removals == 0 {
		o.tenants.leave(o.tenants.of(e))
		o.index.remove(e)
	}
}

func (o *Owner) announce(e *entry) {
	event := proto.Event{Kind: proto.Stored, Shelf: e.shelf.Value(), Key: e.key}
	change := holdings{chunks: 1}
	if !e.is(whole) {
		event.Kind, change.chunks = proto.Evicted, -1
		o.departures.note(o.index.hashOf(e), cmp.Or(o.departures.cause, proto.WasEvicted))
	}
	o.stats.Chunks += change.chunks
	o.identities.count(e, "", change)
	for c := range o.clients.all.All {
		if c.notify != nil && !c.abandoned {
			c.notify(event)
		}
	}
}
