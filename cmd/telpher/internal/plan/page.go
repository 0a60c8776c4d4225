package plan

import (
	"cmp"
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
)

//go:embed page.html
var pageSource string

var pageTemplate = template.Must(template.New("page").Parse(pageSource))

// The plot's area, in the units of page.html's drawing.
const (
	plotWidth  = 720
	plotHeight = 360
	maxXTicks  = 10
)

type page struct {
	Name, Summary  string
	Table          [][]string
	Lines          []line
	XTicks, YTicks []tick
}

type line struct {
	Policy string
	Points []point
}

type point struct {
	X, Y  float64
	Label string
}

type tick struct {
	At            float64
	Label, Detail string
}

// WriteHTML writes one self-contained page that plots hit rate against capacity. name is the trace's.
func (r *Report) WriteHTML(w io.Writer, name string) error {
	p := page{Name: strings.ToValidUTF8(name, "\uFFFD"), Summary: r.summary(), Table: r.table()}
	x := r.xAxis(&p)
	y := r.yAxis(&p)
	for i, policy := range r.policies {
		l := line{Policy: policy}
		for _, result := range r.series(i) {
			label := fmt.Sprintf("%s, %s chunks: %.1f%%", policy, humanize.Comma(result.Chunks), 100*result.HitRate)
			l.Points = append(l.Points, point{x(result.Chunks), y(result.HitRate), label})
		}
		slices.SortFunc(l.Points, func(a, b point) int { return cmp.Compare(a.X, b.X) })
		p.Lines = append(p.Lines, l)
	}
	return pageTemplate.Execute(w, p)
}

// xAxis is logarithmic. It labels the sizes themselves, as many as there is room for.
func (r *Report) xAxis(p *page) (place func(chunks int64) float64) {
	sizes := slices.Sorted(slices.Values(r.sizes))
	low, high := math.Log(float64(sizes[0])), math.Log(float64(sizes[len(sizes)-1]))
	place = func(chunks int64) float64 {
		if low == high {
			return plotWidth / 2
		}
		return math.Round(plotWidth * (math.Log(float64(chunks)) - low) / (high - low))
	}
	for _, size := range sizes {
		t := tick{At: place(size), Label: humanize.Comma(size)}
		if r.ChunkBytes > 0 {
			t.Detail = r.diskSpace(size)
		}
		if n := len(p.XTicks); n == 0 || t.At-p.XTicks[n-1].At >= plotWidth/maxXTicks {
			p.XTicks = append(p.XTicks, t)
		}
	}
	return place
}

// yAxis runs from nothing to a round percentage above the best rate.
func (r *Report) yAxis(p *page) (place func(rate float64) float64) {
	best := 100 * slices.MaxFunc(r.Results, func(a, b Result) int { return cmp.Compare(a.Hits, b.Hits) }).HitRate
	step := roundSizes(1, int64(math.Ceil(best/6)))
	percent := float64(step[len(step)-1])
	top := max(math.Ceil(best/percent), 1) * percent
	place = func(rate float64) float64 { return math.Round(10*plotHeight*(1-100*rate/top)) / 10 }
	for at := 0.0; at <= top; at += percent {
		p.YTicks = append(p.YTicks, tick{At: place(at / 100), Label: fmt.Sprintf("%.0f%%", at)})
	}
	return place
}
