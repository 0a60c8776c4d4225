package owner

import (
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

const (
	// Reads may fill a quarter of the arena at a time, and no more than this from one lane.
	maxReadingBytes = 1 << 30
	maxReadings     = 64
	// Stuck operations may take an eighth of the arena, and number this many in one lane.
	maxStuck = 4
)

// A lane is the I/O of one directory or backend. Each has its own share
// of the budgets, so that one which is slow does not hold up the others.
type lane struct {
	name               string
	loads              queue[*lease]
	readings, writings int
	readingBytes       int64
	stuck              int
	stuckBytes         int64
}

func (o *Owner) lanes() (lanes []*lane) {
	for _, d := range o.dirs {
		lanes = append(lanes, &d.lane)
	}
	for _, b := range o.backends {
		lanes = append(lanes, &b.lane)
	}
	return lanes
}

// laneShareBytes returns one lane's share of a fraction of the arena.
func (o *Owner) laneShareBytes(divisor int64) int64 {
	return o.config.RAMBytes / divisor / int64(len(o.config.Dirs)+len(o.config.plugins))
}

func (o *Owner) mayRead(in *lane, bytes int64) bool {
	return in.readings == 0 || in.readings < maxReadings && in.readingBytes+bytes <= min(o.laneShareBytes(4), maxReadingBytes)
}

// clogged reports whether stuck operations have used up a lane's budget for them.
func (o *Owner) clogged(l *lane) bool {
	return l.stuck >= maxStuck || l.stuckBytes > o.laneShareBytes(8)
}

func (o *Owner) startReading(in *lane, m *meter, l *lease, r *resident) {
	r.pins++
	in.readings++
	in.readingBytes += r.bytes
	m.start(time.Now())
	o.awaitFill(l, r)
}

func (o *Owner) stopReading(in *lane, m *meter, r *resident, err error) {
	in.readings--
	in.readingBytes -= r.bytes
	arrived := r.bytes
	if err != nil {
		arrived = 0
	}
	m.stop(time.Now(), arrived)
}

// completeRead grants a part that has been read to the loads that wait for it.
func (o *Owner) completeRead(e *entry, r *resident, from proto.Tier, timing proto.Timing) {
	r.filled = true
	e.inRAM |= 1 << r.rank
	o.settle(e)
	o.wake(r, func(l *lease) {
		if l.batch.Store || l.Bytes != r.bytes {
			o.serve(l)
		} else {
			o.grant(l, e, r, from, timing)
		}
	})
}

// failRead sends the loads that wait for a part on to the tiers that they have not tried.
func (o *Owner) failRead(e *entry, r *resident, from proto.Tier, cause error) {
	if waiters := o.waiters[r]; waiters != nil {
		for p := waiters.first; p != nil; p = p.next {
			p.item.noteFailure(from, cause)
		}
	}
	o.discard(e, r)
}
