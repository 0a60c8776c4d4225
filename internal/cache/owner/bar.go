package owner

import (
	"errors"
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// maxErasures bounds those that run, and those that are remembered.
const maxErasures = 64

var errErasing = errors.New("it has been forgotten on request")

// erasures bar their chunks while they run: lookups miss, and no lease is granted. So nothing comes back from a tier or a host that is erased later.
type erasures struct {
	owner  *Owner
	recent []*erasure
	// running counts those that bar, and ended the others so far.
	running, ended int
	// latest is when the last one ended, and floor when the last one did that is no longer among the recent.
	latest, floor moment
}

func (s *erasures) bar(shelf *proto.Shelf) bool {
	return s.running > 0 && slices.ContainsFunc(s.recent, func(f *erasure) bool { return f.end == never && f.Covers(*shelf) })
}

// refuses is bar for a lease. A store is refused afterwards too, if its job had begun by then.
func (s *erasures) refuses(l *lease) bool {
	if !l.batch.Store || len(s.recent) == 0 {
		return s.bar(&l.shelf.Shelf)
	}
	began := s.owner.momentOf(l.batch.began)
	if l.batch.Submitted != 0 {
		began -= max(moment(l.batch.began.UnixNano()-l.batch.Submitted), 0)
	}
	return began < s.floor || (s.running > 0 || began < s.latest) && slices.ContainsFunc(s.recent, func(f *erasure) bool { return began < f.end && f.Covers(l.shelf.Shelf) })
}

func (s *erasures) begin(f *erasure) error {
	if s.running == maxErasures {
		return fmt.Errorf("%w: %d erasures are under way", proto.ErrLimit, maxErasures)
	} else if len(s.recent) == maxErasures {
		i := slices.IndexFunc(s.recent, func(f *erasure) bool { return f.end != never })
		s.floor = max(s.floor, s.recent[i].end)
		s.recent = slices.Delete(s.recent, i, i+1)
	}
	f.end, s.recent, s.running = never, append(s.recent, f), s.running+1
	return nil
}

func (s *erasures) finish(f *erasure) {
	f.end = s.owner.momentOf(s.owner.scheduler.Now())
	s.latest, s.running, s.ended = f.end, s.running-1, s.ended+1
	for _, t := range s.owner.tiers.all {
		t.seen = sightings{}
	}
}
