package buffer

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/buffer/internal/ranges"
)

// Validity changes only by what has happened: after a migration has arrived, and
// after an operation has ended. So a failure leaves nothing to roll back.

// wrote makes r the only replica that holds the area.
func (s *storage) wrote(r *replica, area shape) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for run := range area.runs {
		for i := range s.replicas {
			s.replicas[i].stale.Set(run, &s.replicas[i] != r)
		}
		s.faults.Set(run, nil)
	}
	s.dropSeed()
}

// failedToWrite notes that the area lacks an operation's result. damaged is the
// replica that it had begun to change, if any.
func (s *storage) failedToWrite(damaged *replica, area shape, f *fault) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for run := range area.runs {
		if damaged != nil {
			damaged.stale.Set(run, true)
		}
		s.faults.Set(run, f)
	}
}

// dropSeed lets go of the copy of Options.Data once no part of it is current.
func (s *storage) dropSeed() {
	if host := s.host(); !s.resident && host.bytes != nil && host.stale.All(s.whole().bounds(), true) {
		host.bytes = nil
	}
}

// ready says whether an operation on r can start without any preparation.
func (s *storage) ready(r *replica, area shape, reads bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if usable := r.exists() && !r.mirror; !usable || !reads {
		return usable
	}
	holder := s.holder(r)
	for run := range area.runs {
		if !holder.stale.All(run, false) || !s.faults.All(run, nil) {
			return false
		}
	}
	return true
}

// holder returns the replica whose validity stands for r's.
func (s *storage) holder(r *replica) *replica {
	if s.resident {
		return s.host()
	}
	return r
}

// hiddenFault returns a failure to write the area that the caller had not been
// told of when it queued the operation with this ticket.
func (s *storage) hiddenFault(area shape, ticket uint64) *fault {
	s.mu.Lock()
	defer s.mu.Unlock()
	for run := range area.runs {
		for _, f := range s.faults.Runs(run) {
			if f.hiddenFrom(ticket) {
				return f
			}
		}
	}
	return nil
}

// refresh migrates what r lacks of the area. The caller's place in the order of
// operations keeps writers away from the area, in every replica.
func (s *storage) refresh(m *mover, r *replica, area shape) error {
	r.filling.Lock()
	defer r.filling.Unlock()
	var failure error
	for _, source := range s.sourcesFor(r) {
		from, pieces := s.offer(source, r, area)
		if len(pieces) == 0 {
			continue
		}
		if !from.exists() { // the bytes were never written
			s.received(r, source, pieces)
			continue
		}
		if err := m.migrate(r.place, from, slices.Values(pieces)); err != nil {
			failure = fmt.Errorf("migrate: %w", err) // another source may have them too
			continue
		}
		s.received(r, source, pieces)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for run := range area.runs {
		for gap, stale := range r.stale.Runs(run) {
			if stale {
				return cmp.Or(failure, detail(ErrLost, "%d at offset %d", gap.End-gap.Start, gap.Start))
			}
		}
	}
	return nil
}

// sourcesFor lists the other replicas, cheapest first. The host's comes before
// the devices' because its bytes move on to a device when they migrate.
func (s *storage) sourcesFor(r *replica) []*replica {
	if s.resident {
		return nil
	}
	var direct, staged []*replica
	for i := range s.context.members {
		switch source := &s.replicas[i]; {
		case source == r:
		case s.context.connected(r.member, i):
			direct = append(direct, source)
		default:
			staged = append(staged, source)
		}
	}
	return slices.Concat([]*replica{s.host()}, direct, staged)
}

// offer returns the parts of the area that source has and r lacks.
func (s *storage) offer(source, r *replica, area shape) (from place, pieces []piece) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for run := range area.runs {
		for gap, lacking := range r.stale.Runs(run) {
			if !lacking {
				continue
			}
			for part, stale := range source.stale.Runs(gap) {
				if !stale {
					pieces = append(pieces, piece{part.Start, part.Start, part.End - part.Start})
				}
			}
		}
	}
	return source.place, pieces
}

func (s *storage) received(r, source *replica, pieces []piece) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range pieces {
		run := ranges.Range{Start: p.dst, End: p.dst + p.size}
		r.stale.Set(run, false)
		if source == s.host() {
			source.stale.Set(run, true)
		}
	}
	s.dropSeed()
}
