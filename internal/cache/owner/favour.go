package owner

import (
	"github.com/telpher-io/telpher/internal/cache/fair"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// favours are the priorities above Normal. Unlike holds and pins they yield, the lowest and oldest first:
// when nothing else can leave the arena, and when together they have more than half of it.
type favours struct {
	alarm
	byEntry map[*entry]*favour
	// levels has those of High, and then those of Waiting.
	levels [proto.Waiting - proto.Normal]fair.Queue[*favour]
	bytes  int64
}

type favour struct {
	entry        *entry
	priority     proto.Priority
	until, bytes int64
	place        fair.Place[*favour]
}

func newFavours(o *Owner) favours {
	return favours{alarm: newAlarm(o, func(now int64) { o.favours.expire(now) }), byEntry: map[*entry]*favour{}}
}

// apply gives a lookup's hits its priority.
func (s *favours) apply(l *lookup) {
	o := s.owner
	until := o.unixAfter(l.PriorityFor)
	// From the end, so that a chunk yields before its parent.
	for k := len(l.tiers) - 1; k >= 0; k-- {
		for shelf := range l.shelves {
			if e := l.hits(shelf)[k]; e != nil && l.Priority < proto.High {
				s.revoke(e)
			} else if e != nil && e.residents != nil {
				s.grant(e, l.Priority, until)
			}
		}
	}
	for shelf := range l.shelves {
		if l.Priority == proto.Low {
			o.ram.tell(l.hits(shelf), false, policy.Policy.Demote)
		}
	}
	for level := range s.levels {
		for q := &s.levels[level]; s.bytes > o.config.RAMBytes/2 && q.Len() > 0; {
			s.revoke(q.Head().entry)
		}
	}
}

func (s *favours) grant(e *entry, priority proto.Priority, until int64) {
	f := s.byEntry[e]
	if f == nil {
		f = &favour{entry: e}
		s.byEntry[e] = f
		e.flags |= favoured
	}
	s.bytes += e.ramBytes() - f.bytes
	f.priority, f.until, f.bytes = max(f.priority, priority), max(f.until, until), e.ramBytes()
	s.levels[f.priority-proto.High].Push(f, &f.place)
	s.noLaterThan(until)
}

// drop takes an entry's favour away. The caller has to review the entry.
func (s *favours) drop(e *entry) {
	f := s.byEntry[e]
	f.place.Leave()
	s.bytes -= f.bytes
	e.flags &^= favoured
	delete(s.byEntry, e)
}

func (s *favours) revoke(e *entry) {
	if e.is(favoured) {
		s.drop(e)
		s.owner.ram.review(e)
	}
}

// yield revokes one that keeps a ranking from having a victim, and reports whether there was any.
func (s *favours) yield(k *ranking, wanted func(*entry) bool) bool {
	for level := range s.levels {
		for f := range s.levels[level].All {
			if e := f.entry; (k.number < rankings || s.owner.ram.within(e) == k) && !k.keeps(e) && wanted(e) {
				s.revoke(e)
				return true
			}
		}
	}
	return false
}

func (s *favours) expire(now int64) {
	next := int64(never)
	for level := range s.levels {
		for f := range s.levels[level].All {
			if f.until <= now {
				s.revoke(f.entry)
			} else {
				next = min(next, f.until)
			}
		}
	}
	s.reset(next)
}
