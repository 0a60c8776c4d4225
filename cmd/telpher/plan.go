package main

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/telpher-io/telpher/cmd/telpher/internal/model"
	"github.com/telpher-io/telpher/cmd/telpher/internal/plan"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/userpath"
)

const maxRatio = 100

type planCommand struct {
	Trace    string     `arg:"" help:"Requests, one JSON object with hash_ids on each line: a file, perhaps in gzip, or - for standard input."`
	Chunks   []int64    `xor:"size" placeholder:"N" help:"Cache sizes in chunks. By default, a range up to the whole trace."`
	Capacity []byteSize `xor:"size" placeholder:"SIZE" help:"Cache sizes in bytes of disk."`
	shapeFlags
	Ratio  *float64 `placeholder:"X" help:"A chunk's plain size over its compressed one. Default: by the model's data type, such as 1.46 for bfloat16, or 1 with --chunk-bytes."`
	Policy string   `placeholder:"NAME" help:"Policy to show beside LRU and the optimum: adaptive, the default, or lru."`
	HTML   string   `name:"html" path:"file" placeholder:"FILE" help:"Also write a page that plots hit rate against capacity."`
}

func (c *planCommand) Run(ctx context.Context, out *output) error {
	options, err := c.options()
	if err != nil {
		return usageError{err}
	}
	requests, err := readTrace(ctx, c.Trace)
	if err != nil {
		return err
	}
	var shown progress
	options.Progress = func(total int) func() { return shown.stage("simulating", total) }
	report, err := plan.Run(ctx, requests, options)
	shown.end()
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
	// Reading the trace reports a bad path.
	if path, _ := userpath.Expand(c.Trace); sameFile(c.HTML, path) {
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
	if ratio := valueOr(c.Ratio, 1); !(ratio >= 1 && ratio <= maxRatio) {
		return options, fmt.Errorf("--ratio %v is not between 1, for no compression, and %d", ratio, maxRatio)
	}
	if len(c.Capacity) > 0 || c.Ratio != nil || c.Model != "" || c.ChunkBytes != nil {
		shape, err := c.shape(model.Default)
		if err != nil {
			return options, err
		}
		options.Ratio = valueOr(c.Ratio, shape.Ratio())
		options.ChunkBytes = shape.DiskBytes(options.Ratio)
	}
	for _, capacity := range c.Capacity {
		if int64(capacity) < options.ChunkBytes {
			return options, fmt.Errorf("--capacity %v is less than one chunk, which takes %v", capacity, byteSize(options.ChunkBytes))
		}
		options.Sizes = append(options.Sizes, int64(capacity)/options.ChunkBytes)
	}
	return options, nil
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
