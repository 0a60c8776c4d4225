// Package model works out the size of a language model's KV cache.
package model

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"
)

const (
	// BlockTokens is the number of tokens in a block.
	BlockTokens = 16
	// ChunkBlocks is the number of blocks in a chunk.
	ChunkBlocks = 16
	// ChunkTokens is the number of tokens in a chunk.
	ChunkTokens = BlockTokens * ChunkBlocks
	// MaxRanks is the largest tensor-parallel size.
	MaxRanks = 64
	// Default names the model that commands use when given none.
	Default = "llama-3.1-8b"
)

// A Model is what decides the size of a KV cache.
type Model struct {
	// Name is the built-in name, or that of the config's file or folder.
	Name string
	// DataType is the cache's element type, by PyTorch's name.
	DataType string

	layers   int
	kvHeads  int  // 1 with latent attention
	headSize int  // elements for one token in one head
	latent   bool // one tensor a layer stands for both keys and values
}

// A Shape is one rank's share of the cache.
type Shape struct {
	// Tensors is the number of paged tensors.
	Tensors int
	// PageBytes is the size of one block in one tensor on one rank.
	PageBytes int64
	// Replicated says that every rank holds the same bytes, which are stored once.
	Replicated bool
}

var builtIn = map[string]Model{
	"tiny":            {layers: 4, kvHeads: 2, headSize: 64},
	"llama-3.2-1b":    {layers: 16, kvHeads: 8, headSize: 64},
	"llama-3.1-8b":    {layers: 32, kvHeads: 8, headSize: 128},
	"llama-3.1-70b":   {layers: 80, kvHeads: 8, headSize: 128},
	"qwen2.5-7b":      {layers: 28, kvHeads: 4, headSize: 128},
	"qwen3-32b":       {layers: 64, kvHeads: 8, headSize: 128},
	"qwen3-235b-a22b": {layers: 94, kvHeads: 4, headSize: 128},
	"deepseek-v3":     {layers: 61, kvHeads: 1, headSize: 512 + 64, latent: true},
}

// Names lists the built-in models.
func Names() []string { return slices.Sorted(maps.Keys(builtIn)) }

// Load returns a built-in model, or reads a Hugging Face config.json or the folder that holds one.
func Load(nameOrPath string) (Model, error) {
	name := strings.ToLower(nameOrPath)
	if m, ok := builtIn[name]; ok {
		m.Name, m.DataType = name, "bfloat16"
		return m, nil
	}
	m, err := loadConfig(nameOrPath)
	if errors.Is(err, fs.ErrNotExist) {
		return Model{}, fmt.Errorf("model %q is not a config.json, a folder that holds one, or one of %s", nameOrPath, strings.Join(Names(), ", "))
	}
	if err != nil {
		return Model{}, fmt.Errorf("model %q: %w", nameOrPath, err)
	}
	return m, nil
}

// Shape splits the cache over tp ranks. With fewer KV heads than ranks, each rank holds one head.
func (m Model) Shape(tp int) (Shape, error) {
	if tp < 1 || tp > MaxRanks {
		return Shape{}, fmt.Errorf("tensor-parallel size %d is not between 1 and %d", tp, MaxRanks)
	}
	if m.kvHeads%tp != 0 && tp%m.kvHeads != 0 {
		return Shape{}, fmt.Errorf("the %d KV heads of %q do not split over %d ranks", m.kvHeads, m.Name, tp)
	}
	headBytes := BlockTokens * int64(m.headSize) * dataTypes[m.DataType].bytes
	if m.latent {
		return Shape{Tensors: m.layers, PageBytes: headBytes, Replicated: true}, nil
	}
	return Shape{Tensors: 2 * m.layers, PageBytes: headBytes * int64(max(m.kvHeads/tp, 1))}, nil
}

// BlockBytes is the size of one block in all tensors of one rank.
func (s Shape) BlockBytes() int64 { return int64(s.Tensors) * s.PageBytes }

// Parts is the number of parts in which a chunk of tp ranks is stored.
func (s Shape) Parts(tp int) int {
	if s.Replicated {
		return 1
	}
	return tp
}
