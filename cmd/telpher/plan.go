package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/telpher-io/telpher/cmd/telpher/internal/model"
	"github.com/telpher-io/telpher/cmd/telpher/internal/plan"
	"github.com/telpher-io/telpher/cmd/telpher/internal/trace"
	"github.com/telpher-io/telpher/internal/kvcache/chunk"
	"github.com/telpher-io/telpher/internal/kvcache/policy"
)

const maxChunkTokens = 1 << 16

type planCommand struct {
	Trace       string     `arg:"" help:"Requests, one JSON object with hash_ids on each line."`
	Chunks      []int64    `xor:"size" placeholder:"N" help:"Cache sizes in chunks. By default, a range up to the whole trace."`
	Capacity    []byteSize `xor:"size" placeholder:"SIZE" help:"Cache sizes in bytes of disk."`
	Model       string     `placeholder:"NAME" help:"Built-in model or Hugging Face config.json, which sizes a chunk. With --capacity, llama-3.1-8b by default."`
	TP          int        `name:"tp" default:"1" help:"Tensor-parallel size."`
	ChunkBytes  byteSize   `placeholder:"SIZE" help:"A chunk's data, in place of the model's size."`
	ChunkTokens int        `default:"256" help:"Tokens that an id of the trace stands for. Mooncake's traces have 512."`
	Policy      string     `placeholder:"NAME" help:"Policy to show beside LRU and the optimum: adaptive, the default, or lru."`
	HTML        string     `name:"html" placeholder:"FILE" help:"Also write a page that plots hit rate against capacity."`
}

func (c *planCommand) Run(ctx context.Context, out *output) error {
	options, err := c.options()
	if err != nil {
		return usageError{err}
	}
	requests, err := trace.Read(c.Trace)
	if err != nil {
		return err
	}
	bar := progressbar.NewOptions(1, progressbar.OptionSetWriter(os.Stderr), progressbar.OptionSetDescription("simulating"),
		progressbar.OptionSetVisibility(term.IsTerminal(int(os.Stderr.Fd()))), progressbar.OptionClearOnFinish())
	options.Progress = func(total int) {
		bar.ChangeMax(total)
		_ = bar.Add(1) // A bar that cannot be drawn is no reason to stop.
	}
	report, err := plan.Run(ctx, requests, options)
	if err != nil {
		return err
	}
	if report.Strays > 0 {
		fmt.Fprintf(os.Stderr, "telpher: warning: %d references follow another id than they first did. "+
			"An id should name a chunk together with all before it; as it is, the optimum is no upper limit.\n", report.Strays)
	}
	if err := out.report(report, report.WriteText); err != nil || c.HTML == "" {
		return err
	}
	var page bytes.Buffer
	if err := report.WriteHTML(&page, filepath.Base(c.Trace)); err != nil {
		return err
	}
	return os.WriteFile(c.HTML, page.Bytes(), 0o666)
}

func (c *planCommand) options() (options plan.Options, err error) {
	if _, err := policy.New(c.Policy); err != nil {
		return options, err
	}
	if sameFile(c.HTML, c.Trace) {
		return options, fmt.Errorf("--html %q would overwrite the trace", c.HTML)
	}
	if n := len(c.Chunks) + len(c.Capacity); n > plan.MaxSizes {
		return options, fmt.Errorf("%d sizes are more than the %d that one plan compares", n, plan.MaxSizes)
	}
	options = plan.Options{Policy: c.Policy, Sizes: c.Chunks}
	for _, n := range c.Chunks {
		if n < 1 {
			return options, fmt.Errorf("--chunks has %d, but a cache holds at least 1; commas separate sizes, as in 1000,5000", n)
		}
	}
	if len(c.Capacity) > 0 || c.Model != "" || c.ChunkBytes > 0 {
		if options.ChunkBytes, err = c.chunkDiskBytes(); err != nil {
			return options, err
		}
	}
	for _, capacity := range c.Capacity {
		if int64(capacity) < options.ChunkBytes {
			return options, fmt.Errorf("--capacity %v is less than one chunk, which takes %v", capacity, byteSize(options.ChunkBytes))
		}
		options.Sizes = append(options.Sizes, int64(capacity)/options.ChunkBytes)
	}
	return options, nil
}

// chunkDiskBytes is the size of a chunk's files: for each part, a page of header and whole pages of data.
func (c *planCommand) chunkDiskBytes() (int64, error) {
	if c.ChunkTokens < 1 || c.ChunkTokens > maxChunkTokens || c.ChunkTokens%model.BlockTokens != 0 {
		return 0, fmt.Errorf("--chunk-tokens %d is not a multiple of %d between that and %d", c.ChunkTokens, model.BlockTokens, maxChunkTokens)
	}
	m, err := model.Load(cmp.Or(c.Model, model.Default))
	if err != nil {
		return 0, err
	}
	shape, err := m.Shape(c.TP)
	if err != nil {
		return 0, err
	}
	parts := int64(shape.Parts(c.TP))
	partBytes := shape.BlockBytes() * int64(c.ChunkTokens/model.BlockTokens)
	if c.ChunkBytes > 0 {
		partBytes = (int64(c.ChunkBytes)-1)/parts + 1
	}
	if partBytes > chunk.MaxPartBytes {
		return 0, fmt.Errorf("one rank's part of a chunk would take %v, and the most is %v", byteSize(partBytes), byteSize(chunk.MaxPartBytes))
	}
	return parts * (chunk.PageBytes + chunk.RoundUp(partBytes)), nil
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
