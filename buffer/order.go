package buffer

import (
	"slices"

	"github.com/telpher-io/telpher/buffer/internal/ranges"
)

type mode uint8

const (
	reads    mode = 1 << iota // needs the current bytes
	writes                    // leaves new bytes
	excludes                  // is ordered as a writer, but leaves the writing to the caller
)

func (m mode) exclusive() bool { return m&(writes|excludes) != 0 }

// A use is what an operation does with one buffer.
type use struct {
	buffer *Buffer
	area   shape // within the storage
	mode   mode

	replica  *replica // where the operation finds the bytes
	changing *replica // what it may have begun to write to
}

func (b *Buffer) use(area shape, m mode) use {
	if b.made() {
		area.offset += b.offset
	}
	return use{buffer: b, area: area, mode: m}
}

// A claimList is one queue's pending claims on a storage, oldest first.
type claimList struct {
	queue  *Queue
	claims []claim
	hull   ranges.Range // covers them all
}

type claim struct {
	event     *Event
	bounds    ranges.Range
	exclusive bool
}

// order enters a use, and appends what it has to follow to events: the last
// conflicting operation of each other queue. It needs the context's lock.
func (s *storage) order(u *use, event *Event, events []*Event) []*Event {
	c := claim{event, u.area.bounds(), u.mode.exclusive()}
	var own *claimList
	for i := range s.claimLists {
		if l := &s.claimLists[i]; l.queue == event.queue {
			own = l
		} else if earlier := l.lastConflict(c); earlier != nil {
			events = append(events, earlier)
		}
	}
	if own == nil {
		s.claimLists = append(s.claimLists, claimList{queue: event.queue, hull: c.bounds})
		own = &s.claimLists[len(s.claimLists)-1]
	}
	own.claims = append(own.claims, c)
	own.hull = ranges.Range{Start: min(own.hull.Start, c.bounds.Start), End: max(own.hull.End, c.bounds.End)}
	s.pending++
	return events
}

func (l *claimList) lastConflict(c claim) *Event {
	if !intersect(l.hull, c.bounds) {
		return nil
	}
	for _, other := range slices.Backward(l.claims) {
		if intersect(other.bounds, c.bounds) && (other.exclusive || c.exclusive) {
			return other.event
		}
	}
	return nil
}

// leave drops a queue's oldest claim. It needs the context's lock.
func (s *storage) leave(q *Queue) {
	i := slices.IndexFunc(s.claimLists, func(l claimList) bool { return l.queue == q })
	l := &s.claimLists[i]
	l.claims[0], l.claims = claim{}, l.claims[1:]
	if len(l.claims) == 0 {
		s.claimLists = slices.Delete(s.claimLists, i, i+1)
	}
	if s.pending--; s.unused() {
		s.freeInBackground()
	}
}
