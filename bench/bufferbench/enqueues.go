package bufferbench

import (
	"bytes"
	"cmp"
	_ "embed" // for the kernel
	"encoding/binary"
	"time"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/buffer"
	"github.com/telpher-io/telpher/device"
)

const (
	smallBytes = 4096
	burst      = 500 // fills no driver's queue
	burstsPass = 5
)

//go:generate go run github.com/telpher-io/telpher/internal/ptxgen tick.cu
//go:embed tick.ptx
var tickPTX string

var tickSource = device.Source{
	PTX:    tickPTX,
	OpenCL: "kernel void tick(global uint *count) { ++*count; }",
	Host: map[string]device.HostKernel{"tick": func(_ int, _ device.Grid, args []any) error {
		count := args[0].(device.Memory).Bytes()
		binary.LittleEndian.PutUint32(count, binary.LittleEndian.Uint32(count)+1)
		return nil
	}},
}

func (r *runner) enqueues(b *buffer.Buffer) error {
	s, pattern, grid, later := r.here, []byte{1, 0, 0, 0}, device.Grid{Blocks: 1}, buffer.Order{}
	module, err := s.device.LoadModule(tickSource)
	if err != nil {
		return err
	}
	tick, kernelErr := module.Kernel("tick")
	first, firstErr := s.memory.Slice(0, smallBytes)
	second, secondErr := s.memory.Slice(smallBytes, smallBytes)
	if err := cmp.Or(kernelErr, firstErr, secondErr); err != nil {
		return err
	}
	launch := func() error { return errOf(s.queue.Launch(r.ctx, tick, grid, later, b)) }
	if err := cmp.Or(
		r.enqueue("fill",
			func() error { return errOf(s.queue.Fill(r.ctx, b, 0, smallBytes, pattern, later)) },
			func() error { return s.raw.Fill(first, pattern) }),
		r.enqueue("copy",
			func() error { return errOf(s.queue.Copy(r.ctx, b, smallBytes, b, 0, smallBytes, later)) },
			func() error { return s.raw.Copy(second, first) }),
		r.enqueue("launch", launch, func() error { return s.raw.Launch(tick, grid, first) }),
		r.enqueue("launch beside one with an event", launch, func() error {
			launchErr := s.raw.Launch(tick, grid, first)
			event, err := s.raw.Record()
			return cmp.Or(launchErr, err, event.Close())
		}),
	); err != nil {
		return err
	}
	want := bytes.Repeat(pattern, 2*smallBytes/len(pattern))
	binary.LittleEndian.PutUint32(want, uint32(1+2*r.passes*burstsPass*burst))
	return r.verify(s, b, want, "small operations")
}

// enqueue times bursts of an operation twice: until the last call returns, and
// until the work is over, since a buffer's queue calls the driver in the background.
func (r *runner) enqueue(name string, ours, raw func() error) error {
	var calls, whole [2]bench.Samples
	for range r.passes * burstsPass {
		for i, contender := range []func() error{ours, raw} {
			if err := whole[i].Time(func() error {
				err := calls[i].Time(func() error { return repeat(contender) })
				if i == 0 {
					return cmp.Or(err, r.here.queue.Sync(r.ctx))
				}
				return cmp.Or(err, r.here.raw.Sync(r.ctx))
			}); err != nil {
				return err
			}
		}
	}
	const unit, baseline = burst * time.Microsecond, "the device's queue"
	r.add(name+", a call", calls[0].In(unit), "µs", baseline, calls[1].In(unit))
	r.add(name+", sustained", whole[0].In(unit), "µs", baseline, whole[1].In(unit))
	return nil
}

func repeat(call func() error) (err error) {
	for i := 0; i < burst && err == nil; i++ {
		err = call()
	}
	return err
}
