package soak

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/kvcache"
)

// conversations is how many each model has. Together they are several times any cap in these tests.
const conversations = 24

// An actor is an LLM server with all its ranks. Its methods return an error only for what must never happen.
type actor struct {
	model
	cache     *kvcache.Cache
	namespace *kvcache.Namespace
	ranks     []*engine
	random    *rand.Rand
	tally     *tally
}

// A tally is shared by the actors of a test.
type tally struct{ steps, checkedBytes, fromDisk, failed atomic.Int64 }

func newActor(cache *kvcache.Cache, dev *device.Device, m model, seed uint64, into *tally) (*actor, error) {
	namespace, err := cache.Namespace(m.Identity)
	if err != nil {
		return nil, err
	}
	a := &actor{model: m, cache: cache, namespace: namespace, random: rand.New(rand.NewPCG(seed, 1)), tally: into}
	for rank := range m.Ranks {
		e, err := newEngine(dev, namespace, m, rank)
		if err != nil {
			return nil, err
		}
		a.ranks = append(a.ranks, e)
	}
	return a, nil
}

// open opens a cache and an actor on it, until the test ends.
func open(ctx context.Context, t *testing.T, options kvcache.Options, driver string, m model) *actor {
	t.Helper()
	dev := devicetest.Open(t, driver)
	options.Logger = quiet
	cache := testutil.Must(kvcache.Open(ctx, options))(t)
	t.Cleanup(func() { _ = cache.Close(context.WithoutCancel(ctx)) }) // Tests that care about it flush.
	return testutil.Must(newActor(cache, dev, m, *seedFlag, new(tally)))(t)
}

// A job says how to run one job on every rank.
type job struct {
	store, wait bool
	// rough jobs may be cancelled, skip a rank, or load parts of chunks.
	rough bool
}

// run runs a job and checks its bytes. failure is the first chunk's error, which a cache may rightly give.
func (a *actor) run(j job, chain []kvcache.Key) (failure, err error) {
	failures, errs := make([]error, len(a.ranks)), make([]error, len(a.ranks))
	var ranks sync.WaitGroup
	for i, e := range a.ranks {
		random := rand.New(rand.NewPCG(a.random.Uint64(), 0))
		if !j.rough || random.IntN(20) > 0 {
			ranks.Go(func() { failures[i], errs[i] = a.runRank(j, e, random, e.place(random, chain)) })
		}
	}
	ranks.Wait()
	return cmp.Or(failures...), errors.Join(errs...)
}

func (a *actor) runRank(j job, e *engine, random *rand.Rand, chunks []kvcache.Chunk) (failure, err error) {
	start := e.worker.Load
	if j.store {
		if start, err = e.worker.Store, e.compute(chunks); err != nil {
			return nil, err
		}
	}
	for i := range chunks {
		if c := &chunks[i]; j.rough && !j.store && random.IntN(4) == 0 {
			c.FirstBlock = random.IntN(len(c.Blocks))
			c.Blocks = c.Blocks[:1+random.IntN(len(c.Blocks)-c.FirstBlock)]
		}
	}
	running, err := start(context.Background(), chunks, kvcache.JobOptions{Wait: j.wait})
	if err != nil {
		return nil, err
	}
	if j.rough && random.IntN(8) == 0 {
		time.Sleep(time.Duration(random.IntN(500)) * time.Microsecond)
		running.Cancel()
	}
	select {
	case <-running.Done():
	case <-time.After(patience):
		return nil, fmt.Errorf("a job hangs: %+v", j)
	}
	results, failure := running.Wait(context.Background())
	for _, result := range results {
		if err := a.count(result); err != nil {
			return nil, fmt.Errorf("%+v: %w", j, err)
		}
	}
	if j.store {
		// A store that still read its blocks would now store wrong bytes.
		return failure, e.wipe()
	}
	checked, err := e.verify(chunks, results)
	a.tally.checkedBytes.Add(checked)
	return failure, err
}

