package policy

import "math"

const (
	// retriesPerEvict is how many refused leaves each eviction asks about again.
	retriesPerEvict = 8
	// patience is how many leaves may refuse before an eviction takes an inner chunk instead.
	patience = 1 << 13
)

// Evict sets a leaf that may not go aside, in the held queue, so that later
// evictions do not have to step over it.
func (a *adaptive) Evict(mayGo func(ref uint32) bool) (uint32, bool) {
	a.retryHeld(retriesPerEvict, mayGo)
	for tries := patience; ; tries *= 2 {
		h := a.leafVictim(tries, mayGo)
		if h == None && a.retryHeld(tries, mayGo) {
			h = a.leafVictim(tries, mayGo)
		}
		if h == None {
			h = a.innerVictim(mayGo)
		}
		if h != None {
			ref := a.nodes.at(h).ref
			a.Remove(h)
			return ref, true
		}
		if a.cheapestLeaf() == None {
			return 0, false
		}
	}
}

// retryHeld asks about up to n held leaves, in turn, and reports whether any has returned to its class.
func (a *adaptive) retryHeld(n int, mayGo func(uint32) bool) (freed bool) {
	held := &a.queues[heldQueue]
	for range min(n, int(held.len)) {
		if a.retryCursor--; a.retryCursor < 0 || a.retryCursor >= held.len {
			a.retryCursor = held.len - 1
		}
		if h := *held.at(a.retryCursor); mayGo(a.nodes.at(h).ref) {
			a.dequeue(h)
			a.enqueue(h)
			freed = true
		}
	}
	return freed
}

func (a *adaptive) leafVictim(tries int, mayGo func(uint32) bool) Handle {
	for range tries {
		h := a.cheapestLeaf()
		if h == None || mayGo(a.nodes.at(h).ref) {
			return h
		}
		a.dequeue(h)
		a.enqueueIn(heldQueue, h)
	}
	return None
}

// innerVictim climbs from the held leaves, the oldest first, to the nearest chunk that may go.
func (a *adaptive) innerVictim(mayGo func(uint32) bool) Handle {
	defer clear(a.climbed)
	held := &a.queues[heldQueue]
	for i := range held.len {
		for h := *held.at(i); h != None; h = a.nodes.at(h).parent {
			n := a.nodes.at(h)
			if n.children > 1 {
				if a.climbed[h] {
					break
				}
				a.climbed[h] = true
			}
			if n.resident && mayGo(n.ref) {
				return h
			}
		}
	}
	return None
}

// cheapestLeaf compares both ends of each class's queue: the young end is the
// cheaper one where reuse comes late, as in a loop larger than the tier.
func (a *adaptive) cheapestLeaf() Handle {
	if orphans := &a.queues[orphanQueue]; orphans.len > 0 {
		return *orphans.at(0)
	}
	type candidate struct {
		handle Handle
		stamp  int64
		worth
	}
	oldest := candidate{stamp: math.MaxInt64}
	cheapest := candidate{worth: worth{high: math.MaxFloat32}}
	for class := range classes {
		if a.queues[class].len == 0 {
			continue
		}
		for _, h := range a.ends(class) {
			stamp := a.nodes.at(h).stamp
			c := candidate{h, stamp, a.hazards.worth[class][bandOf(a.census.age(stamp))]}
			if c.stamp < oldest.stamp {
				oldest = c
			}
			if c.high < cheapest.high {
				cheapest = c
			}
		}
	}
	if cheapest.high < oldest.low {
		return cheapest.handle
	}
	return oldest.handle
}
