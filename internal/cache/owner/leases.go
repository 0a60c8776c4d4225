package owner

import (
	"time"

	"github.com/telpher-io/telpher/internal/cache/fair"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

const (
	// precedence is how long a lease waits for the sake of another client's: one that lacks room, or stores the same part.
	precedence = 40 * time.Millisecond
	// A client that has ended none of its leases for stalledAfter is not counted on to free any.
	stalledAfter = 2 * time.Second
)

// A line is the leases that wait for one thing.
type line = fair.Line[*party, *lease]

// leases decides whose turn it is for the arena. Each tier has a line of its own, for its loads.
type leases struct {
	owner *Owner
	// hits wait only for their party's budget. stores wait for room too, and patientStores for the writers' budgets as well.
	hits, stores, patientStores line
	// chargedBytes adds up what all parties have been granted or await.
	chargedBytes int64
	// lacking is set when a lease finds no room in this round. Some lease has in each round since lackingSince.
	lacking      bool
	lackingSince time.Time
	// alarm is when the next round is due, if nothing else brings it about.
	alarm time.Time
}

// serve hands out the arena: to loads first, and then to stores.
func (s *leases) serve() {
	s.lacking = false
	s.hits.Serve((*lease).route)
	for _, t := range s.owner.tiers.all {
		s.serveLine(&t.loads, t.startRead)
	}
	s.serveLine(&s.patientStores, (*lease).startStore)
	s.serveLine(&s.stores, (*lease).startStore)
	if !s.lacking {
		s.lackingSince = time.Time{}
	}
}

func (s *leases) serveLine(in *line, start func(*lease)) {
	in.Serve(func(l *lease) {
		// Its chunk may have come or gone while it waited.
		if l.route(); in.Head(l.party) != l {
			s.owner.again = s.owner.again || l.place.Queued()
		} else if !s.lacking || !s.waitUntil(s.lackingSince.Add(precedence)) {
			start(l)
		}
	})
}

// lack gives a lease that has to wait for room precedence for a moment, so that smaller parts do not starve it.
func (s *leases) lack() {
	if s.lacking = true; s.lackingSince.IsZero() {
		s.lackingSince = s.owner.scheduler.Now()
	}
}

// waitUntil reports whether a time lies ahead, and sees to a round then.
func (s *leases) waitUntil(due time.Time) bool {
	now := s.owner.scheduler.Now()
	if now.Before(due) && (!now.Before(s.alarm) || due.Before(s.alarm)) {
		s.alarm = due
		s.owner.after(due.Sub(now), func() {})
	}
	return now.Before(due)
}

// mayPin is the budget for leases. They cannot be taken back, so a client gets at most half of
// what others' leases and the protected writes leave of the arena, and otherwise one part at a time.
func (s *leases) mayPin(l *lease, reading bool) bool {
	p, arenaBytes := l.party, s.owner.config.RAMBytes
	own := p.granted.Bytes + p.awaited.Bytes
	switch {
	case p.granted.Parts == 0 && (!reading || p.awaited.Parts == 0):
		return true
	case !s.owner.tenants.mayLease(l, reading):
		return false
	case p.guest:
		// Half for reads, so that a slow disk leaves the rest to RAM hits.
		share := arenaBytes / tier.ServingDivisor
		return own+l.size() <= share && (!reading || p.awaited.Bytes+l.size() <= share/2)
	}
	pinnedBytes, _ := s.owner.pins.ramBytes(l.shelf.Tenant)
	left := arenaBytes - (s.chargedBytes - own) - pinnedBytes
	for _, w := range s.owner.tiers.writers {
		left -= w.unwritten.Used().Bytes - w.reserved.Used().Bytes
	}
	return own+l.size() <= left/2
}

// willEnd reports whether a party can count on a lease's end: one of its own, or of a client that has not stalled.
func (s *leases) willEnd(own *party) bool {
	for c := range s.owner.clients.all.All {
		if p := c.party; p.granted.Parts > 0 && !c.abandoned && (p == own || s.waitUntil(p.heard.Add(stalledAfter))) {
			return true
		}
	}
	return false
}

// wake calls visit, which must take the lease out of its queue, for each that has waited for a part.
func (s *leases) wake(waiters *fair.Queue[*lease], visit func(*lease)) {
	for waiters.Len() > 0 {
		visit(waiters.Head())
		s.owner.again = true
	}
}
