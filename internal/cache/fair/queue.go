// Package fair has the queues and budgets with which several parties share one resource. None is safe for concurrent use.
package fair

// A Queue is first in, first out, and lets any item leave early in constant time.
type Queue[T any] struct {
	first, last *Place[T]
	length      int
}

// A Place is part of the item that it queues, and is in one queue at most.
type Place[T any] struct {
	item           T
	in             *Queue[T]
	previous, next *Place[T]
}

// Push puts an item at the end, after taking its place out of whichever queue it was in.
func (q *Queue[T]) Push(item T, p *Place[T]) {
	p.Leave()
	p.item, p.in, p.previous = item, q, q.last
	if q.last != nil {
		q.last.next = p
	} else {
		q.first = p
	}
	q.last = p
	q.length++
}

// Head returns the first item, or the zero value if there is none.
func (q *Queue[T]) Head() (item T) {
	if q.first != nil {
		item = q.first.item
	}
	return item
}

// Len returns the number of items.
func (q *Queue[T]) Len() int { return q.length }

// All yields the items in order. The one that is yielded may leave.
func (q *Queue[T]) All(yield func(T) bool) {
	for p := q.first; p != nil; {
		next := p.next
		if !yield(p.item) {
			return
		}
		p = next
	}
}

// Queued reports whether the place is in any queue.
func (p *Place[T]) Queued() bool { return p.in != nil }

// Leave takes the place out of its queue, if it is in one.
func (p *Place[T]) Leave() {
	q := p.in
	if q == nil {
		return
	}
	if p.previous != nil {
		p.previous.next = p.next
	} else {
		q.first = p.next
	}
	if p.next != nil {
		p.next.previous = p.previous
	} else {
		q.last = p.previous
	}
	q.length--
	p.in, p.previous, p.next = nil, nil, nil
}
