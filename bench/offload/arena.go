package offload

import (
	"errors"
	"time"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/kvcache"
)

const (
	oneDMA    = "one contiguous copy, arena memory"
	batchCopy = "one batch of page copies (cuMemcpyBatchAsync), arena memory"
)

// A pair is one kind of transfer in both directions.
type pair struct{ store, load bench.Samples }

// arena measures the RAM tier. Each round takes every method in turn, so that all see the same machine.
func (s *suite) arena(w workload) error {
	r, err := openRig(s.ctx, s.Device, w, kvcache.Options{RAMBytes: 2 * w.bytes()})
	if err != nil {
		return err
	}
	defer r.close()
	return r.withSegments(func(segments []device.Memory) error {
		var ours, dma, batch pair
		var oneChunk, oneChunkDMA bench.Samples
		staged := r.stagedPages(segments)
		sources, targets := r.pageList(r.sources), r.pageList(r.targets)
		copyBatch := func(dst, src []device.Memory) func() error {
			return func() error { return errors.Join(r.queue.CopyBatch(dst, src), r.queue.Sync(s.ctx)) }
		}
		for round := range 1 + s.rounds {
			if round == 1 {
				ours, dma, batch = pair{}, pair{}, pair{}
			}
			p := newPrompt(w.chunks())
			err := steps(r.reset,
				timed(&ours.store, func() error { return r.store(p) }),
				timed(&ours.load, func() error { return r.loadAll(p, kvcache.RAM) }),
				r.checkAll, r.reset,
				func() error { return r.loadSingly(p[:min(4, len(p))], kvcache.RAM, &oneChunk) },
				timed(&batch.store, copyBatch(staged, sources)),
				timed(&batch.load, copyBatch(targets, staged)),
				r.checkAll,
				timed(&dma.store, func() error { return r.dma(segments, w.bytes(), true) }),
				timed(&dma.load, func() error { return r.dma(segments, w.bytes(), false) }),
				timed(&oneChunkDMA, func() error { return r.dma(segments, w.chunkBytes(), false) }))
			if err != nil {
				return err
			}
		}
		size := w.bytes()
		s.add("arena store "+w.name, ours.store.Rate(size), "GB/s", oneDMA, dma.store.Rate(size))
		s.add("arena load "+w.name, ours.load.Rate(size), "GB/s", oneDMA, dma.load.Rate(size))
		s.add("arena store "+w.name+", beside batch copy", ours.store.Rate(size), "GB/s", batchCopy, batch.store.Rate(size))
		s.add("arena load "+w.name+", beside batch copy", ours.load.Rate(size), "GB/s", batchCopy, batch.load.Rate(size))
		s.add("one chunk from the arena "+w.name, oneChunk.In(time.Millisecond), "ms", oneDMA, oneChunkDMA.In(time.Millisecond))
		return nil
	})
}

// loadSingly loads each chunk in a job of its own, and checks them.
func (r *rig) loadSingly(p prompt, from kvcache.Tier, samples *bench.Samples) error {
	chunks := p.chunks(r.targets, chunkBlocks)
	for i := range chunks {
		if err := samples.Time(func() error { return r.load(chunks[i:i+1], from) }); err != nil {
			return err
		}
	}
	return r.check(len(p) * chunkBlocks)
}

// pageList returns the pages of blocks in the order of the arena: by chunk, then by tensor.
func (r *rig) pageList(blocks []int) []device.Memory {
	var list []device.Memory
	for ; len(blocks) > 0; blocks = blocks[chunkBlocks:] {
		for t := range r.tensors {
			tensor := r.tensor(t)
			for _, block := range blocks[:chunkBlocks] {
				list = append(list, slice(tensor, int64(block)*r.pageBytes, r.pageBytes))
			}
		}
	}
	return list
}

// stagedPages cuts the start of the arena into one place for each page.
func (r *rig) stagedPages(segments []device.Memory) []device.Memory {
	list := make([]device.Memory, r.tensors*r.blocks)
	for i := range list {
		at := int64(i) * r.pageBytes
		list[i] = slice(segments[at/r.arena.SegmentBytes], at%r.arena.SegmentBytes, r.pageBytes)
	}
	return list
}
