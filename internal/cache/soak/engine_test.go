package soak

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/kvcache"
)

// Every page is a window on this noise, at an offset that its name decides, so any process can check any page.
const noiseOffsets, maxPageBytes = 1 << 20, 2 << 20

var noise = sync.OnceValue(func() []byte {
	b := make([]byte, noiseOffsets+maxPageBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	// As bfloat16, a page at an even offset has four exponents and shrinks, and one at an odd offset does not.
	for at := 1; at < len(b); at += 2 {
		b[at] = b[at]&0x80 | (0x3e + b[at]&1)
	}
	return b
})

// A model is an identity, and how many chunks an engine has room for.
type model struct {
	kvcache.Identity
	Chunks int
}

func group(chunkBlocks int, pageBytes ...int64) kvcache.Group {
	return kvcache.Group{ChunkBlocks: chunkBlocks, PageBytes: pageBytes}
}

// smallModels have parts from a few hundred bytes to more than one checksummed piece.
var smallModels = []model{
	{kvcache.Identity{Model: "odd pages", Ranks: 1, Groups: []kvcache.Group{group(4, 4100, 4100, 12)}}, 6},
	{kvcache.Identity{Model: "hybrid", DataType: "bfloat16", Ranks: 2, Groups: []kvcache.Group{
		group(2, 16<<10, 8<<10), {ChunkBlocks: 3, PageBytes: []int64{100}, Replicated: true},
	}}, 4},
	{kvcache.Identity{Model: "two pieces", DataType: "bfloat16", Ranks: 1, Groups: []kvcache.Group{group(2, 520<<10)}}, 2},
}

// largeModels have parts of 32 MiB: one that a GPU packs, and one that it copies straight.
var largeModels = []model{
	{kvcache.Identity{Model: "paged", DataType: "bfloat16", Ranks: 1, Groups: []kvcache.Group{group(16, slices.Repeat([]int64{32 << 10}, 64)...)}}, 3},
	{kvcache.Identity{Model: "cross-layer", Ranks: 1, Groups: []kvcache.Group{group(16, 2<<20)}}, 3},
}

// keys returns the first count keys of a conversation.
func keys(conversation, count int) []kvcache.Key {
	var key kvcache.Key
	chain := make([]kvcache.Key, count)
	for i := range chain {
		key = key.Next(fmt.Append(nil, conversation))
		chain[i] = key
	}
	return chain
}

// An engine is one rank's paged memory. Between jobs, all of it is blank.
type engine struct {
	model
	rank   int
	worker *kvcache.Worker
	queue  *device.Queue
	memory device.Memory
	// mirror is where the host reads and writes pages. On the host device it is memory itself.
	mirror device.Memory
	// starts has the offset of each tensor of each group.
	starts [][]int64
	blank  []byte
}

func newEngine(dev *device.Device, namespace *kvcache.Namespace, m model, rank int) (e *engine, err error) {
	e = &engine{model: m, rank: rank, starts: make([][]int64, len(m.Groups))}
	var total int64
	for g, shape := range m.Groups {
		for _, pageBytes := range shape.PageBytes {
			e.starts[g] = append(e.starts[g], total)
			total += pageBytes * int64(e.blocks(g))
		}
	}
	if e.memory, err = dev.Alloc(device.Local, total); err != nil {
		return nil, err
	}
	if e.mirror = e.memory; e.memory.Bytes() == nil {
		if e.mirror, err = dev.Alloc(device.Pinned, total); err != nil {
			return nil, err
		}
	}
	if e.queue, err = dev.NewQueue(device.QueueOptions{}); err != nil {
		return nil, err
	}
	layout := kvcache.Layout{Rank: rank, Groups: make([][]kvcache.Tensor, len(m.Groups))}
	for g, shape := range m.Groups {
		for i, pageBytes := range shape.PageBytes {
			tensor, err := e.memory.Slice(e.starts[g][i], pageBytes*int64(e.blocks(g)))
			if err != nil {
				return nil, err
			}
			layout.Groups[g] = append(layout.Groups[g], kvcache.Tensor{Memory: tensor})
		}
	}
	if e.worker, err = namespace.Attach(layout); err != nil {
		return nil, err
	}
	e.blank = bytes.Repeat([]byte{0xa5}, int(total))
	return e, e.wipe()
}

func (e *engine) blocks(g int) int { return e.Chunks * e.Groups[g].ChunkBlocks }

// place gives each group of each key scattered blocks.
func (e *engine) place(random *rand.Rand, chain []kvcache.Key) []kvcache.Chunk {
	var chunks []kvcache.Chunk
	for g, shape := range e.Groups {
		blocks, parent := random.Perm(e.blocks(g)), kvcache.Key{}
		for i, key := range chain {
			chunks = append(chunks, kvcache.Chunk{Key: key, Parent: parent, Group: g, Blocks: blocks[i*shape.ChunkBlocks:][:shape.ChunkBlocks]})
			parent = key
		}
	}
	return chunks
}

// pages yields each page of a chunk in the mirror, and what it is to hold.
func (e *engine) pages(c kvcache.Chunk) func(func(page, content []byte) bool) {
	shape, rank := e.Groups[c.Group], e.rank
	if shape.Replicated {
		rank = 0
	}
	name := sha256.Sum256(fmt.Append(c.Key[:], e.Model, c.Group, rank))
	return func(yield func(page, content []byte) bool) {
		for tensor, size := range shape.PageBytes {
			for i, block := range c.Blocks {
				offset := rand.NewPCG(binary.LittleEndian.Uint64(name[:]), uint64(tensor<<16|(c.FirstBlock+i))).Uint64() % noiseOffsets
				if !yield(e.mirror.Bytes()[e.starts[c.Group][tensor]+int64(block)*size:][:size], noise()[offset:][:size]) {
					return
				}
			}
		}
	}
}

func (e *engine) copy(dst, src device.Memory) error {
	if dst == src {
		return nil
	}
	if err := e.queue.Copy(dst, src); err != nil {
		return err
	}
	return e.queue.Sync(context.Background())
}

func (e *engine) wipe() error {
	copy(e.mirror.Bytes(), e.blank)
	return e.copy(e.memory, e.mirror)
}

// compute fills the chunks' blocks.
func (e *engine) compute(chunks []kvcache.Chunk) error {
	for _, c := range chunks {
		for page, content := range e.pages(c) {
			copy(page, content)
		}
	}
	return e.copy(e.memory, e.mirror)
}

// verify checks that each chunk that loaded is right, and that no other block has been touched.
// It leaves the memory blank, and returns how many loaded bytes it has checked.
func (e *engine) verify(chunks []kvcache.Chunk, results []kvcache.Result) (checked int64, err error) {
	if err := e.copy(e.mirror, e.memory); err != nil {
		return 0, err
	}
	for i, c := range chunks {
		for page, content := range e.pages(c) {
			if results[i].Err == nil {
				if !bytes.Equal(page, content) {
					return 0, fmt.Errorf("wrong bytes: %s, rank %d, %+v, from %v", e.Model, e.rank, c, results[i].Tier)
				}
				checked += int64(len(page))
			}
			copy(page, e.blank)
		}
	}
	if !bytes.Equal(e.mirror.Bytes(), e.blank) {
		return 0, fmt.Errorf("wrong bytes: %s, rank %d, in a block that no running job has", e.Model, e.rank)
	}
	return checked, e.copy(e.memory, e.mirror)
}
