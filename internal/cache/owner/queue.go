package owner

// A queue is first in, first out, and lets any item leave early in constant time.
type queue[T any] struct {
	first, last *place[T]
	length      int
}

// A place is part of the item that it queues, which is in one queue at most.
type place[T any] struct {
	item           T
	in             *queue[T]
	previous, next *place[T]
}

func (q *queue[T]) push(p *place[T]) {
	p.leave()
	p.in, p.previous = q, q.last
	if q.last != nil {
		q.last.next = p
	} else {
		q.first = p
	}
	q.last = p
	q.length++
}

// head returns the first item, or the zero value if there is none.
func (q *queue[T]) head() (item T) {
	if q != nil && q.first != nil {
		item = q.first.item
	}
	return item
}

func (p *place[T]) leave() {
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
