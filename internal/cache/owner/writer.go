package owner

import (
	"cmp"
	"fmt"
	"time"

	"golang.org/x/time/rate"

	"github.com/telpher-io/telpher/internal/cache/fair"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

const (
	// The unwritten budget is half the arena, in at most this many parts for a writer.
	maxProtectedParts = 1024
	// maxWriters is how many have a bit in a resident and in a lease.
	maxWriters = 8
)

// A writer keeps the books on the parts that wait for one level.
//
// Those within its share of the unwritten budget are protected from eviction. The rest
// are spare: they are written if they are still in the arena when their turn comes.
type writer struct {
	*level
	bit        uint8
	errTooSlow error

	protected, spare fair.Queue[*write]
	// unwritten has the protected writes, and the stores with Wait that will be. reserved has only those stores.
	unwritten, reserved fair.Budget[*party]
	runningBytes        int64
	// wear is the write budget, or nil.
	wear   *rate.Limiter
	warned time.Time
}

// newWriter gives each an equal share of the unwritten budget, so that a slow tier costs no other its writes.
func newWriter(v *level, number int) *writer {
	assert(number < maxWriters, "each writer has a bit")
	w := &writer{level: v, bit: 1 << number}
	w.errTooSlow = fmt.Errorf("%w: %s is too slow to write it before it left the arena", proto.ErrDropped, v.name)
	w.unwritten.Limit = fair.Amount{Parts: maxProtectedParts, Bytes: v.owner.config.RAMBytes / 2 / int64(v.owner.config.writers())}
	return w
}

// refusal returns why the level takes no writes now, if that is so. Directories that are full still try theirs.
func (w *writer) refusal() (cause error) {
	for _, t := range w.tiers {
		if t.state != down && (t.dir != nil || !t.writesPaused()) {
			return nil
		}
		cause = cmp.Or(cause, t.failure, t.writeFailure)
	}
	return cause
}

// mayReserve leaves half of the budget to others, since a client may never finish its stores.
func (w *writer) mayReserve(l *lease) bool {
	return w.unwritten.Admits(l.party, l.size()) && w.reserved.UsedBy(l.party).Plus(l.size()).Within(w.unwritten.Limit.Quarters(2))
}

func (w *writer) reserve(l *lease) {
	l.reserved |= w.bit
	w.unwritten.Take(l.party, l.size())
	w.reserved.Take(l.party, l.size())
}

func (w *writer) unreserve(l *lease) (was bool) {
	if was = l.reserved&w.bit != 0; was {
		l.reserved &^= w.bit
		w.unwritten.Give(l.party, l.size())
		w.reserved.Give(l.party, l.size())
	}
	return was
}

// mayProtect admits one write whatever has been reserved, and otherwise leaves an eighth of the arena to be evicted.
func (w *writer) mayProtect(next *write) bool {
	o, r := w.owner, next.resident
	return w.unwritten.Used().Parts == w.reserved.Used().Parts ||
		w.unwritten.Admits(next.client.party, r.size()) && (r.is(kept) || o.ram.keptBytes+r.size() <= o.config.RAMBytes/8*7)
}

func (w *writer) protect(next *write) {
	next.protected = true
	w.unwritten.Take(next.client.party, next.resident.size())
	w.protected.Push(next, &next.place)
	w.owner.ram.review(next.entry)
}

// affords reports whether the write budget allows a part now. It saves up an
// hour's share at most, and lets a part that is larger than that run it into debt.
func (w *writer) affords(bytes int64) bool {
	return w.wear == nil || w.wear.TokensAt(w.owner.scheduler.Now()) >= float64(min(int(bytes), w.wear.Burst()))
}

func (w *writer) spend(bytes int64) bool {
	if affords := w.affords(bytes); w.wear == nil || !affords {
		return affords
	}
	now, hourly := w.owner.scheduler.Now(), w.wear.Burst()
	w.wear.SetBurstAt(now, max(hourly, int(bytes)))
	w.wear.ReserveN(now, int(bytes))
	w.wear.SetBurstAt(now, hourly)
	return true
}

// wants reports whether the level lacks a part that is in the arena, and would take it now.
func (w *writer) wants(e *entry, r *resident) bool {
	lacks := r.owed&w.bit != 0
	if w.local() {
		lacks = !e.hasFile(r.rank)
	}
	return lacks && r.loadable() && r.writeBy(w) == nil && w.refusal() == nil && w.affords(r.bytes)
}

// rewrite gives a chunk that is in use the writes again that were dropped or failed, or whose files were evicted.
func (o *Owner) rewrite(e *entry, s *shelf, from origin) {
	for r := e.residents; r != nil; r = r.next {
		for _, w := range o.tiers.writers {
			if !w.wants(e, r) {
				continue
			} else if w.local() {
				o.disk.enrol(e, s, &from.parent)
			}
			w.queue(e, r, from, false)
		}
	}
}

// queue protects the write if it was promised that, or the budget allows.
func (w *writer) queue(e *entry, r *resident, from origin, promised bool) {
	next := &write{origin: from, writer: w, entry: e, resident: r, next: r.writes, number: w.owner.backlog.add(), queued: w.owner.scheduler.Now()}
	r.writes = next
	w.owner.tenants.of(e).writes++
	w.stats.UnwrittenBytes += r.bytes
	if promised || w.mayProtect(next) {
		w.protect(next)
	} else {
		w.spare.Push(next, &next.place)
	}
}

// serve starts queued writes, in order, as far as threads and budgets allow.
func (w *writer) serve() {
	for w.protected.Len()+w.spare.Len() > 0 {
		if refusal := w.refusal(); refusal != nil {
			cmp.Or(w.protected.Head(), w.spare.Head()).skip(refusal)
			continue
		}
		for w.spare.Len() > 0 && w.mayProtect(w.spare.Head()) {
			w.protect(w.spare.Head())
		}
		if w.protected.Len() == 0 || !w.protected.Head().start() {
			return
		}
	}
}

// A fullness ranks tiers for new parts. A fuller one gets none while there is a better
// one, even a busy one: a full drive fails fastest, so it would otherwise draw most writes.
type fullness int

const (
	roomy fullness = iota
	// mustEvict is for a directory at its floor of free space.
	mustEvict
	// refusing is for one that has just failed a write for lack of space, or does not work.
	refusing
)

func (t *openTier) fullness() fullness {
	switch {
	case t.state != up || t.writesPaused():
		return refusing
	case t.dir != nil && t.dir.atFloor:
		return mustEvict
	}
	return roomy
}

func (v *level) leastFullness() fullness {
	least := refusing
	for _, t := range v.tiers {
		least = min(least, t.fullness())
	}
	return least
}

// place returns the tier for an entry's next part, or nil if the write has to wait.
// A chunk's ranks share one directory, so that a failed drive costs as few chunks as possible.
func (v *level) place(e *entry) (best *openTier) {
	free := func(t *openTier) bool { return t.state == up && t.writings < v.owner.config.Threads }
	if v.local() && (e.onDisk != 0 || e.fileUsers > 0) {
		if t := v.tiers[e.dir]; t.state == down || free(t) {
			return t
		}
		return nil
	}
	load := func(t *openTier) int64 { return t.dir.usedBytes + int64(t.writings) }
	least := v.leastFullness()
	for _, t := range v.tiers {
		if free(t) && t.fullness() <= least && (best == nil || load(t) < load(best)) {
			best = t
		}
	}
	return best
}
