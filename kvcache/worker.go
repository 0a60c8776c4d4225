package kvcache

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

const maxJobChunks = 1 << 20

// A Worker stores and loads the blocks of one rank.
type Worker struct {
	namespace *Namespace
	port      *port
	host      int
	groups    []boundGroup
	// elements is the type that stores encode.
	elements codec.Type
	// moved has a *partmover.Group for each groupTile that the worker has met.
	moved sync.Map
	// layers is one more than the highest.
	layers int

	mu     sync.Mutex
	closed bool
	// targeted has a bit for each block of each group, set only while a load is being checked.
	targeted [][]uint64
}

// Attach returns the worker for a layout, whose memory has to stay allocated until
// the worker or the cache is closed. It does not wait for the arena to be page-locked.
func (n *Namespace) Attach(layout Layout) (*Worker, error) {
	if n.zero() {
		return nil, errNoNamespace
	}
	groups, dev, err := n.bind(layout)
	if err != nil {
		return nil, err
	}
	w := &Worker{namespace: n, groups: groups}
	if w.port, err = n.cache.attach(dev); err != nil {
		return nil, err
	}
	if !n.cache.noCompression {
		w.elements = codec.TypeNamed(n.identity.DataType)
	}
	if n.identity.described() {
		w.host = n.identity.Hosts[layout.Stage*n.identity.Ranks+layout.Rank]
	}
	w.targeted = make([][]uint64, len(groups))
	for i, places := range n.ownSource(w.host) {
		g := &groups[i]
		if n.identity.described() {
			g.own = w.slicesOf(i, places)
		} else {
			g.own = w.opaqueSlices(i, places, layout.Rank)
		}
		if len(g.own) > 0 {
			w.targeted[i], w.layers = make([]uint64, g.blocks/64+1), max(w.layers, g.layers)
		}
	}
	return w, nil
}

// WaitReady waits until the whole arena is page-locked. Jobs work before that, but more slowly.
func (w *Worker) WaitReady(ctx context.Context) error {
	if w.zero() {
		return errNoWorker
	}
	return w.port.waitReady(ctx)
}

// Close cancels the worker's jobs, and returns once nothing can touch its memory. Later calls do nothing.
func (w *Worker) Close() error {
	if w.zero() {
		return nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return nil
	}
	w.closed = true
	return w.port.detach(w)
}

// A Chunk says which blocks hold a chunk, or are to receive it. With several
// groups, list the chunk once for each group that it is to be stored or loaded in.
type Chunk struct {
	Key Key
	// Parent is the key of the chunk before this one, which it is useless without,
	// or the zero Key. Eviction takes a chunk before its parent.
	Parent Key
	Group  int
	// Blocks are the ids of the chunk's blocks, in order. A store needs all that have its rows.
	Blocks []int
	// FirstBlock lets a load take part of a chunk: Blocks[0] receives the chunk's block of this number.
	FirstBlock int
	// Rows, unless 0, makes the chunk a short one of so many rows, and no later row is read or written. An opaque group's
	// rows are its blocks. Its store and its loads have to agree on the number, so the key has to depend on it.
	// A load with another number fails: with [ErrInvalid] from the arena, and from other tiers with [ErrCorrupt], which removes the chunk.
	Rows int
}

// JobOptions configure a store or a load.
type JobOptions struct {
	// After holds the job back until this event is done: for a store the one that
	// follows the writing of its blocks, for a load the one after their last use.
	// It has to stay open until the job is done.
	After *device.Event
	// Wait makes a store wait for a slow directory, or for room in the arena.
	// Without it, the blocks are freed soon, and what does not fit is dropped and reported.
	Wait bool
	// ByLayer makes a load deliver the first layers of all its chunks first, for [Job.WaitLayer].
	// It goes ahead of ordinary loads, and once it is waited for, of those by layer that are not, though never so often that they starve.
	// It suits chunks that are in the arena, and that take up to a quarter of it.
	// A load of more than that, or of over 1,024 parts, goes in rounds, and its first layer is whole only in the last.
	ByLayer bool
	// Tenant is whose chunks these are.
	Tenant Tenant
	// TTL, if set, is how long a store's chunks live, from a second on. The cache's own holds if it is shorter. A chunk that is there already keeps its time.
	TTL time.Duration
	// Saves is how much of the engine's time a load saves, for [Cache.Status]. With several workers, one should say.
	Saves time.Duration
}

// Store starts copying chunks into the cache, and returns at once. The blocks must
// not change until the job is done, which is when the chunks are in the arena.
// Their files follow: see [Cache.Flush]. A chunk that is there already is not copied.
//
// It returns an error, and moves nothing, for a caller's mistake or when 65,536 jobs
// are unfinished. Every other failure is in the job's results. If ctx ends, the job is cancelled.
func (w *Worker) Store(ctx context.Context, chunks []Chunk, opts JobOptions) (*Job, error) {
	return w.start(ctx, true, chunks, opts)
}

