package poolbench

import (
	"bytes"
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/telpher-io/telpher/device"
)

const (
	stepsPerLook  = 256 // at the clock
	checkedBlocks = 16
	checkedBytes  = 4 << 20 // at the end of each
)

// A timing is a median over the passes of a script.
type timing struct {
	nanosPerStep float64
	cutAfter     int // the timed steps of a pass that ran out of time, or zero
}

// measure plays a script once to warm the allocator up, then on the clock.
func (r *runner) measure(a allocator, s *script) (timing, error) {
	var passes []timing
	for began := time.Now(); len(passes) < 2 || len(passes) <= r.passes && time.Since(began) < r.patience; {
		t, err := r.pass(a, s)
		if err != nil {
			return t, err
		}
		passes = append(passes, t)
	}
	warm := passes[1:]
	slices.SortFunc(warm, func(a, b timing) int { return cmp.Compare(a.nanosPerStep, b.nanosPerStep) })
	return warm[len(warm)/2], nil
}

// pass plays a script, checks the live blocks half way, and leaves none.
func (r *runner) pass(a allocator, s *script) (t timing, err error) {
	if err := cmp.Or(r.ctx.Err(), play(a, s.steps[:s.untimed])); err != nil {
		return t, err
	}
	var elapsed time.Duration
	at := s.untimed
	_, whole := a.(*pooled) // its peak must be that of all steps
	for half, end := range []int{(at+len(s.steps))/2 | 1, len(s.steps)} {
		runtime.GC() // of the benchmark's own garbage
		began := time.Now()
		for ; at < end && (whole || time.Since(began) < r.patience/2); at = min(at+stepsPerLook, end) {
			steps := s.steps[at:min(at+stepsPerLook, end)]
			if s.slots > 1 {
				touch(a, steps)
			}
			if err := play(a, steps); err != nil {
				return t, err
			}
		}
		if elapsed += time.Since(began); half == 0 {
			if err := r.check(a, s.liveAfter(at)); err != nil {
				return t, err
			}
		}
	}
	if t.nanosPerStep = float64(elapsed) / float64(at-s.untimed); at < len(s.steps) {
		t.cutAfter = at - s.untimed
	}
	for _, block := range s.liveAfter(at) {
		err = cmp.Or(err, a.free(block.slot))
	}
	return t, err
}

// touch reads the steps' slots together, on the clock. One at a time, the
// benchmark's own cache misses would outweigh the allocator's.
func touch(a allocator, steps []step) {
	for _, st := range steps {
		a.address(st.slot)
	}
}

func play(a allocator, steps []step) (err error) {
	for _, st := range steps {
		if st.size == 0 {
			err = a.free(st.slot)
		} else {
			err = a.alloc(st.slot, st.size)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// check proves that no two live blocks overlap, and that the pool's hold bytes.
func (r *runner) check(a allocator, live []step) error {
	slices.SortFunc(live, func(x, y step) int { return cmp.Compare(a.address(x.slot), a.address(y.slot)) })
	free := uintptr(1)
	for _, block := range live {
		address := a.address(block.slot)
		if address < free {
			return fmt.Errorf("the block of %d bytes at %#x overlaps the one before", block.size, address)
		}
		free = address + uintptr(block.size)
	}
	if ours, ok := a.(*pooled); ok {
		return r.checkBytes(ours, live[:min(len(live), checkedBlocks)])
	}
	return nil
}

func (r *runner) checkBytes(a *pooled, live []step) error {
	var ends []device.Memory
	for i, block := range live {
		size := min(block.size, checkedBytes)
		end, err := a.blocks[block.slot].Memory().Slice(block.size-size, size)
		if err = cmp.Or(err, r.queue.Fill(end, []byte{byte(i + 1)})); err != nil {
			return err
		}
		ends = append(ends, end)
	}
	for i, end := range ends {
		got := make([]byte, end.Size())
		if err := r.queue.Read(r.ctx, got, end); err != nil {
			return err
		}
		if bytes.Count(got, []byte{byte(i + 1)}) != len(got) {
			return fmt.Errorf("the block at %#x lost what was written to it", end.Address())
		}
	}
	return nil
}
