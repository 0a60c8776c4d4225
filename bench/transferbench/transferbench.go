// Package transferbench measures one-sided transfers between two processes.
package transferbench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/units"
	"github.com/telpher-io/telpher/transfer"
)

// cleartext is the name of TCP without TLS.
const cleartext = "tcp-cleartext"

var paths = []string{string(transfer.SharedMemory), string(transfer.CUDAIPC), cleartext, string(transfer.TCP), string(transfer.UCX)}

// PathNames is a comma list of what Options.Paths takes.
func PathNames() string { return strings.Join(paths, ",") }

// Options say what to measure. Empty lists take defaults.
type Options struct {
	Device *device.Device
	Quick  bool
	// Paths and Memories that are named have to work. Of the defaults, those that do not are left out.
	Paths, Memories []string
	// Each size is tried at each batch, which is the descriptors of one request, and with each number in flight.
	Sizes             []int64
	Batches, InFlight []int
	Streams           int
	// Target is the other process. Without one, Command is started as that.
	Target  *Card
	Command string
	// Listen is where this side listens while it uses UCX.
	Listen string
	// Perftest is the path of ucx_perftest, which then is the baseline of TCP and UCX.
	Perftest string
	Progress io.Writer
}

// A shape is one kind of request, and how many of them are kept in flight.
type shape struct {
	size            int64
	batch, inFlight int
	picked          picking
}

// picking says whether a batch is posted as a selection of its list, as a paged cache does, and where the indices are.
type picking string

const (
	whole         picking = ""
	byIndex       picking = " by index"
	byDeviceIndex picking = " by index on the device"
)

func (s shape) bytes() int64 { return s.size * int64(s.batch) }

// latencyBound shapes are reported as a time, and the others as a rate.
func (s shape) latencyBound() bool { return s.bytes() <= 4<<10 && s.inFlight == 1 }

func (s shape) String() string {
	text := units.Size(s.size)
	if s.batch > 1 {
		text = fmt.Sprintf("%d scattered × %s", s.batch, text)
	}
	return fmt.Sprintf("%s%s, %d in flight", text, s.picked, s.inFlight)
}

func (o *Options) shapes() (shapes []shape) {
	switch {
	case o.Sizes != nil || o.Batches != nil || o.InFlight != nil:
	case o.Quick:
		return []shape{{8, 1, 1, whole}, {1 << 20, 1, 4, whole}, {4 << 10, 1000, 1, whole}, {4 << 10, 1000, 1, byIndex}, {4 << 10, 1000, 1, byDeviceIndex}}
	default:
		return []shape{
			{8, 1, 1, whole}, {1 << 20, 1, 1, whole}, {1 << 20, 1, 16, whole}, {64 << 20, 1, 1, whole},
			{4 << 10, 100_000, 1, whole}, {4 << 10, 100_000, 1, byIndex}, {4 << 10, 100_000, 1, byDeviceIndex},
		}
	}
	for _, size := range orDefault(o.Sizes, 1<<20) {
		for _, batch := range orDefault(o.Batches, 1) {
			for _, inFlight := range orDefault(o.InFlight, 1) {
				shapes = append(shapes, shape{size: size, batch: batch, inFlight: inFlight})
			}
		}
	}
	return shapes
}

func orDefault[T any](given []T, defaults ...T) []T {
	if len(given) == 0 {
		return defaults
	}
	return given
}

// memories returns the kinds of memory to try on a path.
func (o *Options) memories(path string) []string {
	switch {
	case len(o.Memories) > 0:
		return o.Memories
	case path == string(transfer.CUDAIPC):
		return []string{deviceMemory}
	case path == cleartext && !(*gpu.Device)(o.Device).Can().HostMemory:
		return []string{hostMemory, deviceMemory}
	}
	return []string{hostMemory}
}

type suite struct {
	Options
	ctx context.Context
	// round is how long one sample of a rate takes.
	round time.Duration
	// baselines has those that several rows share.
	baselines map[string]baseline
	rows      []bench.Row
}

