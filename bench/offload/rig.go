package offload

import (
	"context"
	"crypto/rand"
	"fmt"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/kvcache"
)

// A rig is a workload's pages, attached to a cache.
type rig struct {
	*pages
	options   kvcache.Options
	cache     *kvcache.Cache
	namespace *kvcache.Namespace
	worker    *kvcache.Worker
	// arena is the baselines' own: memory of the same kind as the cache's, for one prompt. makeArena sets it.
	// Its segments are page-locked whole, which gives a plain copy its best rate.
	arena    *arena.Arena
	segments []device.Memory
}

// openRig returns a rig whose arena is page-locked already.
func openRig(ctx context.Context, dev *device.Device, w workload, opts kvcache.Options) (*rig, error) {
	pages, err := newPages(ctx, dev, w)
	if err != nil {
		return nil, err
	}
	r := &rig{pages: pages}
	if err := steps(func() error { return r.attach(opts) }, func() error { return r.worker.WaitReady(ctx) }); err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *rig) attach(opts kvcache.Options) (err error) {
	r.options = opts
	if r.cache, err = kvcache.Open(r.ctx, opts); err != nil {
		return err
	}
	return r.attachWorker()
}

func (r *rig) attachWorker() (err error) {
	r.namespace, r.worker, err = r.attachRank(0, 1)
	return err
}

// attachRank attaches one rank's share of the heads in every page.
func (r *rig) attachRank(rank, ranks int) (*kvcache.Namespace, *kvcache.Worker, error) {
	namespace, err := r.cache.Namespace(r.identity(ranks))
	if err != nil {
		return nil, nil, err
	}
	tensors, start := make([]kvcache.Tensor, r.tensors), r.pageBytes*int64(rank)/int64(ranks)
	for i := range tensors {
		tensors[i] = kvcache.Tensor{Memory: slice(r.tensor(i), start, r.tensor(i).Size()-start), Stride: r.pageBytes}
		if r.heads > 0 {
			tensors[i].BlockRows = r.blockRows()
		}
	}
	worker, err := namespace.Attach(kvcache.Layout{Rank: rank, Groups: [][]kvcache.Tensor{tensors}})
	return namespace, worker, err
}

// switchTo changes the workload. The old worker goes last, so that the arena stays page-locked.
func (r *rig) switchTo(w workload) error {
	return steps(func() error { return r.reshape(w) }, r.attachWorker, r.worker.Close)
}

func (r *rig) closeCache() {
	if r.cache != nil {
		_ = r.cache.Close(r.ctx) // Every store has been flushed and checked.
		r.cache = nil
	}
}

func (r *rig) close() {
	r.closeCache()
	for _, segment := range r.segments {
		_ = segment.Free() // A device's failure has been reported by its use.
	}
	if r.arena != nil {
		r.arena.Release()
	}
	r.pages.close()
}

func (r *rig) makeArena() (err error) {
	if r.arena != nil {
		return nil
	}
	if r.arena, err = arena.Create(arena.RoundUp(r.bytes())); err != nil {
		return err
	}
	r.arena.WarmAll(r.ctx)
	for i := range r.arena.Nodes {
		segment, err := r.queue.Device().Register(r.arena.Slice(r.arena.Segment(i)))
		if err != nil {
			return err
		}
		r.segments = append(r.segments, segment)
	}
	return nil
}

// A prompt is the keys of a run of chunks.
type prompt []kvcache.Key

// newPrompt returns keys that no cache has seen.
func newPrompt(chunks int) prompt {
	keys := make(prompt, chunks)
	for i := range keys {
		_, _ = rand.Read(keys[i][:]) // It never fails.
	}
	return keys
}

// chunks gives each key the next size blocks.
func (p prompt) chunks(blocks []int, size int) []kvcache.Chunk {
	chunks := make([]kvcache.Chunk, len(p))
	for i, key := range p {
		chunks[i] = kvcache.Chunk{Key: key, Blocks: blocks[i*size:][:size]}
		if i > 0 {
			chunks[i].Parent = p[i-1]
		}
	}
	return chunks
}

// store returns once the source blocks are in the arena.
func (r *rig) store(p prompt) error { return r.storeWith(r.worker, p) }

func (r *rig) storeWith(worker *kvcache.Worker, p prompt) error {
	job, err := worker.Store(r.ctx, p.chunks(r.sources, r.chunkBlocks), kvcache.JobOptions{Wait: true})
	if err == nil {
		_, err = job.Wait(r.ctx)
	}
	return err
}

// load loads chunks into the target blocks, and fails unless they came from the given tier.
func (r *rig) load(chunks []kvcache.Chunk, from kvcache.Tier) error {
	return r.loadWith(r.worker, chunks, from)
}

func (r *rig) loadWith(worker *kvcache.Worker, chunks []kvcache.Chunk, from kvcache.Tier) error {
	job, err := worker.Load(r.ctx, chunks, kvcache.JobOptions{})
	if err != nil {
		return err
	}
	return r.finishLoad(job, from)
}

func (r *rig) finishLoad(job *kvcache.Job, from kvcache.Tier) error {
	results, err := job.Wait(r.ctx)
	for _, result := range results {
		if err == nil && result.Tier != from {
			err = fmt.Errorf("%s: a chunk came from %v, not %v", r.name, result.Tier, from)
		}
	}
	return err
}

func (r *rig) loadAll(p prompt, from kvcache.Tier) error {
	return r.load(p.chunks(r.targets, r.chunkBlocks), from)
}

func (r *rig) checkAll() error { return r.check(r.blocks) }

// timeDMA times a prompt's bytes in both directions.
func (r *rig) timeDMA(samples *pair) error {
	return steps(timed(&samples.store, func() error { return r.dma(r.bytes(), true) }), timed(&samples.load, func() error { return r.dma(r.bytes(), false) }))
}

// dma moves size bytes between the start of the pool and the start of the arena, with one copy for each segment.
func (r *rig) dma(size int64, toHost bool) error {
	for at, segments := int64(0), r.segments; at < size; segments = segments[1:] {
		length := min(segments[0].Size(), size-at)
		dst, src := slice(r.pool, at, length), slice(segments[0], 0, length)
		if toHost {
			dst, src = src, dst
		}
		if err := r.queue.Copy(dst, src); err != nil {
			return err
		}
		at += length
	}
	return r.sync()
}
