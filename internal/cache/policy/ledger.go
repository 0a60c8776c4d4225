package policy

import "math"

const (
	// evenDoubt is the standard errors of evidence it takes to overrule LRU while the two are level.
	evenDoubt = 1.5
	// doubtStep is the share of LRU's hits that, when lost, doubles the doubt, and when won halves it.
	doubtStep = 0.02
	// maxLead keeps an old lead from paying for a long loss once the workload has changed.
	maxLead = 4 * doubtStep
	// The doubt stays between these. The most leaves no choice but LRU's.
	minDoubt, maxDoubt = evenDoubt / 4, 1e5
)

// A ledger keeps the recent score against an LRU cache of the same size. That cache
// is not run: it would hold the youngest chunks of the census, up to a horizon.
type ledger struct {
	horizon int     // the age at which LRU's cache ends
	room    float64 // how many chunks of that age it holds
	lruHits float64
	lead    float64 // our hits, less LRU's
}

// record scores the reuse of chunks of one age, which we held or did not.
func (l *ledger) record(age int, chunks float64, held bool) {
	var ours, theirs float64
	if held {
		ours = chunks
	}
	switch {
	case age < l.horizon:
		theirs = chunks
	case age > l.horizon:
	case age < ringLen: // one request, of which LRU keeps the head
		theirs = min(chunks, l.room)
		l.room -= theirs
	default: // too close to call
		theirs = ours
	}
	l.lruHits += theirs
	l.lead += ours - theirs
}

// doubt lets the score fade by some ticks, and says how much evidence it now takes to overrule LRU.
func (l *ledger) doubt(ticks float64) float64 {
	keep := fade(bandOf(l.horizon), ticks)
	l.lruHits = max(l.lruHits*keep, 1)
	l.lead = min(l.lead*keep, maxLead*l.lruHits)
	return min(max(evenDoubt*math.Exp2(-l.lead/l.lruHits/doubtStep), minDoubt), maxDoubt)
}
