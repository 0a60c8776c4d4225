package policy

import (
	"cmp"
	"math"
)

// Ages are learned in bands, two to each doubling.
const (
	agesPerBand = ringLen / 4
	bands       = ages/agesPerBand + 4
)

func bandOf(age int) int {
	switch {
	case age < 4:
		return age
	case age < 8:
		return age/2 + 2
	}
	return age/agesPerBand + 4
}

// bandTicks is how long a chunk stays in a band.
func bandTicks(band int) float64 { return float64(int(1) << max(band/2-1, 0)) }

// Evidence fades by half in minHalfLife ticks, or in halfLifeBands times the time it takes to cross its band.
const (
	minHalfLife   = 1024
	halfLifeBands = 32
)

// fade is the weight that evidence about a band has left after some ticks.
func fade(band int, ticks float64) float64 {
	return math.Exp2(-ticks / max(minHalfLife, halfLifeBands*bandTicks(band)))
}

// A tally is what became of the chunks of one class in one band.
type tally struct {
	waited float64 // chunks times ticks
	reuses float64
	// variance is that of reuses. The chunks that one request reuses are one event, not many.
	variance float64
}

// A worth brackets the hits that a chunk earns for each tick that it is kept.
type worth struct{ low, high float32 }

// hazards learns how soon chunks are reused, by class and age. It sees
// remembered chunks as it does resident ones, so its own evictions do not bias it.
type hazards struct {
	seen  [classes][bands]tally
	worth [classes][bands + 1]worth
	// pooled is each band over all classes of a bank: what a class is taken to be until it shows otherwise.
	pooled [classes / bankClasses][bands]struct{ rate, eventSize float64 }
	// classes is how many are in use.
	classes int
	// reach is the number of bands worth appraising: those that chunks have come to, and two more.
	reach int
	// event is the latest tally that this tick added to, and by how much.
	event struct {
		tally  *tally
		chunks float64
	}
}

func (h *hazards) init() {
	h.classes = bankClasses
	for class := range h.worth {
		for band := range bands {
			h.worth[class][band].high = math.MaxFloat32
		}
	}
}

func (h *hazards) waited(age int, c *cohort, ticks float64) {
	band := bandOf(age)
	for class, n := range c.byClass[:h.classes] {
		h.seen[class][band].waited += float64(n) * ticks
	}
}

func (h *hazards) reused(class uint8, age int, chunks float64) {
	if age >= ages {
		return
	}
	if age < ringLen {
		age = max(age-1, 0) // the wait that this ends began a tick ago
	}
	t := &h.seen[class][bandOf(age)]
	if h.event.tally != t {
		h.event.tally, h.event.chunks = t, 0
	}
	t.reuses += chunks
	t.variance += chunks * (2*h.event.chunks + chunks)
	h.event.chunks += chunks
}

// pool sums each band over the classes, and lets the evidence fade by some ticks.
func (h *hazards) pool(ticks float64) {
	reach := 0
	for bank := range h.classes / bankClasses {
		reach = max(reach, h.poolBank(bank, ticks))
	}
	h.reach = cmp.Or(reach, h.reach)
}

func (h *hazards) poolBank(bank int, ticks float64) (reach int) {
	const floor = 1e-30 // keeps what has faded clear of slow subnormal numbers
	rate := 1.0
	for band := range bands {
		keep := fade(band, ticks)
		var all tally
		for class := range bankClasses {
			t := &h.seen[bank*bankClasses+class][band]
			all = tally{all.waited + t.waited, all.reuses + t.reuses, all.variance + t.variance}
			*t = tally{t.waited*keep + floor, t.reuses*keep + floor, t.variance*keep + floor}
		}
		if all.waited >= 1 {
			rate = (all.reuses + 0.5) / (all.waited + bandTicks(band))
			reach = min(band+3, bands)
		} else {
			rate /= math.Sqrt2 // an age not yet seen: twice as old is half as likely, as LRU would have it
		}
		h.pooled[bank][band].rate = rate
		h.pooled[bank][band].eventSize = (all.variance + 1) / (all.reuses + 1)
	}
	return reach
}

// appraise works out a class's worth at each age, to within doubt standard errors. The worth
// is the best ratio of expected hits to expected waiting over any time for which a chunk
// might be kept (its Gittins index), so a chunk whose reuse is yet to peak is valued for that.
func (h *hazards) appraise(class int, doubt float64) {
	var hit, wait [bands]float64 // expected of a chunk that enters the band
	pooled := &h.pooled[class/bankClasses]
	for band, t := range h.seen[class][:h.reach] {
		prior := pooled[band] // weighs as much as one event
		rate := (t.reuses + prior.eventSize) / (t.waited + prior.eventSize/prior.rate)
		hit[band] = -math.Expm1(-rate * bandTicks(band))
		wait[band] = hit[band] / rate
	}
	for band := range h.reach {
		size := pooled[band].eventSize
		reuses, variance := size, size*size
		var hits, waits, best, low, high float64
		for later, alive := band, 1.0; later < h.reach && alive > 1e-3; later++ {
			hits += alive * hit[later]
			waits += alive * wait[later]
			alive *= 1 - hit[later]
			reuses += h.seen[class][later].reuses
			variance += h.seen[class][later].variance
			if ratio := hits / waits; ratio > low {
				spread := 1 + doubt*math.Sqrt(variance)/reuses
				low = max(low, ratio/spread)
				if ratio > best {
					best, high = ratio, ratio*spread
				}
			}
		}
		h.worth[class][band] = worth{float32(low), float32(high)}
	}
}