// Run measures, and checks the bytes of every row.
func Run(ctx context.Context, opts Options) (rows []bench.Row, err error) {
	s := &suite{Options: opts, ctx: ctx, round: 100 * time.Millisecond, baselines: map[string]baseline{}}
	if s.Quick {
		s.round = 10 * time.Millisecond
	}
	if s.Target != nil && s.Perftest != "" {
		return nil, fmt.Errorf("%w: ucx_perftest would run on this host alone, and so is no baseline for a peer", transfer.ErrInvalid)
	}
	for _, sh := range s.shapes() {
		if room := regionBytes(s.Quick); sh.size < 1 || sh.batch < 1 || sh.inFlight < 1 || room/sh.size/int64(sh.batch) < int64(sh.inFlight) {
			return nil, fmt.Errorf("%w: %s: each number must be 1 or more, and all of it must fit in %s", transfer.ErrInvalid, sh, units.Size(room))
		}
	}
	// A region on each side, what is sent, and what is read back.
	if err := bench.NeedMemory(4*regionBytes(s.Quick), s.Quick); err != nil {
		return nil, err
	}
	if s.Target == nil {
		var stop func() error
		if s.Target, stop, err = s.startTarget(); err != nil {
			return nil, err
		}
		defer func() { err = errors.Join(err, stop()) }()
	}
	for _, path := range orDefault(s.Paths, paths...) {
		for _, memory := range s.memories(path) {
			err := s.measurePath(path, memory)
			if errors.Is(err, transfer.ErrNoPath) && (len(s.Paths) == 0 || len(s.Memories) > 1) {
				fmt.Fprintf(s.Progress, "Left out: %s with %s memory: %v\n", path, memory, err)
			} else if err != nil {
				return nil, fmt.Errorf("%s with %s memory: %w", path, memory, err)
			}
		}
	}
	return s.rows, nil
}

func (s *suite) measurePath(path, memory string) (err error) {
	remote, found := s.Target.Keys[memory]
	if !found {
		return fmt.Errorf("%w: the target has no %s memory; give both sides the same --memory", transfer.ErrInvalid, memory)
	} else if remote.Size() < regionBytes(s.Quick) {
		return fmt.Errorf("%w: the target was started with --quick, so this side needs it too", transfer.ErrInvalid)
	}
	r, err := s.openRig(path, memory, remote)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.close()) }()
	for _, sh := range s.shapes() {
		if sh.picked == byDeviceIndex && r.path != transfer.CUDAIPC {
			continue
		}
		figures, err := r.measure(sh)
		if err != nil {
			return fmt.Errorf("%s: %w", sh, err)
		}
		for direction, f := range figures {
			base, err := s.baseline(r, sh, direction)
			if err != nil {
				return fmt.Errorf("the baseline of %s: %w", sh, err)
			}
			s.add(fmt.Sprintf("%s %s, %s, %s", path, directions[direction], memory, sh), sh, f, base)
		}
	}
	return nil
}

func (s *suite) add(name string, sh shape, f figure, base baseline) {
	micros := func(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
	row := bench.Row{
		Name: name, Value: float64(sh.bytes()) / 1e3 / f.micros, Unit: "GB/s", BaselineName: base.name, Baseline: float64(sh.bytes()) / 1e3 / base.micros,
		P50: micros(f.latencies.Median()), P99: micros(f.latencies.Percentile(99)),
	}
	if sh.latencyBound() {
		row.Value, row.Unit, row.Baseline = f.micros, "µs", base.micros
	}
	s.rows = append(s.rows, row)
	fmt.Fprintf(s.Progress, "%s: %v %s beside %v\n", name, bench.Once(row.Value), row.Unit, bench.Once(row.Baseline))
}

// pace repeats step for a warm-up and three rounds, and returns the microseconds that a step took in the median round.
// A step returns how many units it finished.
func (s *suite) pace(step func(warm bool, until time.Time) (int, error)) (float64, error) {
	var micros []float64
	for round := range 4 {
		began := time.Now()
		count, err := step(round > 0, began.Add(s.round))
		if err = cmp.Or(err, context.Cause(s.ctx)); err != nil {
			return 0, err
		}
		micros = append(micros, float64(time.Since(began))/float64(time.Microsecond)/float64(count))
	}
	return slices.Sorted(slices.Values(micros[1:]))[1], nil
}
