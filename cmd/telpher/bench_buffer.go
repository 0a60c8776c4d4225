package main

import (
	"context"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/bench/bufferbench"
	"github.com/telpher-io/telpher/device"
)

type benchBufferCommand struct {
	benchFlags
	SecondDevice string `placeholder:"NAME" default:"host:1" help:"Second device, to migrate to. Default: ${default}."`
}

func (c *benchBufferCommand) Run(ctx context.Context, out *output) error {
	return c.measure(out, func(dev *device.Device) ([]bench.Row, error) {
		second, err := device.Open(c.SecondDevice)
		if err != nil {
			return nil, err
		}
		defer second.Close()
		return bufferbench.Run(ctx, dev, second, c.Quick)
	})
}
