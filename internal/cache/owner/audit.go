package owner

import (
	"errors"
	"fmt"
	"math/bits"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/fair"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// ErrBusy is what an Auditor that wants the owner idle finds while I/O is under way.
var ErrBusy = errors.New("I/O is under way")

// An Auditor works an owner's books out afresh from its entries and its clients, and checks its budgets.
// It takes time for each entry, so it is for simulations and tests.
type Auditor struct {
	*Owner
	audited  uint64
	problems []error
	pages    []bool
	leased   map[*resident]int32
	held     map[*entry]int32
	opened   map[*record]int
	holdings map[proto.Stem]holdings
	accounts map[*account]*accountSums
	sums     sums
}

type sums struct {
	entries, chunks, watches, pending         int
	known, aside                              [rankings]int
	pinnedBytes, unfiledBytes                 int64
	favours                                   int
	savedBytes                                int64
	usedBytes, keptBytes, detachedBytes       int64
	chargedBytes, largestBytes, guestsCharged int64
	dirBytes                                  [maxDirs]int64
	protectedBytes, reservedBytes             [maxWriters]int64
	busy                                      bool
}

// NewAuditor returns one for an owner that has been opened.
func NewAuditor(o *Owner) *Auditor {
	return &Auditor{
		Owner: o, pages: make([]bool, o.config.RAMBytes/proto.PageBytes), leased: map[*resident]int32{}, held: map[*entry]int32{},
		opened: map[*record]int{}, holdings: map[proto.Stem]holdings{}, accounts: map[*account]*accountSums{},
	}
}

// Erasing reports whether an erasure is under way, which may be another host's.
func (a *Auditor) Erasing() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.erasures.running > 0
}

// Check returns what is wrong, at once if nothing has changed. With idle, it wants no I/O under way, and checks what only then holds.
func (a *Auditor) Check(idle bool) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.audited == a.transitions && !idle {
		return nil
	}
	a.audited, a.problems, a.sums = a.transitions, nil, sums{largestBytes: a.sums.largestBytes}
	clear(a.pages)
	clear(a.leased)
	clear(a.held)
	clear(a.opened)
	clear(a.holdings)
	clear(a.accounts)
	for c := range a.clients.all.All {
		a.client(c)
	}
	for e := range a.index.all {
		a.entry(e)
	}
	a.totals()
	a.identityBooks()
	a.tenantBooks()
	a.budgets()
	if idle && a.sums.busy {
		a.problems = append(a.problems, ErrBusy)
	} else if idle {
		a.idle()
	}
	return errors.Join(a.problems...)
}

func (a *Auditor) expect(ok bool, problem string) {
	if !ok {
		a.problems = append(a.problems, errors.New(problem))
	}
}

func balance[T int | int64](a *Auditor, what string, booked, found T) {
	if booked != found {
		a.problems = append(a.problems, fmt.Errorf("%s: %d in the books, %d in fact", what, booked, found))
	}
}

func count(counts bool) int {
	if counts {
		return 1
	}
	return 0
}

func (a *Auditor) occupy(r *resident) {
	a.sums.largestBytes = max(a.sums.largestBytes, r.size())
	a.sums.savedBytes += r.savedBytes()
	var room int64
	for _, e := range r.extents() {
		room += e.Size
		pages := a.pages[e.Offset/proto.PageBytes:][:e.Size/proto.PageBytes]
		a.expect(!slices.Contains(pages, true), "an extent is in use twice")
		for i := range pages {
			pages[i] = true
		}
	}
	balance(a, "a part's room", r.size(), room)
	a.expect(r.fill != nil || r.form().Holds(r.plainBytes), "a part has an impossible form")
}

