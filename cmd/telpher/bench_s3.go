package main

import (
	"context"
	"os"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/bench/s3bench"
	"github.com/telpher-io/telpher/device"
)

type benchS3Command struct {
	benchFlags
	S3 string `name:"s3" required:"" placeholder:"URL" help:"Bucket to measure, as s3://bucket/prefix."`
	s3Flags
	Size byteSize `nonzero:"" placeholder:"SIZE" help:"Size of a prompt. Default: 2GiB for 8b-tp1, and 1.25GiB for 70b-tp8."`
}

func (*benchS3Command) Help() string {
	return "It needs five times --size in memory, and three times in a new folder of the bucket, which is emptied afterwards."
}

func (c *benchS3Command) Run(ctx context.Context, out *output) error {
	return c.measure(out, func(dev *device.Device) ([]bench.Row, error) {
		return s3bench.Run(ctx, s3bench.Options{Device: dev, Bucket: c.s3Options(c.S3), PromptBytes: int64(c.Size), Quick: c.Quick, Progress: os.Stderr})
	})
}
