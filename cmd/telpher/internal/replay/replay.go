// Package replay drives real bytes through a cache for each request of a trace, and checks every byte that comes back.
package replay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/cmd/telpher/internal/trace"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/sys/hostmem"
	"github.com/telpher-io/telpher/kvcache"
)

// limits cut a long request down. Tests shrink them.
type limits struct {
	// jobBytes, over all ranks, and jobChunks bound one job, and with it the device memory. A job has at least one chunk.
	jobBytes   int64
	jobChunks  int
	lookupKeys int
}

var defaultLimits = limits{jobBytes: 512 << 20, jobChunks: 1 << 12, lookupKeys: 1 << 16}

// Options say what to replay on.
type Options struct {
	Cache kvcache.Options
	// Others are further caches, which take the requests in turn with the first, as hosts behind a load balancer do.
	Others []kvcache.Options
	// Device is a name for device.Open.
	Device string
	Shape  Shape
	// Progress, if set, is called after each request.
	Progress func()

	limits limits
}

// A player serves requests one after another, as an LLM server would.
type player struct {
	limits
	shape     Shape
	cache     *kvcache.Cache
	namespace *kvcache.Namespace
	ranks     []*rank
	report    *Report
	// The time that the current request has spent in the cache.
	lookupTime, loadTime, storeTime time.Duration
}

// Run replays requests. Damage and mismatches are counted, not errors. If it
// fails or ctx ends once it has begun, it still reports the requests before that.
func Run(ctx context.Context, requests []trace.Request, options Options) (report *Report, err error) {
	dev, err := device.Open(options.Device)
	if err != nil {
		return nil, err
	}
	defer func() { err = cmp.Or(err, dev.Close()) }()
	var players team
	defer func() { err = cmp.Or(err, players.close(ctx)) }()
	for _, cacheOptions := range append([]kvcache.Options{options.Cache}, options.Others...) {
		p := &player{limits: cmp.Or(options.limits, defaultLimits), shape: options.Shape}
		cacheOptions.NoCompression = !options.Shape.Compressed
		if p.cache, err = kvcache.Open(ctx, cacheOptions); err != nil {
			return nil, err
		}
		players = append(players, p)
		if err := p.attach(ctx, dev, requests); err != nil {
			return nil, err
		}
	}
	before, err := players.stats(ctx)
	if err != nil {
		return nil, err
	}
	report = newReport(dev.Info().Name, players[0].namespace.String(), options.Shape, before)
	for _, p := range players {
		p.report = report
	}
	began := time.Now()
	err = players.play(ctx, requests, options.Progress)
	after, statsErr := players.stats(context.WithoutCancel(ctx))
	if statsErr != nil {
		after = before
	}
	report.finish(time.Since(began), before, after)
	return report, cmp.Or(err, statsErr)
}

// unlessDropped excuses a cache that chose not to keep a chunk. The report counts those.
func unlessDropped(err error) error {
	if errors.Is(err, kvcache.ErrDropped) {
		return nil
	}
	return err
}

func (p *player) attach(ctx context.Context, dev *device.Device, requests []trace.Request) (err error) {
	if p.namespace, err = p.cache.Namespace(p.shape.identity()); err != nil {
		return err
	}
	longest := 0
	for _, request := range requests {
		longest = max(longest, len(request.Chunks))
	}
	// A job's chunks are in the tensors and in their mirror, which have to fit beside the arena.
	for p.jobBytes > 0 && hostmem.Check(4*p.jobBytes) != nil {
		p.jobBytes /= 2
	}
	p.jobChunks = max(1, min(p.jobChunks, longest, int(p.jobBytes/p.shape.partBytes())/p.shape.Ranks))
	if err := hostmem.Check(2 * int64(p.jobChunks*p.shape.Ranks) * p.shape.partBytes()); err != nil {
		return fmt.Errorf("no room for the engine's tensors, so lower --ram or --chunk-bytes: %w", err)
	}
	for number := range p.shape.Ranks {
		r, err := newRank(dev, p.namespace, p.shape, number, p.jobChunks)
		if err != nil {
			return err
		}
		p.ranks = append(p.ranks, r)
	}
	// Page-locking the arena would otherwise count against the first jobs.
	return p.ranks[0].worker.WaitReady(ctx)
}
