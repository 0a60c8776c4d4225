package kernelbench

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer"
)

const (
	// Small descriptors lie apart, so that no two can be merged.
	smallBytes, smallStride = 64, 128
	// A large put is shared out among blocks.
	partBytes, partThreads = 64 << 10, 256
)

// repeat times passes of run, after one that warms up, each into a cleared target. The last one's bytes stay there.
func (r *runner) repeat(run func() error) (samples bench.Samples, err error) {
	for pass := 0; pass <= r.passes && err == nil; pass++ {
		err = cmp.Or(r.clear(r.target.Memory(), r.signals.Memory()), samples.Time(run))
	}
	if err != nil {
		return nil, err
	}
	return samples[1:], nil
}

func (r *runner) bandwidth(p path) error {
	request, handle, err := r.prepare(p, r.bytes, 1, 0)
	if err != nil {
		return err
	}
	copies, err := r.repeat(func() error { return cmp.Or(r.sending.Copy(r.target.Memory(), r.source.Memory()), r.await(r.sending)) })
	if err != nil {
		return err
	}
	grid := device.Grid{Blocks: int(r.bytes / partBytes), Threads: partThreads}
	puts, err := r.repeat(func() error {
		return cmp.Or(r.sending.Launch(r.kernels["spread"], grid, handle, uint64(partBytes), r.failure), r.await(r.sending))
	})
	if err != nil {
		return err
	}
	r.add(p, fmt.Sprintf("%d MiB, %d KiB a block", r.bytes>>20, partBytes>>10), puts.Rate(r.bytes), "GB/s", "a device copy", copies.Rate(r.bytes))
	return cmp.Or(r.verify(r.bytes, 1, r.bytes), request.Close(r.ctx))
}

// rates adds the rows of small commands on one channel. Each is timed until its last byte is visible.
func (r *runner) rates(p path, relaunch time.Duration) error {
	request, handle, err := r.prepare(p, smallBytes, r.descriptors, smallStride)
	if err != nil {
		return err
	}
	millions := func(commands int, took time.Duration) float64 { return float64(commands) / 1e6 / took.Seconds() }
	list, err := r.repeat(func() error { return r.complete(request.Put(r.ctx, transfer.Selection{}, transfer.PostOptions{})) })
	if err = cmp.Or(err, r.verify(smallBytes, int64(r.descriptors), smallStride)); err != nil {
		return fmt.Errorf("the host's list: %w", err)
	}
	many, one := device.Grid{Blocks: 4, Threads: 64}, device.Grid{Blocks: 1, Threads: 1}
	for _, c := range []struct {
		name           string
		grid           device.Grid
		count, signals int
		baselineName   string
		baseline       float64
	}{
		{"64 B puts, many threads", many, r.descriptors, 0, "the host posts them as one prepared list", millions(r.descriptors, list.Median())},
		{"64 B puts and a signal each, many threads", many, r.descriptors, 1, relaunching, millions(2, relaunch)},
		{"64 B puts and a signal each, one thread", one, r.descriptors / 64, 1, relaunching, millions(2, relaunch)},
		{"64 B puts, each with a signal word of its own", many, r.steps, r.steps, relaunching, millions(2, relaunch)},
	} {
		samples, err := r.repeat(func() error {
			return cmp.Or(r.sending.Launch(r.kernels["flood"], c.grid, handle, uint32(c.count), uint32(c.signals), r.failure),
				r.await(r.sending), request.Flush(r.ctx))
		})
		if err = cmp.Or(err, r.verify(smallBytes, int64(c.count), smallStride), r.verifySignals(c.signals, c.count)); err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		r.add(p, c.name, millions(c.count*(1+min(c.signals, 1)), samples.Median()), "M calls/s", c.baselineName, c.baseline)
	}
	return request.Close(r.ctx)
}

// verifySignals checks that each of the first signals has had its share of the puts.
func (r *runner) verifySignals(signals, puts int) error {
	got := make([]byte, r.signals.Size())
	err := r.sending.Read(r.ctx, got, r.signals.Memory())
	for i := 0; i < signals && err == nil; i++ {
		if sum := binary.NativeEndian.Uint64(got[i*wordBytes:]); sum != uint64(puts/signals) {
			err = fmt.Errorf("signal %d is %d after %d were sent", i, sum, puts/signals)
		}
	}
	return err
}
