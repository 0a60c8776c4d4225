package pool

import "slices"

// A node is a range of a segment, and a segment's nodes cover it exactly. A
// node with a home is free, and lies in bins of that stash. One without is a
// live block, is cached, or is in the hands of the code that holds it.
type node struct {
	home           *stash
	size           int64
	before, after  *node // in the segment
	bins           *bins
	previous, next *node  // in the bin
	epoch          uint64 // of its last use on its home's queue
	segment        *segment
	offset         int64
	id             int32
	uses           []use    // in place of epoch, while it is parked or has no home
	_              [16]byte // to two cache lines, with all that a neighbour reads in the first
}

func (n *node) parked() bool { return n.bins == &n.home.parked }

// freeIn reports whether n, which may be nil, waits for no queue but the stash's.
func (n *node) freeIn(st *stash) bool { return n != nil && n.home == st && !n.parked() }

// place makes n a free node of the stash, as it is.
func (n *node) place(st *stash, epoch uint64) {
	n.home, n.epoch = st, epoch
	if n.segment.purpose == tailored {
		st.tailored.push(n)
	} else {
		st.shared.push(n)
	}
}

func (n *node) park(st *stash) {
	n.home = st
	st.parked.push(n)
}

func (n *node) unfile() {
	n.bins.remove(n)
	n.home = nil
}

// pendingUses adds the work that may still touch a free node to uses.
func (n *node) pendingUses(uses []use) []use {
	if !n.parked() {
		return use{n.home, n.epoch}.addTo(uses)
	}
	for _, u := range n.uses {
		uses = u.addTo(uses)
	}
	return uses
}

// nodeStore recycles nodes, so that a warm pool leaves the Go heap alone.
type nodeStore struct {
	spare *node
	// serials holds, by id, the serial of the live block that a node is, or zero.
	// It is apart from the nodes so that it stays in the processor's cache.
	serials []uint64
	issued  uint64
	fetched int64 // keeps the compiler from dropping the reads of fetch
}

func (s *nodeStore) issue(id int32) (serial uint64) {
	s.issued++
	s.serials[id] = s.issued
	return s.issued
}

func (s *nodeStore) get() *node {
	if s.spare == nil {
		batch := make([]node, 512) // large enough for Go to start it on a page
		for i := range batch {
			batch[i].id = int32(len(s.serials))
			s.serials = append(s.serials, 0)
			s.put(&batch[i])
		}
	}
	n := s.spare
	s.spare = n.next
	return n
}

func (s *nodeStore) put(n *node) { n.segment, n.next, s.spare = nil, s.spare, n }

// cut takes the first size bytes of a free node. The rest stays free, and
// waits for the same work.
func (s *nodeStore) cut(n *node, size int64) {
	home, parked := n.home, n.parked()
	if n.unfile(); n.size == size {
		return
	}
	rest := s.get()
	rest.segment, rest.offset, rest.size = n.segment, n.offset+size, n.size-size
	rest.before, rest.after = n, n.after
	if n.after != nil {
		n.after.before = rest
	}
	n.after, n.size = rest, size
	if parked {
		rest.uses = append(rest.uses[:0], n.uses...)
		rest.park(home)
	} else {
		rest.place(home, n.epoch)
	}
}

// absorbNext joins the node after n to it. Neither has a home.
func (s *nodeStore) absorbNext(n *node) {
	next := n.after
	n.size, n.after = n.size+next.size, next.after
	if n.after != nil {
		n.after.before = n
	}
	s.put(next)
}

// fetch reads the nodes and their neighbours, as merging them will. Among very
// many, each read misses the processor's cache, and here those misses overlap.
func (s *nodeStore) fetch(nodes []*node) {
	var sum int64
	for _, n := range nodes {
		sum += n.size + n.offset // they lie in different cache lines
	}
	for _, n := range nodes {
		for _, neighbour := range [...]*node{n.before, n.after} {
			if neighbour != nil {
				sum += neighbour.size
			}
		}
	}
	s.fetched = sum
}

// merge frees n in a stash, joined with its neighbours there. It never joins
// nodes of two stashes, which would make each wait for the other's work.
func (s *nodeStore) merge(n *node, st *stash, epoch uint64) {
	if after := n.after; after.freeIn(st) {
		epoch = max(epoch, after.epoch)
		after.unfile()
		s.absorbNext(n)
	}
	if before := n.before; before.freeIn(st) {
		epoch = max(epoch, before.epoch)
		before.unfile()
		s.absorbNext(before)
		n = before
	}
	n.place(st, epoch)
}

// claim takes size bytes of the run of free nodes that starts at n, whatever
// their stashes. It leaves them as n, with all their pending work as its uses.
func (s *nodeStore) claim(n *node, size int64) {
	uses := n.pendingUses(nil)
	s.cut(n, min(n.size, size))
	for n.size < size {
		uses = n.after.pendingUses(uses)
		s.cut(n.after, min(n.after.size, size-n.size))
		s.absorbNext(n)
	}
	n.uses = uses
}

// file finds n the home that its uses allow.
func (p *Pool) file(n *node) {
	n.uses = slices.DeleteFunc(n.uses, use.over)
	switch count, leaving := len(n.uses), n.segment.leaving; {
	case count == 0 && leaving:
		p.releaseSoon(n.segment)
	case count == 0:
		p.nodes.merge(n, p.atRest, 0)
	case count == 1 && !leaving:
		p.nodes.merge(n, n.uses[0].stash, n.uses[0].epoch)
	default:
		// The first use is the allocating queue's, which is likeliest to ask again.
		n.park(n.uses[count-1].stash)
	}
}
