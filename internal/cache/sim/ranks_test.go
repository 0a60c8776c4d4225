package sim

import (
	"slices"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

const ranks = 8

func sharded(name, count int) prompt {
	return prompt{ranks: ranks, name: name, chunks: count, partBytes: chunkBytes}
}

// partsOf returns what one rank's worker moves.
func (p prompt) partsOf(rank uint8) []proto.Request {
	return slices.DeleteFunc(p.parts(), func(r proto.Request) bool { return r.Part.Rank != rank })
}

// Its leases are on an eighth of the arena, but on every chunk in it.
func TestAStoppedRankKeepsOnlyItsOwnParts(t *testing.T) {
	config, full := owner.Config{RAMBytes: 8 * ranks * chunkBytes}, sharded(2, 8)
	play(t, func(s scene) {
		a, own := s.open(config, newDisk()), chunks(1, 4)
		a.keep(own)
		a.keep(full)
		a.neighbour().stopWithLeases(job{parts: full.partsOf(0)})
		wantPrompt(t, "a load from disk", a.try(job{parts: own.parts()}))
		wantPrompt(t, "a store", a.try(job{store: true, parts: chunks(3, 4).parts()}))
		testutil.Check(t, firstError(a.try(job{parts: full.parts()})))
	})
	for _, wait := range []bool{false, true} {
		play(t, func(s scene) {
			a := s.open(config)
			a.store(full)
			a.neighbour().stopWithLeases(job{parts: full.partsOf(0)})
			stored := a.begin(job{store: true, wait: wait, parts: chunks(3, 4).parts()})
			s.sleep(time.Second)
			testutil.Equal(t, "only copies outlast a rank that is merely slow", a.tiers(full), "rrrrrrrr")
			testutil.Check(t, firstError(stored()))
		})
	}
}

func TestRanksThatStoreTheSamePartsEvictNothingForCopies(t *testing.T) {
	play(t, func(s scene) {
		a, old, replicated := s.open(owner.Config{RAMBytes: 64 * chunkBytes}), chunks(1, 40), chunks(2, 8)
		a.store(old)
		var results []func() []*item
		for range ranks {
			worker := a.neighbour()
			worker.store(chunks(1, 1))
			worker.client.session().toClient.link = &link{latency: 60 * time.Millisecond} // As long as a large window takes.
			results = append(results, worker.begin(job{store: true, parts: replicated.parts()}))
		}
		for _, result := range results {
			testutil.Check(t, firstError(result()))
		}
		s.sleep(time.Second)
		testutil.Equal(t, "evictions", a.stats().RAMEvictions, 0)
		testutil.Equal(t, "copies of each part", (a.stats().StoredBytes/chunkBytes-40)/8, 2)
	})
}

// together runs a job on each worker at once, and wants all to succeed.
func together(workers []site, jobOf func(rank uint8) job) {
	var results []func() []*item
	for rank, w := range workers {
		results = append(results, w.begin(jobOf(uint8(rank))))
	}
	for _, result := range results {
		testutil.Check(workers[0], firstError(result()))
	}
}

func TestOneEngineOfEightRanksLosesNothing(t *testing.T) {
	play(t, func(s scene) {
		scheduler := s.open(owner.Config{RAMBytes: 8 * ranks * chunkBytes}, newDisk())
		var workers []site
		for rank := range ranks {
			w := scheduler.neighbour()
			w.store(chunks(9, 1))
			w.client.session().toClient.link = &link{latency: time.Duration(rank) * 15 * time.Millisecond}
			workers = append(workers, w)
		}
		for _, prefix := range []prompt{sharded(1, 32), chunks(2, 128)} {
			parts := func(rank uint8) []proto.Request { return prefix.partsOf(rank % prefix.ranks) }
			together(workers, func(rank uint8) job { return job{store: true, wait: true, parts: parts(rank)} })
			testutil.Check(t, workers[0].flush())
			scheduler.hold(prefix)
			together(workers, func(rank uint8) job { return job{parts: parts(rank)} })
			together(workers, func(rank uint8) job { return job{store: true, parts: sharded(3+int(prefix.ranks), 16).partsOf(rank)} })
			scheduler.sleep(time.Second)
			_ = workers[0].flush() // Without Wait, stores may outrun the directory.
		}
		testutil.Equal(t, "holds that were cut", scheduler.stats().CutHolds, 0)
	})
}
