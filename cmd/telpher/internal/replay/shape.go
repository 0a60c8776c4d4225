package replay

import (
	"fmt"
	"math"
	"slices"

	"github.com/telpher-io/telpher/cmd/telpher/internal/model"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/units"
	"github.com/telpher-io/telpher/kvcache"
)

// minPageBytes keeps a scaled-down chunk from being cut finer than any model's is.
const minPageBytes = 512

// A Shape says how a model's chunks lie in the memory of its ranks.
type Shape struct {
	model.Shape
	Model       model.Model
	Ranks       int
	ChunkBlocks int
	// Compressed says that chunks are like a trained model's, and are stored compressed. Otherwise they are random bytes, stored plain.
	Compressed bool
}

// NewShape splits a model's chunks of so many blocks over ranks. If chunkBytes
// is not 0, chunks are scaled to that size, over all ranks. Their pages
// are then no model's, so they are not compressed.
func NewShape(m model.Model, ranks, chunkBlocks int, chunkBytes int64) (Shape, error) {
	share, err := m.Shape(ranks)
	s := Shape{Shape: share, Model: m, Ranks: ranks, ChunkBlocks: chunkBlocks, Compressed: chunkBytes == 0}
	if err != nil {
		return s, err
	}
	partBytes := s.partBytes()
	if chunkBytes != 0 {
		partBytes = max(chunkBytes/int64(s.Parts(ranks)), 1)
	}
	if partBytes > proto.MaxPartBytes {
		return s, fmt.Errorf("one rank's part of a chunk would take %s, and the most is %s", units.Size(partBytes), units.Size(proto.MaxPartBytes))
	}
	if chunkBytes == 0 {
		return s, nil
	}
	// Fewer blocks and tensors make any size come out exactly.
	for partBytes%int64(s.ChunkBlocks) != 0 {
		s.ChunkBlocks--
	}
	blockBytes := partBytes / int64(s.ChunkBlocks)
	for s.Tensors > 1 && (blockBytes%int64(s.Tensors) != 0 || blockBytes/int64(s.Tensors) < minPageBytes) {
		s.Tensors--
	}
	s.PageBytes = blockBytes / int64(s.Tensors)
	return s, nil
}

func (s Shape) partBytes() int64 { return int64(s.ChunkBlocks) * s.BlockBytes() }

// ChunkBytes is the data of one chunk over all ranks. What is the same on every rank counts once.
func (s Shape) ChunkBytes() int64 { return int64(s.Parts(s.Ranks)) * s.partBytes() }

// RAMBytes is the space that one chunk takes in the arena before it shrinks.
func (s Shape) RAMBytes() int64 { return int64(s.Parts(s.Ranks)) * proto.RoundUp(s.partBytes()) }

// Ratio is the plain size of a chunk over what it is expected to take.
func (s Shape) Ratio() float64 {
	if s.Compressed {
		return s.Model.Ratio()
	}
	return 1
}

// DiskBytes is the space that one chunk takes of a directory's capacity, if it shrinks by a ratio.
func (s Shape) DiskBytes(ratio float64) int64 {
	form := proto.Form{Bytes: int64(math.Ceil(float64(s.partBytes()) / ratio))}
	return int64(s.Parts(s.Ranks)) * format.DiskBytes(format.FileBytes(form, s.partBytes()))
}

// identity differs from any real model's, so a replay may share a cache with one.
func (s Shape) identity() kvcache.Identity {
	return kvcache.Identity{
		Model: s.Model.Name, DataType: s.Model.DataType, Ranks: s.Ranks,
		Extra: map[string]string{"telpher replay": contentVersion},
		Groups: []kvcache.Group{{
			PageBytes: slices.Repeat([]int64{s.PageBytes}, s.Tensors), ChunkBlocks: s.ChunkBlocks, Replicated: s.Replicated,
		}},
	}
}
