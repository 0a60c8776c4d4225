package policy

import "math/bits"

const (
	ways = 8 // ghosts in a bucket, which is one cache line

	ghostsPerChunk = 6
	minBuckets     = 1 << 13 // a small tier still has to see reuse from far beyond its size
	maxBuckets     = maxGhostAge / 2

	stampBits   = 24
	stampMask   = 1<<stampBits - 1
	maxGhostAge = 1 << (stampBits - 1)
)

// A ghost is what is remembered of a chunk that left. The zero ghost is a free slot.
type ghost struct {
	tag  uint32 // never 0
	bits uint32 // profile, then the low bits of the stamp
}

func (g ghost) profile() profile { return profile(g.bits >> stampBits) }

func (g ghost) stamp(now int64) int64 { return now - (now-int64(g.bits))&stampMask }

// A history is a hash table of ghosts in which a full bucket drops its oldest.
// It grows by linear hashing, one bucket at a time.
type history struct {
	buckets paged[[ways]ghost]
	ghosts  int
}

func (h *history) bucket(tag uint32) *[ways]ghost {
	mask := uint32(1)<<bits.Len32(uint32(h.buckets.len)) - 1
	if tag&mask >= uint32(h.buckets.len) {
		mask >>= 1
	}
	return h.buckets.at(int32(tag & mask))
}

// take finds a ghost and removes it.
func (h *history) take(tag uint32) (ghost, bool) {
	bucket := h.bucket(tag)
	for i, g := range bucket {
		if g.tag == tag {
			bucket[i] = ghost{}
			h.ghosts--
			return g, true
		}
	}
	return ghost{}, false
}

// put remembers n, and returns the ghost that made way for it, if any.
func (h *history) put(n *node, now int64, resident int) (dropped ghost) {
	limit := min(max(resident*ghostsPerChunk/ways, minBuckets), maxBuckets)
	if size := int(h.buckets.len); size < limit && h.ghosts > size*ways/4 {
		h.split()
	}
	bucket := h.bucket(n.tag)
	slot := &bucket[0]
	for i, g := range bucket {
		if g.tag == 0 {
			slot = &bucket[i]
			h.ghosts++
			break
		}
		if g.stamp(now) < slot.stamp(now) {
			slot = &bucket[i]
		}
	}
	dropped, *slot = *slot, ghost{n.tag, uint32(n.profile)<<stampBits | uint32(n.stamp&stampMask)}
	return dropped
}

func (h *history) split() {
	i := h.buckets.push([ways]ghost{})
	from, to := h.buckets.at(i&^(1<<(bits.Len32(uint32(i))-1))), h.buckets.at(i)
	for way, g := range from {
		if h.bucket(g.tag) == to {
			to[way], from[way] = g, ghost{}
		}
	}
}

// sweep drops the ghosts of one bucket whose stamps are about to wrap. Called
// at every tick, it reaches each bucket in time.
func (h *history) sweep(now int64, dropped func(ghost)) {
	i := int32(now % maxBuckets)
	if i >= h.buckets.len {
		return
	}
	bucket := h.buckets.at(i)
	for way, g := range bucket {
		if g.tag != 0 && now-g.stamp(now) >= maxGhostAge {
			bucket[way] = ghost{}
			h.ghosts--
			dropped(g)
		}
	}
}
