package owner

import (
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// sightings remember when a backend last said that it has a chunk, by the chunk's hash.
// They keep at least the last proto.MaxLookupKeys, and at most twice as many.
type sightings struct{ newer, older map[uint64]moment }

// A moment is a reading of the monotonic clock, in a third of a time.Time's space.
type moment = time.Duration

var processStart = time.Now()

func momentOf(t time.Time) moment { return t.Sub(processStart) }

func (s *sightings) add(hash uint64, at moment) {
	if s.newer == nil || len(s.newer) >= proto.MaxLookupKeys {
		s.newer, s.older = map[uint64]moment{}, s.newer
	}
	s.newer[hash] = at
}

func (s *sightings) last(hash uint64) (at moment, seen bool) {
	if at, seen = s.newer[hash]; !seen {
		at, seen = s.older[hash]
	}
	return at, seen
}

func (s *sightings) forget(hash uint64) (seen bool) {
	_, seen = s.last(hash)
	delete(s.newer, hash)
	delete(s.older, hash)
	return seen
}

// sighted returns the first backend that has said since then that it has a chunk.
func (o *Owner) sighted(hash uint64, since moment) proto.Tier {
	for _, b := range o.backends {
		if at, seen := b.seen.last(hash); seen && at >= since {
			return b.kind
		}
	}
	return proto.NoTier
}
