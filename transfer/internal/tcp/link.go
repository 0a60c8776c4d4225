package tcp

import (
	"container/list"
	"context"
	"fmt"
	"math/bits"
	"time"

	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// expressBytes is the most that a request on the first stream may weigh. Larger ones use the others.
const expressBytes = 64 << 10

// A link cuts requests into frames and deals them to its streams.
type link struct {
	transport *Transport
	peer      transport.Peer
	life      context.Context
	end       context.CancelFunc

	mu      eagerMutex
	streams []*initiatorStream // nil while not needed
	// narrow says that a stream has failed to open since the last sweep, so the link makes do with those that it has.
	narrow  bool
	sweeper *time.Timer
	// Medium requests take turns with large ones, so that none waits for gigabytes.
	small, medium, large list.List
	largeTurn            bool
	requests             int
	bulkBytes            int64 // of the medium and large requests
	broken               error

	// An orphan is a failed write with frames on their way. Nothing is dealt until those
	// are answered, or they could land on top of a later request's bytes.
	orphans     int
	orphanTimer *time.Timer
	// orphansGone closes with the last orphan's end.
	orphansGone chan struct{}

	// unlock acts on these.
	woken uint64 // a bit for each stream that needs a writer
	ended *request
}

func (l *link) submit(r *request) {
	if r.ctx.Err() != nil {
		r.done(context.Cause(r.ctx))
		return
	}
	l.mu.Lock()
	err := l.broken
	if limit := l.transport.maxRequests; err == nil && l.requests == limit {
		err = fault.Errorf(fault.ErrLimit, "%d requests are waiting for this peer", limit)
	}
	if err != nil {
		l.mu.Unlock()
		r.done(err)
		return
	}
	l.enqueue(r)
	// The caller writes a lone small request itself. Behind others, it is better off in a batch.
	var own *initiatorStream
	if first := l.streams[0]; r.queue == &l.small && first != nil && first.load == 0 {
		own = first
	}
	l.unlock(own)
	l.watch(r)
}

// watch ties a request to its context. It comes last, while the first frame is already on its way.
func (l *link) watch(r *request) {
	unwatch := context.AfterFunc(r.ctx, func() {
		l.mu.Lock()
		if !r.answered() {
			l.fail(r, context.Cause(r.ctx))
		}
		l.unlock(nil)
	})
	l.mu.Lock()
	defer l.mu.Unlock()
	if r.ended {
		unwatch()
	} else {
		r.unwatch = unwatch
	}
}

func (l *link) enqueue(r *request) {
	t, size := l.transport, r.list.Bytes
	r.uncut, r.stripe, r.queue = size, t.maxStripeBytes, &l.small
	if size+int64(len(r.list.Pieces)-1)*pieceBytes > expressBytes {
		if r.queue = &l.medium; size > t.maxStripeBytes {
			r.queue = &l.large
		}
		l.bulkBytes += size
		r.stripe = t.stripe(size, l.bulkBytes, l.streamsFor(r)-l.firstBulk())
	}
	if r.op == opPutAndAdd {
		r.stripe = size // Only within a frame do the sums follow the bytes.
	}
	r.place = r.queue.PushBack(r)
	l.requests++
}

func (l *link) streamsFor(r *request) int {
	if r.onGPU {
		return len(l.streams)
	}
	return l.transport.env.Streams
}

func (l *link) firstBulk() int { return min(1, l.transport.env.Streams-1) }

// unlock deals what can be dealt, and then does what must not be done under the lock.
// If own needs a writer, that is the caller.
func (l *link) unlock(own *initiatorStream) {
	l.deal()
	woken, ended := l.woken, l.ended
	l.woken, l.ended = 0, nil
	l.mu.Unlock()
	writes := false
	for ; woken != 0; woken &= woken - 1 {
		if n := l.streams[bits.TrailingZeros64(woken)]; n == own {
			writes = true
		} else if !n.in.socket.summon() {
			go n.write(mayWait)
		}
	}
	for r := ended; r != nil; {
		if r.unwatch != nil {
			r.unwatch()
		}
		r.done(r.err)
		r, r.later = r.later, nil
	}
	if writes {
		own.write(mustNotWait)
	}
}

func (l *link) deal() {
	if l.orphans > 0 {
		return
	}
	// Where small requests share the only stream, they have room beyond the bulk's.
	for l.small.Len() > 0 {
		n := l.choose(0, 1)
		if n == nil || n.load >= 2*l.transport.windowBytes {
			break
		}
		l.dealFrame(&l.small, n)
	}
	for l.medium.Len()+l.large.Len() > 0 {
		queue := &l.medium
		if l.medium.Len() == 0 || l.large.Len() > 0 && !l.largeTurn {
			queue = &l.large
		}
		n := l.choose(l.firstBulk(), l.streamsFor(queue.Front().Value.(*request)))
		if n == nil || n.load >= l.transport.windowBytes {
			return
		}
		l.largeTurn = queue == &l.large
		l.dealFrame(queue, n)
	}
}

func (l *link) dealFrame(queue *list.List, n *initiatorStream) {
	r := queue.Front().Value.(*request)
	f := r.cut()
	if r.frames++; r.uncut == 0 {
		r.dequeue()
	}
	n.unsent.push(f)
	n.used = true
	if n.load += f.weight(); !n.writing {
		n.writing = true
		l.woken |= 1 << n.index
	}
}

// retire accounts for a frame that has been answered, or never will be.
func (l *link) retire(n *initiatorStream, f frame, err error) {
	r := f.request
	n.load -= f.weight()
	if r.frames--; r.frames == 0 && r.orphan {
		if l.orphans--; l.orphans == 0 {
			l.orphanTimer.Stop()
			close(l.orphansGone)
		}
	}
	if err != nil {
		l.fail(r, err)
	}
	l.settle(r)
}

func (l *link) fail(r *request, err error) {
	if r.err != nil || r.ended {
		return
	}
	r.err = err
	r.dequeue()
	if r.orphan = r.op != opGet && r.frames > 0; r.orphan {
		if l.orphans++; l.orphans == 1 {
			limit := l.transport.orphanTime
			l.orphansGone = make(chan struct{})
			l.orphanTimer = time.AfterFunc(limit, func() { l.breakOff(fmt.Errorf("a stream has not answered for %v", limit)) })
		}
	}
	l.settle(r)
}

// Settle implements transport.Settler.
func (l *link) Settle(ctx context.Context) error {
	l.mu.Lock()
	gone := l.orphansGone
	l.mu.Unlock()
	if gone != nil {
		select {
		case <-gone:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.broken
}

func (l *link) failQueued(err error) {
	for _, queue := range []*list.List{&l.small, &l.medium, &l.large} {
		for queue.Len() > 0 {
			l.fail(queue.Front().Value.(*request), err)
		}
	}
}

func (l *link) release(r *request) {
	r.holds--
	l.settle(r)
}

// settle ends a request that has its result, once nothing uses its memory.
func (l *link) settle(r *request) {
	if r.ended || r.holds > 0 || r.err == nil && !r.answered() {
		return
	}
	r.ended, r.later, l.ended = true, l.ended, r
	if l.requests--; r.queue != &l.small {
		l.bulkBytes -= r.list.Bytes
	}
}

// breakOff ends the connection because a stream has failed. No frame is ever sent again.
func (l *link) breakOff(cause error) {
	if l.life.Err() == nil {
		l.peer.Break(cause)
	}
	l.shut(context.Cause(l.peer.Life())) // That is nil only after Close.
}

func (l *link) Close() { l.shut(fault.ErrClosed) }

func (l *link) shut(cause error) {
	l.mu.Lock()
	if l.broken == nil {
		l.broken = cause
	}
	if l.sweeper != nil {
		l.sweeper.Stop()
	}
	l.failQueued(l.broken)
	for _, n := range l.streams {
		for n != nil && !n.unsent.empty() {
			l.retire(n, n.unsent.pop(), l.broken)
		}
		for n != nil && !n.sent.empty() {
			l.retire(n, n.sent.pop(), l.broken)
		}
	}
	l.end()
	l.unlock(nil)
}
