package kvcache_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

const poison = 0xEE

// model has chunks of 64 KiB.
func model() kvcache.Identity {
	return kvcache.Identity{Model: "model", DataType: "bfloat16", Groups: []kvcache.Group{{PageBytes: []int64{4 * KiB, 4 * KiB}, ChunkBlocks: 8}}}
}

const chunkBytes = 64 * KiB

// prompt returns a chain of keys.
func prompt(name string, chunks int) []kvcache.Key {
	keys := make([]kvcache.Key, chunks)
	key := kvcache.Key{}
	for i := range keys {
		key = key.Next([]byte(name))
		keys[i] = key
	}
	return keys
}

// An engine is one rank's paged tensors, with a gap after each page that nothing may touch.
type engine struct {
	*site
	identity  kvcache.Identity
	rank      int
	namespace *kvcache.Namespace
	worker    *kvcache.Worker
	queue     *device.Queue
	layout    kvcache.Layout
	// capacity is how many chunks the tensors hold.
	capacity int
	random   *rand.Rand
	// elements is what the pages hold. The default is random bytes, which do not compress.
	elements codec.Type
}

func (s *site) attach(identity kvcache.Identity, rank, capacity int) *engine {
	s.Helper()
	e := &engine{site: s, identity: identity, rank: rank, capacity: capacity, random: rand.New(rand.NewPCG(1, 1))}
	e.queue = testutil.Must(s.device.NewQueue(device.QueueOptions{}))(s)
	e.layout.Rank = rank
	for _, group := range identity.Groups {
		var tensors []kvcache.Tensor
		for _, pageBytes := range group.PageBytes {
			stride := pageBytes + 48
			memory := testutil.Must(s.device.Alloc(device.Local, stride*int64(capacity*group.ChunkBlocks)))(s)
			tensors = append(tensors, kvcache.Tensor{Memory: memory, Stride: stride})
		}
		e.layout.Groups = append(e.layout.Groups, tensors)
	}
	e.reattach()
	return e
}

// reattach attaches the same tensors to the site's current cache.
func (e *engine) reattach() {
	e.Helper()
	e.namespace = testutil.Must(e.cache.Namespace(e.identity))(e)
	e.worker = testutil.Must(e.namespace.Attach(e.layout))(e)
}

// chunks places keys in scattered blocks of every group.
func (e *engine) chunks(keys []kvcache.Key) []kvcache.Chunk {
	var chunks []kvcache.Chunk
	for g, group := range e.identity.Groups {
		blocks, parent := e.random.Perm(e.capacity*group.ChunkBlocks), kvcache.Key{}
		for i, key := range keys {
			chunks = append(chunks, kvcache.Chunk{Key: key, Parent: parent, Group: g, Blocks: blocks[i*group.ChunkBlocks:][:group.ChunkBlocks]})
			parent = key
		}
	}
	return chunks
}

// image returns what a tensor holds when chunks are in it, and poison everywhere else.
func (e *engine) image(group, tensor int, chunks []kvcache.Chunk) []byte {
	t, shape := e.layout.Groups[group][tensor], e.identity.Groups[group]
	image := bytes.Repeat([]byte{poison}, int(t.Memory.Size()))
	rank := e.rank
	if shape.Replicated {
		rank = 0
	}
	for _, c := range chunks {
		for i := 0; i < len(c.Blocks) && c.Group == group; i++ {
			seed := c.Key.Next(fmt.Append(nil, rank, group, tensor, c.FirstBlock+i))
			page, source := image[int64(c.Blocks[i])*t.Stride:][:shape.PageBytes[tensor]], rand.NewChaCha8(seed)
			if e.elements == codec.Bytes {
				_, _ = source.Read(page)
			} else {
				codec.Generate(page, codec.Shape{Type: e.elements}, source.Uint64())
			}
		}
	}
	return image
}

// compute puts the bytes of chunks into their blocks, and poisons the rest.
func (e *engine) compute(chunks []kvcache.Chunk) {
	for g, tensors := range e.layout.Groups {
		for i, t := range tensors {
			testutil.Check(e, e.queue.Write(e.Context(), t.Memory, e.image(g, i, chunks)))
		}
	}
}

// verify fails unless the tensors hold exactly chunks and poison.
func (e *engine) verify(chunks []kvcache.Chunk) {
	e.Helper()
	for g, tensors := range e.layout.Groups {
		for i, t := range tensors {
			got := make([]byte, t.Memory.Size())
			testutil.Check(e, e.queue.Read(e.Context(), got, t.Memory))
			if !bytes.Equal(got, e.image(g, i, chunks)) {
				e.Fatalf("rank %d, group %d, tensor %d holds wrong bytes", e.rank, g, i)
			}
		}
	}
}

func (e *engine) tryStore(keys []kvcache.Key, opts kvcache.JobOptions) ([]kvcache.Result, error) {
	chunks := e.chunks(keys)
	e.compute(chunks)
	return testutil.Must(e.worker.Store(e.Context(), chunks, opts))(e).Wait(e.Context())
}

func (e *engine) store(keys []kvcache.Key) {
	e.Helper()
	_, err := e.tryStore(keys, kvcache.JobOptions{Wait: true})
	testutil.Check(e, err)
}

// tryLoad loads into poisoned tensors, and verifies that exactly the chunks without an error arrived.
func (e *engine) tryLoad(chunks []kvcache.Chunk) ([]kvcache.Result, error) {
	e.Helper()
	e.compute(nil)
	results, err := testutil.Must(e.worker.Load(e.Context(), chunks, kvcache.JobOptions{}))(e).Wait(e.Context())
	var loaded []kvcache.Chunk
	for i, result := range results {
		if result.Err == nil {
			loaded = append(loaded, chunks[i])
		}
	}
	e.verify(loaded)
	return results, err
}

// load loads keys, and fails unless all came from the given tier. NoTier stands for any.
func (e *engine) load(keys []kvcache.Key, from kvcache.Tier) {
	e.Helper()
	results, err := e.tryLoad(e.chunks(keys))
	testutil.Check(e, err)
	if from != kvcache.NoTier && slices.ContainsFunc(results, func(r kvcache.Result) bool { return r.Tier != from }) {
		e.Fatalf("not all came from %v: %v", from, results)
	}
}

func (e *engine) lookup(keys []kvcache.Key, opts kvcache.LookupOptions) kvcache.Match {
	e.Helper()
	return testutil.Must(e.namespace.Lookup(e.Context(), keys, opts))(e)
}

// tiers spells out where each key is, without using it: r for RAM, d for disk, p for peer, s for shared or S3, n for none.
func (e *engine) tiers(keys []kvcache.Key, groups ...int) string {
	e.Helper()
	var letters []byte
	for _, tier := range e.lookup(keys, kvcache.LookupOptions{Each: true, Peek: true, Groups: groups}).Tiers {
		letters = append(letters, tier.String()[0])
	}
	return string(letters)
}
