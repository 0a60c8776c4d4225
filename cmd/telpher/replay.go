package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/telpher-io/telpher/cmd/telpher/internal/model"
	"github.com/telpher-io/telpher/cmd/telpher/internal/replay"
	"github.com/telpher-io/telpher/cmd/telpher/internal/trace"
	"github.com/telpher-io/telpher/cmd/telpher/internal/workload"
	"github.com/telpher-io/telpher/kvcache"
)

// The generated workload's caps are small enough for it to hit in, and evict from, both tiers.
const (
	generatedModel      = "tiny"
	generatedRequests   = 200
	generatedRAMChunks  = 32
	generatedDiskChunks = 128
	maxGenerated        = trace.MaxReferences / workload.ChatMaxChunks
)

type replayCommand struct {
	Trace    *string `arg:"" optional:"" help:"Requests, one JSON object with hash_ids on each line: a file, perhaps in gzip, or - for standard input. Without it, a chat workload is generated."`
	Requests *int    `placeholder:"N" help:"Requests to replay. Default: the whole trace, or 200 generated ones."`
	Seed     uint64  `default:"1" help:"Seed of the generated workload. Workloads of different seeds share no chunk."`

	shapeFlags
	NoCompression bool   `help:"Store random bytes, uncompressed, as --chunk-bytes does too. By default chunks compress as a trained model's do."`
	Device        string `placeholder:"NAME" help:"Device such as host, cuda:1 or opencl. Default: the best."`

	RAM      *byteSize `xor:"ram" placeholder:"SIZE" help:"Size of the RAM tier. Default: as for serve, or 32 chunks without a trace."`
	Dir      []string  `xor:"dir" sep:"none" path:"dir" verbatim:"" placeholder:"DIR" help:"Directory behind it, which is kept. Give it once for each drive."`
	Capacity *byteSize `xor:"capacity" placeholder:"SIZE" help:"Cap on all directories together. Default: half of their file systems."`
	Policy   string    `xor:"policy" placeholder:"NAME" help:"Eviction policy: adaptive, the default, or lru."`
	DirectIO bool      `xor:"direct-io" name:"direct-io" help:"Bypass the page cache."`

	SharedDir      string   `xor:"shared-dir" path:"dir" verbatim:"" placeholder:"DIR" help:"Directory that several processes or hosts use at once."`
	SharedCapacity byteSize `xor:"shared-capacity" nonzero:"" placeholder:"SIZE" help:"Cap on --shared-dir for all of them together. Required with it."`

	S3 *string `xor:"s3" name:"s3" placeholder:"URL" help:"Bucket behind the other tiers, as s3://bucket/prefix. What is stored there is kept."`
	s3Flags

	Server []string `sep:"none" xor:"ram,dir,capacity,policy,direct-io,shared-dir,shared-capacity,s3" path:"file" verbatim:"" placeholder:"SOCKET" help:"Use a running telpher serve, whose own flags set the tiers. Several take the requests in turn."`
}

func (*replayCommand) Help() string {
	return "Each request is looked up, its hits are loaded and checked byte by byte, and the rest is stored.\n\n" +
		"Without --dir, --capacity caps a temporary directory, which is removed at the end. " +
		"It is 128 chunks by default for the generated workload and 0 for a trace; 0 keeps the cache in RAM alone."
}

func (c *replayCommand) Run(ctx context.Context, out *output) error {
	options, err := c.options()
	if err != nil {
		return usageError{err}
	}
	requests, err := c.requests(ctx)
	if err != nil {
		return err
	}
	report, err := replayWithProgress(ctx, requests, options)
	if report != nil {
		err = cmp.Or(err, out.report(report, report.WriteText))
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return errors.New("interrupted")
	case err == nil && report.Mismatches+report.Corrupt > 0:
		return fmt.Errorf("chunks with wrong bytes: %d; damaged or missing, and stored again: %d", report.Mismatches, report.Corrupt)
	}
	return err
}

// replayWithProgress supplies a temporary directory where there is a capacity but no directory.
func replayWithProgress(ctx context.Context, requests []trace.Request, options replay.Options) (report *replay.Report, err error) {
	if options.Cache.CapacityBytes > 0 && len(options.Cache.Dirs) == 0 {
		dir, failure := os.MkdirTemp("", "telpher-replay-")
		if failure != nil {
			return nil, fmt.Errorf("making a temporary directory, for want of --dir: %w", failure)
		}
		defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
		options.Cache.Dirs = []string{dir}
	}
	var shown progress
	defer shown.end()
	options.Progress = shown.stage("replaying", len(requests))
	return replay.Run(ctx, requests, options)
}

func (c *replayCommand) options() (options replay.Options, err error) {
	switch {
	case c.Requests != nil && *c.Requests < 1:
		return options, fmt.Errorf("--requests %d: want at least 1", *c.Requests)
	case c.Trace == nil && valueOr(c.Requests, 0) > maxGenerated:
		return options, fmt.Errorf("--requests %d: at most %d are generated", *c.Requests, maxGenerated)
	case valueOr(c.RAM, 1) == 0:
		return options, errors.New("--ram 0: every chunk passes through RAM, so it has to hold at least one")
	case valueOr(c.Capacity, 1) == 0 && len(c.Dir) > 0:
		return options, errors.New("--capacity 0 keeps the cache in RAM alone, so leave out --dir")
	}
	options.Device = c.Device
	defaultModel := model.Default
	if c.Trace == nil {
		defaultModel = generatedModel
	}
	if options.Shape, err = c.shape(defaultModel); err != nil {
		return options, err
	}
	options.Shape.Compressed = options.Shape.Compressed && !c.NoCompression
	var ram, capacity int64
	if c.Trace == nil && c.Server == nil {
		ram = generatedRAMChunks * options.Shape.RAMBytes()
		// A cap that the user did not ask for must not evict from the user's directory.
		if len(c.Dir) == 0 && c.SharedDir == "" && c.S3 == nil {
			capacity = max(generatedDiskChunks*options.Shape.RAMBytes(), 1<<20)
		}
	}
	options.Cache = kvcache.Options{
		RAMBytes: int64(valueOr(c.RAM, byteSize(ram))), CapacityBytes: int64(valueOr(c.Capacity, byteSize(capacity))),
		Dirs: c.Dir, Policy: c.Policy, DirectIO: c.DirectIO,
		SharedDir: c.SharedDir, SharedCapacityBytes: int64(c.SharedCapacity),
	}
	if len(c.Server) > 0 {
		options.Cache.Server = c.Server[0]
		for _, socket := range c.Server[1:] {
			options.Others = append(options.Others, kvcache.Options{Server: socket})
		}
	}
	if c.DirectIO && len(c.Dir) == 0 && c.SharedDir == "" && options.Cache.CapacityBytes == 0 {
		return options, errors.New("--direct-io is for a directory: give --dir or --capacity")
	}
	options.Cache.Backends, err = c.s3Backends(c.S3)
	return options, err
}

func (c *replayCommand) requests(ctx context.Context) ([]trace.Request, error) {
	if c.Trace == nil {
		return workload.Chat(c.Seed, valueOr(c.Requests, generatedRequests)), nil
	}
	requests, err := readTrace(ctx, *c.Trace)
	return requests[:min(valueOr(c.Requests, len(requests)), len(requests))], err
}
