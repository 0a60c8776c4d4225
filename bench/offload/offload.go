// Package offload measures kvcache: its tiers, its cost to a running model, and the server.
package offload

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
)

// MaxRounds is the limit of Options.Rounds.
const MaxRounds = 1000

// Options configure a run.
type Options struct {
	Device *device.Device
	// Dir is where files go, in a folder that is removed afterwards. The default is the temporary directory.
	Dir   string
	Quick bool
	// Sections, Workloads and Data pick among their kind by name. The default is all.
	Sections, Workloads, Data []string
	// Rounds is how often a workload is measured. The default depends on the section.
	Rounds int
	// Command is this program, to be run as a server and as clients.
	Command  string
	Progress io.Writer
}

type section struct {
	name string
	run  func(*suite) error
	// The most that it has at once in arenas and in device memory, as multiples of a prompt.
	arenas, tensors int64
	// sharesRig says that it uses the suite's rig. Those that need the same cache are neighbours.
	sharesRig bool
}

var sections = []section{
	{"arena", inRAM(2, (*suite).arena), 3, 2, true},
	{"overlap", inRAM(2, (*suite).overlap), 3, 2, true},
	{"waits", inRAM(2, (*suite).waits), 3, 2, true},
	// A load by layer takes a quarter of the arena at most.
	{"layers", inRAM(4, (*suite).layers), 5, 2, true},
	{"recut", inRAM(4, (*suite).recut), 5, 2, true},
	{"files", (*suite).bufferedFiles, 3, 2, true},
	{"encrypted", (*suite).encryptedFiles, 3, 2, true},
	{"direct", (*suite).directFiles, 1, 1, true},
	{"start", (*suite).start, 0, 0, false},
	{"memory", (*suite).memory, 1, 0, false},
	{"server", (*suite).server, 4, 6, false},
	{"peers", (*suite).peers, 4, 2, false},
	{"lookup", (*suite).lookup, 2, 0, false},
	{"reopen", (*suite).reopen, 1, 0, false},
}

// SectionNames lists the sections, separated by commas.
func SectionNames() string { return names(sections, func(s section) string { return s.name }) }

// A suite is one run.
type suite struct {
	Options
	ctx       context.Context
	began     time.Time
	workloads []workload
	data      []data
	// rig outlives a workload and a section, because an arena takes longer to make than to measure.
	rig  *rig
	rows []bench.Row
}

// Run measures the sections in turn.
func Run(ctx context.Context, opts Options) ([]bench.Row, error) {
	if can := (*gpu.Device)(opts.Device).Can(); !can.PTXKernels && !can.GoKernels {
		return nil, fmt.Errorf("this benchmark has kernels for cuda and host only: measure %s with telpher replay --device %[1]s", opts.Device.Info().Name)
	}
	s := &suite{Options: opts, ctx: ctx, began: time.Now(), data: named(allData, opts.Data, func(d data) string { return d.name })}
	for _, w := range named(workloads, opts.Workloads, func(w workload) string { return w.name }) {
		s.workloads = append(s.workloads, w.share(s.pick(1, 64)))
	}
	chosen := named(sections, opts.Sections, func(c section) string { return c.name })
	err := s.checkMemory(chosen)
	if err != nil {
		return nil, err
	}
	if s.Dir, err = os.MkdirTemp(opts.Dir, "telpher-bench"); err != nil {
		return nil, err
	}
	defer os.RemoveAll(s.Dir)
	defer s.closeRig()
	for _, section := range chosen {
		if !section.sharesRig {
			s.closeRig()
		}
		if err := section.run(s); err != nil {
			return nil, fmt.Errorf("%s: %w", section.name, err)
		}
	}
	return s.rows, nil
}

// named returns the items that have one of the names, or all if there are none.
func named[T any](all []T, names []string, name func(T) string) []T {
	return slices.DeleteFunc(slices.Clone(all), func(item T) bool { return len(names) > 0 && !slices.Contains(names, name(item)) })
}

func (s *suite) checkMemory(chosen []section) error {
	const baseBytes = 64 << 20 // the processes themselves, and their buffers
	size := largest(s.workloads).bytes()
	for _, section := range chosen {
		if err := bench.NeedMemory(baseBytes+section.arenas*size+bench.OnHost(s.Device, section.tensors*size), s.Quick); err != nil {
			return fmt.Errorf("%s, which --only can leave out: %w", section.name, err)
		}
	}
	return nil
}

// pick returns the figure for a full run or for a quick one.
func (s *suite) pick(full, quick int) int {
	if s.Quick {
		return quick
	}
	return full
}

// rounds is pick, unless the user has said how many.
func (s *suite) rounds(full, quick int) int { return cmp.Or(s.Rounds, s.pick(full, quick)) }

// report writes a line of progress, with the seconds since the start.
func (s *suite) report(format string, args ...any) {
	fmt.Fprintf(s.Progress, "%5.1f s  %s\n", time.Since(s.began).Seconds(), fmt.Sprintf(format, args...))
}

// add adds a row that was measured once.
func (s *suite) add(name string, value float64, unit, baselineName string, baseline float64) {
	s.compare(name, bench.Once(value), unit, baselineName, bench.Once(baseline))
}

func (s *suite) compare(name string, value bench.Figure, unit, baselineName string, baseline bench.Figure) {
	s.rows = append(s.rows, bench.NewRow(name, value, unit, baselineName, baseline))
	s.report("%s: %v %s beside %v", name, value, unit, baseline)
}

// steps runs each step in turn, until one fails.
func steps(list ...func() error) error {
	for _, step := range list {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// timed is a step that adds the time of run to samples.
func timed(samples *bench.Samples, run func() error) func() error {
	return func() error { return samples.Time(run) }
}
