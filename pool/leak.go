package pool

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"
)

// ErrLeak is how Close reports blocks that were never freed.
var ErrLeak = errors.New("blocks were never freed")

const maxReportedSites = 10

// A site is the innermost callers of Alloc.
type site [8]uintptr

func callSite() *site {
	var s site
	runtime.Callers(3, s[:]) // past Callers, callSite and Alloc
	return &s
}

// A leak is the live blocks of one site.
type leak struct {
	from          site
	blocks, bytes int64
}

func (l leak) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "\n%d with %s, allocated by", l.blocks, bytesText(l.bytes))
	frames := runtime.CallersFrames(l.from[:])
	for frame, _ := frames.Next(); frame.PC != 0; frame, _ = frames.Next() {
		fmt.Fprintf(&text, "\n\t%s (%s:%d)", frame.Function, frame.File, frame.Line)
	}
	return text.String()
}

func (p *Pool) leaks() error {
	if p.stats.Blocks == 0 {
		return nil
	}
	where := "; Options.TraceLeaks shows who allocated them"
	if p.opts.TraceLeaks {
		where = p.leakSites()
	}
	return fmt.Errorf("pool: %w: %d, with %s%s", ErrLeak, p.stats.Blocks, bytesText(p.stats.UsedBytes), where)
}

// leakSites lists the sites that hold most.
func (p *Pool) leakSites() string {
	bySite := map[site]leak{}
	for s := range p.segments {
		for n := s.first; n != nil; n = n.after {
			if from := p.sites[n.id]; p.nodes.serials[n.id] != 0 {
				bySite[from] = leak{from, bySite[from].blocks + 1, bySite[from].bytes + n.size}
			}
		}
	}
	var text strings.Builder
	for i, l := range slices.SortedFunc(maps.Values(bySite), func(a, b leak) int { return cmp.Compare(b.bytes, a.bytes) }) {
		if i == maxReportedSites {
			fmt.Fprintf(&text, "\nand more from %d other places", len(bySite)-i)
			break
		}
		text.WriteString(l.String())
	}
	return text.String()
}
