package main

import (
	"context"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/bench/poolbench"
	"github.com/telpher-io/telpher/device"
)

type benchPoolCommand struct{ benchFlags }

func (c *benchPoolCommand) Run(ctx context.Context, out *output) error {
	return c.measure(out, func(dev *device.Device) ([]bench.Row, error) { return poolbench.Run(ctx, dev, c.Quick) })
}
