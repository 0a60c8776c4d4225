package arena

import (
	"cmp"
	"math/bits"
	"slices"
)

// longExtentBytes is the length from which one DMA per extent runs near link speed.
const longExtentBytes = 1 << 20

// An Allocator hands out whole pages of an arena as lists of extents, so any
// free page can serve any request. It is not safe for concurrent use.
type Allocator struct {
	geometry  Geometry
	nodes     []*freeSpace
	byStart   map[int64]*hole
	byEnd     map[int64]*hole
	freeBytes int64
}

// freeSpace is what is free on one NUMA node.
type freeSpace struct {
	node int
	// bins[k] lists the holes whose size has k bits.
	bins [64]*hole
	// unused lists the segments never handed out. They are taken in order and
	// only when needed, because that is how clients page-lock them.
	unused []int
}

type hole struct {
	Extent
	previous, next *hole
}

// NewAllocator returns an allocator with the whole arena free.
func NewAllocator(g Geometry) *Allocator {
	a := &Allocator{geometry: g, byStart: map[int64]*hole{}, byEnd: map[int64]*hole{}, freeBytes: g.Bytes}
	for segment, node := range g.Nodes {
		space := a.spaceOf(node)
		if space == nil {
			space = &freeSpace{node: node}
			a.nodes = append(a.nodes, space)
		}
		space.unused = append(space.unused, segment)
	}
	return a
}

// Occupy takes given extents, which it sorts, out of an allocator that is new. It reports whether they are whole pages of the arena, each once.
func (a *Allocator) Occupy(extents []Extent) bool {
	slices.SortFunc(extents, func(x, y Extent) int { return cmp.Compare(x.Offset, y.Offset) })
	var rest *hole
	var joined int64
	for i, e := range extents {
		if !a.geometry.Contains(e) || (e.Offset|e.Size)%PageBytes != 0 {
			return false
		}
		// Neighbours in one segment are taken as one.
		if end := e.Offset + e.Size; i+1 < len(extents) && extents[i+1].Offset == end && end%a.geometry.SegmentBytes != 0 {
			joined += e.Size
			continue
		}
		e, joined = Extent{e.Offset - joined, e.Size + joined}, 0
		segment, _ := a.geometry.Locate(e)
		if space := a.spaceOf(a.geometry.Nodes[segment]); slices.Contains(space.unused, segment) {
			space.unused = slices.DeleteFunc(space.unused, func(other int) bool { return other == segment })
			rest = a.link(a.geometry.Segment(segment))
		}
		if rest == nil || e.Offset < rest.Offset {
			return false
		}
		a.unlink(rest)
		if e.Offset > rest.Offset {
			a.link(Extent{rest.Offset, e.Offset - rest.Offset})
		}
		after := Extent{e.Offset + e.Size, rest.Offset + rest.Size - e.Offset - e.Size}
		if rest, a.freeBytes = nil, a.freeBytes-e.Size; after.Size > 0 {
			rest = a.link(after)
		}
	}
	return true
}

// UsedBytes returns how much of each segment is allocated.
func (a *Allocator) UsedBytes() []int64 {
	used := make([]int64, len(a.geometry.Nodes))
	for i, node := range a.geometry.Nodes {
		if !slices.Contains(a.spaceOf(node).unused, i) {
			used[i] = a.geometry.Segment(i).Size
		}
	}
	for _, h := range a.byStart {
		segment, _ := a.geometry.Locate(h.Extent)
		used[segment] -= h.Size
	}
	return used
}

// FreeBytes returns how much is not allocated.
func (a *Allocator) FreeBytes() int64 { return a.freeBytes }

// A Need is the room that a part is to get.
type Need struct {
	Bytes int64
	// LikelyBytes, unless 0, is how much of it is expected to be left after Trim. Holes
	// are chosen to fit that, since each trim would otherwise cut one at a random place.
	LikelyBytes int64
	// Node is the NUMA node to use as far as it has room.
	Node int
}

// Allocate returns extents for a need, or nil if too little is free.
func (a *Allocator) Allocate(need Need) []Extent { return a.allocate(need, 0) }

// AllocateLong is Allocate without the short holes. Left alone, those merge
// with their neighbours in time; used, they would split the arena ever finer.
func (a *Allocator) AllocateLong(need Need) []Extent { return a.allocate(need, longExtentBytes) }

