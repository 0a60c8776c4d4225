package owner

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A ledger is a policy that knows which entry each of its handles stands for.
type ledger struct {
	policy.Policy
	handles map[uint32]policy.Handle
	misuse  error
}

func newLedger(inner policy.Policy) *ledger {
	return &ledger{Policy: inner, handles: map[uint32]policy.Handle{}}
}

func (l *ledger) Add(c policy.Chunk) policy.Handle {
	if l.handles[c.Ref] != policy.None {
		l.misuse = fmt.Errorf("entry %d was added twice", c.Ref)
	}
	l.handles[c.Ref] = l.Policy.Add(c)
	return l.handles[c.Ref]
}

func (l *ledger) Evict(mayGo func(uint32) bool) (uint32, bool) {
	ref, ok := l.Policy.Evict(mayGo)
	delete(l.handles, ref)
	return ref, ok
}

func (l *ledger) Remove(h policy.Handle) {
	l.Policy.Remove(h)
	for ref, handle := range l.handles {
		if handle == h {
			delete(l.handles, ref)
			return
		}
	}
	l.misuse = fmt.Errorf("handle %d was removed, but is not in use", h)
}

// An audit works the owner's totals out afresh from its entries and its clients.
type audit struct {
	*Owner
	problems []error
	extents  []arena.Extent
	leases   map[*resident]int32
	holds    map[*entry]int32
	sums     map[string]int64
}

func (a *audit) expect(ok bool, format string, args ...any) {
	if !ok {
		a.problems = append(a.problems, fmt.Errorf(format, args...))
	}
}

func (a *audit) add(name string, counts bool, amount int64) {
	if counts {
		a.sums[name] += amount
	}
}

func (a *audit) balance(name string, booked int64) {
	a.expect(booked == a.sums[name], "%s: %d in the books, %d in fact", name, booked, a.sums[name])
}

var errBusy = errors.New("I/O is under way")

// audit checks the books. If settled is set it wants no I/O under way, and checks what only then holds.
func (o *Owner) audit(clients []*Client, settled bool) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	a := &audit{Owner: o, leases: map[*resident]int32{}, holds: map[*entry]int32{}, sums: map[string]int64{}}
	for _, c := range clients {
		a.client(c)
	}
	busy := o.anyStuck() || o.anyScanning() || o.backlog.pending > 0
	for _, b := range o.backends {
		busy = busy || b.finds+b.readings > 0
	}
	for e := range o.index.all {
		a.entry(e)
		busy = busy || e.fileUsers > 0 || e.removals > 0
	}
	for r := range a.leases {
		if r.detached {
			a.extents = append(a.extents, r.extents...)
			a.add("detached bytes", true, proto.RoundUp(r.bytes))
		}
	}
	a.totals()
	if settled && busy {
		return cmp.Or(errors.Join(a.problems...), errBusy)
	} else if settled {
		a.settledTotals()
	}
	return errors.Join(a.problems...)
}

func (a *audit) client(c *Client) {
	held := 0
	for _, h := range c.holds {
		held += len(h.entries)
		for _, e := range h.entries {
			a.holds[e]++
		}
	}
	a.expect(held == c.heldChunks, "a client holds %d chunks, not %d", held, c.heldChunks)
	for _, l := range c.leases {
		a.add("moving leases", l.moving, 1)
		a.add("bytes of guests", slices.Contains(l.shares, &a.guests.all), proto.RoundUp(l.Bytes))
		a.add("bytes of cold guests", slices.Contains(l.shares, &a.guests.cold), proto.RoundUp(l.Bytes))
		a.add("granted guests", c.guest && l.resident != nil, 1)
		if l.resident != nil {
			a.leases[l.resident]++
		} else {
			a.expect(l.place.in != nil || l.probed, "lease %d waits in no queue", l.Lease)
		}
	}
}

