package api

import (
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/internal/testutil/rowtest"
	"github.com/telpher-io/telpher/kvcache"
)

// Each sample stored/described-N is a directory with a whole chunk and a short one, as two stages of two ranks have stored them.
// The first group's bytes shrink, and a head's rows take two slabs. The second's are random, and its one head is on both ranks.
var byHead = kvcache.Identity{
	Model: "sample/described", Label: "a label", DataType: "bfloat16", Ranks: 2, Stages: []int{0, 2},
	Groups: []kvcache.Group{{Layers: []int{0, 2}, Heads: 2, RowBytes: 16, ChunkRows: 288}, {Layers: []int{3, 3}, Heads: 1, RowBytes: 6, ChunkRows: 288}},
}

var describedRows = []int{288, 101}

func describedChunk(group, number int) *rowtest.Chunk {
	g := byHead.Groups[group]
	c := &rowtest.Chunk{Heads: g.Heads, Rows: g.ChunkRows, RowBytes: int(g.RowBytes), Bytes: make([]byte, len(g.Layers)*g.Heads*g.ChunkRows*int(g.RowBytes))}
	_, _ = rand.NewChaCha8([32]byte{byte(group), byte(number)}).Read(c.Bytes) // It never fails.
	for at := 1; group == 0 && at < len(c.Bytes); at += 2 {
		c.Bytes[at] = c.Bytes[at]&0x80 | (0x3e + c.Bytes[at]&1) // Four exponents.
	}
	return c
}

// moveRows stores both chunks from every worker of a split, or loads them and compares.
func moveRows(t *testing.T, cache *kvcache.Cache, id kvcache.Identity, blockRows int, store bool) {
	dev, namespace := devicetest.Open(t, "host"), testutil.Must(cache.Namespace(id))(t)
	if !store {
		awaitHits(t, namespace, kvcache.Disk)
	}
	for number := range id.Ranks * len(id.Stages) {
		layout := kvcache.Layout{Stage: number / id.Ranks, Rank: number % id.Ranks, Groups: make([][]kvcache.Tensor, len(id.Groups))}
		var chunks []kvcache.Chunk
		wanted := map[device.Memory][]byte{}
		for g, group := range id.Groups {
			first, _ := slices.BinarySearch(group.Layers, id.Stages[layout.Stage])
			end, _ := slices.BinarySearch(group.Layers, append(slices.Clone(id.Stages), 4)[layout.Stage+1])
			if first == end {
				continue
			}
			m := rowtest.Memory{
				FirstLayer: first, FirstHead: layout.Rank * group.Heads / id.Ranks, RowBytes: int(group.RowBytes),
				Counts: [4]int{end - first, 2 * group.ChunkRows / blockRows, max(group.Heads/id.Ranks, 1), blockRows},
			}
			m.Arrange(rowtest.HeadMajor, func() int64 { return 0 })
			memory, content, free := testutil.Must(dev.Alloc(device.Local, m.Bytes))(t), make([]byte, m.Bytes), rand.New(rand.NewPCG(1, 1)).Perm(m.Counts[rowtest.Block])
			for i, rows := range describedRows {
				c := kvcache.Chunk{Key: keys[i], Parent: []kvcache.Key{{}, keys[0]}[i], Group: g, Rows: rows, Blocks: free[:(rows+blockRows-1)/blockRows]}
				m.Put(content, describedChunk(g, i), 0, c.Blocks, rows)
				chunks, free = append(chunks, c), free[len(c.Blocks):]
			}
			if clear(memory.Bytes()); store {
				copy(memory.Bytes(), content)
			}
			for i := range end - first {
				layout.Groups[g] = append(layout.Groups[g], kvcache.Tensor{Memory: testutil.Must(memory.Slice(m.Tensor(i)))(t), BlockRows: blockRows})
			}
			wanted[memory] = content
		}
		finish(t, testutil.Must(namespace.Attach(layout))(t), chunks, store, wanted)
	}
}

func TestStoredSamplesOfDescribedGroups(t *testing.T) {
	samples := testutil.Must(filepath.Glob("stored/described-*"))(t)
	for _, sample := range samples {
		for _, split := range []kvcache.Identity{byHead, {Ranks: 1, Stages: []int{0}}, {Ranks: 4, Stages: []int{0, 3}}} {
			p, id := newPlace(t, kvcache.Disk), byHead
			p.put(os.DirFS(sample))
			id.Ranks, id.Stages = split.Ranks, split.Stages
			moveRows(t, p.open(t), id, 8*id.Ranks, false)
		}
	}

	p := newPlace(t, kvcache.Disk)
	cache := p.open(t)
	moveRows(t, cache, byHead, 48, true)
	testutil.Check(t, cache.Flush(t.Context()))
	testutil.Check(t, cache.Close(t.Context()))
	written := p.files()
	if slices.ContainsFunc(samples, func(sample string) bool { return maps.Equal(lasting(written), lasting(readAll(t, os.DirFS(sample)))) }) {
		return
	}
	if !testutil.UpdatingGoldens() {
		t.Fatal("no sample has what is written today. If that is a new format, run scripts/update-goldens")
	}
	testutil.Check(t, os.CopyFS("stored/described-"+strconv.Itoa(len(samples)+1), written))
}
