package kvcache_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/kvcache"
)

func ok[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func Example() {
	ctx := context.Background()
	dev := ok(device.Open("host")) // "cuda" for a GPU, or "" for the best there is.
	defer dev.Close()
	cache := ok(kvcache.Open(ctx, kvcache.Options{RAMBytes: 64 << 20})) // Add Dirs to keep chunks on disk too.
	defer cache.Close(ctx)

	// One tensor with pages of 4 KiB, and two blocks to a chunk.
	const pageBytes = 4096
	namespace := ok(cache.Namespace(kvcache.Identity{
		Model:  "example",
		Groups: []kvcache.Group{{PageBytes: []int64{pageBytes}, ChunkBlocks: 2}},
	}))
	tensor := ok(dev.Alloc(device.Local, 100*pageBytes))
	worker := ok(namespace.Attach(kvcache.Layout{Groups: [][]kvcache.Tensor{{{Memory: tensor}}}}))

	// The first request computes its first chunk into blocks 7 and 3, and stores it.
	first := kvcache.Key{}.Next([]byte("the tokens of the first chunk"))
	copy(tensor.Bytes()[7*pageBytes:], "keys and values")
	job := ok(worker.Store(ctx, []kvcache.Chunk{{Key: first, Blocks: []int{7, 3}}}, kvcache.JobOptions{}))
	ok(job.Wait(ctx))

	// The next request begins alike, and loads that chunk into blocks of its own.
	second := first.Next([]byte("the tokens of the second chunk"))
	match := ok(namespace.Lookup(ctx, []kvcache.Key{first, second}, kvcache.LookupOptions{Hold: time.Minute}))
	defer match.Release()
	job = ok(worker.Load(ctx, []kvcache.Chunk{{Key: first, Blocks: []int{20, 51}}}, kvcache.JobOptions{}))
	results := ok(job.Wait(ctx))

	fmt.Printf("%d of 2 from %v: %s\n", match.Prefix, results[0].Tier, tensor.Bytes()[20*pageBytes:][:15])
	// Output: 1 of 2 from ram: keys and values
}

// What two tensor ranks have stored loads into one, which has another block size too.
func Example_shapes() {
	ctx := context.Background()
	dev := ok(device.Open("host"))
	defer dev.Close()
	cache := ok(kvcache.Open(ctx, kvcache.Options{RAMBytes: 64 << 20}))
	defer cache.Close(ctx)

	// One layer of two heads, with 8 bytes for each head and token, and 4 tokens to a chunk.
	identity := kvcache.Identity{Model: "example", Groups: []kvcache.Group{{Layers: []int{0}, Heads: 2, RowBytes: 8, ChunkRows: 4}}}
	key := kvcache.Key{}.Next([]byte("three tokens"))

	// Each rank of the first engine has one head, in blocks of 4 tokens. The chunk is a short one.
	identity.Ranks = 2
	for rank, rows := range []string{"h0 t0   h0 t1   h0 t2   ", "h1 t0   h1 t1   h1 t2   "} {
		tensor := ok(dev.Alloc(device.Local, 4*8))
		copy(tensor.Bytes(), rows)
		worker := ok(ok(cache.Namespace(identity)).Attach(kvcache.Layout{Rank: rank, Groups: [][]kvcache.Tensor{{{Memory: tensor, BlockRows: 4}}}}))
		ok(ok(worker.Store(ctx, []kvcache.Chunk{{Key: key, Blocks: []int{0}, Rows: 3}}, kvcache.JobOptions{})).Wait(ctx))
	}

	// The second has both heads, token by token, in blocks of 2.
	identity.Ranks = 1
	namespace, tensor := ok(cache.Namespace(identity)), ok(dev.Alloc(device.Local, 4*2*8))
	worker := ok(namespace.Attach(kvcache.Layout{Groups: [][]kvcache.Tensor{{{Memory: tensor, BlockRows: 2, HeadStride: 8, RowStride: 16}}}}))
	match := ok(namespace.Lookup(ctx, []kvcache.Key{key}, kvcache.LookupOptions{}))
	ok(ok(worker.Load(ctx, []kvcache.Chunk{{Key: key, Blocks: []int{0, 1}, Rows: 3}}, kvcache.JobOptions{})).Wait(ctx))

	fmt.Printf("%d hit: %s\n", match.Prefix, tensor.Bytes()[:45])
	// Output: 1 hit: h0 t0   h1 t0   h0 t1   h1 t1   h0 t2   h1 t2
}
