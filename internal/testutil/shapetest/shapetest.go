// Package shapetest checks that a tier carries chunks between engines of different shapes.
package shapetest

import (
	"bytes"
	"fmt"
	"slices"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/internal/testutil/rowtest"
	"github.com/telpher-io/telpher/kvcache"
)

const layers, heads, rowBytes, chunkRows = 4, 4, 256, 32

// promptRows has those of each chunk.
var promptRows = []int{chunkRows, chunkRows, 13}

// Run has an engine of two stages of two ranks store a prompt, each stage through a cache of its own.
// Engines of four ranks and of one then have to load it from the tier, each through the cache that open returns.
func Run(t *testing.T, stages [2]*kvcache.Cache, open func() *kvcache.Cache, from kvcache.Tier) {
	dev := devicetest.Open(t, "host")
	for stage, cache := range stages {
		n := namespace(t, cache, kvcache.Identity{Ranks: 2, Stages: []int{0, layers / 2}, Hosts: []int{0, 0, 1, 1}, Host: stage})
		for rank := range 2 {
			attach(t, dev, n, kvcache.Layout{Stage: stage, Rank: rank}, layers/2, heads/2, 16, rowtest.HeadMajor).store()
		}
		testutil.Check(t, cache.Flush(t.Context()))
	}
	for _, ranks := range []int{4, 1} {
		n, workers := namespace(t, open(), kvcache.Identity{Ranks: ranks}), []*worker{}
		for rank := range ranks {
			workers = append(workers, attach(t, dev, n, kvcache.Layout{Rank: rank}, layers, heads/ranks, 8, rowtest.TokenMajor))
		}
		// A busy machine may make a lookup miss its deadline.
		testutil.Eventually(t, fmt.Sprint("hits in ", from), func() bool {
			match := testutil.Must(n.Lookup(t.Context(), workers[0].keys, kvcache.LookupOptions{}))(t)
			return slices.Equal(match.Tiers, slices.Repeat([]kvcache.Tier{from}, len(promptRows)))
		})
		for _, result := range workers[0].load() {
			testutil.Equal(t, "the tier of the first rank's chunks", result.Tier, from)
		}
		for _, w := range workers[1:] {
			w.load()
		}
	}
}

func namespace(t *testing.T, cache *kvcache.Cache, split kvcache.Identity) *kvcache.Namespace {
	split.Model, split.DataType = "shapes", "bfloat16"
	split.Groups = []kvcache.Group{{Layers: []int{0, 1, 2, 3}, Heads: heads, RowBytes: rowBytes, ChunkRows: chunkRows}}
	return testutil.Must(cache.Namespace(split))(t)
}

type worker struct {
	*kvcache.Worker
	t      *testing.T
	keys   []kvcache.Key
	chunks []kvcache.Chunk
	// computed is what memory holds when the prompt is in it.
	memory, computed []byte
}

func attach(t *testing.T, dev *device.Device, n *kvcache.Namespace, layout kvcache.Layout, ownLayers, ownHeads, blockRows int, order rowtest.Order) *worker {
	m := rowtest.Memory{
		FirstLayer: layout.Stage * ownLayers, FirstHead: layout.Rank * ownHeads, RowBytes: rowBytes,
		Counts: [4]int{ownLayers, len(promptRows) * chunkRows / blockRows, ownHeads, blockRows},
	}
	m.Arrange(order, func() int64 { return 0 })
	memory := testutil.Must(dev.Alloc(device.Local, m.Bytes))(t)
	layout.Groups = make([][]kvcache.Tensor, 1)
	for i := range ownLayers {
		layout.Groups[0] = append(layout.Groups[0], kvcache.Tensor{
			Memory: testutil.Must(memory.Slice(m.Tensor(i)))(t), BlockRows: blockRows,
			Stride: m.Strides[rowtest.Block], HeadStride: m.Strides[rowtest.Head], RowStride: m.Strides[rowtest.Row],
		})
	}
	w := &worker{Worker: testutil.Must(n.Attach(layout))(t), t: t, memory: memory.Bytes(), computed: make([]byte, m.Bytes)}
	t.Cleanup(func() {
		testutil.Check(t, w.Close())
		testutil.Check(t, memory.Free())
	})
	free := m.Counts[rowtest.Block]
	for i, rows := range promptRows {
		c := kvcache.Chunk{Key: kvcache.Key{byte(i + 1)}, Parent: kvcache.Key{byte(i)}, Rows: rows}
		for len(c.Blocks)*blockRows < rows {
			free--
			c.Blocks = append(c.Blocks, free)
		}
		// The second is random bytes, which are stored plain.
		m.Put(w.computed, rowtest.NewChunk(layers, heads, chunkRows, rowBytes, codec.Type(1-i%2), uint64(i)), 0, c.Blocks, rows)
		w.keys, w.chunks = append(w.keys, c.Key), append(w.chunks, c)
	}
	return w
}

func (w *worker) store() {
	copy(w.memory, w.computed)
	testutil.Must(testutil.Must(w.Store(w.t.Context(), w.chunks, kvcache.JobOptions{Wait: true}))(w.t).Wait(w.t.Context()))(w.t)
}

func (w *worker) load() []kvcache.Result {
	clear(w.memory)
	results := testutil.Must(testutil.Must(w.Load(w.t.Context(), w.chunks, kvcache.JobOptions{}))(w.t).Wait(w.t.Context()))(w.t)
	if !bytes.Equal(w.memory, w.computed) {
		w.t.Fatal("a load has left wrong bytes")
	}
	return results
}
