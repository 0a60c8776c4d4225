// Package bench holds what the benchmarks of `telpher bench` share: their rows, and how those are printed.
//
// It and the packages under it are not API: any release may change or remove what they export.
package bench

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/sys/hostmem"
)

// A Row is one figure, beside a baseline in the same unit from the same run.
type Row struct {
	Name         string  `json:"name"`
	Value        float64 `json:"value"`
	Unit         string  `json:"unit"`
	BaselineName string  `json:"baseline_name"`
	Baseline     float64 `json:"baseline"`
	// Range and BaselineRange are those of the samples, in the rows that report them.
	Range         *Range `json:"range,omitempty"`
	BaselineRange *Range `json:"baseline_range,omitempty"`
	// P50 and P99 are the microseconds that one request takes, in the rows that time requests.
	P50 float64 `json:"p50_us,omitempty"`
	P99 float64 `json:"p99_us,omitempty"`
}

// NewRow returns a row with the ranges of its figures.
func NewRow(name string, value Figure, unit, baselineName string, baseline Figure) Row {
	return Row{
		Name: name, Value: value.Value, Unit: unit, BaselineName: baselineName, Baseline: baseline.Value,
		Range: &value.Range, BaselineRange: &baseline.Range,
	}
}

// A Range is the least and the most of a number of samples.
type Range struct {
	Min     float64 `json:"min"`
	Max     float64 `json:"max"`
	Samples int     `json:"samples"`
}

// A Figure is a value, with the range of the samples that it comes from.
type Figure struct {
	Value float64
	Range
}

// Once returns the figure of a single sample.
func Once(value float64) Figure { return Figure{value, Range{value, value, 1}} }

func (f Figure) String() string {
	if f.Samples == 1 {
		return rounded(f.Value)
	}
	return fmt.Sprintf("%s (%s to %s)", rounded(f.Value), rounded(f.Min), rounded(f.Max))
}

// A Report is the result of one benchmark command.
type Report struct {
	Device string `json:"device"`
	Rows   []Row  `json:"rows"`
}

// Print writes the report as columns that end in tabs.
func (r Report) Print(w io.Writer) {
	timed := slices.ContainsFunc(r.Rows, func(row Row) bool { return row.P50 > 0 })
	percentiles := func(p50, p99 string) string {
		if !timed {
			return ""
		}
		return p50 + "\t" + p99 + "\t"
	}
	fmt.Fprintf(w, "%s\tvalue\t%sbaseline\tratio\tbaseline is\n", r.Device, percentiles("p50 µs", "p99 µs"))
	for _, row := range r.Rows {
		fmt.Fprintf(w, "%s\t%s %s\t%s%s\t%s\t%s\n", row.Name, rounded(row.Value), row.Unit,
			percentiles(rounded(row.P50), rounded(row.P99)), rounded(row.Baseline), rounded(row.Value/row.Baseline), row.BaselineName)
	}
}

// rounded keeps three significant digits, and never uses an exponent.
func rounded(x float64) string {
	if x == 0 || math.IsInf(x, 0) || math.IsNaN(x) {
		return fmt.Sprint(x)
	}
	return strconv.FormatFloat(x, 'f', max(0, 2-int(math.Floor(math.Log10(math.Abs(x))))), 64)
}

// NeedMemory refuses, before the system would kill it, a run that takes about this much host memory in all its processes.
func NeedMemory(bytes int64, quick bool) error {
	err := hostmem.Check(bytes)
	switch {
	case err == nil:
		return nil
	case quick:
		return fmt.Errorf("this benchmark needs more memory: %w", err)
	}
	return fmt.Errorf("this benchmark needs more memory, or --quick: %w", err)
}

// OnHost returns bytes if dev's memory is the host's, and otherwise 0.
func OnHost(dev *device.Device, bytes int64) int64 {
	if (*gpu.Device)(dev).Can().HostMemory {
		return bytes
	}
	return 0
}

// Samples are the times of repeated runs.
type Samples []time.Duration

// Time adds the time that run takes, unless it fails.
func (s *Samples) Time(run func() error) error {
	began := time.Now()
	err := run()
	if err == nil {
		*s = append(*s, time.Since(began))
	}
	return err
}

// Median returns the middle sample, or the slower of the middle two.
func (s Samples) Median() time.Duration { return s.Percentile(50) }

// Percentile returns the sample that percent of them, from 0 to 99, are faster than.
func (s Samples) Percentile(percent int) time.Duration {
	return slices.Sorted(slices.Values(s))[len(s)*percent/100]
}

// Rate returns the median rate in GB/s, if each run moved this many bytes.
func (s Samples) Rate(bytes int64) float64 { return float64(bytes) / 1e9 / s.Median().Seconds() }

// In returns the median as a number of units.
func (s Samples) In(unit time.Duration) float64 { return float64(s.Median()) / float64(unit) }

// Rates is Rate with its range.
func (s Samples) Rates(bytes int64) Figure {
	slowest, fastest := Samples{slices.Max(s)}, Samples{slices.Min(s)}
	return Figure{s.Rate(bytes), Range{slowest.Rate(bytes), fastest.Rate(bytes), len(s)}}
}

// Times is In with its range.
func (s Samples) Times(unit time.Duration) Figure {
	slowest, fastest := Samples{slices.Max(s)}, Samples{slices.Min(s)}
	return Figure{s.In(unit), Range{fastest.In(unit), slowest.In(unit), len(s)}}
}
