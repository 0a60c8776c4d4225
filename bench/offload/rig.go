package offload

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/kvcache"
)

// A rig is a workload's pages, attached to a cache.
type rig struct {
	*pages
	cache     *kvcache.Cache
	namespace *kvcache.Namespace
	worker    *kvcache.Worker
	// arena is the baselines' own: memory of the same kind as the cache's, for one prompt. makeArena sets it.
	arena *arena.Arena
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
	if r.cache, err = kvcache.Open(r.ctx, opts); err != nil {
		return err
	}
	if r.namespace, err = r.cache.Namespace(r.identity()); err != nil {
		return err
	}
	tensors := make([]kvcache.Tensor, r.tensors)
	for i := range tensors {
		tensors[i].Memory = r.tensor(i)
	}
	r.worker, err = r.namespace.Attach(kvcache.Layout{Groups: [][]kvcache.Tensor{tensors}})
	return err
}

func (r *rig) close() {
	if r.cache != nil {
		_ = r.cache.Close(r.ctx) // Every store has been flushed and checked.
	}
	if r.arena != nil {
		r.arena.Release()
	}
	r.pages.close()
}

func (r *rig) makeArena() (err error) {
	if r.arena == nil {
		if r.arena, err = arena.Create(arena.RoundUp(r.bytes())); err == nil {
			r.arena.WarmAll(r.ctx)
		}
	}
	return err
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
func (r *rig) store(p prompt) error {
	job, err := r.worker.Store(r.ctx, p.chunks(r.sources, chunkBlocks), kvcache.JobOptions{Wait: true})
	if err == nil {
		_, err = job.Wait(r.ctx)
	}
	return err
}

// load loads chunks into the target blocks, and fails unless they came from the given tier.
func (r *rig) load(chunks []kvcache.Chunk, from kvcache.Tier) error {
	job, err := r.worker.Load(r.ctx, chunks, kvcache.JobOptions{})
	if err != nil {
		return err
	}
	results, err := job.Wait(r.ctx)
	for _, result := range results {
		if err == nil && result.Tier != from {
			err = fmt.Errorf("%s: a chunk came from %v, not %v", r.name, result.Tier, from)
		}
	}
	return err
}

func (r *rig) loadAll(p prompt, from kvcache.Tier) error {
	return r.load(p.chunks(r.targets, chunkBlocks), from)
}

func (r *rig) checkAll() error { return r.check(r.blocks) }

// withSegments runs use on the baselines' arena, as the device sees it.
func (r *rig) withSegments(use func([]device.Memory) error) (err error) {
	if err := r.makeArena(); err != nil {
		return err
	}
	segments := make([]device.Memory, len(r.arena.Nodes))
	for i := range segments {
		if segments[i], err = r.queue.Device().Register(r.arena.Slice(r.arena.Segment(i))); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, segments[i].Free()) }()
	}
	return use(segments)
}

// dma moves size bytes between the start of the pool and the start of the arena, with one copy for each segment.
func (r *rig) dma(segments []device.Memory, size int64, toHost bool) error {
	for at := int64(0); at < size; segments = segments[1:] {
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
	return r.queue.Sync(r.ctx)
}
