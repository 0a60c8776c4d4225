// Package ranges maps byte offsets to values, at a cost that follows the
// number of changes of value and not the number of bytes or of past updates.
package ranges

import (
	"iter"
	"math"
	"math/rand/v2"
)

// A Map gives every offset from zero on a value, at first the zero value.
// Neighbours of one value are one run. It is not safe for concurrent use.
type Map[V comparable] struct{ root *node[V] }

// A node is the start of a run, in a treap.
type node[V comparable] struct {
	start       int64
	value       V
	priority    uint32
	left, right *node[V]
}

// A Range is the offsets from Start up to, but without, End.
type Range struct{ Start, End int64 }

// at returns the value at offset, and where its run ends.
func (m *Map[V]) at(offset int64) (value V, end int64) {
	end = math.MaxInt64
	for n := m.root; n != nil; {
		if n.start <= offset {
			value, n = n.value, n.right
		} else {
			end, n = n.start, n.left
		}
	}
	return value, end
}

// All reports whether the whole of r has the value.
func (m *Map[V]) All(r Range, value V) bool {
	found, end := m.at(r.Start)
	return found == value && end >= r.End
}

// Runs yields the runs within r, in order.
func (m *Map[V]) Runs(r Range) iter.Seq2[Range, V] {
	return func(yield func(Range, V) bool) {
		for start := r.Start; start < r.End; {
			value, end := m.at(start)
			if !yield(Range{start, min(end, r.End)}, value) {
				return
			}
			start = end
		}
	}
}

// Set gives the value to r, which must not be empty.
func (m *Map[V]) Set(r Range, value V) {
	if m.All(r, value) {
		return
	}
	before, _ := m.at(r.Start - 1)
	after, _ := m.at(r.End)
	left, rest := split(m.root, r.Start-1)
	_, right := split(rest, r.End)
	if before != value {
		left = join(left, &node[V]{start: r.Start, value: value, priority: rand.Uint32()})
	}
	if after != value {
		left = join(left, &node[V]{start: r.End, value: after, priority: rand.Uint32()})
	}
	m.root = join(left, right)
}

// split parts the nodes that start at or before last from the others.
func split[V comparable](n *node[V], last int64) (left, right *node[V]) {
	switch {
	case n == nil:
		return nil, nil
	case n.start <= last:
		n.right, right = split(n.right, last)
		return n, right
	}
	left, n.left = split(n.left, last)
	return left, n
}

func join[V comparable](left, right *node[V]) *node[V] {
	switch {
	case left == nil:
		return right
	case right == nil:
		return left
	case left.priority > right.priority:
		left.right = join(left.right, right)
		return left
	}
	right.left = join(left, right.left)
	return right
}
