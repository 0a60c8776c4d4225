package policy

import "math"

func (a *adaptive) Evict(mayGo func(ref uint32) bool) (uint32, bool) {
	for h := a.cheapest(); h != None; h = a.cheapest() {
		if ref := a.nodes.at(h).ref; mayGo(ref) {
			a.Remove(h)
			return ref, true
		}
		a.setAside(h)
	}
	return 0, false
}

func (a *adaptive) Drain(yield func(ref uint32) bool) {
	for h := a.cheapest(); h != None; h = a.cheapest() {
		ref := a.nodes.at(h).ref
		if a.Forget(h); !yield(ref) {
			return
		}
	}
}

// cheapest returns an inner chunk only when every leaf has been set aside, and then the nearest to one of them.
func (a *adaptive) cheapest() Handle {
	h := a.cheapestLeaf()
	if exposed := &a.queues[exposedQueue]; h == None && exposed.len > 0 {
		return *exposed.at(0)
	}
	return h
}

func (a *adaptive) Restore(h Handle) {
	if !a.holds(h) || a.nodes.at(h).queue != aside {
		return
	}
	if n := a.nodes.at(h); n.children == 0 {
		a.enqueue(h)
	} else {
		a.enqueueIn(exposedQueue, h)
	}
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
	for class := range a.hazards.classes {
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
