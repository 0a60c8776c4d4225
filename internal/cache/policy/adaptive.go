package policy

// appraisalTicks is how often every worth is worked out anew, one class a tick.
const appraisalTicks = 32

// adaptive evicts the leaf that is likely to earn the fewest hits for the time it
// would stay, if the evidence clearly puts it below the oldest leaf, and else the oldest.
// Its clock ticks once a request.
type adaptive struct {
	forest
	history history
	census  census
	hazards hazards
	ledger  ledger
	doubt   float64

	// tip is the last chunk of the current request, or None if it has left.
	tip        Handle
	tipProfile profile
	tipEvicted bool
}

func newAdaptive() *adaptive {
	a := &adaptive{forest: forest{nodes: newSlab[node]()}}
	a.history.buckets.push([ways]ghost{})
	a.hazards.init()
	return a
}

func (a *adaptive) Add(c Chunk) Handle {
	// When a newcomer is turned away, the rest of its request arrives as orphans.
	sameRequest := c.Orphan && a.tipEvicted
	parent, orphan, before := None, c.Orphan, opening
	if a.holds(c.Parent) {
		p := a.nodes.at(c.Parent)
		parent, orphan, before, sameRequest = c.Parent, p.orphan, p.profile, c.Parent == a.tip
	} else if sameRequest {
		before = a.tipProfile
	}
	if !sameRequest && !c.Along {
		a.tick()
	}
	n := node{stamp: a.census.now, tag: max(uint32(c.ID^c.ID>>32), 1), ref: c.Ref, profile: before.child(), orphan: orphan}
	if c.Apart {
		n.profile, a.hazards.classes = n.profile|apart, classes
	}
	if g, ok := a.history.take(n.tag); ok {
		n.profile = g.profile().reused()
		a.countReuse(use{g.stamp(n.stamp), g.profile()}, n.profile, 1, false)
	} else {
		a.census.count(n.profile.class(), 0, 1)
	}
	a.tip, a.tipProfile, a.tipEvicted = a.add(n, parent), n.profile, false
	return a.tip
}

// A use is when a chunk was last used, and its profile since.
type use struct {
	stamp   int64
	profile profile
}

func (a *adaptive) Touch(run []Handle) {
	if len(run) == 0 {
		return
	}
	// A request may be looked up twice in a row, or a chunk at a time. Either is one use.
	repeat := run[len(run)-1] == a.tip
	if a.tip == None || !a.holds(run[0]) || a.nodes.at(run[0]).parent != a.tip {
		a.tick()
	}
	a.nodes.prefetch(run)
	// Neighbours mostly share their past, and are counted together.
	var last use
	var next profile
	var alike int32
	parent := None
	for _, h := range run {
		if !a.holds(h) {
			parent = None
			continue
		}
		n := a.nodes.at(h)
		if parent != None && n.parent != parent {
			a.relink(h, parent)
		}
		parent, a.tip = h, h
		if n.stamp == a.census.now {
			continue
		}
		if past := (use{n.stamp, n.profile}); past != last || alike == 0 {
			a.countReuse(last, next, alike, true)
			if last, next, alike = past, past.profile, 0; !repeat {
				next = next.reused()
			}
		}
		alike++
		n.stamp, n.profile, n.orphan = a.census.now, next, false
		if n.children == 0 && n.queue != aside {
			a.dequeue(h)
			a.enqueue(h)
		}
	}
	a.countReuse(last, next, alike, true)
}

// Demote makes orphans of them. One that other chunks follow stays as long as those.
func (a *adaptive) Demote(run []Handle) {
	for _, h := range run {
		if !a.holds(h) {
			continue
		}
		n := a.nodes.at(h)
		if n.orphan = true; n.children == 0 && n.queue != aside {
			a.dequeue(h)
			a.enqueue(h)
		}
	}
}

func (a *adaptive) Remove(h Handle) { a.takeOut(h, true) }
func (a *adaptive) Forget(h Handle) { a.takeOut(h, false) }

func (a *adaptive) takeOut(h Handle, remember bool) {
	if !a.holds(h) {
		return
	}
	n := a.nodes.at(h)
	if remember && a.census.now-n.stamp < maxGhostAge {
		a.forget(a.history.put(n, a.census.now, a.resident))
	} else {
		a.census.count(n.profile.class(), a.census.age(n.stamp), -1)
	}
	if h == a.tip {
		a.tip, a.tipProfile, a.tipEvicted = None, n.profile, true
	}
	a.remove(h)
}

// countReuse records that chunks with the same past, resident or remembered, are used now.
func (a *adaptive) countReuse(past use, next profile, chunks int32, resident bool) {
	if chunks == 0 {
		return
	}
	age := a.census.age(past.stamp)
	a.census.count(past.profile.class(), age, -chunks)
	a.census.count(next.class(), 0, chunks)
	a.hazards.reused(past.profile.class(), age, float64(chunks))
	a.ledger.record(age, float64(chunks), resident)
}

func (a *adaptive) forget(g ghost) {
	if g.tag != 0 {
		a.census.count(g.profile().class(), a.census.age(g.stamp(a.census.now)), -1)
	}
}

// tick starts a request.
func (a *adaptive) tick() {
	a.tip, a.tipEvicted, a.hazards.event.tally = None, false, nil
	a.census.tick(a.hazards.waited)
	a.history.sweep(a.census.now, a.forget)
	horizon, room := a.census.horizon(a.resident)
	a.ledger.horizon, a.ledger.room = horizon, float64(room)
	switch step := int((a.census.now - 1) % appraisalTicks); {
	case step == 0:
		a.hazards.pool(appraisalTicks)
		a.doubt = a.ledger.doubt(appraisalTicks)
	case step <= a.hazards.classes:
		a.hazards.appraise(step-1, a.doubt)
	}
}
