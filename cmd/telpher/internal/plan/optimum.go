package plan

import (
	"context"
	"math"
	"math/bits"
	"slices"
)

const never = math.MaxUint32

// nextUses gives, for each reference, the position of the next one to the same chunk.
func (t numbered) nextUses() []uint32 {
	next := make([]uint32, 0, t.references)
	previous := make([]int, t.distinct) // a position plus one
	for _, request := range t.requests {
		for _, chunk := range request {
			if p := previous[chunk]; p > 0 {
				next[p-1] = uint32(len(next))
			}
			next = append(next, never)
			previous[chunk] = len(next)
		}
	}
	return next
}

// optimum is Belady's rule: after each request, keep the chunks that are needed
// soonest. A chunk is never needed before its parent, so prefixes stay whole.
func (t numbered) optimum(ctx context.Context, next []uint32, capacity int64) (hits int, err error) {
	// The cache is the set of future positions that it can serve.
	kept := newPositions(t.references)
	position, size := 0, int64(0)
	for _, request := range t.requests {
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		leading, end := true, position+len(request)
		for ; position < end; position++ {
			found := kept.remove(position)
			if found {
				size--
			}
			if leading = leading && found; leading {
				hits++
			}
			if next[position] != never {
				kept.add(int(next[position]))
				size++
			}
		}
		for ; size > capacity; size-- {
			kept.remove(kept.last())
		}
	}
	return hits, nil
}

// positions is a set of integers: a bitmap, under ever smaller bitmaps of which words are not empty.
type positions [][]uint64

func newPositions(n int) (p positions) {
	for words := n; len(p) == 0 || words > 1; {
		words = max((words+63)/64, 1)
		p = append(p, make([]uint64, words))
	}
	return p
}

func (p positions) add(i int) {
	for _, level := range p {
		level[i/64] |= 1 << (i % 64)
		i /= 64
	}
}

func (p positions) remove(i int) (found bool) {
	found = p[0][i/64]&(1<<(i%64)) != 0
	for _, level := range p {
		if level[i/64] &^= 1 << (i % 64); level[i/64] != 0 {
			break
		}
		i /= 64
	}
	return found
}

func (p positions) last() (i int) {
	for _, level := range slices.Backward(p) {
		i = i*64 + bits.Len64(level[i]) - 1
	}
	return i
}
