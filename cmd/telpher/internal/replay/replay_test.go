package replay

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/cmd/telpher/internal/model"
	"github.com/telpher-io/telpher/cmd/telpher/internal/trace"
	"github.com/telpher-io/telpher/cmd/telpher/internal/workload"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/kvcache"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func shapeOf(t testing.TB, name string, ranks int, chunkBytes int64) Shape {
	t.Helper()
	return testutil.Must(NewShape(testutil.Must(model.Load(name))(t), ranks, model.ChunkBlocks, chunkBytes))(t)
}

// inDirectory has room for everything on disk, and for ramChunks in RAM.
func inDirectory(t testing.TB, shape Shape, ramChunks int64) Options {
	return Options{Device: "host", Shape: shape, Cache: kvcache.Options{
		RAMBytes: ramChunks * shape.RAMBytes(), Dirs: []string{t.TempDir()}, Logger: slog.New(slog.DiscardHandler),
	}}
}

// faults are a report's counts of what went well and badly.
type faults struct{ hits, corrupt, mismatches, stored int64 }

func expect(t *testing.T, requests []trace.Request, options Options, want faults) *Report {
	t.Helper()
	r := testutil.Must(Run(t.Context(), requests, options))(t)
	if got := (faults{r.Hits, r.Corrupt, r.Mismatches, r.StoredBytes / r.ChunkBytes}); got != want || r.LoadedBytes != r.Hits*r.ChunkBytes {
		t.Fatalf("got %+v and %d bytes loaded, want %+v", got, r.LoadedBytes, want)
	}
	return r
}

// unlimited is what an empty cache without a cap makes of requests.
func unlimited(requests []trace.Request) faults {
	seen := map[uint64]bool{}
	for _, request := range requests {
		for _, id := range request.Chunks {
			seen[id] = true
		}
	}
	return faults{hits: int64(trace.References(requests) - len(seen)), stored: int64(len(seen))}
}

func TestShapes(t *testing.T) {
	requests := []trace.Request{{Chunks: []uint64{1, 2, 3}}, {Chunks: []uint64{1, 2, 4, 5}}, {Chunks: []uint64{1, 6}}}
	for _, test := range []struct {
		model       string
		ranks       int
		given, want int64
	}{
		{"tiny", 1, 0, 512 << 10},
		{"tiny", 4, 0, 1 << 20},
		{"llama-3.1-70b", 8, 160 << 10, 160 << 10},
		{"deepseek-v3", 4, 64 << 10, 64 << 10},
		{"llama-3.1-8b", 1, 65600, 65600},
		{"llama-3.1-8b", 2, 20015, 20014},
		{"llama-3.1-8b", 1, 1, 1},
	} {
		t.Run(fmt.Sprint(test), func(t *testing.T) {
			devicetest.Each(t, func(t *testing.T, dev *device.Device) {
				options := inDirectory(t, shapeOf(t, test.model, test.ranks, test.given), 4)
				options.Device = dev.Info().Name
				if r := expect(t, requests, options, unlimited(requests)); r.ChunkBytes != test.want || r.RAM.Evictions == 0 {
					t.Errorf("chunks of %d bytes, and %d evictions", r.ChunkBytes, r.RAM.Evictions)
				}
				r := expect(t, requests, options, faults{hits: int64(trace.References(requests))})
				if r.RAM.Hits == 0 || r.Disk.Hits < unlimited(requests).stored || r.RAM.Hits+r.Disk.Hits != r.Hits {
					t.Errorf("%d hits from RAM and %d from disk", r.RAM.Hits, r.Disk.Hits)
				}
			})
		})
	}
}

func TestLongRequestsGoInSlices(t *testing.T) {
	requests := workload.Agents(1, 10, 2, 40)
	options := inDirectory(t, shapeOf(t, "tiny", 2, 8<<10), 4)
	options.limits = limits{jobBytes: 24 << 10, jobChunks: 100, lookupKeys: 7}
	expect(t, requests, options, unlimited(requests))
}

func TestIDsThatNameNoPrefix(t *testing.T) {
	requests := []trace.Request{{Chunks: []uint64{0, 0, 1, 0}}, {}, {Chunks: []uint64{2, 1}}, {Chunks: []uint64{1, 0, 0, 2}}}
	expect(t, requests, inDirectory(t, shapeOf(t, "tiny", 1, 4096), 2), faults{hits: 4, stored: 3})
}

