// Package offload measures kvcache: its tiers, its cost to a running model, and the server.
package offload

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/kvcache"
)

const chunkBlocks = 16

// A workload is the KV cache of one long prompt, in blocks of 16 tokens.
type workload struct {
	name      string
	tensors   int
	pageBytes int64
	blocks    int
}

var workloads = []workload{
	{"8b-tp1", 64, 32 << 10, 1024},
	{"70b-tp8", 160, 4 << 10, 2048},
	{"cross-layer", 1, 2 << 20, 1024},
}

func (w workload) chunks() int       { return w.blocks / chunkBlocks }
func (w workload) chunkBytes() int64 { return int64(w.tensors) * w.pageBytes * chunkBlocks }
func (w workload) bytes() int64      { return w.chunkBytes() * int64(w.chunks()) }

// share returns one nth of the workload's chunks, or one chunk if that is more.
func (w workload) share(n int) workload {
	w.blocks = max(1, w.chunks()/n) * chunkBlocks
	return w
}

func (w workload) identity() kvcache.Identity {
	pages := slices.Repeat([]int64{w.pageBytes}, w.tensors)
	return kvcache.Identity{Model: w.name, Groups: []kvcache.Group{{PageBytes: pages, ChunkBlocks: chunkBlocks}}}
}

// Options configure a run.
type Options struct {
	Device *device.Device
	// Dir is where files go, in a folder that is removed afterwards. The default is the temporary directory.
	Dir   string
	Quick bool
	// Sections and Workloads pick among their kind by name. The default is all.
	Sections, Workloads []string
	// Command is this program, to be run as a server and as clients.
	Command  string
	Progress io.Writer
}

type section struct {
	name string
	run  func(*suite) error
	// The most that it has at once in arenas and in device memory, as multiples of a prompt.
	arenas, tensors int64
}

var sections = []section{
	{"arena", eachWorkload((*suite).arena), 3, 2},
	{"files", eachWorkload((*suite).bufferedFiles), 3, 2},
	{"direct", eachWorkload((*suite).directFiles), 1, 1},
	{"overlap", eachWorkload((*suite).overlap), 3, 2},
	{"start", (*suite).start, 0, 0},
	{"memory", (*suite).memory, 1, 0},
	{"server", (*suite).server, 4, 6},
	{"peers", (*suite).peers, 4, 2},
	{"lookup", (*suite).lookup, 2, 0},
	{"reopen", (*suite).reopen, 1, 0},
}

// SectionNames lists the sections, separated by commas.
func SectionNames() string {
	var names []string
	for _, s := range sections {
		names = append(names, s.name)
	}
	return strings.Join(names, ",")
}

// WorkloadNames lists the workloads, separated by commas.
func WorkloadNames() string {
	var names []string
	for _, w := range workloads {
		names = append(names, w.name)
	}
	return strings.Join(names, ",")
}

// A suite is one run.
type suite struct {
	Options
	ctx       context.Context
	workloads []workload
	// rounds is how many samples a median is taken from.
	rounds int
	rows   []bench.Row
}

// Run measures the sections in turn.
func Run(ctx context.Context, opts Options) ([]bench.Row, error) {
	if can := (*gpu.Device)(opts.Device).Can(); !can.PTXKernels && !can.GoKernels {
		return nil, fmt.Errorf("this benchmark has kernels for cuda and host only: measure %s with telpher replay --device %[1]s", opts.Device.Info().Name)
	}
	s := &suite{Options: opts, ctx: ctx}
	s.rounds = s.pick(7, 2)
	for _, w := range workloads {
		if len(opts.Workloads) == 0 || slices.Contains(opts.Workloads, w.name) {
			s.workloads = append(s.workloads, w.share(s.pick(1, 64)))
		}
	}
	chosen := slices.DeleteFunc(slices.Clone(sections), func(c section) bool {
		return len(opts.Sections) > 0 && !slices.Contains(opts.Sections, c.name)
	})
	err := s.checkMemory(chosen)
	if err != nil {
		return nil, err
	}
	if s.Dir, err = os.MkdirTemp(opts.Dir, "telpher-bench"); err != nil {
		return nil, err
	}
	defer os.RemoveAll(s.Dir)
	for _, section := range chosen {
		if err := section.run(s); err != nil {
			return nil, fmt.Errorf("%s: %w", section.name, err)
		}
	}
	return s.rows, nil
}

func (s *suite) checkMemory(chosen []section) error {
	const baseBytes = 64 << 20 // the processes themselves, and their buffers
	for _, section := range chosen {
		for _, w := range s.workloads {
			need := baseBytes + section.arenas*w.bytes() + bench.OnHost(s.Device, section.tensors*w.bytes())
			if err := bench.NeedMemory(need, s.Quick); err != nil {
				return fmt.Errorf("%s, which --only can leave out: %w", section.name, err)
			}
		}
	}
	return nil
}

func eachWorkload(run func(*suite, workload) error) func(*suite) error {
	return func(s *suite) error {
		for _, w := range s.workloads {
			if err := run(s, w); err != nil {
				return err
			}
		}
		return nil
	}
}

// pick returns the figure for a full run or for a quick one.
func (s *suite) pick(full, quick int) int {
	if s.Quick {
		return quick
	}
	return full
}

func (s *suite) add(name string, value float64, unit, baselineName string, baseline float64) {
	s.rows = append(s.rows, bench.Row{Name: name, Value: value, Unit: unit, BaselineName: baselineName, Baseline: baseline})
	fmt.Fprintf(s.Progress, "%s: %.3g %s beside %.3g\n", name, value, unit, baseline)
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
