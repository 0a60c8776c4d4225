package owner

import (
	"fmt"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/fair"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/units"
)

// A hold keeps entries from leaving their last tier. It has no hold on what only a backend has.
type hold struct {
	client *Client
	number uint64
	// entries has kept of them. In a hold that ends with loads, the others leave nil in their places.
	entries     []*entry
	kept        int
	untilLoaded bool
	expiry      sched.Timer
	place       fair.Place[*hold]
}

// A watch is one entry of a hold that ends with loads.
type watch struct {
	hold  *hold
	index int
	// loaded has a bit for each rank, and slicedBytes adds up for each the loads that took only a slice. It is nil without any.
	loaded      uint64
	slicedBytes []int64
}

// count follows a load, and reports whether all ranks have been loaded. A part may go to several workers, a slice to each.
func (w *watch) count(l *lease, sliceBytes int64) bool {
	if sliceBytes > 0 && sliceBytes < l.Bytes {
		if w.slicedBytes == nil {
			w.slicedBytes = make([]int64, l.shelf.Ranks)
		}
		if w.slicedBytes[l.Part.Rank] += sliceBytes; w.slicedBytes[l.Part.Rank] < l.Bytes {
			return false
		}
	}
	w.loaded |= 1 << l.Part.Rank
	return w.loaded == l.shelf.AllRanks()
}

// held is one client's holds.
type held struct {
	order  fair.Queue[*hold]
	chunks int
	// mostBytes plus holds.grownBytes is the most that they can keep in each ranking's place. It spares most counts.
	mostBytes [rankings]int64
	// place is among the holders.
	place  fair.Place[*Client]
	warned time.Time
}

// holds is the budget for holds. A client may hold whatever it finds. But once anything has to be evicted, and the client
// is not the only one, its holds keep only their share of that place, the oldest first. The rest is merely cached.
type holds struct {
	owner   *Owner
	holders fair.Queue[*Client]
	watches map[*entry][]watch
	// grownBytes adds up what held entries have come to keep after they were held.
	grownBytes int64
}

// heldBytes returns what a hold on the entry keeps in the arena, or in the directories now or after its writes.
func (e *entry) heldBytes(place int) (bytes int64) {
	if e.lacksFile() {
		bytes = e.ramBytes()
	}
	if place == onDisk {
		bytes += e.diskBytes()
	}
	return bytes
}

func (s *holds) noteGrowth(e *entry, bytes int64) {
	if e.holds > 0 {
		s.grownBytes += bytes
	}
}

func (c *Client) hold(q *lookup) error {
	o := c.owner
	if err := c.usable(); err != nil || q.Hold == 0 {
		return err
	}
	if c.holds[q.Hold] != nil {
		return proto.Invalidf("hold %d exists already", q.Hold)
	}
	h := &hold{client: c, number: q.Hold, entries: q.obtainHits(), untilLoaded: q.UntilLoaded}
	if h.kept = len(h.entries); h.kept == 0 {
		return nil
	}
	if c.held.chunks+len(h.entries) > proto.MaxHeldChunks {
		for _, e := range h.entries {
			if e.ref != 0 {
				o.settle(e) // It may have been added for this hold.
			}
		}
		return fmt.Errorf("%w: this client holds %d chunks, of at most %d; release what has been loaded",
			proto.ErrLimit, c.held.chunks, proto.MaxHeldChunks)
	}
	if c.held.order.Len() == 0 {
		c.held.mostBytes = [rankings]int64{-o.holds.grownBytes, -o.holds.grownBytes}
		o.holds.holders.Push(c, &c.held.place)
	}
	for i, e := range h.entries {
		if h.untilLoaded {
			o.holds.watches[e] = append(o.holds.watches[e], watch{hold: h, index: i})
		}
		c.held.mostBytes[inRAM] += e.heldBytes(inRAM)
		c.held.mostBytes[onDisk] += e.heldBytes(onDisk)
		if e.holds++; e.lacksFile() {
			o.ram.review(e)
		}
	}
	h.expiry = o.after(q.HoldFor, func() { c.release(h) })
	c.holds[h.number] = h
	c.held.order.Push(h, &h.place)
	c.held.chunks += len(h.entries)
	return nil
}

// Release implements proto.Session.
func (c *Client) Release(hold uint64) {
	c.owner.mu.Lock()
	defer c.owner.unlock()
	c.release(c.holds[hold])
}

