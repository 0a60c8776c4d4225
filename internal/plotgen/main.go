// Plotgen draws docs/performance.svg from the tables of docs/reference/performance.md that follow <!-- plot -->.
// Run it with go generate ./internal/plotgen.
package main

//go:generate go run .

import (
	"bytes"
	_ "embed"
	"errors"
	"fmt"
	"html/template"
	"log"
	"os"
	"strconv"
	"strings"
)

const (
	pagePath = "../../docs/reference/performance.md"
	plotPath = "../../docs/performance.svg"

	longestBarPixels, barPixels, gapPixels = 250, 18, 12
	panelPixels, titlePixels, legendPixels = 440, 36, 40
)

// The tables' columns are Telpher, the engine's own offload, and the GPU's cache.
var colours = []string{"#1f5fbf", "#c2570c", "#9ca3af"}

//go:embed plot.svg.tmpl
var layout string

var plot = template.Must(template.New("plot").Parse(layout))

type panel struct {
	Title     string
	Left, Top int
	Bars      []bar
	bottom    int
}

// A bar has a label if it is the middle one of its row.
type bar struct {
	Label, Figure, Colour string
	Top                   int
	Width                 float64
}

func cells(line string) []string {
	return strings.Split(strings.TrimSuffix(strings.TrimPrefix(line, "| "), " |"), " | ")
}

func readPanel(table string) (panel, error) {
	lines := strings.Split(strings.TrimSpace(table), "\n")
	p, longest := panel{Title: cells(lines[0])[0], bottom: titlePixels}, 0.0
	for _, line := range lines[min(2, len(lines)):] {
		row := cells(line)
		if len(row) != 1+len(colours) {
			return p, fmt.Errorf("%q: want a label and %d figures", line, len(colours))
		}
		for column, figure := range row[1:] {
			value, err := strconv.ParseFloat(figure, 64)
			if err != nil {
				return p, fmt.Errorf("%q: %w", line, err)
			}
			p.Bars = append(p.Bars, bar{Figure: figure, Colour: colours[column], Top: p.bottom, Width: value})
			p.bottom, longest = p.bottom+barPixels, max(longest, value)
		}
		p.Bars[len(p.Bars)-2].Label = row[0]
		p.bottom += gapPixels
	}
	for i := range p.Bars {
		p.Bars[i].Width *= longestBarPixels / longest
	}
	return p, nil
}

// draw puts the panels side by side, in pairs.
func draw(page string) ([]byte, error) {
	var panels []panel
	top, bottom := 0, legendPixels
	for i, rest := range strings.Split(page, "<!-- plot -->\n")[1:] {
		table, _, _ := strings.Cut(rest, "\n\n")
		p, err := readPanel(table)
		if err != nil {
			return nil, err
		}
		if i%2 == 0 {
			top = bottom
		}
		p.Left, p.Top, bottom = i%2*panelPixels, top, max(bottom, top+p.bottom)
		panels = append(panels, p)
	}
	if panels == nil {
		return nil, errors.New("no table is marked for the plot")
	}
	var svg bytes.Buffer
	err := plot.Execute(&svg, map[string]any{"Panels": panels, "Colours": colours, "Width": 2 * panelPixels, "Height": bottom})
	return svg.Bytes(), err
}

func run() error {
	page, err := os.ReadFile(pagePath)
	if err != nil {
		return err
	}
	svg, err := draw(string(page))
	if err != nil {
		return err
	}
	return os.WriteFile(plotPath, svg, 0o644)
}

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}
