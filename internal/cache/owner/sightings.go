package owner

import (
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// sightings remember when a tier last said that it has a chunk, by the chunk's hash.
// They keep at least the last proto.MaxLookupKeys, and at most twice as many.
type sightings struct{ newer, older map[uint64]moment }

// A moment is a reading of the monotonic clock, in a third of a time.Time's space.
type moment = time.Duration

func (o *Owner) momentOf(t time.Time) moment { return t.Sub(o.started) }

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

// sighted returns the label of the first tier that has said since then that it has a chunk.
func (s *tiers) sighted(hash uint64, since moment, remote bool) proto.Tier {
	for _, t := range s.all {
		if at, seen := t.seen.last(hash); seen && at >= since && t.mustAsk(remote) {
			return t.level.label
		}
	}
	return proto.NoTier
}
