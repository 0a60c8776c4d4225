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
	"github.com/telpher-io/telpher/kvcache"
)

// closeTimeout is how long an interrupted replay goes on writing what it has stored.
const closeTimeout = 5 * time.Second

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
	cache, err := kvcache.Open(ctx, options.Cache)
	if err != nil {
		return nil, err
	}
	defer func() {
		deadline, cancel := context.WithTimeout(context.WithoutCancel(ctx), closeTimeout)
		defer cancel()
		err = cmp.Or(err, unlessDropped(cache.Close(deadline)))
	}()

	p := &player{limits: cmp.Or(options.limits, defaultLimits), shape: options.Shape}
	if err := p.attach(ctx, dev, cache, requests); err != nil {
		return nil, err
	}
	before, err := cache.Stats(ctx)
	if err != nil {
		return nil, err
	}
	p.report = newReport(dev.Info().Name, p.namespace.String(), p.shape, before)
	began := time.Now()
	if err = p.playAll(ctx, requests, options.Progress); err == nil {
		err = unlessDropped(cache.Flush(ctx))
	}
	after, statsErr := cache.Stats(context.WithoutCancel(ctx))
	if statsErr != nil {
		after = before
	}
	p.report.finish(time.Since(began), before, after)
	return p.report, cmp.Or(err, statsErr)
}

// unlessDropped excuses a cache that chose not to keep a chunk. The report counts those.
func unlessDropped(err error) error {
	if errors.Is(err, kvcache.ErrDropped) {
		return nil
	}
	return err
}

func (p *player) attach(ctx context.Context, dev *device.Device, cache *kvcache.Cache, requests []trace.Request) (err error) {
	if p.namespace, err = cache.Namespace(p.shape.identity()); err != nil {
		return err
	}
	longest := 0
	for _, request := range requests {
		longest = max(longest, len(request.Chunks))
	}
	p.jobChunks = max(1, min(p.jobChunks, longest, int(p.jobBytes/p.shape.partBytes())/p.shape.Ranks))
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

func (p *player) playAll(ctx context.Context, requests []trace.Request, progress func()) error {
	for i, request := range requests {
		if err := cmp.Or(context.Cause(ctx), p.play(ctx, request.Chunks)); err != nil {
			return fmt.Errorf("request %d of %d: %w", i+1, len(requests), err)
		}
		if progress != nil {
			progress()
		}
	}
	return nil
}
