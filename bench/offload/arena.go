package offload

import (
	"errors"
	"time"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/kvcache"
)

const (
	oneDMA     = "one contiguous copy, arena memory"
	batchCopy  = "batches of page copies (cuMemcpyBatchAsync), arena memory"
	plainBytes = "the plain bytes"
)

// A pair is one kind of transfer in both directions.
type pair struct{ store, load bench.Samples }

// arenaSamples is what one method has measured.
type arenaSamples struct {
	pair
	oneChunk bench.Samples
}

// arena measures the RAM tier. Each round takes every method in turn, so that all see the same machine.
func (s *suite) arena(r *rig) error {
	var dma, batch arenaSamples
	ours, ratios := make([]arenaSamples, len(s.data)), make([]float64, len(s.data))
	staged, sources, targets := r.stagedPages(), r.pageList(r.sources), r.pageList(r.targets)
	copyBatch := func(dst, src []device.Memory) func() error {
		return func() error { return errors.Join(r.queue.CopyBatch(dst, src), r.sync()) }
	}
	baselines := func() error {
		return steps(r.reset,
			timed(&batch.store, copyBatch(staged, sources)),
			timed(&batch.load, copyBatch(targets, staged)),
			r.checkAll,
			func() error { return r.timeDMA(&dma.pair) },
			timed(&dma.oneChunk, func() error { return r.dma(r.chunkBytes(), false) }))
	}
	turn := func(i int) error {
		p := newPrompt(r.chunks())
		return steps(
			timed(&ours[i].store, func() error { return r.store(p) }),
			timed(&ours[i].load, func() error { return r.loadAll(p, kvcache.RAM) }),
			r.checkAll, r.reset,
			func() error { return r.loadSingly(p[:min(4, len(p))], kvcache.RAM, &ours[i].oneChunk) })
	}
	// The first round is not counted, and leaves the arena full, so that every later store evicts.
	err := s.takeTurns(1, baselines, func(i int) (err error) {
		ratios[i], err = r.fillArena()
		return errors.Join(err, turn(i))
	})
	if err != nil {
		return err
	}
	dma, batch = arenaSamples{}, arenaSamples{}
	clear(ours)
	if err := s.takeTurns(s.rounds(7, 2), baselines, turn); err != nil {
		return err
	}
	size, ms := r.bytes(), time.Millisecond
	for i, d := range s.data {
		name, store, load := r.title(d), ours[i].store.Rates(size), ours[i].load.Rates(size)
		s.compare("arena store "+name, store, "GB/s", oneDMA, dma.store.Rates(size))
		s.compare("arena load "+name, load, "GB/s", oneDMA, dma.load.Rates(size))
		s.compare("arena store "+name+", beside batch copy", store, "GB/s", batchCopy, batch.store.Rates(size))
		s.compare("arena load "+name+", beside batch copy", load, "GB/s", batchCopy, batch.load.Rates(size))
		s.compare("one chunk from the arena "+name, ours[i].oneChunk.Times(ms), "ms", oneDMA, dma.oneChunk.Times(ms))
		s.add("ratio in RAM "+name, ratios[i], "times", plainBytes, 1)
	}
	return nil
}

// fillArena stores prompts until they have pushed all else out, and returns their plain size over the room that they take.
func (r *rig) fillArena() (ratio float64, err error) {
	for stored := r.bytes(); ; stored += r.bytes() {
		if err := r.store(newPrompt(r.chunks())); err != nil {
			return 0, err
		}
		stats, err := r.cache.Stats(r.ctx)
		if err != nil || stored > stats.RAMPlainBytes {
			return float64(stats.RAMPlainBytes) / float64(stats.RAMBytes), err
		}
	}
}

// loadSingly loads each chunk in a job of its own, and checks them.
func (r *rig) loadSingly(p prompt, from kvcache.Tier, samples *bench.Samples) error {
	chunks := p.chunks(r.targets, r.chunkBlocks)
	for i := range chunks {
		if err := samples.Time(func() error { return r.load(chunks[i:i+1], from) }); err != nil {
			return err
		}
	}
	return r.check(len(p) * r.chunkBlocks)
}

// pageList returns the pages of blocks in the order of the arena: by chunk, then by tensor.
func (r *rig) pageList(blocks []int) []device.Memory {
	var list []device.Memory
	for ; len(blocks) > 0; blocks = blocks[r.chunkBlocks:] {
		for t := range r.tensors {
			tensor := r.tensor(t)
			for _, block := range blocks[:r.chunkBlocks] {
				list = append(list, slice(tensor, int64(block)*r.pageBytes, r.pageBytes))
			}
		}
	}
	return list
}

// stagedPages cuts the start of the arena into one place for each page.
func (r *rig) stagedPages() []device.Memory {
	list := make([]device.Memory, r.tensors*r.blocks)
	for i := range list {
		at := int64(i) * r.pageBytes
		list[i] = slice(r.segments[at/r.arena.SegmentBytes], at%r.arena.SegmentBytes, r.pageBytes)
	}
	return list
}
