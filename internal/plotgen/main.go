// Plotgen draws docs/performance.svg from the benchmarks' reports in docs/benchmarks.
// Run it with go generate ./internal/plotgen.
package main

//go:generate go run .

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"html/template"
	"io/fs"
	"log"
	"os"
	"slices"
	"strings"

	"github.com/telpher-io/telpher/bench"
)

const (
	reportsPath = "../../docs/benchmarks"
	plotPath    = "../../docs/performance.svg"

	// A bar has mostPixelsPerGBs, unless the longest would then leave its column.
	mostPixelsPerGBs, barPixels             = 3.0, 170.0
	labelPixels, columnPixels               = 200, 220
	marginPixels, titlePixels, seriesPixels = 41, 40, 44
)

var workloads = []string{"8b-tp1", "70b-tp8", "cross-layer"}

// optionalWorkload gets a column once a report has it.
const optionalWorkload = "vllm"

// A series is one figure of the rows whose names fit a format, given the direction and the workload.
type series struct {
	rows          string
	figure        func(bench.Row) float64
	Label, Colour string
}

// isOptional says that the series is left out of a report without it, as one of --data random is.
func (s series) isOptional() bool { return strings.HasSuffix(s.rows, "KV-like") }

func value(row bench.Row) float64    { return row.Value }
func baseline(row bench.Row) float64 { return row.Baseline }

const ours, oursOnKV, rival, limit = "#1f5fbf", "#0f8a5f", "#c2570c", "#6b7280"

// A panel has one report, so that its bars are of one run.
var panels = []struct {
	title, report string
	series        []series
}{
	{"To and from RAM", "offload.json", []series{
		{"arena %s %s, KV-like", value, "Telpher, KV-like data", oursOnKV},
		{"arena %s %s", value, "Telpher", ours},
		{"arena %s %s, beside batch copy", baseline, "vLLM's method", rival},
		{"arena %s %s", baseline, "limit: one DMA", limit},
	}},
	{"Through files", "offload.json", []series{
		{"files %s %s, KV-like", value, "Telpher, KV-like data", oursOnKV},
		{"files %s %s", value, "Telpher, with checksums", ours},
		{"files %s %s", baseline, "limit: plain I/O", limit},
	}},
	{"Files, beside llm-d", "llm-d.json", []series{
		{"files %s %s, KV-like", value, "Telpher, KV-like data", oursOnKV},
		{"files %s %s", value, "Telpher, with checksums", ours},
		{"files %s %s", baseline, "llm-d, without", rival},
	}},
}

//go:embed plot.svg.tmpl
var layout string

var plot = template.Must(template.New("plot").Funcs(template.FuncMap{
	"times": func(a, b int) int { return a * b },
	"width": func(rate, scale float64) string { return fmt.Sprintf("%.1f", rate*scale) },
}).Parse(layout))

type rates struct{ Store, Load float64 }

type bars struct {
	series
	Workloads []rates
}

type panel struct {
	Title  string
	Top    int
	Series []bars
}

func (s series) rate(report bench.Report, direction, workload string) (float64, error) {
	name := fmt.Sprintf(s.rows, direction, workload)
	i := slices.IndexFunc(report.Rows, func(row bench.Row) bool { return row.Name == name && row.Unit == "GB/s" })
	if i < 0 {
		return 0, fmt.Errorf("no row %q in GB/s", name)
	}
	return s.figure(report.Rows[i]), nil
}

func readBars(reports fs.FS, name string, all []series) (drawn []bars, err error) {
	text, err := fs.ReadFile(reports, name)
	if err != nil {
		return nil, err
	}
	var report bench.Report
	if err := json.Unmarshal(text, &report); err != nil {
		return nil, err
	}
	for _, s := range all {
		b := bars{series: s}
		for _, workload := range append(workloads, optionalWorkload) {
			store, noStore := s.rate(report, "store", workload)
			load, noLoad := s.rate(report, "load", workload)
			if noStore != nil && noLoad != nil && (workload == optionalWorkload || s.isOptional() && b.Workloads == nil) {
				break
			}
			if err := errors.Join(noStore, noLoad); err != nil {
				return nil, err
			}
			b.Workloads = append(b.Workloads, rates{store, load})
		}
		if b.Workloads != nil {
			drawn = append(drawn, b)
		}
	}
	return drawn, nil
}

func draw(reports fs.FS) ([]byte, error) {
	var drawn []panel
	top, columns, scale := 0, 0, mostPixelsPerGBs
	for _, p := range panels {
		all, err := readBars(reports, p.report, p.series)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", p.report, err)
		}
		drawn = append(drawn, panel{p.title, top, all})
		top += titlePixels + len(all)*seriesPixels
		for _, b := range all {
			columns = max(columns, len(b.Workloads))
			for _, r := range b.Workloads {
				scale = min(scale, barPixels/max(r.Store, r.Load))
			}
		}
	}
	width := labelPixels + columns*columnPixels
	var svg bytes.Buffer
	err := plot.Execute(&svg, map[string]any{
		"Workloads": append(workloads, optionalWorkload)[:columns], "Panels": drawn, "Scale": scale,
		"Width": width, "RuleEnd": width - 12, "Height": top + marginPixels, "SeriesPixels": seriesPixels, "ColumnPixels": columnPixels,
	})
	return svg.Bytes(), err
}

func main() {
	svg, err := draw(os.DirFS(reportsPath))
	if err == nil {
		err = os.WriteFile(plotPath, svg, 0o644)
	}
	if err != nil {
		log.Fatal(err)
	}
}
