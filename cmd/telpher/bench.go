package main

import (
	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/device"
)

type benchCommand struct {
	Offload          benchOffloadCommand          `cmd:"" help:"Store and load a KV cache, through each tier and through a server."`
	Pool             benchPoolCommand             `cmd:"" help:"Allocate and free through the memory pool, beside the driver."`
	Buffer           benchBufferCommand           `cmd:"" help:"Read, write and migrate buffers, beside the driver."`
	Transfer         benchTransferCommand         `cmd:"" help:"Put and get between two processes, on each path."`
	Kernel           benchKernelCommand           `cmd:"" help:"Put and signal from a running kernel, beside posting from the host."`
	S3               benchS3Command               `cmd:"" name:"s3" help:"Look up and load from an S3 bucket, beside plain downloads."`
	TransferPerftest benchTransferPerftestCommand `cmd:"" hidden:""`
	OffloadClient    benchOffloadClientCommand    `cmd:"" hidden:""`
}

// benchFlags are those of every benchmark.
type benchFlags struct {
	Device string `placeholder:"NAME" help:"Device to measure, such as host or cuda:1. Default: the best one."`
	Quick  bool   `help:"Use small sizes and end within seconds. The figures then show little."`
}

// measure opens the device, runs a benchmark on it, and prints its rows.
func (f benchFlags) measure(out *output, run func(*device.Device) ([]bench.Row, error)) error {
	dev, err := device.Open(f.Device)
	if err != nil {
		return err
	}
	defer dev.Close()
	rows, err := run(dev)
	if err != nil {
		return err
	}
	report := bench.Report{Device: dev.Info().Name + ", " + dev.Info().Model, Rows: rows}
	return out.report(report, report.Print)
}
