package owner

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

// A churn stores prompts whose parts shrink, and uses old ones at random, so that they leave in no order.
type churn struct {
	arena *arena.Arena
	// plainBytes are the sizes of the models, which take turns. Each part shrinks by ratio, give or take spread.
	plainBytes    []int64
	ratio, spread float64
	// window is how many stores have their extents at once.
	window int
}

// A tidiness describes the arena between prompts, on average over the second half of a run.
type tidiness struct {
	// gain is the plain size of what it holds over its own. shortShare is the share of that in extents under 1 MiB.
	gain, shortShare, extentsPerPart float64
}

func (c churn) run(tb testing.TB, turnovers int64) (mean tidiness) {
	o := testutil.Must(Open(tb.Context(), Config{Arena: c.arena, Policy: "lru"}))(tb)
	defer o.Close(tb.Context())
	o.ram.space = arena.NewAllocator(arena.NewGeometry(c.arena.Bytes, []int{0}))
	client, random := o.Connect(), rand.New(rand.NewPCG(1, 1))
	defer client.Close()
	var prompts [][]proto.Key
	var stored int64
	var samples float64
	for n := 0; stored < turnovers*c.arena.Bytes; {
		plainBytes, keys := c.plainBytes[len(prompts)%len(c.plainBytes)], make([]proto.Key, 1+random.IntN(2*c.window))
		for i := range len(keys) + c.window {
			if i >= c.window {
				// Whole pages have no padding, so the arena's memory is never touched.
				size := float64(plainBytes) / c.ratio * (1 + c.spread*(2*random.Float64()-1))
				form := proto.Form{Codec: 1, Bytes: proto.RoundUp(int64(size))}
				testutil.Check(tb, client.End(tb.Context(), []proto.Ending{{Lease: uint64(n + i - c.window), Moved: true, Form: form}}))
				stored += form.Bytes
			}
			if i < len(keys) {
				keys[i] = keyOf(n + i)
				request := proto.Request{Lease: uint64(n + i), Part: proto.Part{Shelf: shelfOfOne, Key: keys[i]}, Bytes: plainBytes}
				testutil.Check(tb, client.Begin(proto.Batch{Store: true, Requests: []proto.Request{request}}, func(g proto.Grant) { testutil.Check(tb, g.Err) }))
			}
		}
		n, prompts = n+len(keys), append(prompts, keys)
		recent := min(len(prompts), 2*int(o.stats.Chunks)/c.window+1)
		used := prompts[len(prompts)-1-random.IntN(recent)]
		testutil.Must(client.Lookup(tb.Context(), proto.Query{Shelves: []proto.Shelf{shelfOfOne}, Keys: used[:1+random.IntN(len(used))], Each: true}))(tb)
		if 2*stored > turnovers*c.arena.Bytes && len(prompts)%16 == 0 {
			mean.add(o)
			samples++
		}
	}
	testutil.Check(tb, NewAuditor(o).Check(true))
	return tidiness{mean.gain / samples, mean.shortShare / samples, mean.extentsPerPart / samples}
}

func (t *tidiness) add(o *Owner) {
	stats := o.Stats()
	t.gain += float64(stats.RAMPlainBytes) / float64(stats.RAMCapacityBytes)
	for e := range o.index.all {
		for _, extent := range e.residents.extents() {
			t.extentsPerPart += 1 / float64(stats.Chunks)
			if extent.Size < 1<<20 {
				t.shortShare += float64(extent.Size) / float64(stats.RAMBytes)
			}
		}
	}
}

func TestTrimmingNeitherShattersNorWastesTheArena(t *testing.T) {
	// Without the forecast, parts of 10 MiB gain 1.42, and those of 2 MiB 1.41 with 30% in short extents.
	memory := arena.OnHeap(2 << 30)
	for _, plainBytes := range []int64{32 << 20, 10 << 20, 2 << 20} {
		got := churn{arena: memory, plainBytes: []int64{plainBytes}, ratio: 1.46, spread: 0.03, window: 1}.run(t, 100)
		if got.gain < 1.43 || got.shortShare > 0.05 {
			t.Errorf("parts of %d bytes: %+v", plainBytes, got)
		}
	}
}

// BenchmarkChurn shows what trimming does to a full arena over a long run.
func BenchmarkChurn(b *testing.B) {
	for _, arenaGiB := range []int64{4, 16} {
		memory := arena.OnHeap(arenaGiB << 30)
		for _, sizes := range [][]int64{{32 << 20}, {10 << 20}, {2 << 20}, {32 << 20, 10 << 20}} {
			for _, window := range []int{4, 16} {
				for _, ratio := range []float64{1, 1.46} {
					c := churn{arena: memory, plainBytes: sizes, ratio: ratio, spread: (ratio - 1) / 0.46 * 0.03, window: window}
					b.Run(fmt.Sprintf("%dGiB/parts=%v/window=%d/ratio=%v", arenaGiB, sizes, window, ratio), func(b *testing.B) {
						var got tidiness
						for b.Loop() {
							got = c.run(b, 200)
						}
						b.ReportMetric(got.gain, "gain")
						b.ReportMetric(100*got.shortShare, "%short")
						b.ReportMetric(got.extentsPerPart, "extents/part")
					})
				}
			}
		}
	}
}
