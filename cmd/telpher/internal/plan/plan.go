// Package plan counts the hits that eviction policies would get on a trace, without moving data.
package plan

import (
	"cmp"
	"context"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/cmd/telpher/internal/trace"
	"github.com/telpher-io/telpher/internal/cache/policy"
)

const (
	// Optimum names the results of a cache that knows the future.
	Optimum = "optimum"
	// MaxSizes is the most sizes that one plan compares.
	MaxSizes = 1000

	baseline = "lru"
)

// Options says what to compare.
type Options struct {
	// Policy is shown beside LRU and the optimum. Empty is the default policy.
	Policy string
	// Sizes are the caches' sizes in chunks. None is a range up to the whole trace.
	Sizes []int64
	// ChunkBytes is the disk space of one chunk, or 0 if unknown.
	ChunkBytes int64
	// Ratio is the compression that ChunkBytes assumes. It is only shown.
	Ratio float64
	// Progress, if set, is told the number of simulations. step is called as each ends, from several goroutines.
	Progress func(total int) (step func())
}

// A Report is the outcome of a plan.
type Report struct {
	Requests   int `json:"requests"`
	References int `json:"references"`
	Distinct   int `json:"distinct_chunks"`
	// Strays counts references that follow another chunk than they first did: ids that do not name prefixes.
	Strays     int     `json:"stray_references"`
	ChunkBytes int64   `json:"chunk_disk_bytes,omitempty"`
	Ratio      float64 `json:"ratio,omitempty"`
	// Results has every size for the chosen policy, then for LRU, then for the optimum.
	Results []Result `json:"results"`

	policies []string
	sizes    []int64
}

// A Result is what one policy gets from a cache of one size.
type Result struct {
	Policy  string  `json:"policy"`
	Chunks  int64   `json:"chunks"`
	Hits    int     `json:"hits"`
	HitRate float64 `json:"hit_rate"`
}

// Run simulates every policy at every size.
func Run(ctx context.Context, requests []trace.Request, options Options) (*Report, error) {
	t := number(requests)
	r := &Report{
		Requests: len(requests), References: t.references, Distinct: t.distinct, Strays: t.strays, ChunkBytes: options.ChunkBytes, Ratio: options.Ratio,
		policies: slices.Compact([]string{cmp.Or(options.Policy, policy.Names()[0]), baseline, Optimum}),
		sizes:    options.Sizes,
	}
	if len(r.sizes) == 0 {
		r.sizes = roundSizes(int64(t.distinct)/1000, int64(t.distinct))
	}
	r.Results = make([]Result, len(r.policies)*len(r.sizes))
	step := func() {}
	if options.Progress != nil {
		step = options.Progress(len(r.Results))
	}
	next := t.nextUses()
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := range r.Results {
		result := &r.Results[i]
		result.Policy, result.Chunks = r.policies[i/len(r.sizes)], r.sizes[i%len(r.sizes)]
		group.Go(func() (err error) {
			if result.Policy == Optimum {
				result.Hits, err = t.optimum(ctx, next, result.Chunks)
			} else {
				result.Hits, err = t.simulate(ctx, result.Policy, result.Chunks)
			}
			result.HitRate = float64(result.Hits) / float64(max(t.references, 1))
			step()
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return r, nil
}

// roundSizes counts 1, 2, 5, 10, 20... from low to the first that reaches high.
func roundSizes(low, high int64) (sizes []int64) {
	for decade := int64(1); ; decade *= 10 {
		for _, size := range []int64{decade, 2 * decade, 5 * decade} {
			if size >= low {
				sizes = append(sizes, size)
			}
			if size >= high {
				return sizes
			}
		}
	}
}
