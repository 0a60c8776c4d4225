// Package poolbench measures the memory pool beside the driver's allocators.
package poolbench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/units"
	"github.com/telpher-io/telpher/pool"
)

const (
	mebibyte     = 1 << 20
	pairBytes    = 4 * mebibyte
	maxLiveBytes = 16_000 * mebibyte
	minFreeBytes = 4 << 30 // for the small blocks, and far more than is ever managed
)

type runner struct {
	ctx      context.Context
	device   *device.Device
	queue    *device.Queue
	cuda     *rawCUDA // nil on other drivers
	maxLive  int64
	repeats  int // of a pair, or of a replacement
	passes   int
	patience time.Duration // for one pass of a baseline, and for starting further passes
	rows     []bench.Row
}

// Run measures every workload on dev.
func Run(ctx context.Context, dev *device.Device, quick bool) (rows []bench.Row, err error) {
	r := &runner{ctx: ctx, device: dev, maxLive: maxLiveBytes, repeats: 200_000, passes: 7, patience: 2 * time.Second}
	if quick {
		r.repeats, r.passes, r.patience = 20_000, 1, 200*time.Millisecond
	}
	if err := r.fitDevice(); err != nil {
		return nil, err
	}
	if r.queue, err = dev.NewQueue(device.QueueOptions{}); err != nil {
		return nil, err
	}
	defer r.queue.Close()
	if (*gpu.Device)(dev).Can().CUDAInterop {
		if r.cuda, err = openCUDA(dev); err != nil {
			return nil, fmt.Errorf("the driver's own pool: %w", err)
		}
		defer func() { err = errors.Join(err, r.cuda.close()) }()
	}
	for _, section := range []func() error{r.warmPairs, r.randomMixes, r.manyBlocks} {
		if err := section(); err != nil {
			return nil, err
		}
	}
	return r.rows, nil
}

// fitDevice keeps within a GPU's free memory. The host only maps what nothing touches.
func (r *runner) fitDevice() error {
	if (*gpu.Device)(r.device).Can().HostMemory {
		return nil
	}
	free, err := r.device.FreeBytes()
	if errors.Is(err, errors.ErrUnsupported) {
		return fmt.Errorf("this benchmark sizes itself by free memory, which %s cannot tell: use cuda or host", r.device.Info().Name)
	}
	if err == nil && free < minFreeBytes {
		err = fmt.Errorf("%s has %s free, and the benchmark needs %s",
			r.device.Info().Name, units.Size(free), units.Size(minFreeBytes))
	}
	r.maxLive = min(r.maxLive, free/2)
	return err
}

// A result is what one allocator made of a script.
type result struct {
	timing
	name          string
	reservedBytes int64 // at the peak, or zero if it keeps no reserve
}

func (r *runner) ours(kind device.Kind, s *script) (result, error) {
	p, err := pool.New(pool.FromDevice(r.device, kind), pool.Options{})
	if err != nil {
		return result{}, err
	}
	t, err := r.measure(&pooled{r.ctx, p, r.queue, make([]pool.Block, s.slots)}, s)
	if closeErr := p.Close(); err == nil {
		err = closeErr
	}
	return result{t, "the pool", p.Stats().PeakReservedBytes}, err
}

// plain runs a script without any pool. On CUDA the script must use one slot.
func (r *runner) plain(kind device.Kind, s *script) (result, error) {
	if r.cuda == nil {
		t, err := r.measure(&unpooled{r.device, kind, make([]device.Memory, s.slots)}, s)
		return result{timing: t, name: "the driver's plain allocation"}, err
	}
	a := r.cuda.plain(kind)
	if r.cuda.err != nil {
		return result{}, r.cuda.err
	}
	t, err := r.measure(a, s)
	return result{timing: t, name: a.allocate.name}, err
}

// driversBest runs a script on the driver's own pool, if it has one.
func (r *runner) driversBest(s *script) (res result, err error) {
	if r.cuda == nil {
		return r.plain(device.Local, s)
	}
	a := r.cuda.streamOrdered(s.slots)
	if res.name = a.allocate.name; r.cuda.err != nil {
		return res, r.cuda.err
	}
	if res.timing, err = r.measure(a, s); err == nil {
		res.reservedBytes, err = r.cuda.emptyPool()
	}
	return res, err
}

