package api

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/fstest"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/kvcache/peers"
	"github.com/telpher-io/telpher/transfer"
)

// Each sample of records has one chunk of described, stored by two ranks, and its record. Without that, one rank could not find the chunk.
var described = kvcache.Identity{
	Model: "sample/described", Label: "étiquette", Weights: "rev 7", DataType: "float32",
	Groups: []kvcache.Group{{Layers: []int{0}, Heads: 2, RowBytes: 32, ChunkRows: 4}},
}

// moveHeads stores the chunk from some ranks, or loads it into them and compares.
func moveHeads(t *testing.T, cache *kvcache.Cache, ranks int, store bool) {
	identity, content := described, make([]byte, 2*32*4)
	identity.Ranks = ranks
	testutil.Must(rand.NewChaCha8([32]byte{}).Read(content))(t)
	dev, namespace := devicetest.Open(t, "host"), testutil.Must(cache.Namespace(identity))(t)
	if !store {
		testutil.Eventually(t, "the chunk to hit", func() bool {
			return testutil.Must(namespace.Lookup(t.Context(), keys[:1], kvcache.LookupOptions{}))(t).Prefix == 1
		})
	}
	for rank, heads := range slices.Collect(slices.Chunk(content, len(content)/ranks)) {
		memory := testutil.Must(dev.Alloc(device.Local, int64(len(heads))))(t)
		worker := testutil.Must(namespace.Attach(kvcache.Layout{Rank: rank, Groups: [][]kvcache.Tensor{{{Memory: memory, BlockRows: 4}}}}))(t)
		start := worker.Load
		if store {
			start = worker.Store
			copy(memory.Bytes(), heads)
		}
		testutil.Must(testutil.Must(start(t.Context(), []kvcache.Chunk{{Key: keys[0], Blocks: []int{0}}}, kvcache.JobOptions{Wait: store}))(t).Wait(t.Context()))(t)
		testutil.Equal(t, "the rank has its heads", bytes.Equal(memory.Bytes(), heads), true)
		testutil.Check(t, worker.Close())
		testutil.Check(t, memory.Free())
	}
}

func TestStoredSamplesOfRecords(t *testing.T) {
	for tier, kind := range map[kvcache.Tier]string{kvcache.Disk: "disk", kvcache.Shared: "disk", kvcache.S3: "s3"} {
		samples := testutil.Must(filepath.Glob("stored/records-" + kind + "-*"))(t)
		for _, sample := range samples {
			t.Run(fmt.Sprint(filepath.Base(sample), " as ", tier), func(t *testing.T) {
				p := newPlace(t, tier)
				p.put(os.DirFS(sample))
				cache := p.open(t)
				if tier == kvcache.Disk {
					testutil.Eventually(t, "the scan", func() bool { return testutil.Must(cache.Stats(t.Context()))(t).DirsIndexing == 0 })
					id := testutil.Must(cache.Identities(t.Context()))(t)[0]
					testutil.Equal(t, "the listing", fmt.Sprintln(id.Label, id.Fields["weights"], id.Splits, id.Open, id.Chunks), "étiquette rev 7 1 false 1\n")
				}
				moveHeads(t, cache, 1, false)
			})
		}
		if tier != kvcache.Shared {
			t.Run(kind+" as written today", func(t *testing.T) { writeRecordSample(t, tier, samples) })
		}
	}
}

func writeRecordSample(t *testing.T, tier kvcache.Tier, samples []string) {
	p := newPlace(t, tier)
	cache := p.open(t)
	moveHeads(t, cache, 2, true)
	testutil.Check(t, cache.Flush(t.Context()))
	written := p.files()
	// The fields are for people, and may be reworded. The names have the hash of the split.
	outline := func(files fstest.MapFS) map[string]string {
		starts := map[string]string{}
		for name, file := range files {
			starts[name] = string(file.Data[:12])
		}
		return starts
	}
	if slices.ContainsFunc(samples, func(sample string) bool { return maps.Equal(outline(written), outline(readAll(t, os.DirFS(sample)))) }) {
		return
	} else if !testutil.UpdatingGoldens() {
		t.Fatal("no sample has what is written today. If that is a new format, run scripts/update-goldens")
	}
	testutil.Check(t, os.CopyFS(fmt.Sprintf("stored/records-%s-%d", tier, len(samples)+1), written))
}

// The decoder starts first, so the prefill's record has to reach it unasked.
func TestAHandOverBetweenPeersOfTwoShapes(t *testing.T) {
	var addresses []string
	for range 2 {
		free := testutil.Must(net.Listen("tcp", "127.0.0.1:0"))(t)
		addresses = append(addresses, free.Addr().String())
		testutil.Check(t, free.Close())
	}
	open := func(address string) *kvcache.Cache {
		tier := peers.New(peers.Options{Agent: transfer.Options{Listen: address, Secret: "a secret for the tests alone"}, Static: addresses})
		return place{options: kvcache.Options{Backends: []kvcache.Backend{tier}}}.open(t)
	}
	decode := open(addresses[0])
	testutil.Must(decode.Namespace(described))(t)
	prefill, wide := open(addresses[1]), described
	wide.Ranks = 2
	moveHeads(t, prefill, wide.Ranks, true)
	testutil.Must(testutil.Must(prefill.Namespace(wide))(t).Lookup(t.Context(), keys[:1], kvcache.LookupOptions{Hold: time.Hour, UntilLoaded: true}))(t)
	holds := func() int64 { return testutil.Must(prefill.Stats(t.Context()))(t).Holds }
	testutil.Equal(t, "holds before the load", holds(), 1)
	moveHeads(t, decode, 1, false)
	testutil.Equal(t, "holds after it", holds(), 0)
}
