package soak

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/chaos"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/kvcache"
)

// A killRun kills the clients and the server around one client that survives: the test's own process.
type killRun struct {
	*service
	models        []model
	capacityBytes int64
	random        *rand.Rand
	survivor      *actor
	victims       [3]*process

	clientKills, serverKills int
	checkedBytes, peakBytes  int64
	temporaryFiles           int
}

func large() bool { return *largeFlag || *deviceFlag != "host" }

// TestKills spends half of its kills on the clients of one server, whose growth it then measures,
// and the rest on clients and servers in turn, after which it measures the survivor's.
func TestKills(t *testing.T) {
	devicetest.Open(t, *deviceFlag)
	r := &killRun{models: smallModels, capacityBytes: 8 << 20, random: rand.New(rand.NewPCG(*seedFlag, 2))}
	ramBytes := 4 << 20
	if large() {
		r.models, ramBytes, r.capacityBytes = largeModels, 256<<20, 512<<20
	}
	r.service = newService(t, 2, "--ram", fmt.Sprint(ramBytes), "--capacity", fmt.Sprint(r.capacityBytes), "--min-free", "0").start(t)
	r.survivor = open(t.Context(), t, r.options(), *deviceFlag, r.models[0])

	r.phase(t, 0, 0)
	serverBefore, survivorBefore := r.serverUse(t), ownUse(t)
	r.phase(t, *killsFlag/2, 0)
	serverBefore.checkGrowth(t, fmt.Sprintf("the server, over %d kills of clients", r.clientKills), r.serverUse)
	r.phase(t, *killsFlag-*killsFlag/2, 2)
	survivorBefore.checkGrowth(t, fmt.Sprintf("the survivor, over %d kills of the server", r.serverKills), ownUse)
	testutil.Check(t, want(mappedArenas(t) == 1, "the survivor has %d arenas mapped", mappedArenas(t)))

	r.survivor.await(t, func(s kvcache.Stats) bool { return idle(s) && s.CorruptParts == 0 })
	testutil.Check(t, want(len(r.usage(t, r.dirs).Temporary) == 0, "temporary files are left"))
	testutil.Check(t, want(r.peakBytes > r.capacityBytes/2, "the load filled only %d bytes of the cap", r.peakBytes))
	t.Logf("%d kills of clients and %d of the server; %d MiB checked; a peak of %d bytes under a cap of %d; %d temporary files swept",
		r.clientKills, r.serverKills, (r.checkedBytes+r.survivor.tally.checkedBytes.Load())>>20, r.peakBytes, r.capacityBytes, r.temporaryFiles)
}

// phase runs the load for some kills, of which every serverEvery'th is the server's. It leaves the survivor alone and idle.
func (r *killRun) phase(t *testing.T, kills, serverEvery int) {
	stop := work(t, r.survivor)
	for i := range r.victims {
		r.startVictim(t, i)
	}
	if kills == 0 {
		r.survivor.await(t, func(s kvcache.Stats) bool { return s.DiskEvictions > 0 && s.ReadBytes > 0 })
	}
	for kill := 0; kill < kills && !t.Failed(); kill++ {
		victim := r.clientKills % len(r.victims)
		// A client is killed only once it is at work, and a server once it has work.
		r.victims[victim].awaitReport(t, max(r.victims[victim].report(), 0)+1)
		r.noteUsage(t, r.usage(t, r.dirs))
		time.Sleep(time.Duration(r.random.IntN(20_000)) * time.Microsecond)
		if serverEvery > 0 && kill%serverEvery == 0 {
			r.killServer(t)
		} else {
			r.killVictim(t, victim)
			r.clientKills++
			r.startVictim(t, victim)
		}
	}
	for i := range r.victims {
		r.killVictim(t, i)
	}
	stop()
	r.survivor.await(t, func(s kvcache.Stats) bool { return idle(s) && s.Clients == 1 })
	eventually(t, func() error { return r.survivor.ranks[0].worker.WaitReady(t.Context()) })
}

func (r *killRun) startVictim(t *testing.T, i int) {
	options := r.options()
	options.ServerMayBeDown = true
	m := r.models[i%len(r.models)] // Every model stays at work, since the smallest alone would fit the cap.
	r.victims[i] = childSpec{Role: worker, Options: options, Device: *deviceFlag, Model: m, Seed: r.random.Uint64()}.start(t)
}

func (r *killRun) killVictim(t *testing.T, i int) {
	r.victims[i].kill(t)
	r.checkedBytes += max(r.victims[i].report(), 0)
}

func (r *killRun) killServer(t *testing.T) {
	// Nothing but a kill may have harmed a file, and a kill must not.
	r.survivor.await(t, func(s kvcache.Stats) bool {
		return s.WrittenBytes > 0 && s.CorruptParts+s.FailedReads+s.FailedWrites == 0
	})
	if r.serverKills%2 == 0 {
		r.freezeInMidWrite(t, r.dirs)
	}
	r.kill(t)
	r.serverKills++
	left := testutil.Must(chaos.Measure(r.dirs))(t)
	r.noteUsage(t, left)
	r.temporaryFiles += len(left.Temporary)
	r.start(t)
	for _, path := range r.usage(t, r.dirs).Temporary {
		testutil.Check(t, want(!slices.Contains(left.Temporary, path), "%s has outlived a restart", path))
	}
}

func (r *killRun) noteUsage(t *testing.T, usage chaos.Usage) {
	r.peakBytes = max(r.peakBytes, usage.DiskBytes)
	testutil.Check(t, want(usage.DiskBytes <= r.capacityBytes, "the directories take %d bytes, over the cap of %d", usage.DiskBytes, r.capacityBytes))
}

// A use is what a process takes. Its heap is what the last collection kept.
type use struct{ Descriptors, Goroutines, HeapKiB, ResidentKiB int }

func (r *killRun) serverUse(t *testing.T) use {
	// Each scrape makes garbage, which in time brings a fresh collection.
	const collections = "go_gc_duration_seconds_count"
	m := r.metrics(t)
	for stale := m[collections]; m[collections] == stale; {
		m = r.metrics(t)
	}
	return use{
		int(m["process_open_fds"]), int(m["go_goroutines"]),
		int(m["go_gc_heap_live_bytes"]) >> 10, int(m["process_resident_memory_bytes"]) >> 10,
	}
}

// ownUse leaves resident memory out, since the race detector's own grows.
func ownUse(t *testing.T) use {
	var memory runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&memory)
	return use{Descriptors: openDescriptors(t), Goroutines: runtime.NumGoroutine(), HeapKiB: int(memory.HeapAlloc >> 10)}
}

func (before use) checkGrowth(t *testing.T, whose string, measure func(*testing.T) use) {
	t.Helper()
	// The slack is for tables that are still filling, and for what the collector has not handed back yet.
	const heapSlackKiB, residentSlackKiB = 2 << 10, 16 << 10
	var after use
	eventually(t, func() error {
		after = measure(t)
		return want(after.Descriptors <= before.Descriptors && after.Goroutines <= before.Goroutines &&
			after.HeapKiB <= before.HeapKiB+heapSlackKiB && after.ResidentKiB <= before.ResidentKiB+residentSlackKiB,
			"%s, has grown from %+v to %+v", whose, before, after)
	})
	t.Logf("%s: from %+v to %+v", whose, before, after)
}
