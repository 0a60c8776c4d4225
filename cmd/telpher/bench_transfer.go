package main

import (
	"context"
	"os"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/bench/transferbench"
	"github.com/telpher-io/telpher/device"
)

type benchTransferCommand struct {
	benchFlags
	Path        []string   `enum:"${paths}" placeholder:"NAME" help:"Paths to measure, of ${paths}. Default: all that work."`
	Memory      []string   `enum:"${memories}" placeholder:"KIND" help:"Kinds of memory on both sides, of ${memories}. Default: host, and device for a GPU."`
	Size        []byteSize `small:"" placeholder:"SIZE" help:"Bytes of a descriptor. Default: a mix from 8 bytes to 64MiB."`
	Batch       []int      `placeholder:"N" help:"Scattered descriptors in a request."`
	InFlight    []int      `placeholder:"N" help:"Requests in flight."`
	Streams     int        `nonzero:"" placeholder:"N" help:"TCP streams. Default: an agent's own."`
	UCXPerftest string     `name:"ucx-perftest" type:"existingfile" path:"file" placeholder:"FILE" help:"Use this ucx_perftest as the baseline of TCP and UCX, in place of a bare socket."`

	Serve  bool     `xor:"role" help:"Be the target for another host: print what its --target needs, and wait."`
	Listen string   `placeholder:"ADDR" help:"Host and port to listen on, with --serve or for UCX. Default: loopback."`
	Target *os.File `xor:"role" path:"stream" placeholder:"FILE" help:"Measure against the target whose output is in FILE, or - for standard input. Default: start one."`
}

func (c *benchTransferCommand) Run(ctx context.Context, out *output) (err error) {
	opts := transferbench.Options{
		Quick: c.Quick, Paths: c.Path, Memories: c.Memory, Batches: c.Batch, InFlight: c.InFlight,
		Streams: c.Streams, Listen: c.Listen, Perftest: c.UCXPerftest, Progress: os.Stderr,
	}
	for _, size := range c.Size {
		opts.Sizes = append(opts.Sizes, int64(size))
	}
	if c.Serve {
		if opts.Device, err = device.Open(c.Device); err != nil {
			return err
		}
		defer opts.Device.Close()
		return transferbench.Serve(ctx, opts, out.stdout)
	}
	if c.Target != nil {
		defer c.Target.Close()
		if opts.Target, err = transferbench.ReadCard(c.Target); err != nil {
			return usagef("--target %s: %w", c.Target.Name(), err)
		}
	}
	if opts.Command, err = os.Executable(); err != nil {
		return err
	}
	return c.measure(out, func(dev *device.Device) ([]bench.Row, error) {
		opts.Device = dev
		return transferbench.Run(ctx, opts)
	})
}

type benchTransferPerftestCommand struct {
	Program string   `arg:""`
	Args    []string `arg:""`
}

func (c *benchTransferPerftestCommand) Run(ctx context.Context) error {
	return transferbench.Perftest(ctx, c.Program, c.Args, os.Stdout)
}
