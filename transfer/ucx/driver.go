package ucx

import (
	"container/list"
	"context"
	"runtime"
	"time"

	"github.com/telpher-io/telpher/internal/sys/polling"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/transport"
	"github.com/telpher-io/telpher/transfer/ucx/internal/ucp"
)

const (
	// A link has at most about this much in UCX's hands. The rest of a list waits as a position in it.
	maxFlights       = 512
	maxBytesInFlight = 32 << 20
	// A request posts at most this much before the next one's turn, and one flush follows as much.
	maxOperationBytes = 4 << 20
	turnOperations    = 64
	// drainTime is how long the operations of a cancelled request get to end by themselves.
	// After that the session is given up, which disturbs the link's other requests.
	drainTime = 100 * time.Millisecond
)

// A driver runs a link's requests. Its fields belong to its loop.
//
// An unfinished request is in one place: in the queue, among the unflushed, or with a flight.
type driver struct {
	*loop
	node   *node
	peer   transport.Peer
	locals registrations
	dialer

	session   *session
	queue     list.List
	unflushed []*request
	// draining are the started requests whose context has ended, oldest first.
	draining []*request
}

func startDriver(n *node, peer transport.Peer) (*driver, error) {
	l, err := newLoop()
	if err != nil {
		return nil, err
	}
	d := &driver{loop: l, node: n, peer: peer, locals: registrations{}}
	d.life, d.hangUp = context.WithCancel(peer.Life())
	go d.run(d)
	return d, nil
}

func (d *driver) submit(r *request) {
	if !d.post(func() { d.admit(r) }) {
		r.done(fault.ErrClosed)
	}
}

func (d *driver) admit(r *request) {
	err := context.Cause(r.ctx)
	if err == nil {
		err = d.hold(r.list.Locals)
	}
	if err != nil {
		r.done(err)
		return
	}
	r.queued = d.queue.PushBack(r)
	r.unwatch = context.AfterFunc(r.ctx, func() { d.post(func() { d.cancel(r) }) })
}

func (d *driver) dequeue(r *request) {
	if r.queued != nil {
		d.queue.Remove(r.queued)
		r.queued = nil
	}
}

// complete hands the request's memory back, so UCX must have none of its operations.
func (d *driver) complete(r *request, err error) {
	d.dequeue(r)
	r.finished = true
	r.unwatch()
	d.release(r.list.Locals...)
	r.done(err)
}

func (d *driver) cancel(r *request) {
	switch {
	case r.finished:
		return
	case !r.started:
		d.complete(r, context.Cause(r.ctx))
		return
	case r.queued != nil:
		d.dequeue(r)
		r.cutShort = context.Cause(r.ctx)
		d.unflushed = append(d.unflushed, r)
	}
	r.drainBy = time.Now().Add(drainTime)
	d.draining = append(d.draining, r)
}

func (d *driver) forget(r *remote) {
	if d.session != nil {
		d.session.forget(r)
	}
}

func (d *driver) step() bool {
	if d.session == nil {
		d.dial()
		return false
	}
	posted, err := d.postTurns()
	busy := d.session.worker.Progress() || posted
	if err == nil {
		err = d.reap()
	}
	if err != nil || d.overdue() {
		d.giveUpSession(err)
		return true
	}
	return busy
}

// postTurns gives requests their turns until a flush is due, so that one covers many small puts.
func (d *driver) postTurns() (posted bool, err error) {
	s := d.session
	flights, bytes := len(s.flights), s.bytesInFlight
	for d.queue.Len() > 0 && d.hasRoom() && s.bytesInFlight-bytes < maxOperationBytes {
		if err := d.postTurn(d.queue.Front().Value.(*request)); err != nil {
			return true, err
		}
	}
	if len(d.unflushed) > 0 {
		flush, err := s.endpoint.Flush()
		if err != nil {
			return true, err
		}
		s.launch(flight{operation: flush, completes: d.unflushed})
		d.unflushed = nil
	}
	return len(s.flights) > flights, nil
}

func (d *driver) hasRoom() bool {
	return len(d.session.flights) < maxFlights && d.session.bytesInFlight < maxBytesInFlight && d.session.hasRoomForPacks()
}

func (d *driver) postTurn(r *request) error {
	s := d.session
	if r.attaches != nil {
		d.complete(r, s.accept(r.attaches))
		return nil
	}
	r.started = true
	for operations, bytes := 0, int64(0); !r.allPosted(); operations++ {
		if operations == turnOperations || bytes >= maxOperationBytes || !s.hasRoomForPacks() {
			d.queue.MoveToBack(r.queued)
			return nil
		}
		f, err := r.post(s, d.locals)
		if err != nil {
			return err
		}
		s.launch(f)
		bytes += f.bytes
	}
	d.dequeue(r)
	if r.direction == transport.Put {
		d.unflushed = append(d.unflushed, r)
	} else {
		s.flights[len(s.flights)-1].completes = []*request{r}
	}
	return nil
}

func (d *driver) reap() error {
	if err := d.session.endpoint.Err(); err != nil {
		return err
	}
	for {
		f, landed, err := d.session.land()
		if !landed {
			return err
		}
		polled := polling.Anyone()
		for _, r := range f.completes {
			d.complete(r, r.cutShort)
		}
		if !polled && len(d.session.flights) == 0 && d.queue.Len() == 0 {
			// A caller that sleeps runs here and now, and not once another thread has woken.
			runtime.Gosched()
		}
	}
}

func (d *driver) overdue() bool {
	for len(d.draining) > 0 && d.draining[0].finished {
		d.draining[0] = nil
		d.draining = d.draining[1:]
	}
	return len(d.draining) > 0 && time.Now().After(d.draining[0].drainBy)
}

func (d *driver) awaits() (*ucp.Worker, bool) {
	if d.session == nil {
		return nil, false
	}
	return d.session.worker, len(d.session.flights) > 0
}

func (d *driver) close() {
	d.hangUp()
	d.stop()
}

func (d *driver) finish() {
	d.awaitDial()
	if d.session != nil {
		d.giveUpSession(nil)
	}
	for d.queue.Len() > 0 {
		d.complete(d.queue.Front().Value.(*request), fault.ErrClosed)
	}
	for area := range d.locals {
		d.unregister(area)
	}
}
