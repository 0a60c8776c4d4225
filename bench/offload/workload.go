package offload

import (
	"cmp"
	"slices"
	"strings"

	"github.com/telpher-io/telpher/kvcache"
)

// A workload is the KV cache of one long prompt, in chunks of 256 tokens. Each tensor is a layer.
type workload struct {
	name                string
	tensors             int
	pageBytes           int64
	blocks, chunkBlocks int
	// heads is 0 for opaque pages. Otherwise they are described, and have head after head.
	heads int
}

const chunkTokens = 256

var workloads = []workload{
	{"8b-tp1", 64, 32 << 10, 1024, 16, 0},
	{"70b-tp8", 160, 4 << 10, 2048, 16, 0},
	{"cross-layer", 1, 2 << 20, 1024, 16, 0},
	{"vllm", 32, 256 << 10, 256, 4, 8},
}

func (w workload) chunks() int       { return w.blocks / w.chunkBlocks }
func (w workload) chunkBytes() int64 { return int64(w.tensors*w.chunkBlocks) * w.pageBytes }
func (w workload) bytes() int64      { return w.chunkBytes() * int64(w.chunks()) }

func (w workload) blockRows() int  { return chunkTokens / w.chunkBlocks }
func (w workload) rowBytes() int64 { return w.pageBytes / int64(w.heads*w.blockRows()) }

// share returns one nth of the workload's chunks, or one chunk if that is more.
func (w workload) share(n int) workload {
	w.blocks = max(1, w.chunks()/n) * w.chunkBlocks
	return w
}

// identity says bf16 whatever the data is, so random bytes show what trying to compress costs.
func (w workload) identity(ranks int) kvcache.Identity {
	group := kvcache.Group{PageBytes: slices.Repeat([]int64{w.pageBytes}, w.tensors), ChunkBlocks: w.chunkBlocks}
	if w.heads > 0 {
		group = kvcache.Group{Heads: w.heads, RowBytes: w.rowBytes(), ChunkRows: chunkTokens}
		for layer := range w.tensors {
			group.Layers = append(group.Layers, layer)
		}
	}
	return kvcache.Identity{Model: w.name, DataType: "bfloat16", Ranks: ranks, Groups: []kvcache.Group{group}}
}

// title is what rows call the workload.
func (w workload) title(d data) string { return w.name + d.suffix }

func largest(list []workload) workload {
	return slices.MaxFunc(list, func(a, b workload) int { return cmp.Compare(a.bytes(), b.bytes()) })
}

// A data is what pages hold: a sample of KV, in which the mask's bits are random.
type data struct {
	name, suffix string
	mask         uint64
}

var (
	randomData = data{"random", "", 1<<64 - 1}
	// Mantissas are random anyway, so each page can have its own.
	kvData  = data{"kv", ", KV-like", 0x007f_007f_007f_007f}
	allData = []data{randomData, kvData}
)

// WorkloadNames lists the workloads, separated by commas.
func WorkloadNames() string { return names(workloads, func(w workload) string { return w.name }) }

func names[T any](list []T, name func(T) string) string {
	var all []string
	for _, item := range list {
		all = append(all, name(item))
	}
	return strings.Join(all, ",")
}
