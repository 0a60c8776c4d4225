package kvcache

import (
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// digest names stored files, so its encoding must never change. docs/reference/formats.md states it.
func (id *Identity) digest() proto.Namespace {
	var b []byte
	number := func(n int64) { b = binary.LittleEndian.AppendUint64(b, uint64(n)) }
	text := func(s string) {
		number(int64(len(s)))
		b = append(b, s...)
	}
	if id.described() {
		text("telpher identity 2")
	} else {
		text("telpher identity 1")
	}
	text(id.Model)
	text(id.Weights)
	text(id.DataType)
	if !id.described() {
		number(int64(id.Ranks))
	}
	number(int64(len(id.Groups)))
	for _, g := range id.Groups {
		if number(int64(g.chunkRows())); g.described() {
			number(int64(g.Heads))
			number(g.RowBytes)
		} else {
			number(int64(g.storedRanks(id.Ranks)))
		}
		number(int64(len(g.PageBytes) + len(g.Layers)))
		for _, pageBytes := range g.PageBytes {
			number(pageBytes)
		}
		for _, layer := range g.Layers {
			number(int64(layer))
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