func TestRAMAloneMayDecline(t *testing.T) {
	options := inDirectory(t, shapeOf(t, "tiny", 1, 4096), 2)
	options.Cache.Dirs = nil
	request := trace.Request{Chunks: []uint64{1, 2, 3, 4, 5}}
	r := testutil.Must(Run(t.Context(), []trace.Request{request, request}, options))(t)
	if r.Hits != 2 || r.Declined == 0 || r.StoredBytes/r.ChunkBytes+r.Declined != 8 {
		t.Errorf("%d hits, %d bytes stored and %d chunks declined", r.Hits, r.StoredBytes, r.Declined)
	}
}

func fileOf(t *testing.T, options Options, id uint64, rank int) string {
	t.Helper()
	name := fmt.Sprintf("*-%s-g0-r%dof*.kv", chain(kvcache.Key{}, []uint64{id})[0].Key, rank)
	paths := testutil.Must(filepath.Glob(filepath.Join(options.Cache.Dirs[0], "*", "*", name)))(t)
	if len(paths) != 1 {
		t.Fatalf("chunk %d has the files %q", id, paths)
	}
	return paths[0]
}

func rewrite(t *testing.T, path string, change func([]byte)) {
	t.Helper()
	b := testutil.Must(os.ReadFile(path))(t)
	change(b)
	testutil.Check(t, os.WriteFile(path, b, 0o600))
}

func TestDamageIsCountedAndMended(t *testing.T) {
	request := trace.Request{Chunks: []uint64{1, 2, 3, 4, 5}}
	options := inDirectory(t, shapeOf(t, "tiny", 2, 16<<10), 16)
	expect(t, []trace.Request{request}, options, faults{stored: 5})
	rewrite(t, fileOf(t, options, 1, 0), func(b []byte) { b[len(b)-1] ^= 1 })
	testutil.Check(t, os.Truncate(fileOf(t, options, 3, 1), 5000))
	expect(t, []trace.Request{request}, options, faults{hits: 3, corrupt: 2, stored: 2})

	// This file goes after the first request, when the cache has it in its index.
	missing := fileOf(t, options, 4, 0)
	removing := options
	removing.Progress = func() {
		testutil.Check(t, os.RemoveAll(missing))
		missing = ""
	}
	expect(t, []trace.Request{{Chunks: []uint64{9}}, request}, removing, faults{hits: 4, corrupt: 1, stored: 2})
	expect(t, []trace.Request{request}, options, faults{hits: 5})
}

func TestWrongBytesUnderRightChecksums(t *testing.T) {
	requests := []trace.Request{{Chunks: []uint64{1, 2, 3}}}
	options := inDirectory(t, shapeOf(t, "tiny", 2, 16<<10), 16)
	expect(t, requests, options, faults{stored: 3})
	otherRank := testutil.Must(os.ReadFile(fileOf(t, options, 2, 0)))(t)
	rewrite(t, fileOf(t, options, 2, 1), func(b []byte) {
		header := testutil.Must(format.Decode(b))(t)
		header.Sums = testutil.Must(format.Decode(otherRank))(t).Sums
		copy(b, otherRank)
		copy(b, header.Encode())
	})
	expect(t, requests, options, faults{hits: 2, mismatches: 1})
}

func TestCancellingReportsWhatWasDone(t *testing.T) {
	requests := workload.Chat(1, 20)
	options := inDirectory(t, shapeOf(t, "tiny", 1, 4096), 64)
	ctx, cancel := context.WithCancel(t.Context())
	options.Progress = cancel
	if r, err := Run(ctx, requests, options); !errors.Is(err, context.Canceled) || r.Requests != 1 {
		t.Fatalf("got %+v, %v", r, err)
	}
	expect(t, requests[:1], options, faults{hits: int64(len(requests[0].Chunks))})
}

func TestPercentilesAndRate(t *testing.T) {
	var timing Timing
	for ms := 200; ms >= 0; ms-- {
		timing.add(time.Duration(ms) * time.Millisecond)
	}
	timing.finish(40.2e9)
	got := []float64{timing.P50, timing.P90, timing.P99, float64(float32(timing.GBPerSecond))}
	if want := []float64{100, 180, 198, 2}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
