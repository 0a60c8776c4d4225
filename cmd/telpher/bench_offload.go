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
}

func (c *benchOffloadCommand) Run(ctx context.Context, out *output) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	return c.measure(out, func(dev *device.Device) ([]bench.Row, error) {
		return offload.Run(ctx, offload.Options{
			Device: dev, Dir: c.Dir, Quick: c.Quick, Sections: c.Only, Workloads: c.Workload, Command: self, Progress: os.Stderr,
		})
	})
}

type benchOffloadClientCommand struct{}

func (benchOffloadClientCommand) Run(ctx context.Context) error {
	return offload.Client(ctx, os.Stdin, os.Stdout)
}