func (a *Auditor) client(c *Client) {
	held := 0
	for h := range c.held.order.All {
		held += h.kept
		for i, e := range h.all {
			a.held[e]++
			a.sums.watches += count(h.untilLoaded)
			watched := slices.ContainsFunc(a.holds.watches[e], func(w watch) bool { return w.hold == h && w.index == i && w.loaded != e.shelf.Value().AllRanks() })
			a.expect(watched == h.untilLoaded, "a hold is wrong about its loads")
		}
	}
	for _, r := range c.records {
		a.opened[r]++
		a.expect(a.identities.find(r.name) == r, "a record that is open has gone")
	}
	balance(a, "a client's held chunks", c.held.chunks, held)
	balance(a, "a client's leases", len(c.leases), c.leaseOrder.Len())
	var charged int64
	for l := range c.leaseOrder.All {
		if l.charged != nil {
			charged += l.size()
		}
		for i, w := range a.tiers.writers {
			a.sums.reservedBytes[i] += int64(count(l.reserved&w.bit != 0)) * l.size()
		}
		if r := l.resident; r == nil {
			a.expect(l.place.Queued(), "a lease waits in no queue")
		} else if a.leased[r]++; r.is(detached) && a.leased[r] == 1 {
			a.occupy(r)
			a.sums.detachedBytes += r.size()
		}
	}
	if a.sums.chargedBytes += charged; c.party.guest {
		a.sums.guestsCharged += charged
		return
	}
	balance(a, "a client's leased bytes", c.party.granted.Bytes+c.party.awaited.Bytes, charged)
}

func (a *Auditor) entry(e *entry) {
	a.expect(a.index.findHashed(&shelf{handle: e.shelf}, &e.key, a.index.hashOf(e)) == e, "an entry cannot be found")
	a.expect(e.holds == a.held[e], "an entry miscounts its holds")
	a.expect(e.is(whole) == (e.inRAM|e.onDisk == e.shelf.Value().AllRanks()) && !e.is(counted), "an entry is not settled")
	a.expect(e.residents != nil || e.onDisk != 0 || e.holds > 0 || e.fileUsers > 0 || e.removals > 0, "an entry is empty")
	a.expect((e.residents != nil) == a.ram.knows(e), "the arena's policy is wrong about an entry")
	a.expect(e.onDisk == 0 || a.disk.knows(e), "an entry can never leave the disk")
	// The reverse need not hold: a scan adopts a file that has been cut to nothing.
	a.expect(e.onDisk != 0 || e.diskPages == 0, "an entry has pages and no file")
	for _, k := range []*ranking{&a.ram.ranking, &a.disk.ranking} {
		ref, isAside, known := k.policy.Inspect(e.handles[k.number])
		a.expect(known == k.knows(e) && (!known || ref == e.ref) && isAside == e.is(aside<<k.number), "an entry has a stale handle")
		a.expect(!isAside || k.keeps(e) || k.spares(e), "an entry that may go is aside")
		a.sums.known[k.number] += count(known)
		a.sums.aside[k.number] += count(isAside)
	}
	a.sums.entries++
	a.sums.chunks += count(e.is(whole))
	a.sums.dirBytes[e.dir] += e.diskBytes()
	a.sums.busy = a.sums.busy || e.hasRunningIO()
	var filled uint64
	own := holdings{chunks: int64(count(e.is(whole))), files: int64(bits.OnesCount64(e.onDisk)), ramBytes: e.ramBytes(), diskBytes: e.diskBytes()}
	for r := e.residents; r != nil; r = r.next {
		a.resident(e, r)
		own.parts++
		filled |= uint64(count(r.loadable())) << r.rank
	}
	a.expect(filled == e.inRAM, "an entry is wrong about its ranks in the arena")
	a.ofTenant(e, own)
	if stem := e.shelf.Value().Namespace.Stem(); own != (holdings{}) {
		a.holdings[stem] = a.holdings[stem].plus(own)
	}
}

func (a *Auditor) identityBooks() {
	records, holding := 0, 0
	for stem, id := range a.identities.byStem {
		records, holding = records+len(id.records), holding+count(id.holdings != holdings{})
		a.expect(id.holdings == a.holdings[stem], "an identity miscounts what it has")
		a.expect(id.holdings != holdings{} || id.open() || a.disk.scanning(), "an identity stays for nothing")
		a.expect(len(id.records) <= proto.MaxSplits, "an identity has too many records")
		for _, r := range id.records {
			a.expect(r.clients == a.opened[r] && r.Digest.Stem() == stem && a.identities.find(r.name) == r, "a record is wrong about its clients or its name")
		}
	}
	balance(a, "identities", holding, len(a.holdings))
	balance(a, "records", a.identities.records, records)
	a.expect(records <= proto.MaxRecords, "there are too many records")
}