func (a *Allocator) allocate(need Need, shortest int64) []Extent {
	missing, spare := RoundUp(need.Bytes), RoundUp(need.Bytes)-RoundUp(cmp.Or(need.LikelyBytes, need.Bytes))
	if missing > a.freeBytes {
		return nil
	}
	var extents []Extent
	first := max(0, slices.Index(a.nodes, a.spaceOf(need.Node)))
	for i := range a.nodes {
		space := a.nodes[(first+i)%len(a.nodes)]
		for missing > 0 {
			wanted := missing
			if missing > spare {
				wanted -= spare
			}
			h := a.pick(space, wanted)
			if h == nil || h.Size < min(wanted, shortest) {
				break
			}
			taken := a.take(h, min(missing, h.Size))
			extents = append(extents, taken)
			missing -= taken.Size
		}
	}
	if missing > 0 {
		a.Free(extents)
		return nil
	}
	return extents
}

// pick returns a small hole that holds size bytes, or else one of the largest.
func (a *Allocator) pick(space *freeSpace, size int64) *hole {
	class := bits.Len64(uint64(size))
	for _, bin := range space.bins[class:] {
		if h := bestFit(bin, size); h != nil {
			return h
		}
	}
	if len(space.unused) > 0 {
		segment := a.geometry.Segment(space.unused[0])
		space.unused = space.unused[1:]
		return a.link(segment)
	}
	for _, h := range slices.Backward(space.bins[:class+1]) {
		if h != nil {
			return h
		}
	}
	return nil
}

// bestFit returns the smallest that holds size bytes among the first holes of a bin, or nil.
func bestFit(h *hole, size int64) (best *hole) {
	for tries := 32; h != nil && tries > 0 && (best == nil || best.Size > size); h, tries = h.next, tries-1 {
		if h.Size >= size && (best == nil || h.Size < best.Size) {
			best = h
		}
	}
	return best
}

func (a *Allocator) take(h *hole, size int64) Extent {
	a.unlink(h)
	if h.Size > size {
		a.link(Extent{h.Offset + size, h.Size - size})
	}
	a.freeBytes -= size
	return Extent{h.Offset, size}
}

// Trim frees all but the first size bytes of some extents, and returns those. It leaves the given list as it is.
func (a *Allocator) Trim(extents []Extent, size int64) []Extent {
	last, left := 0, RoundUp(size)
	for ; left > extents[last].Size; last++ {
		left -= extents[last].Size
	}
	kept := slices.Clone(extents[:last+1])
	if cut := &kept[last]; cut.Size > left {
		a.Free([]Extent{{cut.Offset + left, cut.Size - left}})
		cut.Size = left
	}
	a.Free(extents[last+1:])
	return kept
}

// Free takes extents back and merges them with free neighbours in their segment.
func (a *Allocator) Free(extents []Extent) {
	for _, e := range extents {
		a.freeBytes += e.Size
		if before := a.byEnd[e.Offset]; before != nil && e.Offset%a.geometry.SegmentBytes != 0 {
			a.unlink(before)
			e = Extent{before.Offset, before.Size + e.Size}
		}
		if after := a.byStart[e.Offset+e.Size]; after != nil && after.Offset%a.geometry.SegmentBytes != 0 {
			a.unlink(after)
			e.Size += after.Size
		}
		a.link(e)
	}
}

func (a *Allocator) spaceOf(node int) *freeSpace {
	for _, space := range a.nodes {
		if space.node == node {
			return space
		}
	}
	return nil
}

func (a *Allocator) binOf(e Extent) **hole {
	segment, _ := a.geometry.Locate(e)
	return &a.spaceOf(a.geometry.Nodes[segment]).bins[bits.Len64(uint64(e.Size))]
}

func (a *Allocator) link(e Extent) *hole {
	bin := a.binOf(e)
	h := &hole{Extent: e, next: *bin}
	if h.next != nil {
		h.next.previous = h
	}
	*bin = h
	a.byStart[e.Offset], a.byEnd[e.Offset+e.Size] = h, h
	return h
}

func (a *Allocator) unlink(h *hole) {
	if h.previous != nil {
		h.previous.next = h.next
	} else {
		*a.binOf(h.Extent) = h.next
	}
	if h.next != nil {
		h.next.previous = h.previous
	}
	delete(a.byStart, h.Offset)
	delete(a.byEnd, h.Offset+h.Size)
}
