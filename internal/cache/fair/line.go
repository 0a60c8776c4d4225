package fair

// A Line has a queue for each party, and the parties take turns. So an item waits
// for one item of each other party at most, and not at all for a party that cannot move.
type Line[P comparable, T any] struct {
	queues map[P]*partyQueue[P, T]
	turns  Queue[*partyQueue[P, T]]
}

type partyQueue[P comparable, T any] struct {
	Queue[T]
	party P
	turn  Place[*partyQueue[P, T]]
}

// Join puts an item at the end of its party's queue, unless it is in that queue already.
func (l *Line[P, T]) Join(party P, item T, p *Place[T]) {
	q := l.queues[party]
	if q == nil {
		if l.queues == nil {
			l.queues = map[P]*partyQueue[P, T]{}
		}
		q = &partyQueue[P, T]{party: party}
		l.queues[party] = q
		l.turns.Push(q, &q.turn)
	}
	if p.in != &q.Queue {
		q.Push(item, p)
	}
}

// Head returns a party's first item, or the zero value if it has none.
func (l *Line[P, T]) Head(party P) (item T) {
	if q := l.queues[party]; q != nil {
		item = q.Head()
	}
	return item
}

// Len returns the number of items.
func (l *Line[P, T]) Len() (length int) {
	for q := range l.turns.All {
		length += q.length
	}
	return length
}

// Serve offers each party's first item to try, in turn, until none leaves its queue any more.
// A party whose item stays keeps its turn for the next call.
func (l *Line[P, T]) Serve(try func(T)) {
	for turn := l.turns.first; turn != nil; {
		q := turn.item
		head := q.first
		if head != nil {
			try(head.item)
		}
		next := turn.next
		switch {
		case q.first == nil:
			turn.Leave()
			delete(l.queues, q.party)
		case q.first == head:
		case next == nil:
			next = turn
		default:
			l.turns.Push(q, turn)
		}
		turn = next
	}
}
