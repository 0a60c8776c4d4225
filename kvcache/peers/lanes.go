package peers

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/telpher-io/telpher/internal/cache/tier"
)

// laneBytes is how much a lane has on its way, which is enough to fill all streams. A large part takes half, so the next starts before it ends.
const laneBytes = 2 * piecesInFlight * pieceBytes

// lanes have the parts that one client gets from one peer arrive one after another. If they shared the
// link equally they would all arrive at the end, and their copies to the device could not overlap any.
type lanes struct {
	mu   sync.Mutex
	open map[laneName]*lane
}

type laneName struct {
	from  *peer
	party uint64
}

type lane struct {
	turns *semaphore.Weighted
	// The mutex of lanes guards the rest.
	parts map[*tier.Memory]struct{}
	told  time.Time
}

// inLane calls fetch at a part's turn. fetch reports its progress, which counts for the parts that wait behind it too.
func (n *node) inLane(ctx context.Context, from *peer, into *tier.Memory, size int64, fetch func(progress func()) error) error {
	s, name, share := &n.lanes, laneName{from, into.Party}, min(size, laneBytes/2)
	l := s.enter(name, into)
	defer s.leave(name, into)
	if err := l.turns.Acquire(ctx, share); err != nil {
		return err
	}
	defer l.turns.Release(share)
	return fetch(func() {
		into.Progress()
		s.mu.Lock()
		defer s.mu.Unlock()
		if time.Since(l.told) > n.stall/8 {
			l.told = time.Now()
			for part := range l.parts {
				part.Progress()
			}
		}
	})
}

func (s *lanes) enter(name laneName, part *tier.Memory) *lane {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open == nil {
		s.open = map[laneName]*lane{}
	}
	if s.open[name] == nil {
		s.open[name] = &lane{turns: semaphore.NewWeighted(laneBytes), parts: map[*tier.Memory]struct{}{}}
	}
	s.open[name].parts[part] = struct{}{}
	return s.open[name]
}

func (s *lanes) leave(name laneName, part *tier.Memory) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if delete(s.open[name].parts, part); len(s.open[name].parts) == 0 {
		delete(s.open, name)
	}
}