func (a *audit) entry(e *entry) {
	s := a.index.shelf(e.shelf.Value())
	a.expect(a.index.find(&s, &e.key) == e, "entry %d cannot be found", e.ref)
	a.expect(e.holds == a.holds[e], "entry %d counts %d holds of %d", e.ref, e.holds, a.holds[e])
	a.expect(e.whole == (e.inRAM|e.onDisk == s.AllRanks()), "entry %d is not settled", e.ref)
	a.expect(e.ramHandle == a.ramPolicy.(*ledger).handles[e.ref], "entry %d has a stale RAM handle", e.ref)
	a.expect(e.diskHandle == a.diskPolicy.(*ledger).handles[e.ref], "entry %d has a stale disk handle", e.ref)
	a.expect(e.residents == nil || e.ramHandle != policy.None, "entry %d can never leave the arena", e.ref)
	a.expect(e.onDisk == 0 || e.diskHandle != policy.None, "entry %d can never leave the disk", e.ref)
	// The reverse need not hold: a scan adopts a file that has been cut to nothing.
	a.expect(e.onDisk != 0 || e.diskPages == 0, "entry %d has %d pages and no file", e.ref, e.diskPages)
	a.add("entries", true, 1)
	a.add("whole chunks", e.whole, 1)
	a.add("RAM handles", e.ramHandle != policy.None, 1)
	a.add("disk handles", e.diskHandle != policy.None, 1)
	a.add(fmt.Sprint("bytes in directory ", e.dir), true, int64(e.diskPages)*proto.PageBytes)
	a.add("empty entries", e.residents == nil && e.onDisk == 0 && e.holds == 0, 1)
	var filled uint64
	for r := e.residents; r != nil; r = r.next {
		a.extents = append(a.extents, r.extents...)
		a.expect(r.pins >= a.leases[r] && !r.detached, "entry %d has a part with %d pins for %d leases", e.ref, r.pins, a.leases[r])
		a.add("parts of identities", true, 1)
		a.add("pins of I/O", true, int64(r.pins-a.leases[r]))
		for _, w := range a.writers {
			a.add("bytes protected for "+w.name, r.protected&w.bit() != 0, proto.RoundUp(r.bytes))
			a.add("parts protected for "+w.name, r.protected&w.bit() != 0, 1)
			a.add("parts with a write", r.writeIn(w.slot) != nil, 1)
		}
		if r.filled {
			filled |= 1 << r.rank
		}
	}
	a.expect(filled == e.inRAM, "entry %d has ranks %b in the arena, not %b", e.ref, filled, e.inRAM)
}

func (a *audit) totals() {
	slices.SortFunc(a.extents, func(x, y arena.Extent) int { return cmp.Compare(x.Offset, y.Offset) })
	for i, e := range a.extents {
		a.expect(i == 0 || a.extents[i-1].Offset+a.extents[i-1].Size <= e.Offset, "extent %v is in use twice", e)
		a.add("bytes in the arena", true, e.Size)
	}
	a.problems = append(a.problems, a.ramPolicy.(*ledger).misuse, a.diskPolicy.(*ledger).misuse)
	a.balance("entries", int64(a.index.count))
	parts := 0
	for _, occupant := range a.occupants {
		parts += occupant.parts
	}
	a.balance("parts of identities", int64(parts))
	a.balance("whole chunks", a.stats.Chunks)
	a.balance("moving leases", int64(a.moving))
	a.balance("bytes of guests", a.guests.all.takenBytes)
	a.balance("bytes of cold guests", a.guests.cold.takenBytes)
	a.balance("granted guests", int64(a.guests.granted))
	for _, w := range a.writers {
		a.balance("bytes protected for "+w.name, w.protectedBytes)
		a.balance("parts protected for "+w.name, int64(w.protectedParts))
	}
	a.balance("RAM handles", int64(len(a.ramPolicy.(*ledger).handles)))
	a.balance("disk handles", int64(len(a.diskPolicy.(*ledger).handles)))
}

func (a *audit) settledTotals() {
	a.balance("bytes in the arena", a.config.RAMBytes-a.space.FreeBytes())
	a.balance("detached bytes", a.detachedBytes)
	for _, d := range a.dirs {
		a.balance("bytes being removed", d.leavingBytes)
	}
	for _, name := range []string{"pins of I/O", "parts with a write", "empty entries"} {
		a.balance(name, 0)
	}
	a.expect(a.writer.unwrittenBytes == 0 && a.writer.runningBytes == 0 && len(a.waiters) == 0 && a.diskMeter.active == 0,
		"with nothing to do, %d bytes are unwritten, %d being written, and %d parts awaited", a.writer.unwrittenBytes, a.writer.runningBytes, len(a.waiters))
	for _, d := range a.dirs {
		a.balance(fmt.Sprint("bytes in directory ", d.number), d.usedBytes)
		a.expect(d.reservedBytes == 0 && d.readingBytes == 0 && d.stuckBytes == 0 && d.readings == 0 && d.writings == 0,
			"with nothing to do, a directory has %+v", d)
	}
	for _, b := range a.backends {
		a.expect(b.lane == lane{name: b.name} && b.meter.active == 0 && b.figures().UnwrittenBytes == 0, "with nothing to do, a backend has %+v", b)
	}
}
