package replay

import (
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/telpher-io/telpher/cmd/telpher/internal/plan"
	"github.com/telpher-io/telpher/cmd/telpher/internal/trace"
	"github.com/telpher-io/telpher/cmd/telpher/internal/workload"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

func conversations(t testing.TB, requests int) []trace.Request {
	const path = "../../../../../shared/traces/conversation_trace.jsonl"
	_, err := os.Stat(path)
	testutil.Need(t, "traces", err)
	return testutil.Must(trace.Read(path))(t)[:requests]
}

func TestConversationTrace(t *testing.T) {
	requests := conversations(t, 20)
	options := inDirectory(t, shapeOf(t, "llama-3.1-8b", 1, 4096), 256)
	expect(t, requests, options, unlimited(requests))
	expect(t, requests, options, faults{hits: int64(trace.References(requests))})
}

// A stillSystem can hold files still, since a walk beside evictions would count both a victim and its successor.
type stillSystem struct {
	vfs.OS
	still sync.Mutex
}

func (s *stillSystem) Remove(path string) error {
	s.still.Lock()
	defer s.still.Unlock()
	return s.OS.Remove(path)
}

func (s *stillSystem) Rename(from, to string) error {
	s.still.Lock()
	defer s.still.Unlock()
	return s.OS.Rename(from, to)
}

func (s *stillSystem) du(dir string) (total int64) {
	s.still.Lock()
	defer s.still.Unlock()
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		info, _ := s.Stat(path)
		total += info.DiskBytes
		return nil
	})
	return total
}

func TestCapHoldsOnDisk(t *testing.T) {
	const capacity = 1 << 20
	options := inDirectory(t, shapeOf(t, "tiny", 2, 32<<10), 16)
	system, most := new(stillSystem), int64(0)
	dirs := options.Cache.Dirs
	server := servertest.Start(t, owner.Config{RAMBytes: options.Cache.RAMBytes, Dirs: dirs, CapacityBytes: capacity, FS: system})
	options.Cache = kvcache.Options{Server: server.Socket}
	options.Progress = func() { most = max(most, system.du(dirs[0])) }
	r := testutil.Must(Run(t.Context(), workload.Chat(1, 40), options))(t)
	if most > capacity || most < capacity*7/10 || r.Disk.Evictions == 0 || r.Corrupt+r.Mismatches > 0 {
		t.Errorf("up to %d bytes on disk under a cap of %d: %+v", most, capacity, r)
	}
}

// seeded fixes an owner's hashes. They decide which evicted chunks the adaptive policy remembers, and so a few of its hits.
type seeded struct{ sched.Real }

func (seeded) Uint64() uint64 { return 1 }

func TestAgreesWithPlan(t *testing.T) {
	t.Run("generated", func(t *testing.T) { agreeWithPlan(t, workload.Documents(1, 250, 120, 8), 200, true) })
	t.Run("conversations", func(t *testing.T) { agreeWithPlan(t, conversations(t, 800), 2000, false) })
}

func agreeWithPlan(t *testing.T, requests []trace.Request, chunks int64, onDiskToo bool) {
	// A prime size is one block, which is the quickest to move.
	shape := shapeOf(t, "tiny", 1, 17)
	for _, name := range policy.Names() {
		want := testutil.Must(plan.Run(t.Context(), requests, plan.Options{Policy: name, Sizes: []int64{chunks}}))(t).Results[0].Hits
		if int64(want) > unlimited(requests).hits*9/10 {
			t.Fatalf("%d chunks get %d hits, which is no test of eviction", chunks, want)
		}
		configs := []owner.Config{{RAMBytes: chunks * shape.RAMBytes()}}
		if onDiskToo {
			// Folders count against the cap, which shows in so small a cache.
			capacity := chunks*shape.DiskBytes(1) + folderBytes(t)
			configs = append(configs, owner.Config{RAMBytes: 8 * shape.RAMBytes(), Dirs: []string{t.TempDir()}, CapacityBytes: capacity})
		}
		for _, config := range configs {
			config.Policy, config.Scheduler = name, seeded{}
			options := Options{Device: "host", Shape: shape, Cache: kvcache.Options{Server: servertest.Start(t, config).Socket}}
			r := testutil.Must(Run(t.Context(), requests, options))(t)
			t.Logf("%s with %d directories: %d hits, and %d planned", name, len(config.Dirs), r.Hits, want)
			if math.Abs(float64(r.Hits)/float64(want)-1) > 0.03 {
				t.Error("that is more than 3% apart")
			}
		}
	}
}

func TestAgreesWithPlanWhenCompressed(t *testing.T) {
	const chunks = 60
	shape, requests := shapeOf(t, "tiny", 1, 0), workload.Documents(1, 60, 40, 4)
	options := inDirectory(t, shape, 4)
	options.Cache.Policy, options.Cache.CapacityBytes = "lru", chunks*shape.DiskBytes(shape.Ratio())+folderBytes(t)
	sizes := []int64{chunks, options.Cache.CapacityBytes / shape.DiskBytes(1)}
	planned := testutil.Must(plan.Run(t.Context(), requests, plan.Options{Policy: "lru", Sizes: sizes}))(t).Results
	r := testutil.Must(Run(t.Context(), requests, options))(t)
	t.Logf("%d hits at a ratio of %.3f; %d planned, and %d without compression", r.Hits, r.Ratio, planned[0].Hits, planned[1].Hits)
	if math.Abs(float64(r.Hits)/float64(planned[0].Hits)-1) > 0.03 || math.Abs(r.Ratio/shape.Ratio()-1) > 0.03 || planned[1].Hits > planned[0].Hits*9/10 {
		t.Error("that is more than 3% apart, or no test of the ratio")
	}
}

func TestARunAcceptsChunksOfEitherKind(t *testing.T) {
	options, requests := inDirectory(t, shapeOf(t, "tiny", 1, 0), 4), []trace.Request{{Chunks: []uint64{1, 2}}}
	plain := options
	plain.Shape.Compressed = false
	testutil.Equal(t, "the ratio", expect(t, []trace.Request{{Chunks: []uint64{1}}}, plain, faults{stored: 1}).Ratio, 1)
	expect(t, requests, options, faults{hits: 1, stored: 1})
	expect(t, requests, plain, faults{hits: 2})
}

// folderBytes measures an empty cache's directory.
func folderBytes(t *testing.T) int64 {
	options := inDirectory(t, shapeOf(t, "tiny", 1, 4096), 1)
	expect(t, nil, options, faults{})
	return new(stillSystem).du(options.Cache.Dirs[0])
}

// BenchmarkSmallChunks shows the cache's cost for each chunk, where its bytes hardly count.
func BenchmarkSmallChunks(b *testing.B) {
	requests := conversations(b, 2000)
	for b.Loop() {
		options := inDirectory(b, shapeOf(b, "llama-3.1-8b", 1, 16<<10), 1024)
		options.Cache.CapacityBytes = 200 << 20
		r := testutil.Must(Run(b.Context(), requests, options))(b)
		b.ReportMetric(r.Seconds*1e6/float64(r.References), "µs/chunk")
	}
}
