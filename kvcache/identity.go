package kvcache

import (
	"cmp"
	"maps"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/split"
)

const (
	defaultChunkBlocks = 16
	defaultChunkRows   = 256
	// maxChunkBlocks is the limit on a chunk's rows too.
	maxChunkBlocks = 1 << 16
	maxTensors     = 1 << 16
	// maxLayerHeads bounds a described group's layers times its heads.
	maxLayerHeads = 1 << 18
	maxRowBytes   = 1 << 30
)

// An Identity is everything that decides a chunk's bytes, apart from its key.
// Its digest is the namespace: change one field, and every lookup misses.
//
// Its groups are all opaque or all described. If they are described, then Ranks, Stages, Hosts and Host
// are not digested, and what an engine of one shape has stored loads into any other.
type Identity struct {
	// Model names the model. It is required.
	Model string
	// Label is what people see, as in `telpher store ls`. It is never digested. The default is Model.
	Label string
	// Weights tells one set of weights from another under the same name: a revision or a checksum.
	Weights string
	// DataType is the type of the cache's elements, such as "bfloat16". If its last word that names a type
	// names bf16, fp16 or fp8, in any of their usual spellings, chunks are compressed without loss.
	DataType string
	// Ranks is the number of workers that each keep a share of every chunk, from 1, the default, to 64.
	// With described groups it is the number of tensor ranks in each stage.
	Ranks int
	// Stages has the first layer number of each pipeline stage, rising from 0. The default is one stage.
	// It is for described groups only, as Hosts and Host are.
	Stages []int
	// Hosts numbers the host of each worker, stage by stage and then rank by rank. Workers on
	// one host use one server. By default all are on host 0.
	Hosts []int
	// Host is the one whose workers a lookup answers for.
	// Those of other hosts find out when they load: if their share is lost, they get [ErrNotFound].
	Host int
	// Groups describes the layout, in 1 to 256 groups. Most models have one.
	Groups []Group
	// Extra holds whatever else changes the bytes, such as RoPE settings or the order of a page's elements.
	Extra map[string]string
}

// A Group is a set of tensors that share their block ids. An opaque one sets only the
// first three fields, and a described one only the others.
type Group struct {
	// PageBytes has the size of one block in each tensor, on one rank.
	PageBytes []int64
	// ChunkBlocks is the number of blocks in a chunk. The default is 16.
	ChunkBlocks int
	// Replicated says that every rank has the same bytes, as with latent attention. They are stored once.
	Replicated bool

	// Layers has the model's layer number for each of the group's tensors in all stages, in ascending order.
	// A layer may have several, such as one for keys and one for values.
	Layers []int
	// Heads is the number that the whole model has in each layer. Latent attention has 1. It has to divide
	// the identity's Ranks, or be a multiple of them. Each rank has an equal run of heads, or else one head.
	Heads int
	// RowBytes is the size of one head's row. A row is normally one token's.
	// If a back end reorders the rows within a block, make a row one head's whole block, and put the block size
	// and the back end into [Identity.Extra].
	RowBytes int64
	// ChunkRows is the number of rows in a chunk. The default is 256.
	ChunkRows int
}

func (g *Group) described() bool {
	return len(g.Layers) > 0 || g.Heads != 0 || g.RowBytes != 0 || g.ChunkRows != 0
}

// described may be asked only of a complete identity.
func (id *Identity) described() bool { return id.Groups[0].described() }

// complete returns a checked copy of id, with its defaults filled in.
func (id Identity) complete() (Identity, error) {
	id.Ranks, id.Label, id.Extra = cmp.Or(id.Ranks, 1), cmp.Or(id.Label, id.Model), maps.Clone(id.Extra)
	switch {
	case id.Model == "":
		return id, proto.Invalidf("the identity has no Model")
	case id.Ranks < 1 || id.Ranks > proto.MaxRanks:
		return id, proto.Invalidf("%d ranks: want 1 to %d", id.Ranks, proto.MaxRanks)
	case len(id.Groups) < 1 || len(id.Groups) > proto.MaxGroups:
		return id, proto.Invalidf("%d groups: want 1 to %d", len(id.Groups), proto.MaxGroups)
	}
	id.Groups = slices.Clone(id.Groups)
	for i := range id.Groups {
		g, complete := &id.Groups[i], (*Group).completeOpaque
		if g.described() != id.described() {
			return id, proto.Invalidf("of groups 0 and %d, one is described and one opaque: all have to be of one kind", i)
		} else if g.described() {
			complete = (*Group).completeDescribed
		}
		if err := complete(g, i); err != nil {
			return id, err
		}
	}
	return id, id.completeSplit()
}

