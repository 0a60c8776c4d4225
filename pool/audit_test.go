package pool

import (
	"errors"
	"fmt"
)

// Stashes counts the queues that the pool remembers.
func (p *Pool) Stashes() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.stashes)
}

// Audit recounts the pool from its nodes. It is safe while the pool is in use.
func (p *Pool) Audit() (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	want := func(holds bool, what string) {
		if !holds {
			err = errors.Join(err, fmt.Errorf("it is not so that %s: %+v", what, p.stats))
		}
	}
	filed := p.filed()
	var kept, used, blocks int64
	for s := range p.segments {
		var end int64
		for n := s.first; n != nil; n = n.after {
			want(n.offset == end && n.size > 0 && n.segment == s && (n.after == nil || n.after.before == n), "nodes tile their segment")
			want(filed[n] == (n.home != nil), "bins hold just the free nodes")
			want(n.home == nil || n.parked() || !n.after.freeIn(n.home), "neighbours of one stash are merged")
			if end += n.size; p.nodes.serials[n.id] != 0 {
				want(n.home == nil && s.live > 0, "a live block is not free")
				used, blocks = used+n.size, blocks+1
			}
		}
		want(end == s.size, "nodes cover their segment")
		want(s.live > 0 || p.empty[s.emptyAt] == s, "empty segments are listed")
		kept += s.size
	}
	want(kept == p.keptBytes() && used == p.stats.UsedBytes && blocks == p.stats.Blocks, "the counters are exact")
	want(p.stats.ReservedBytes+p.growingBytes <= p.opts.LimitBytes, "the limit holds")
	return err
}

func (p *Pool) filed() map[*node]bool {
	filed := map[*node]bool{}
	for _, st := range p.allStashes() {
		for _, b := range st.allBins() {
			for n := range b.largestFirst() {
				filed[n] = n.home == st && n.bins == b
			}
		}
	}
	return filed
}
