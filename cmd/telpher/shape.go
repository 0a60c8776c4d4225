package main

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/telpher-io/telpher/cmd/telpher/internal/model"
	"github.com/telpher-io/telpher/cmd/telpher/internal/replay"
)

const maxChunkTokens = 1 << 16

// shapeFlags size a chunk, alike for replay and plan.
type shapeFlags struct {
	Model       string    `path:"file" placeholder:"NAME" help:"Built-in model or Hugging Face config.json, which shapes a chunk. Default: llama-3.1-8b, or tiny for a replay without a trace."`
	TP          int       `name:"tp" default:"1" help:"Tensor-parallel size."`
	ChunkBytes  *byteSize `small:"" placeholder:"SIZE" help:"A chunk's data over all ranks, in place of the model's size."`
	ChunkTokens int       `default:"256" help:"Tokens that an id of the trace stands for. Mooncake's traces have 512."`
}

func (f shapeFlags) shape(defaultModel string) (replay.Shape, error) {
	if f.ChunkTokens < 1 || f.ChunkTokens > maxChunkTokens || f.ChunkTokens%model.BlockTokens != 0 {
		return replay.Shape{}, fmt.Errorf("--chunk-tokens %d is not a multiple of %d between that and %d", f.ChunkTokens, model.BlockTokens, maxChunkTokens)
	}
	if valueOr(f.ChunkBytes, 1) == 0 {
		return replay.Shape{}, errors.New("--chunk-bytes 0: a chunk has at least one byte")
	}
	m, err := model.Load(cmp.Or(f.Model, defaultModel))
	if err != nil {
		return replay.Shape{}, err
	}
	return replay.NewShape(m, f.TP, f.ChunkTokens/model.BlockTokens, int64(valueOr(f.ChunkBytes, 0)))
}