func (c *Client) release(h *hold) {
	if h == nil || !h.place.Queued() {
		return
	}
	h.expiry.Stop()
	delete(c.holds, h.number)
	if h.place.Leave(); c.held.order.Len() == 0 {
		c.held.place.Leave()
	}
	for i := range h.all {
		h.letGo(i)
	}
}

// all yields the entries that are still kept, with their places.
func (h *hold) all(yield func(int, *entry) bool) {
	for i, e := range h.entries {
		if e != nil && !yield(i, e) {
			return
		}
	}
}

func (h *hold) letGo(index int) {
	o, e := h.client.owner, h.entries[index]
	if h.untilLoaded {
		o.holds.watches[e] = slices.DeleteFunc(o.holds.watches[e], func(w watch) bool { return w.hold == h && w.index == index })
		if len(o.holds.watches[e]) == 0 {
			delete(o.holds.watches, e)
		}
	}
	h.entries[index] = nil
	h.kept--
	h.client.held.chunks--
	if e.holds--; e.holds == 0 {
		o.settle(e)
	}
}

// noteLoad follows a load that has moved its part or a slice of it, and still pins it.
func (s *holds) noteLoad(l *lease, sliceBytes int64) {
	if len(s.watches) == 0 || l.resident.is(detached) {
		return
	}
	var over []watch
	for i := range s.watches[l.entry] {
		if w := &s.watches[l.entry][i]; w.hold.client != l.client && w.count(l, sliceBytes) {
			over = append(over, *w)
		}
	}
	for _, w := range over {
		if w.hold.letGo(w.index); w.hold.kept == 0 {
			w.hold.client.release(w.hold)
		}
	}
}

// curb is called before a party, which may be nil, evicts from a place of some size. It cuts each client's holds
// back to half of what that client's leases leave, or if nothing else can go, all holders' together.
func (s *holds) curb(place int, bytes int64, asker *party, lastResort bool) {
	if s.owner.clients.connected < 2 || asker != nil && asker.guest {
		return
	}
	for c := range s.holders.All {
		share := bytes / 2
		if place == inRAM {
			share -= (c.party.granted.Bytes + c.party.awaited.Bytes) / 2
		}
		// The margin makes a count's cost a fixed one for each chunk that is held.
		margin := share / 4
		if lastResort {
			share, margin = share/int64(s.holders.Len()), 0
		}
		if c.held.mostBytes[place]+s.grownBytes > max(share+margin, 0) {
			c.held.mostBytes[place] = c.cutHolds(place, share) - s.grownBytes
		}
	}
}

// cutHolds lets go of what lies beyond a share, and returns the size of the rest. A chunk counts once, however often it is held.
func (c *Client) cutHolds(place int, share int64) (keptBytes int64) {
	o, cut := c.owner, 0
	for h := range c.held.order.All {
		for i, e := range h.all {
			switch bytes := e.heldBytes(place); {
			case bytes == 0 || e.is(counted):
			case cut == 0 && keptBytes+bytes <= share:
				keptBytes += bytes
				e.flags |= counted
			default:
				cut++
				h.letGo(i)
			}
		}
		if !h.untilLoaded {
			h.entries = slices.DeleteFunc(h.entries, func(e *entry) bool { return e == nil })
		}
	}
	for h := range c.held.order.All {
		for _, e := range h.all {
			e.flags &^= counted
		}
	}
	if o.stats.CutHolds += int64(cut); cut > 0 && o.mayWarn(&c.held.warned) {
		o.config.Log.Warn("a client held more than its share of "+[rankings]string{"the arena", "the directories"}[place]+
			", so its latest holds are cut short", "chunks", cut, "share", units.Size(share))
	}
	return keptBytes
}

// sacrifice evicts a held chunk that a backend should have too, and reports whether there was one.
// The held start of a long prefix can fill the arena, and would be released only after the rest has been loaded.
func (s *holds) sacrifice() bool {
	o := s.owner
	if !slices.ContainsFunc(o.tiers.writers, func(w *writer) bool { return !w.local() && w.refusal() == nil }) {
		return false
	}
	for c := range s.holders.All {
		for h := range c.held.order.All {
			for _, e := range h.all {
				if e.lacksFile() && !e.busyInRAM() && !e.anyResident(func(r *resident) bool { return r.owed != 0 }) {
					o.config.Log.Debug("a held chunk has to leave the arena")
					o.ram.evict(e)
					return true
				}
			}
		}
	}
	return false
}
