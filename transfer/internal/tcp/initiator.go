package tcp

import (
	"cmp"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/telpher-io/telpher/internal/crc32c"
	"github.com/telpher-io/telpher/internal/sys/polling"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
)

// An initiatorStream is the initiator's end of a stream. One goroutine reads its replies, and whoever sets writing sees to its frames.
type initiatorStream struct {
	link  *link
	index int
	// extra says that the link had another stream when it began this one.
	extra bool
	swept atomic.Bool
	wire

	// The link's lock guards these.
	unsent, sent fifo
	load         int64
	writing      bool
	open, used   bool

	// The writer's.
	batch    []frame
	failures []error
	lender   *request // whose memory the outlet has borrowed
	sources  []memory.Span

	// The reader's.
	current      frame
	holding      bool
	destinations []memory.Span
}

func (n *initiatorStream) run() {
	l := n.link
	err := n.connect()
	if err != nil {
		l.doWithout(n, err)
		return
	}
	defer n.stream.Close()
	defer n.close()
	n.stream.ReportBusy(n.busy)
	n.in.socket.errand = func() { n.write(mustNotWait) }
	l.mu.Lock()
	n.open = true
	l.unlock(n)
	for err == nil {
		err = n.readReply()
	}
	if n.swept.Load() {
		return
	}
	if hungUp(err) {
		err = errors.New("it closed a stream")
	}
	l.breakOff(err)
}

func (n *initiatorStream) busy() bool {
	n.link.mu.Lock()
	defer n.link.mu.Unlock()
	return n.load > 0
}

type manner bool

const (
	mayWait     manner = true
	mustNotWait manner = false
)

// write sends frames until there are none. Where it must not wait, it leaves the rest to a new goroutine.
func (n *initiatorStream) write(m manner) {
	for n.take(m) {
		n.encode()
		if m == mayWait {
			n.flush()
		} else if err := n.out.send(atOnce); errors.Is(err, errStalled) {
			go func() {
				n.flush()
				n.write(mayWait)
			}()
			return
		} else if err != nil {
			n.link.breakOff(err)
		}
	}
}

func (n *initiatorStream) flush() {
	err := n.out.flush(func() {
		if n.lender != nil {
			n.link.mu.Lock()
			n.repay()
			n.link.unlock(nil)
		}
	})
	if err != nil {
		n.link.breakOff(err)
	}
}

func (n *initiatorStream) repay() {
	if n.lender != nil {
		n.link.release(n.lender)
		n.lender = nil
	}
}

// take fills the batch with held frames, of which only the last can be large. Without a batch the caller is no longer the writer.
func (n *initiatorStream) take(m manner) bool {
	l := n.link
	l.mu.Lock()
	defer l.unlock(nil)
	n.repay()
	for size := int64(0); !n.unsent.empty() && size <= batchBytes; {
		f := n.unsent.peek()
		r := f.request
		if r.err != nil {
			l.retire(n, n.unsent.pop(), nil)
			continue
		}
		if r.gathers && m == mustNotWait {
			if len(n.batch) == 0 {
				go n.write(mayWait)
			}
			return len(n.batch) > 0
		}
		if size += f.weight(); f.op == opGet {
			size -= f.size
		} else if f.size > smallPayloadBytes {
			size += batchBytes
		}
		r.holds++
		n.batch = append(n.batch, n.unsent.pop())
	}
	n.writing = len(n.batch) > 0
	return n.writing
}

// encode moves the batch to the outlet.
func (n *initiatorStream) encode() {
	n.failures = n.failures[:0]
	for i := range n.batch {
		n.failures = append(n.failures, n.encodeFrame(&n.batch[i]))
	}
	l := n.link
	l.mu.Lock()
	defer l.unlock(nil)
	for i, f := range n.batch {
		if err := cmp.Or(n.failures[i], l.broken); err != nil {
			l.retire(n, f, err)
		} else {
			n.sent.push(f)
		}
		if i == len(n.batch)-1 && n.out.borrows() {
			n.lender = f.request
		} else {
			l.release(f.request)
		}
	}
	clear(n.batch)
	n.batch = n.batch[:0]
}

func (n *initiatorStream) encodeFrame(f *frame) error {
	start := len(n.out.own)
	if n.out.own = f.appendTo(n.out.own); f.op == opGet && n.stream.ChecksGets() {
		f.piecesSum = crc32c.Update(0, n.out.own[start+headBytes:])
	}
	if !f.op.puts() {
		return nil
	}
	n.sources = f.appendLocals(n.sources[:0])
	err := n.out.load(f.request.ctx, n.sources, f.size)
	if clear(n.sources); err != nil {
		n.out.own = n.out.own[:start]
	}
	return err
}

func (n *initiatorStream) readReply() error {
	reply, err := n.in.head()
	if err != nil {
		return err
	}
	l := n.link
	l.mu.Lock()
	if n.sent.empty() {
		l.mu.Unlock()
		return fmt.Errorf("%w: a reply to no request", errMalformed)
	}
	n.current = n.sent.pop()
	l.mu.Unlock()

	failed, broken := n.readBody(reply)
	if broken != nil {
		l.breakOff(broken)
	}
	l.mu.Lock()
	if broken != nil {
		failed = l.broken
	}
	l.retire(n, n.current, failed)
	n.releaseLocked()
	n.current = frame{}
	n.in.socket.yield = n.in.socket.yield || l.ended != nil && !polling.Anyone()
	l.unlock(n)
	return broken
}

func (n *initiatorStream) readBody(reply head) (failed, broken error) {
	f := &n.current
	if err := reply.checkReplyTo(f.head); err != nil {
		return nil, err
	}
	if got := reply.op == opDone && f.op == opGet; got && n.stream.ChecksGets() {
		return n.landChecked()
	} else if got {
		return n.land()
	}
	body, err := n.in.next(reply.size)
	switch {
	case err != nil:
		return nil, err
	case reply.op == opRefused:
		return fault.Decode(body), nil
	case !f.op.puts() && n.hold() == nil:
		f.request.old = order.Uint64(body)
	}
	return nil, nil
}

func (n *initiatorStream) land() (failed, broken error) {
	f := &n.current
	if err := n.hold(); err != nil {
		return err, n.in.discard(f.size)
	}
	n.destinations = f.appendLocals(n.destinations[:0])
	defer clear(n.destinations)
	return n.in.land(f.request.ctx, n.destinations, f.size, n)
}

func (n *initiatorStream) hold() error {
	n.link.mu.Lock()
	defer n.link.mu.Unlock()
	r := n.current.request
	if n.holding = r.err == nil; n.holding {
		r.holds++
	}
	return r.err
}

func (n *initiatorStream) release() {
	n.link.mu.Lock()
	n.releaseLocked()
	n.link.unlock(nil)
}

func (n *initiatorStream) releaseLocked() {
	if n.holding {
		n.holding = false
		n.link.release(n.current.request)
	}
}
