package main

import (
	"context"
	"os"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/bench/offload"
	"github.com/telpher-io/telpher/device"
)

type benchOffloadCommand struct {
	benchFlags
	Dir      string   `type:"existingdir" path:"file" placeholder:"DIR" help:"Directory on the drive to measure, with 16GB free. Default: the temporary directory."`
	Only     []string `enum:"${sections}" placeholder:"SECTION" help:"Sections to run, of ${sections}. Default: all."`
	Workload []string `enum:"${workloads}" placeholder:"NAME" help:"Workloads to run, of ${workloads}. Default: all."`
	Data     []string `enum:"random,kv" placeholder:"KIND" help:"What pages hold, of random,kv, in the sections from arena to direct. Default: both."`
	Rounds   int      `nonzero:"" placeholder:"N" help:"Times to measure each workload. Default: 7, but 4 through files, 1 with direct I/O, and 5 through a server or a peer."`
}

func (c *benchOffloadCommand) Run(ctx context.Context, out *output) error {
	if c.Rounds < 0 || c.Rounds > offload.MaxRounds {
		return usagef("--rounds %d: it takes 1 to %d", c.Rounds, offload.MaxRounds)
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	return c.measure(out, func(dev *device.Device) ([]bench.Row, error) {
		return offload.Run(ctx, offload.Options{
			Device: dev, Dir: c.Dir, Quick: c.Quick, Sections: c.Only, Workloads: c.Workload, Data: c.Data, Rounds: c.Rounds,
			Command: self, Progress: os.Stderr,
		})
	})
}

type benchOffloadClientCommand struct{}

func (benchOffloadClientCommand) Run(ctx context.Context) error {
	return offload.Client(ctx, os.Stdin, os.Stdout)
}
