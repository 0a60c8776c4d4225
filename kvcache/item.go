package kvcache

import (
	"fmt"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A jobItem is one part to move: all its blocks, or for a load those from first on.
type jobItem struct {
	part   proto.Part
	parent Key
	group  *boundGroup
	first  int
	blocks []int
}

// cut returns the ranges of a part's extents that hold the item's blocks.
// A part lies tensor by tensor, so some of its blocks are a range in each tensor.
func (item *jobItem) cut(extents []device.Memory) ([]device.Memory, error) {
	var ranges []device.Memory
	var passed int64
	take := func(offset, size int64) error {
		for size > 0 {
			if len(extents) == 0 {
				return fmt.Errorf("the owner granted only %d bytes for a part of %d", passed, item.group.partBytes)
			}
			if rest := passed + extents[0].Size() - offset; rest <= 0 {
				passed, extents = passed+extents[0].Size(), extents[1:]
			} else if piece, err := extents[0].Slice(offset-passed, min(rest, size)); err != nil {
				return err
			} else {
				ranges, offset, size = append(ranges, piece), offset+piece.Size(), size-piece.Size()
			}
		}
		return nil
	}
	if len(item.blocks) == item.group.chunkBlocks {
		err := take(0, item.group.partBytes)
		return ranges, err
	}
	var start int64
	for _, tensor := range item.group.tensors {
		if err := take(start+int64(item.first)*tensor.PageBytes, int64(len(item.blocks))*tensor.PageBytes); err != nil {
			return nil, err
		}
		start += int64(item.group.chunkBlocks) * tensor.PageBytes
	}
	return ranges, nil
}
