package pool

import "math"

// longestRun looks around the largest nodes of each of the stashes' bins for a
// run of usable nodes, and stops at one that has enough bytes.
func longestRun(stashes []*stash, usable func(*node) bool, enough int64, tries int) (first *node, length int64) {
	seen := map[*node]bool{} // of runs of several nodes
	for _, st := range stashes {
		for _, b := range st.allBins() {
			left := tries
			for n := range b.largestFirst() {
				if usable(n) && !seen[n] {
					if start, bytes := runAround(n, usable, enough, seen); bytes > length {
						first, length = start, bytes
					}
				}
				if left--; left == 0 || length >= enough {
					break
				}
			}
			if length >= enough {
				return first, length
			}
		}
	}
	return first, length
}

// runAround widens a run from n no further than it must, since each node may
// bring another queue to wait for.
func runAround(n *node, usable func(*node) bool, enough int64, seen map[*node]bool) (first *node, length int64) {
	first, length = n, n.size
	for next := n.after; length < enough && usable(next); next = next.after {
		length, seen[next] = length+next.size, true
	}
	for length < enough && usable(first.before) {
		first = first.before
		length, seen[first] = length+first.size, true
	}
	return first, length
}

// longestFreeRun searches all free memory, whoever may still be using it.
func (p *Pool) longestFreeRun(enough int64) (first *node, length int64) {
	p.flushAll()
	stashes := p.allStashes()
	free := func(n *node) bool { return n != nil && n.home != nil && !n.segment.leaving }
	if first, length = longestRun(stashes, free, enough, 1); length >= enough {
		return first, length
	}
	return longestRun(stashes, free, enough, math.MaxInt)
}