func (a *Auditor) resident(e *entry, r *resident) {
	a.occupy(r)
	pins := int(a.leased[r]) + count(r.fill != nil && r.fill.source != nil)
	for w := r.writes; w != nil; w = w.next {
		pins += count(w.tier != nil)
		a.sums.pending += count(w.protected || w.place.Queued())
		a.sums.protectedBytes[bits.TrailingZeros8(w.writer.bit)] += int64(count(w.protected)) * r.size()
	}
	a.expect(!r.is(damaged) || r.writes != nil, "a damaged part stays for no write")
	balance(a, "a part's pins", int(r.pins), pins)
	a.expect(!r.is(detached) && r.is(kept) == a.ram.keeps(e), "a part is wrong about what keeps it")
	a.sums.usedBytes += r.size()
	a.sums.keptBytes += int64(count(r.is(kept))) * r.size()
}

func (a *Auditor) totals() {
	s, watches := &a.sums, 0
	for _, ofEntry := range a.holds.watches {
		watches += len(ofEntry)
	}
	balance(a, "entries", a.index.count, s.entries)
	balance(a, "watches", watches, s.watches)
	balance(a, "whole chunks", int(a.stats.Chunks), s.chunks)
	balance(a, "pending writes", a.backlog.pending, s.pending)
	balance(a, "leased bytes", a.leases.chargedBytes, s.chargedBytes)
	balance(a, "bytes of guests", a.clients.guests.granted.Bytes+a.clients.guests.awaited.Bytes, s.guestsCharged)
	balance(a, "bytes in the arena", a.config.RAMBytes-a.ram.space.FreeBytes(), s.usedBytes+a.ram.detachedBytes)
	balance(a, "saved bytes", a.ram.savedBytes, s.savedBytes)
	balance(a, "kept bytes", a.ram.keptBytes, s.keptBytes+a.ram.detachedBytes)
	for _, k := range []*ranking{&a.ram.ranking, &a.disk.ranking} {
		balance(a, "handles", k.policy.Len(), s.known[k.number])
		balance(a, "entries aside", k.asideCount, s.aside[k.number])
	}
	for i, w := range a.tiers.writers {
		balance(a, "reserved bytes", w.reserved.Used().Bytes, s.reservedBytes[i])
		balance(a, "protected bytes", w.unwritten.Used().Bytes, s.protectedBytes[i]+s.reservedBytes[i])
	}
	stuckBytes := int64(0)
	for _, t := range a.tiers.all {
		stuckBytes += t.stuck.Bytes
		s.busy = s.busy || t.stuck.Parts+t.finds.Used().Parts+t.reads.Used().Parts > 0 || t.state == scanning || t.surveying
		for _, f := range t.filed {
			s.busy = s.busy || f.busy
		}
	}
	s.busy = s.busy || s.pending > 0
	a.expect(a.ram.detachedBytes >= s.detachedBytes && a.ram.detachedBytes <= s.detachedBytes+stuckBytes, "detached bytes belong to no lease or stuck read")
}

// budgets allows each the overdraft of fair.Budget, and the parts that it admits however large.
func (a *Auditor) budgets() {
	slack := 2 * a.sums.largestBytes
	for c := range a.clients.all.All {
		limit := a.config.RAMBytes / 2
		if c.party.guest {
			limit = a.config.RAMBytes / tier.ServingDivisor
		}
		a.expect(c.party.granted.Bytes+c.party.awaited.Bytes <= limit+slack, "a client's leases are over their budget")
	}
	for _, t := range a.tiers.all {
		a.expect(t.reads.Used().Bytes <= t.reads.Limit.Quarters(5).Bytes+slack, "reads are over their budget")
		a.expect(!t.clogged() || t.state == down || a.life.Err() != nil, "a tier is up with too much stuck")
	}
	for _, w := range a.tiers.writers {
		a.expect(w.unwritten.Used().Bytes <= w.unwritten.Limit.Quarters(5).Bytes+2*slack, "protected writes are over their budget")
	}
}

func (a *Auditor) idle() {
	for _, d := range a.disk.dirs {
		balance(a, "bytes in "+d.name, d.usedBytes, a.sums.dirBytes[d.number])
		a.expect(d.reservedBytes == 0 && d.leavingBytes == 0 && d.admittedBytes == d.landedBytes, "an idle directory has bytes on their way")
	}
	for _, t := range a.tiers.all {
		a.expect(t.writings == 0 && t.stuck == fair.Amount{} && t.reads.Used() == fair.Amount{}, "an idle tier has I/O in its books")
		a.expect(t.level.meter.active == 0 && t.level.stats.UnwrittenBytes == 0, "an idle level has I/O in its books")
	}
	for _, w := range a.tiers.writers {
		a.expect(w.runningBytes == 0, "an idle writer has bytes running")
	}
}
