package transferbench

import (
	"cmp"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer"
)

// A baseline is the microseconds that something else takes for the bytes of one request.
type baseline struct {
	name   string
	micros float64
}

func (s *suite) baseline(r *rig, sh shape, direction int) (base baseline, err error) {
	var measure func() (float64, error)
	switch {
	case r.path == transfer.SharedMemory:
		base.name, direction, measure = "memcpy on one core", 0, func() (float64, error) { return s.memcpy(sh) }
	case r.path == transfer.CUDAIPC:
		base.name, direction, measure = "one contiguous device copy", 0, func() (float64, error) { return r.deviceCopy(sh) }
	case s.Perftest != "" && sh.batch == 1 && r.path == transfer.UCX:
		// Our transport makes this setting, which speeds UCX's gets up.
		const tuning = "UCX_TCP_TX_SEG_SIZE=64k"
		base.name, measure = "ucx_perftest over TCP, host memory, "+tuning, func() (float64, error) { return s.perftest(sh, direction, tuning) }
	case s.Perftest != "" && sh.batch == 1:
		base.name, measure = "ucx_perftest over TCP, host memory", func() (float64, error) { return s.perftest(sh, direction) }
	default:
		base.name, measure = "one bare TCP socket, contiguous", func() (float64, error) { return s.plain(sh, direction) }
	}
	key := fmt.Sprint(base.name, sh, direction)
	if known, found := s.baselines[key]; found {
		return known, nil
	}
	base.micros, err = measure()
	s.baselines[key] = base
	return base, err
}

// repeat returns the microseconds that step takes.
func (s *suite) repeat(step func() error) (float64, error) {
	return s.pace(func(_ bool, until time.Time) (count int, err error) {
		// The clock is read ever less often, since it costs more than a small copy.
		for err == nil && (count == 0 || time.Now().Before(until)) {
			for steps := 1 + count/16; steps > 0 && err == nil; steps-- {
				count, err = count+1, step()
			}
		}
		return count, err
	})
}

// memcpy copies on one core, through as much memory as the requests in flight do.
func (s *suite) memcpy(sh shape) (float64, error) {
	from, to := freshBytes(sh.bytes()*int64(sh.inFlight)), make([]byte, sh.bytes()*int64(sh.inFlight))
	var at int64
	return s.repeat(func() error {
		copy(to[at:], from[at:][:sh.bytes()])
		if at += sh.bytes(); at == int64(len(to)) {
			at = 0
		}
		return nil
	})
}

// deviceCopy times, by the GPU's own clock, copies that are queued back to back.
func (r *rig) deviceCopy(sh shape) (float64, error) {
	const copies = 20
	both, err := r.Device.Alloc(device.Local, 2*sh.bytes())
	if err != nil {
		return 0, err
	}
	defer both.Free() //nolint:errcheck // The figure stands.
	from, _ := both.Slice(0, sh.bytes())
	to, _ := both.Slice(sh.bytes(), sh.bytes())
	var marks [2]*device.Event
	for i := range marks {
		for range copies {
			err = cmp.Or(err, r.queue.Copy(to, from))
		}
		if err == nil {
			marks[i], err = r.queue.RecordTimed()
		}
		if err != nil {
			return 0, err
		}
		defer marks[i].Close()
	}
	if err := marks[1].Wait(r.ctx); err != nil {
		return 0, err
	}
	elapsed, err := marks[1].Since(marks[0])
	return float64(elapsed) / float64(time.Microsecond) / copies, err
}