func (id *Identity) completeSplit() error {
	if !id.described() {
		if len(id.Stages) > 0 || len(id.Hosts) > 0 || id.Host != 0 {
			return proto.Invalidf("Stages, Hosts and Host are for described groups: with opaque ones, give each stage and host groups of its own")
		}
		return nil
	}
	s, err := id.split().Complete(id.splitGroups())
	if id.Stages, id.Hosts = s.Stages, s.Hosts; err == nil && !slices.Contains(id.Hosts, id.Host) {
		return proto.Invalidf("host %d has no worker: Hosts is %v", id.Host, id.Hosts)
	}
	return err
}

func (id *Identity) split() split.Split {
	return split.Split{Ranks: id.Ranks, Stages: id.Stages, Hosts: id.Hosts}
}

func (id *Identity) splitGroups() []split.Group {
	groups := make([]split.Group, len(id.Groups))
	for i, g := range id.Groups {
		groups[i] = split.Group{Layers: g.Layers, Heads: g.Heads}
	}
	return groups
}

func (g *Group) completeDescribed(number int) error {
	g.Layers, g.ChunkRows = slices.Clone(g.Layers), cmp.Or(g.ChunkRows, defaultChunkRows)
	switch {
	case len(g.PageBytes) > 0 || g.ChunkBlocks != 0 || g.Replicated:
		return proto.Invalidf("group %d is described, so it cannot have PageBytes, ChunkBlocks or Replicated", number)
	case len(g.Layers) < 1 || g.Heads < 1 || g.Heads > maxLayerHeads/len(g.Layers):
		return proto.Invalidf("group %d has %d layers of %d heads: want at least one of each, and %d in all at most", number, len(g.Layers), g.Heads, maxLayerHeads)
	case !slices.IsSorted(g.Layers) || g.Layers[0] < 0 || slices.Max(g.Layers) >= maxTensors:
		return proto.Invalidf("group %d has the layers %v: want ascending numbers from 0 to %d", number, g.Layers, maxTensors-1)
	case g.RowBytes < 1 || g.RowBytes > maxRowBytes:
		return proto.Invalidf("group %d has rows of %d bytes: want 1 to %d", number, g.RowBytes, maxRowBytes)
	case g.ChunkRows < 1 || g.ChunkRows > maxChunkBlocks:
		return proto.Invalidf("group %d has %d rows in a chunk: want 1 to %d", number, g.ChunkRows, maxChunkBlocks)
	case int64(len(g.Layers)*g.Heads)*g.RowBytes > proto.MaxPartBytes/int64(g.ChunkRows):
		return proto.Invalidf("group %d has %d rows of %d bytes in a chunk: the limit is %d bytes in all",
			number, g.ChunkRows, int64(len(g.Layers)*g.Heads)*g.RowBytes, int64(proto.MaxPartBytes))
	}
	return nil
}

func (g *Group) completeOpaque(number int) error {
	g.PageBytes = slices.Clone(g.PageBytes)
	g.ChunkBlocks = cmp.Or(g.ChunkBlocks, defaultChunkBlocks)
	if g.ChunkBlocks < 1 || g.ChunkBlocks > maxChunkBlocks {
		return proto.Invalidf("group %d has %d blocks in a chunk: want 1 to %d", number, g.ChunkBlocks, maxChunkBlocks)
	}
	if len(g.PageBytes) < 1 || len(g.PageBytes) > maxTensors {
		return proto.Invalidf("group %d has %d tensors: want 1 to %d", number, len(g.PageBytes), maxTensors)
	}
	var blockBytes int64
	for tensor, pageBytes := range g.PageBytes {
		if pageBytes < 1 || pageBytes > proto.MaxPartBytes {
			return proto.Invalidf("group %d, tensor %d has pages of %d bytes", number, tensor, pageBytes)
		}
		blockBytes += pageBytes
	}
	if blockBytes > proto.MaxPartBytes/int64(g.ChunkBlocks) {
		return proto.Invalidf("group %d has %d blocks of %d bytes in a chunk: the limit is %d bytes in all",
			number, g.ChunkBlocks, blockBytes, int64(proto.MaxPartBytes))
	}
	return nil
}

// chunkRows counts an opaque group's blocks as its rows.
func (g *Group) chunkRows() int { return g.ChunkRows + g.ChunkBlocks }
