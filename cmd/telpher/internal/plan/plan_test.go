package plan

import (
	"context"
	"errors"
	"math/bits"
	"os"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/telpher-io/telpher/cmd/telpher/internal/trace"
	"github.com/telpher-io/telpher/cmd/telpher/internal/workload"
	"github.com/telpher-io/telpher/internal/testutil"
)

// hits gives the default policy's, LRU's and the optimum's hits at each size.
func hits(t *testing.T, requests []trace.Request, sizes ...int64) (adaptive, lru, optimum []int) {
	report, err := Run(t.Context(), requests, Options{Sizes: sizes})
	testutil.Check(t, err)
	all := make([]int, len(report.Results))
	for i, result := range report.Results {
		all[i] = result.Hits
	}
	n := len(sizes)
	return all[:n], all[n : 2*n], all[2*n:]
}

func TestConversationTrace(t *testing.T) {
	const path = "../../../../../shared/traces/conversation_trace.jsonl"
	_, err := os.Stat(path)
	testutil.Need(t, "traces", err)
	requests, err := trace.Read(path)
	testutil.Check(t, err)
	adaptive, lru, optimum := hits(t, requests, 1000, 5000, 10_000, 30_000)
	if !slices.Equal(lru, []int{12_847, 32_260, 61_046, 93_978}) || !slices.Equal(optimum, []int{55_019, 98_448, 105_710, 105_710}) {
		t.Errorf("LRU has %v hits, and the optimum %v", lru, optimum)
	}
	for i, least := range []float64{1.3, 1.3, 0.98, 0.98} {
		if float64(adaptive[i]) < least*float64(lru[i]) {
			t.Errorf("adaptive has %d hits, less than %v times LRU's %d", adaptive[i], least, lru[i])
		}
	}
}

// Each workload's first size is less than its longest request.
func TestAdaptiveKeepsUpWithLRU(t *testing.T) {
	const seed = 11
	for name, test := range map[string]struct {
		requests []trace.Request
		sizes    []int64
		bestGain float64 // at one size at least
	}{
		"chat":      {workload.Chat(seed, 2000), []int64{8, 30, 60, 200}, 1},
		"agents":    {workload.Agents(seed, 1500, 12, 150), []int64{60, 400, 800, 1600}, 1},
		"documents": {workload.Documents(seed, 2000, 150, 30), []int64{20, 200, 800, 2500}, 1.1},
		"scans":     {workload.Scans(seed, 2000, 100, 20), []int64{25, 200, 800, 2500}, 1.1},
		"shifting":  {workload.Shifting(seed, 2500, 60, 20, 400), []int64{15, 150, 500, 1200}, 1.1},
		"loop":      {workload.Loop(seed, 1500, 50, 20), []int64{15, 300, 1000}, 2},
		"a change of workload": {
			slices.Concat(workload.Scans(seed, 1500, 50, 20), workload.Agents(seed+1, 1000, 8, 100)), []int64{30, 300, 700}, 1},
	} {
		adaptive, lru, _ := hits(t, test.requests, test.sizes...)
		best := 0.0
		for i, size := range test.sizes {
			if float64(adaptive[i]) < 0.98*float64(lru[i]) {
				t.Errorf("%s at %d chunks: %d hits, and LRU has %d", name, size, adaptive[i], lru[i])
			}
			best = max(best, float64(adaptive[i])/float64(max(lru[i], 1)))
		}
		if best < test.bestGain {
			t.Errorf("%s: at best %.3f times LRU's hits, want %v", name, best, test.bestGain)
		}
	}
}

// bestByTrial tries every choice of chunks to keep. Chunks are the bits of cached.
func bestByTrial(requests []trace.Request, cached uint, size int) int {
	if len(requests) == 0 {
		return 0
	}
	found, available := 0, cached
	for i, id := range requests[0].Chunks {
		if found == i && cached>>id&1 == 1 {
			found++
		}
		available |= 1 << id
	}
	best := 0
	for kept := available; kept > 0; kept = (kept - 1) & available {
		if bits.OnesCount(kept) == min(size, bits.OnesCount(available)) {
			best = max(best, bestByTrial(requests[1:], kept, size))
		}
	}
	return found + best
}

func TestNoChoiceBeatsTheOptimum(t *testing.T) {
	rapid.Check(t, func(r *rapid.T) {
		var requests []trace.Request
		for _, leaf := range rapid.SliceOfN(rapid.Uint64Range(2, 15), 1, 6).Draw(r, "leaves") {
			var path []uint64
			for id := leaf; id > 1; id /= 2 {
				path = slices.Insert(path, 0, id)
			}
			requests = append(requests, trace.Request{Chunks: path})
		}
		size := rapid.IntRange(1, 3).Draw(r, "size")
		_, _, optimum := hits(t, requests, int64(size))
		if want := bestByTrial(requests, 0, size); optimum[0] != want {
			r.Fatalf("%d hits, want %d", optimum[0], want)
		}
	})
}

func TestCancelledPlanStops(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := Run(ctx, workload.Chat(1, 10), Options{}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestPageKeepsTheNameAsText(t *testing.T) {
	for _, requests := range [][]trace.Request{workload.Chat(1, 100), {{}}} {
		report, err := Run(t.Context(), requests, Options{})
		testutil.Check(t, err)
		var page strings.Builder
		testutil.Check(t, report.WriteHTML(&page, "</title><script>alert(1)</script>\xff"))
		for _, unwanted := range []string{"<script", "\xff", "NaN", "Inf", "://"} {
			if strings.Contains(page.String(), unwanted) {
				t.Errorf("the page holds %q", unwanted)
			}
		}
		if got := strings.Count(page.String(), "<circle"); got != len(report.Results) || !strings.Contains(page.String(), "&lt;script&gt;") {
			t.Errorf("the name is missing, or %d points are not %d", got, len(report.Results))
		}
	}
}
