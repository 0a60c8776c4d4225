package policy

import "cmp"

// maxLinkWalk bounds the search for a cycle. It is four million tokens of prefix.
const maxLinkWalk = 1 << 14

// A node is a chunk of the adaptive policy.
type node struct {
	stamp    int64 // the clock at its last use
	tag      uint32
	ref      uint32
	parent   Handle
	children int32
	slot     int32 // its place in its queue
	queue    uint8 // the queue that it waits in, or unqueued or aside
	profile  profile
	orphan   bool
	resident bool // false for a removed chunk whose children still point to it
}

// Leaves wait in the queue of their class, or in one of these.
const (
	orphanQueue = classes + iota
	// exposedQueue has inner chunks that have, or had, a child that is aside. They are the last resort.
	exposedQueue
	queues
	unqueued
	aside
)

// A forest holds chunks by parent, free of cycles, and queues by class exactly the
// resident chunks that have no child and are not aside: only those can go without waste.
type forest struct {
	nodes    slab[node]
	queues   [queues]paged[Handle] // binary heaps, oldest on top
	resident int
	// newest is each queue's most recently used leaf, if that is still there.
	newest [queues]struct {
		handle Handle
		stamp  int64
	}
}

func (f *forest) holds(h Handle) bool { return f.nodes.issued(h) && f.nodes.at(h).resident }

func (f *forest) Len() int { return f.resident }

func (f *forest) Inspect(h Handle) (ref uint32, isAside, known bool) {
	if !f.holds(h) {
		return 0, false, false
	}
	return f.nodes.at(h).ref, f.nodes.at(h).queue == aside, true
}

func (f *forest) add(n node, parent Handle) Handle {
	n.resident = true
	h := f.nodes.alloc(n)
	f.resident++
	f.link(h, parent)
	f.enqueue(h)
	return h
}

func (f *forest) remove(h Handle) {
	f.link(h, None)
	f.resident--
	n := f.nodes.at(h)
	n.resident = false
	if f.dequeue(h); n.children == 0 {
		f.nodes.release(h)
	}
}

// relink makes parent the parent of h, unless that could close a cycle.
func (f *forest) relink(h, parent Handle) {
	if parent == h {
		return
	}
	if f.nodes.at(h).children > 0 {
		for above, steps := parent, 0; above != None; above, steps = f.nodes.at(above).parent, steps+1 {
			if above == h || steps == maxLinkWalk {
				return
			}
		}
	}
	f.link(h, parent)
}

func (f *forest) link(h, parent Handle) {
	n := f.nodes.at(h)
	former := n.parent
	n.parent = parent
	if parent != None {
		p := f.nodes.at(parent)
		if p.children++; p.children == 1 && p.queue != aside {
			f.dequeue(parent)
		}
		if n.queue == aside {
			f.expose(parent)
		}
	}
	if former == None {
		return
	}
	p := f.nodes.at(former)
	switch p.children--; {
	case p.children > 0:
	case !p.resident:
		f.nodes.release(former)
	case p.queue != aside:
		f.dequeue(former)
		f.enqueue(former)
	}
}

func (f *forest) setAside(h Handle) {
	f.dequeue(h)
	n := f.nodes.at(h)
	n.queue = aside
	f.expose(n.parent)
}

func (f *forest) expose(h Handle) {
	if f.holds(h) && f.nodes.at(h).queue == unqueued {
		f.enqueueIn(exposedQueue, h)
	}
}

func (f *forest) enqueue(h Handle) {
	if n := f.nodes.at(h); n.orphan {
		f.enqueueIn(orphanQueue, h)
	} else {
		f.enqueueIn(n.profile.class(), h)
	}
}

func (f *forest) enqueueIn(queue uint8, h Handle) {
	n := f.nodes.at(h)
	n.queue = queue
	if newest := &f.newest[queue]; n.stamp >= newest.stamp {
		newest.handle, newest.stamp = h, n.stamp
	}
	q := &f.queues[queue]
	f.settle(q, q.push(h), h)
}

func (f *forest) dequeue(h Handle) {
	n := f.nodes.at(h)
	if n.queue >= queues {
		return
	}
	if newest := &f.newest[n.queue]; newest.handle == h {
		newest.handle = None
	}
	q := &f.queues[n.queue]
	if last := q.pop(); last != h {
		f.settle(q, n.slot, last)
	}
	n.queue = unqueued
}

// ends returns the oldest leaf of a queue that is not empty, and the newest or one near it.
func (f *forest) ends(queue int) [2]Handle {
	q := &f.queues[queue]
	return [2]Handle{*q.at(0), cmp.Or(f.newest[queue].handle, *q.at(q.len - 1))}
}

// settle puts h in the heap q, starting from the vacant slot i.
func (f *forest) settle(q *paged[Handle], i int32, h Handle) {
	stamp := f.nodes.at(h).stamp
	stampAt := func(i int32) int64 { return f.nodes.at(*q.at(i)).stamp }
	place := func(i int32, h Handle) { *q.at(i), f.nodes.at(h).slot = h, i }
	for i > 0 && stampAt((i-1)/2) > stamp {
		place(i, *q.at((i - 1) / 2))
		i = (i - 1) / 2
	}
	for i < q.len/2 {
		child := 2*i + 1
		if child+1 < q.len && stampAt(child+1) < stampAt(child) {
			child++
		}
		if stampAt(child) >= stamp {
			break
		}
		place(i, *q.at(child))
		i = child
	}
	place(i, h)
}