// race runs a script on device memory through the pool and the driver's best,
// and adds a row with the time of so many steps.
func (r *runner) race(name string, s *script, steps float64) (ours, theirs result, err error) {
	if ours, err = r.ours(device.Local, s); err == nil {
		theirs, err = r.driversBest(s)
	}
	if err != nil {
		return ours, theirs, fmt.Errorf("%s: %w", name, err)
	}
	r.addTimes(name, ours, theirs, steps)
	return ours, theirs, nil
}

func (r *runner) addTimes(name string, ours, theirs result, steps float64) {
	r.rows = append(r.rows, bench.Row{
		Name: name, Value: ours.nanosPerStep * steps, Unit: "ns",
		BaselineName: theirs.name + theirs.cutNote(), Baseline: theirs.nanosPerStep * steps,
	})
}

func (t timing) cutNote() string {
	if t.cutAfter == 0 {
		return ""
	}
	return fmt.Sprintf(" (first %d steps)", t.cutAfter)
}

func (r *runner) addPeak(name string, reservedBytes int64, baselineName string, baselineBytes int64) {
	r.rows = append(r.rows, bench.Row{
		Name: name + ", peak reserved", Value: float64(reservedBytes) / mebibyte, Unit: "MiB",
		BaselineName: baselineName, Baseline: float64(baselineBytes) / mebibyte,
	})
}

func (r *runner) warmPairs() error {
	const plainPairs = 64 // each can take milliseconds
	s := pairs(r.repeats, pairBytes)
	if r.cuda != nil {
		if _, _, err := r.race("warm pair, 4 MiB", s, 2); err != nil {
			return err
		}
	}
	if _, _, err := r.race("warm pair, 4 KiB", pairs(r.repeats, 4<<10), 2); err != nil {
		return err
	}
	for _, kind := range []device.Kind{device.Local, device.Managed, device.Pinned} {
		ours, err := r.ours(kind, s)
		if err != nil {
			return err
		}
		theirs, err := r.plain(kind, pairs(plainPairs, pairBytes))
		if err != nil {
			return err
		}
		r.addTimes("warm pair, 4 MiB, "+kind.String(), ours, theirs, 2)
	}
	return nil
}

func (r *runner) randomMixes() error {
	for _, allocations := range []int{1000, 100_000} {
		for _, maxSize := range []int64{mebibyte, 64 * mebibyte} {
			name := fmt.Sprintf("random, N=%d, M=%d MiB", allocations, maxSize/mebibyte)
			if r.maxLive < maxLiveBytes {
				name += fmt.Sprintf(", under %d MiB", r.maxLive/mebibyte)
			}
			s, peakLive := randomMix(allocations, maxSize, r.maxLive)
			ours, theirs, err := r.race(name+", a step", s, 1)
			if err != nil {
				return err
			}
			r.addPeak(name, ours.reservedBytes, "peak live", peakLive)
			if theirs.reservedBytes > 0 && theirs.cutAfter == 0 {
				r.addPeak(name, ours.reservedBytes, theirs.name, theirs.reservedBytes)
			}
		}
	}
	return nil
}

// manyBlocks shows how time grows with the live blocks, for sizes that the
// pool's cache of small blocks takes and for sizes that it mostly does not.
func (r *runner) manyBlocks() error {
	for _, maxSize := range []int64{16 << 10, 256 << 10} {
		if maxSize/2*100_000 > r.maxLive {
			continue
		}
		name := fmt.Sprintf("up to %d KiB, ", maxSize>>10)
		few, _, err := r.race(name+"1000 live, a step", churn(1000, r.repeats, maxSize), 1)
		if err != nil {
			return err
		}
		many, err := r.ours(device.Local, churn(100_000, r.repeats, maxSize))
		if err != nil {
			return err
		}
		few.name = "the pool with 1000 live"
		r.addTimes(name+"100000 live, a step", many, few, 1)
	}
	return nil
}
