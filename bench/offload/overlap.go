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
func (s *suite) overlap(w workload) error {
	r, err := openRig(s.ctx, s.Device, w, kvcache.Options{RAMBytes: 2 * w.bytes()})
	if err != nil {
		return err
	}
	defer r.close()
	burner, err := burn.New(s.Device)
	if err != nil {
		return err
	}
	defer burner.Close()

	var alone bench.Samples
	var ours, dma, kernel pair
	beside := func(launches, moves *bench.Samples, move func() error) func() error {
		return func() error { return r.burnDuring(burner, launches, timed(moves, move)) }
	}
	err = r.withSegments(func(segments []device.Memory) error {
		for range s.rounds {
			p := newPrompt(w.chunks())
			err := steps(r.reset,
				beside(&alone, new(bench.Samples), func() error { time.Sleep(50 * time.Millisecond); return nil }),
				beside(&kernel.store, &ours.store, func() error { return r.store(p) }),
				beside(&kernel.load, &ours.load, func() error { return r.loadAll(p, kvcache.RAM) }),
				r.checkAll,
				timed(&dma.store, func() error { return r.dma(segments, w.bytes(), true) }),
				timed(&dma.load, func() error { return r.dma(segments, w.bytes(), false) }))
			if err != nil {
				return err
			}
		}
		return burner.Check(s.ctx, r.queue)
	})
	if err != nil {
		return err
	}
	const idle = "one contiguous copy, with no kernel"
	size, ms := w.bytes(), time.Millisecond
	s.add("kernel beside store "+w.name, kernel.store.In(ms), "ms", "the kernel alone", alone.In(ms))
	s.add("kernel beside load "+w.name, kernel.load.In(ms), "ms", "the kernel alone", alone.In(ms))
	s.add("store beside kernel "+w.name, ours.store.Rate(size), "GB/s", idle, dma.store.Rate(size))
	s.add("load beside kernel "+w.name, ours.load.Rate(size), "GB/s", idle, dma.load.Rate(size))
	return nil
}

// burnDuring keeps the kernel running from before work starts until it ends. It adds
// the mean time of a launch over the batches that lay wholly within work, or else over the first.
func (r *rig) burnDuring(burner *burn.Burner, launches *bench.Samples, work func() error) (err error) {
	var ends []*device.Event
	defer func() {
		err = errors.Join(err, r.queue.Sync(r.ctx))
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
	if err := errors.Join(err, <-worked, r.queue.Sync(r.ctx)); err != nil {
		return err
	}
	// Work ended during the last batch but one.
	within := max(1, len(ends)-3)
	took, err := ends[within].Since(ends[0])
	*launches = append(*launches, took/time.Duration(within*batchLaunches))
	return err
}
