// Plotgen draws docs/performance.svg from the tables of docs/performance.md, so that each figure is written once.
// Run it with go generate ./internal/plotgen.
package main

//go:generate go run .

import (
	"bytes"
	_ "embed"
	"fmt"
	"html/template"
	"log"
	"os"
	"regexp"
	"strconv"
)

const (
	pagePath = "../../docs/performance.md"
	plotPath = "../../docs/performance.svg"

	pixelsPerGBs = 3.0
)

var workloads = []string{"8b-tp1", "70b-tp8", "cross-layer"}

// A series is one row of a table, which is found by its first cell.
type series struct{ row, Label, Colour string }

const ours, rival, limit = "#1f5fbf", "#c2570c", "#6b7280"

var panels = []struct {
	title  string
	series []series
}{
	{"To and from RAM", []series{
		{"Telpher", "Telpher", ours},
		{"`cuMemcpyBatchAsync`, which is vLLM's method", "vLLM's method", rival},
		{"one contiguous DMA on the same arena", "limit: one DMA", limit},
	}},
	{"Through files", []series{
		{"Telpher, with checksums", "Telpher, with checksums", ours},
		{"llm-d's engine, without", "llm-d, without", rival},
		{"plain writes and reads, 16 threads", "limit: plain I/O", limit},
	}},
}

//go:embed plot.svg.tmpl
var layout string

var plot = template.Must(template.New("plot").Funcs(template.FuncMap{
	"times": func(a, b int) int { return a * b },
	"width": func(rate float64) string { return fmt.Sprintf("%.1f", rate*pixelsPerGBs) },
}).Parse(layout))

type rates struct{ Store, Load float64 }

type bars struct {
	series
	Workloads []rates
}

type panel struct {
	Title  string
	Series []bars
}

// readRow returns a row's store and load for each workload.
func readRow(page []byte, name string) ([]rates, error) {
	pattern := `(?m)^\| ` + regexp.QuoteMeta(name) + ` \|`
	for range workloads {
		pattern += ` ([\d.]+) / ([\d.]+) \|`
	}
	rows := regexp.MustCompile(pattern).FindAllSubmatch(page, -1)
	if len(rows) != 1 {
		return nil, fmt.Errorf("%d rows named %q have a store and a load for each workload, where one is wanted", len(rows), name)
	}
	row := make([]rates, len(workloads))
	for i := range row {
		var err error
		if row[i].Store, err = strconv.ParseFloat(string(rows[0][1+2*i]), 64); err != nil {
			return nil, err
		}
		if row[i].Load, err = strconv.ParseFloat(string(rows[0][2+2*i]), 64); err != nil {
			return nil, err
		}
	}
	return row, nil
}

func draw() ([]byte, error) {
	page, err := os.ReadFile(pagePath)
	if err != nil {
		return nil, err
	}
	drawn := make([]panel, len(panels))
	for i, p := range panels {
		drawn[i].Title = p.title
		for _, s := range p.series {
			row, err := readRow(page, s.row)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", pagePath, err)
			}
			drawn[i].Series = append(drawn[i].Series, bars{s, row})
		}
	}
	var svg bytes.Buffer
	err = plot.Execute(&svg, map[string]any{"Workloads": workloads, "Panels": drawn})
	return svg.Bytes(), err
}

func main() {
	svg, err := draw()
	if err == nil {
		err = os.WriteFile(plotPath, svg, 0o644)
	}
	if err != nil {
		log.Fatal(err)
	}
}
