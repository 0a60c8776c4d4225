package main

import (
	"context"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/bench/kernelbench"
	"github.com/telpher-io/telpher/device"
)

type benchKernelCommand struct{ benchFlags }

func (c *benchKernelCommand) Run(ctx context.Context, out *output) error {
	return c.measure(out, func(dev *device.Device) ([]bench.Row, error) { return kernelbench.Run(ctx, dev, c.Quick) })
}
