package plan

import (
	"fmt"
	"io"
	"math/big"
	"strings"

	"github.com/dustin/go-humanize"
)

// series is one policy's results, by size.
func (r *Report) series(policy int) []Result { return r.Results[policy*len(r.sizes):][:len(r.sizes)] }

func (r *Report) summary() string {
	s := fmt.Sprintf("%s requests make %s references to %s chunks.", comma(r.Requests), comma(r.References), comma(r.Distinct))
	if r.Ratio > 1 {
		s += fmt.Sprintf(" A chunk takes %s of disk, compressed by %v.", r.diskSpace(1), r.Ratio)
	} else if r.ChunkBytes > 0 {
		s += fmt.Sprintf(" A chunk takes %s of disk.", r.diskSpace(1))
	}
	return s
}

// table is a row of headings, then a row for each size.
func (r *Report) table() [][]string {
	rows := [][]string{{"chunks"}}
	for _, size := range r.sizes {
		rows = append(rows, []string{humanize.Comma(size)})
	}
	column := func(heading string, cell func(size int) string) {
		rows[0] = append(rows[0], heading)
		for size := range r.sizes {
			rows[size+1] = append(rows[size+1], cell(size))
		}
	}
	if r.ChunkBytes > 0 {
		column("capacity", func(size int) string { return r.diskSpace(r.sizes[size]) })
	}
	for p, name := range r.policies {
		column(name+" hits", func(size int) string {
			result := r.series(p)[size]
			return fmt.Sprintf("%s (%.1f%%)", comma(result.Hits), 100*result.HitRate)
		})
	}
	if r.policies[0] != baseline {
		column("against "+baseline, func(size int) string {
			if theirs := r.series(1)[size].Hits; theirs > 0 {
				return fmt.Sprintf("%.2fx", float64(r.series(0)[size].Hits)/float64(theirs))
			}
			return "-"
		})
	}
	return rows
}

// WriteText describes the report in a table whose cells are separated by tabs.
func (r *Report) WriteText(w io.Writer) {
	fmt.Fprintf(w, "%s\n\n", r.summary())
	for _, row := range r.table() {
		fmt.Fprintln(w, strings.Join(row, "\t"))
	}
}

func (r *Report) diskSpace(chunks int64) string {
	return humanize.BigIBytes(new(big.Int).Mul(big.NewInt(chunks), big.NewInt(r.ChunkBytes)))
}

func comma(n int) string { return humanize.Comma(int64(n)) }