// count refuses an error that no fault explains. A job that only its own timeout ends has hung.
func (a *actor) count(result kvcache.Result) error {
	if result.Err == nil {
		if result.Tier == kvcache.Disk {
			a.tally.fromDisk.Add(1)
		}
		return nil
	}
	a.tally.failed.Add(1)
	explained := slices.ContainsFunc([]error{
		kvcache.ErrNotFound, kvcache.ErrCorrupt, kvcache.ErrDropped, kvcache.ErrUnavailable,
		context.Canceled, context.DeadlineExceeded, syscall.EIO,
	}, func(cause error) bool { return errors.Is(result.Err, cause) })
	if !explained || strings.Contains(result.Err.Error(), "no progress") {
		return result.Err
	}
	return nil
}

// must runs a job that has to succeed.
func (a *actor) must(j job, chain []kvcache.Key) error { return errors.Join(a.run(j, chain)) }

// step serves one request as an engine does, or does one of the odd things that an engine may.
func (a *actor) step() error {
	defer a.tally.steps.Add(1)
	ctx, random := context.Background(), a.random
	// Some conversations are much more popular than others.
	chain := keys(random.IntN(1+random.IntN(conversations)), 1+random.IntN(a.Chunks))
	switch random.IntN(20) {
	case 0:
		ctx, cancel := context.WithTimeout(ctx, time.Duration(random.IntN(20))*time.Millisecond)
		defer cancel()
		_ = a.cache.Flush(ctx) // Writes fail here on purpose.
		return nil
	case 1, 2:
		_, err := a.run(job{rough: true}, chain)
		return err
	}
	hold := time.Duration(random.IntN(2)*random.IntN(50)) * time.Millisecond
	match, err := a.namespace.Lookup(ctx, chain, kvcache.LookupOptions{Hold: hold, Each: random.IntN(4) == 0})
	if err != nil {
		return fmt.Errorf("lookup: %w", err)
	}
	failure, err := a.run(job{rough: true}, chain[:match.Prefix])
	if random.IntN(4) > 0 {
		match.Release()
	}
	if err == nil && (failure != nil || match.Prefix < len(chain)) {
		failure, err = a.run(job{store: true, wait: random.IntN(2) == 0, rough: true}, chain)
	}
	if errors.Is(failure, kvcache.ErrUnavailable) {
		time.Sleep(5 * time.Millisecond) // Spinning would take the processor from the server that is starting.
	}
	return err
}

// work keeps actors stepping until stop is called or the test ends.
func work(t *testing.T, actors ...*actor) (stop func()) {
	var stopped atomic.Bool
	var running sync.WaitGroup
	for _, a := range actors {
		running.Go(func() {
			for !stopped.Load() {
				if err := a.step(); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	stop = func() {
		stopped.Store(true)
		running.Wait()
	}
	t.Cleanup(stop)
	return stop
}

// hits returns how many leading keys of a chain the cache has.
func (a *actor) hits(t *testing.T, chain []kvcache.Key) int {
	t.Helper()
	return testutil.Must(a.namespace.Lookup(t.Context(), chain, kvcache.LookupOptions{}))(t).Prefix
}

// await waits until the cache's figures meet a condition, and returns them.
func (a *actor) await(t *testing.T, condition func(kvcache.Stats) bool) (stats kvcache.Stats) {
	t.Helper()
	eventually(t, func() (err error) {
		stats, err = a.cache.Stats(t.Context())
		return cmp.Or(err, want(condition(stats), "the cache's figures are %+v", stats))
	})
	return stats
}

func indexed(s kvcache.Stats) bool { return s.DirsDown+s.DirsIndexing == 0 }

func idle(s kvcache.Stats) bool {
	return indexed(s) && s.Holds+s.QueuedLoads+s.QueuedStores+s.QueuedWrites == 0 && s.UnwrittenBytes == 0
}
