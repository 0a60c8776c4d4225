package kvcache

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

const (
	defaultChunkBlocks = 16
	maxChunkBlocks     = 1 << 16
	maxTensors         = 1 << 16
)

// An Identity is everything that decides a chunk's bytes, apart from its key.
// Its digest is the namespace: change one field, and every lookup misses.
type Identity struct {
	// Model names the model. It is required, and is what `telpher store ls` shows.
	Model string
	// Weights tells one set of weights from another under the same name: a revision or a checksum.
	Weights string
	// DataType is the type of the cache's elements, such as "bfloat16". If its last word that names a type
	// names bf16, fp16 or fp8, in any of their usual spellings, chunks are compressed without loss.
	DataType string
	// Ranks is the number of workers that each keep a share of every chunk, from 1, the default, to 64.
	Ranks int
	// Groups describes the layout, in 1 to 256 groups. Most models have one.
	Groups []Group
	// Extra holds whatever else changes the bytes, such as RoPE settings or the order of a page's elements.
	Extra map[string]string
}

// A Group is a set of tensors that share their block ids.
type Group struct {
	// PageBytes has the size of one block in each tensor, on one rank.
	PageBytes []int64
	// ChunkBlocks is the number of blocks in a chunk. The default is 16.
	ChunkBlocks int
	// Replicated says that every rank has the same bytes, as with latent attention. They are stored once.
	Replicated bool
}

// complete returns a checked copy of id, with its defaults filled in.
func (id Identity) complete() (Identity, error) {
	id.Ranks = cmp.Or(id.Ranks, 1)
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
		if err := id.Groups[i].complete(i); err != nil {
			return id, err
		}
	}
	return id, nil
}

func (g *Group) complete(number int) error {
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

func (g *Group) partBytes() (total int64) {
	for _, pageBytes := range g.PageBytes {
		total += pageBytes * int64(g.ChunkBlocks)
	}
	return total
}

// digest names stored files, so its encoding must never change. docs/formats.md states it.
func (id *Identity) digest() proto.Namespace {
	var b []byte
	number := func(n int64) { b = binary.LittleEndian.AppendUint64(b, uint64(n)) }
	text := func(s string) {
		number(int64(len(s)))
		b = append(b, s...)
	}
	text("telpher identity 1")
	text(id.Model)
	text(id.Weights)
	text(id.DataType)
	number(int64(id.Ranks))
	number(int64(len(id.Groups)))
	for _, g := range id.Groups {
		number(int64(g.ChunkBlocks))
		number(int64(g.storedRanks(id.Ranks)))
		number(int64(len(g.PageBytes)))
		for _, pageBytes := range g.PageBytes {
			number(pageBytes)
		}
	}
	number(int64(len(id.Extra)))
	for _, name := range slices.Sorted(maps.Keys(id.Extra)) {
		text(name)
		text(id.Extra[name])
	}
	sum := sha256.Sum256(b)
	return proto.Namespace(sum[:])
}

func (g *Group) storedRanks(ranks int) int {
	if g.Replicated {
		return 1
	}
	return ranks
}
