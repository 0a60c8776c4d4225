package policy

import "slices"

// lru is a ring through its head, whose colder neighbour is the hottest chunk.
// Every run is laid down head first, so tails leave first with no parent links.
type lru struct {
	nodes *slab[lruNode]
	head  Handle
	len   int
}

type lruNode struct {
	hotter, colder Handle
	ref            uint32
	resident       bool
	// A chunk that is aside is out of the ring. It returns at the cold end, unless it has been used meanwhile.
	aside, used bool
}

// Rings makes LRU policies that share their memory, so that an empty one takes a few bytes. Its zero value is ready.
type Rings struct{ nodes *slab[lruNode] }

// New returns an empty policy. Its handles must not be given to another.
func (r *Rings) New() Policy {
	if r.nodes == nil {
		r.nodes = new(newSlab[lruNode]())
	}
	l := &lru{nodes: r.nodes, head: r.nodes.alloc(lruNode{})}
	*l.nodes.at(l.head) = lruNode{hotter: l.head, colder: l.head}
	return l
}

// Free takes back a policy that is empty, and reports whether it was one of these.
func (r *Rings) Free(p Policy) bool {
	l, is := p.(*lru)
	if is = is && l.nodes == r.nodes; is {
		r.nodes.release(l.head)
	}
	return is
}

func (l *lru) Add(c Chunk) Handle {
	behind := l.head
	switch {
	case l.holds(c.Parent) && l.nodes.at(c.Parent).aside:
		behind = l.returnPlace(c.Parent)
	case l.holds(c.Parent):
		behind = c.Parent
	case c.Orphan:
		behind = l.nodes.at(l.head).hotter
	}
	h := l.nodes.alloc(lruNode{ref: c.Ref, resident: true})
	l.insert(h, behind)
	l.len++
	return h
}

func (l *lru) Touch(run []Handle) {
	l.nodes.prefetch(run)
	for _, h := range slices.Backward(run) {
		if !l.holds(h) {
			continue
		}
		if n := l.nodes.at(h); n.aside {
			n.used = true
		} else {
			l.unlink(h)
			l.insert(h, l.head)
		}
	}
}

func (l *lru) Demote(run []Handle) {
	for _, h := range run {
		if !l.holds(h) {
			continue
		}
		if n := l.nodes.at(h); n.aside {
			n.used = false
		} else {
			l.unlink(h)
			l.insert(h, l.nodes.at(l.head).hotter)
		}
	}
}

func (l *lru) Evict(mayGo func(ref uint32) bool) (uint32, bool) {
	for h := l.nodes.at(l.head).hotter; h != l.head; h = l.nodes.at(l.head).hotter {
		n := l.nodes.at(h)
		if ref := n.ref; mayGo(ref) {
			l.Remove(h)
			return ref, true
		}
		l.unlink(h)
		n.aside, n.used = true, false
	}
	return 0, false
}

func (l *lru) Drain(yield func(ref uint32) bool) {
	for {
		if ref, ok := l.Evict(func(uint32) bool { return true }); !ok || !yield(ref) {
			return
		}
	}
}

func (l *lru) Restore(h Handle) {
	if l.holds(h) && l.nodes.at(h).aside {
		l.nodes.at(h).aside = false
		l.insert(h, l.returnPlace(h))
	}
}

func (l *lru) returnPlace(aside Handle) Handle {
	if l.nodes.at(aside).used {
		return l.head
	}
	return l.nodes.at(l.head).hotter
}

func (l *lru) Remove(h Handle) {
	if !l.holds(h) {
		return
	}
	if !l.nodes.at(h).aside {
		l.unlink(h)
	}
	l.nodes.release(h)
	l.len--
}

func (l *lru) Forget(h Handle) { l.Remove(h) }

func (l *lru) holds(h Handle) bool { return l.nodes.issued(h) && l.nodes.at(h).resident }

func (l *lru) insert(h, behind Handle) {
	n, hotter := l.nodes.at(h), l.nodes.at(behind)
	n.hotter, n.colder = behind, hotter.colder
	l.nodes.at(n.colder).hotter = h
	hotter.colder = h
}

func (l *lru) unlink(h Handle) {
	n := l.nodes.at(h)
	l.nodes.at(n.hotter).colder = n.colder
	l.nodes.at(n.colder).hotter = n.hotter
}

func (l *lru) Len() int { return l.len }

func (l *lru) Inspect(h Handle) (ref uint32, aside, known bool) {
	if !l.holds(h) {
		return 0, false, false
	}
	return l.nodes.at(h).ref, l.nodes.at(h).aside, true
}
