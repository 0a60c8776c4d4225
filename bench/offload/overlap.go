package offload

import (
	"errors"
	"time"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/bench/burn"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/kvcache"
)

// The kernel is launched in batches, with a second batch queued so that the device never waits for the host.
const batchLaunches = 4

// overlap measures what an offload costs a kernel that fills the device, and what the kernel costs the offload.
func (s *suite) overlap(r *rig) error {
	burner, err := burn.New(s.Device)
	if err != nil {
		return err
	}
	defer burner.Close()

	var alone bench.Samples
	var dma pair
	ours, kernel := make([]pair, len(s.data)), make([]pair, len(s.data))
	beside := func(launches, moves *bench.Samples, move func() error) func() error {
		return func() error { return r.burnDuring(burner, launches, timed(moves, move)) }
	}
	baselines := func() error {
		return steps(
			beside(&alone, new(bench.Samples), func() error { time.Sleep(50 * time.Millisecond); return nil }),
			func() error { return r.timeDMA(&dma) })
	}
	err = s.takeTurns(s.rounds(7, 2), baselines, func(i int) error {
		p := newPrompt(r.chunks())
		return steps(
			beside(&kernel[i].store, &ours[i].store, func() error { return r.store(p) }),
			beside(&kernel[i].load, &ours[i].load, func() error { return r.loadAll(p, kvcache.RAM) }),
			r.checkAll)
	})
	if err := errors.Join(err, burner.Check(s.ctx, r.queue)); err != nil {
		return err
	}
	const idle = "one contiguous copy, with no kernel"
	size, ms := r.bytes(), time.Millisecond
	for i, d := range s.data {
		name := r.title(d)
		s.compare("kernel beside store "+name, kernel[i].store.Times(ms), "ms", "the kernel alone", alone.Times(ms))
		s.compare("kernel beside load "+name, kernel[i].load.Times(ms), "ms", "the kernel alone", alone.Times(ms))
		s.compare("store beside kernel "+name, ours[i].store.Rates(size), "GB/s", idle, dma.store.Rates(size))
		s.compare("load beside kernel "+name, ours[i].load.Rates(size), "GB/s", idle, dma.load.Rates(size))
	}
	return nil
}

// burnDuring keeps the kernel running from before work starts until it ends. It adds
// the mean time of a launch over the batches that lay wholly within work, or else over the first.
func (r *rig) burnDuring(burner *burn.Burner, launches *bench.Samples, work func() error) (err error) {
	var ends []*device.Event
	defer func() {
		err = errors.Join(err, r.sync())
		for _, end := range ends {
			end.Close()
		}
	}()
	advance := func() error {
		for range batchLaunches {
			if err := burner.Launch(r.queue); err != nil {
				return err
			}
		}
		end, err := r.queue.RecordTimed()
		if err != nil {
			return err
		}
		if ends = append(ends, end); len(ends) < 2 {
			return nil
		}
		return ends[len(ends)-2].Wait(r.ctx)
	}
	if err := steps(advance, advance); err != nil {
		return err
	}
	// The first batch has just ended, and the second is running.
	worked := make(chan error, 1)
	go func() { worked <- work() }()
	for len(worked) == 0 && err == nil {
		err = advance()
	}
	if err := errors.Join(err, <-worked, r.sync()); err != nil {
		return err
	}
	// Work ended during the last batch but one.
	within := max(1, len(ends)-3)
	took, err := ends[within].Since(ends[0])
	*launches = append(*launches, took/time.Duration(within*batchLaunches))
	return err
}