// Load starts copying chunks into their blocks, and is otherwise like [Worker.Store].
// The blocks of a chunk whose result is an error may hold anything, and have to be recomputed.
// A load needs no lookup before it, whichever tier has its chunks.
func (w *Worker) Load(ctx context.Context, chunks []Chunk, opts JobOptions) (*Job, error) {
	return w.start(ctx, false, chunks, opts)
}

func (w *Worker) start(ctx context.Context, store bool, chunks []Chunk, opts JobOptions) (*Job, error) {
	if w.zero() {
		return nil, errNoWorker
	}
	if store && opts.ByLayer {
		return nil, proto.Invalidf("ByLayer is for loads, and this is a store")
	} else if err := proto.CheckTTL(opts.TTL); err != nil {
		return nil, err
	}
	items, err := w.items(store, chunks)
	if err != nil {
		return nil, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return nil, fmt.Errorf("%w: the worker has been closed", ErrClosed)
	}
	if !store {
		if err := w.checkTargets(items); err != nil {
			return nil, err
		}
	}
	job := &Job{worker: w, store: store, options: opts, items: items, submitted: time.Now()}
	if !store {
		job.progress = w.port.mover.NewProgress(len(items), w.layers, opts.ByLayer)
	}
	if err := w.port.cache.launch(ctx, job); err != nil {
		return nil, err
	}
	return job, nil
}

// items checks chunks and copies them, so that the caller can reuse its slices.
func (w *Worker) items(store bool, chunks []Chunk) ([]jobItem, error) {
	if len(chunks) > maxJobChunks {
		return nil, fmt.Errorf("%w: a job of %d chunks, where %d is the most", ErrLimit, len(chunks), maxJobChunks)
	}
	count := 0
	for i := range chunks {
		if problem := w.problem(store, &chunks[i]); problem != "" {
			return nil, proto.Invalidf("chunk %d: %s", i, problem)
		}
		count += len(chunks[i].Blocks)
	}
	items, blocks := make([]jobItem, len(chunks)), make([]int, 0, count)
	for i, c := range chunks {
		blocks = append(blocks, c.Blocks...)
		items[i] = jobItem{
			key: c.Key, parent: c.Parent, group: c.Group, rows: cmp.Or(c.Rows, w.groups[c.Group].chunkRows),
			first: c.FirstBlock, blocks: blocks[len(blocks)-len(c.Blocks):],
		}
	}
	return items, nil
}

// problem describes what is wrong with a chunk, or is empty.
func (w *Worker) problem(store bool, c *Chunk) string {
	if c.Group < 0 || c.Group >= len(w.groups) {
		return fmt.Sprintf("group %d, where the layout has groups 0 to %d", c.Group, len(w.groups)-1)
	}
	g := &w.groups[c.Group]
	chunkBlocks := (cmp.Or(c.Rows, g.chunkRows) + g.blockRows - 1) / g.blockRows
	switch {
	case len(g.own) == 0:
		return fmt.Sprintf("group %d, of which this worker has no tensors", c.Group)
	case c.Rows < 0 || c.Rows > g.chunkRows:
		return fmt.Sprintf("%d rows, where a chunk has %d", c.Rows, g.chunkRows)
	case c.Key == Key{}:
		return "its key is zero"
	case c.Key == c.Parent:
		return fmt.Sprintf("key %s is its own parent", c.Key)
	case store && (c.FirstBlock != 0 || len(c.Blocks) != chunkBlocks):
		return fmt.Sprintf("%d blocks from block %d on, where a store needs all %d", len(c.Blocks), c.FirstBlock, chunkBlocks)
	case len(c.Blocks) == 0 || c.FirstBlock < 0 || c.FirstBlock > chunkBlocks-len(c.Blocks):
		return fmt.Sprintf("%d blocks from block %d on, where a chunk has %d", len(c.Blocks), c.FirstBlock, chunkBlocks)
	}
	for _, block := range c.Blocks {
		if block < 0 || block >= g.blocks {
			return fmt.Sprintf("block id %d, where group %d has ids 0 to %d", block, c.Group, g.blocks-1)
		}
	}
	return ""
}

// checkTargets refuses a load that would write one block twice, leaving either's bytes or a mix.
func (w *Worker) checkTargets(items []jobItem) (err error) {
	for i := range items {
		targeted := w.targeted[items[i].group]
		for _, block := range items[i].blocks {
			word, bit := &targeted[block>>6], uint64(1)<<(block&63)
			if *word&bit != 0 && err == nil {
				err = proto.Invalidf("chunk %d: block id %d is loaded into twice", i, block)
			}
			*word |= bit
		}
	}
	for i := range items {
		targeted := w.targeted[items[i].group]
		for _, block := range items[i].blocks {
			targeted[block>>6] = 0
		}
	}
	return err
}
