package soak

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/internal/cache/chaos"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/kvcache"
)

const (
	faultsRAMBytes, faultsCapacityBytes = 3 << 20, 8 << 20
	// A stall outlasts the owner's patience with it.
	faultsStall, faultsSpell = 100 * time.Millisecond, 150 * time.Millisecond
)

type faultRun struct {
	// Apart gives each set of actors a connection of its own.
	Apart  bool
	Policy string
	Dirs   int
}

func TestFaults(t *testing.T) {
	for i, run := range []faultRun{{false, "adaptive", 3}, {false, "lru", 1}, {true, "adaptive", 1}, {true, "lru", 2}} {
		goroutines, descriptors := goleak.IgnoreCurrent(), openDescriptors(t)
		t.Run(fmt.Sprintf("%+v", run), func(t *testing.T) { run.test(t, *seedFlag<<8+uint64(i)<<4) })
		eventually(t, func() error { return goleak.Find(goroutines) })
		testutil.Check(t, want(mappedArenas(t) == 0, "%d arenas are still mapped", mappedArenas(t)))
		testutil.Check(t, want(openDescriptors(t) <= descriptors, "%d descriptors have become %d", descriptors, openDescriptors(t)))
	}
}

func (run faultRun) test(t *testing.T, seed uint64) {
	var dirs []string
	for i := range run.Dirs {
		dirs = append(dirs, filepath.Join(t.TempDir(), fmt.Sprint(i)))
	}
	system := chaos.New(chaos.Options{Seed: seed, Spell: faultsSpell, Dirs: dirs})
	actors := run.start(t, seed, system, dirs)
	first, sum := actors[0], actors[0].tally
	events := testutil.Must(actors[1].namespace.Subscribe(t.Context()))(t)

	system.SetActive(true)
	stop := work(t, actors...)
	var peakBytes int64
	for lastSteps, lastChange := int64(0), time.Now(); !t.Failed(); time.Sleep(10 * time.Millisecond) {
		peakBytes = max(peakBytes, testutil.Must(system.Usage())(t).DiskBytes)
		testutil.Check(t, want(peakBytes <= faultsCapacityBytes, "the directories take %d bytes, over the cap of %d", peakBytes, faultsCapacityBytes))
		steps := sum.steps.Load()
		if steps >= *stepsFlag && len(system.Counts()) == len(chaos.Odds) && sum.fromDisk.Load() > 0 && peakBytes > faultsCapacityBytes/2 {
			break
		}
		if steps > lastSteps && steps < *stepsFlag {
			lastSteps, lastChange = steps, time.Now()
		}
		testutil.Check(t, want(time.Since(lastChange) < patience, "after %d steps, the peak is %d bytes and the faults are only %v", steps, peakBytes, system.Counts()))
	}
	stop()
	system.SetActive(false)
	stats := first.await(t, idle)
	t.Logf("%d requests, %d MiB checked, %d chunks failed, peak of %d bytes on disk\n%v\n%+v",
		sum.steps.Load(), sum.checkedBytes.Load()>>20, sum.failed.Load(), peakBytes, system.Counts(), stats)

	for _, a := range actors {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		_ = a.cache.Flush(ctx) // It reports the writes that were made to fail.
		testutil.Check(t, want(ctx.Err() == nil, "Flush hangs"))
		cancel()
	}
	checkEvents(t, actors[1], events)
	checkWholeArenaIsUsable(t, first)
	checkDiskBooks(t, actors[:len(smallModels)], system)
}

// start returns two actors for each model.
func (run faultRun) start(t *testing.T, seed uint64, system *chaos.System, dirs []string) (actors []*actor) {
	options := kvcache.Options{Server: servertest.Start(t, owner.Config{
		RAMBytes: faultsRAMBytes, Dirs: dirs, CapacityBytes: faultsCapacityBytes, Policy: run.Policy, Threads: 4, FS: system, Stall: faultsStall,
	}).Socket}
	var cache *kvcache.Cache
	dev, sum := devicetest.Open(t, "host"), new(tally)
	for range 2 {
		if cache == nil || run.Apart {
			cache = open(t.Context(), t, options, "host", smallModels[0]).cache
		}
		for _, m := range smallModels {
			seed++
			actors = append(actors, testutil.Must(newActor(cache, dev, m, seed, sum))(t))
		}
	}
	return actors
}

// checkEvents compares what a subscriber has been told with what lookups find.
func checkEvents(t *testing.T, a *actor, subscription *kvcache.Subscription) {
	t.Helper()
	told := map[kvcache.Event]bool{}
	eventually(t, func() error {
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		events, _ := subscription.Next(ctx)
		for _, event := range events {
			name := kvcache.Event{Key: event.Key, Group: event.Group}
			if event.Kind == kvcache.Lost {
				told = nil // Only a very long run overflows the queue.
			} else if told != nil {
				testutil.Check(t, want(told[name] == (event.Kind == kvcache.Evicted), "%+v came twice in a row", event))
				told[name] = event.Kind == kvcache.Stored
			}
		}
		maps.DeleteFunc(told, func(_ kvcache.Event, there bool) bool { return !there })
		found := map[kvcache.Event]bool{}
		for i := range conversations * len(a.Groups) {
			chain, g := keys(i/len(a.Groups), a.Chunks), i%len(a.Groups)
			match := testutil.Must(a.namespace.Lookup(t.Context(), chain, kvcache.LookupOptions{Each: true, Peek: true, Groups: []int{g}}))(t)
			for k, tier := range match.Tiers {
				if tier != kvcache.NoTier {
					found[kvcache.Event{Key: chain[k], Group: g}] = true
				}
			}
		}
		return want(told == nil || maps.Equal(told, found), "events tell of %d chunks, and lookups find %d", len(told), len(found))
	})
}

// checkWholeArenaIsUsable stores a chunk as large as the arena, which a single leaked page would prevent.
func checkWholeArenaIsUsable(t *testing.T, beside *actor) {
	t.Helper()
	whole := model{kvcache.Identity{Model: "whole arena", Ranks: 1, Groups: []kvcache.Group{group(3, faultsRAMBytes/3)}}, 1}
	a := testutil.Must(newActor(beside.cache, beside.ranks[0].memory.Device(), whole, 0, new(tally)))(t)
	testutil.Check(t, a.must(store, keys(0, 1)))
	a.await(t, func(s kvcache.Stats) bool { return idle(s) && s.RAMBytes == faultsRAMBytes })
}

// checkDiskBooks loads every chunk, which shows the owner each damaged file, and compares its books with the disk.
func checkDiskBooks(t *testing.T, actors []*actor, system *chaos.System) {
	t.Helper()
	eventually(t, func() error {
		for _, a := range actors {
			for conversation := range conversations {
				_, err := a.run(job{}, keys(conversation, a.Chunks))
				testutil.Check(t, err)
			}
		}
		booked, usage := actors[0].await(t, idle).DiskBytes, testutil.Must(system.Usage())(t)
		// The books allow each long file a block for its extents. Eight of those fit under the cap.
		const slack = 8 * proto.PageBytes
		return want(len(usage.Temporary) == 0 && usage.DiskBytes <= booked && booked <= usage.DiskBytes+slack,
			"the books have %d bytes and the disk %d, with the temporary files %q", booked, usage.DiskBytes, usage.Temporary)
	})
}
