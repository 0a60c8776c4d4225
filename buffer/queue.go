package buffer

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/telpher-io/telpher/device"
)

// queueDepth is how many operations a queue can have pending.
const queueDepth = 4096

// QueueOptions configure a queue. The zero value is an ordinary queue.
type QueueOptions struct {
	// Timed measures [Timing].Device, which costs a few microseconds an operation.
	Timed bool
}

// Order says when an operation starts and when its call returns. In the zero
// value it has no wait list and does not block.
type Order struct {
	// After are events of the same context. If one fails, the operation fails
	// with [ErrDependency] and does not run.
	After []*Event
	// Block makes the call wait for the operation and return its error. If the
	// call's context ends first, a read, write or map is withdrawn, or finished if
	// it has begun. Any other operation goes on, and its event is returned too.
	Block bool
}

// A Queue runs operations on one device, in order. A call that does not block
// waits only for room, when 4,096 operations of this queue are pending.
type Queue struct {
	context *Context
	member  int
	room    chan struct{}   // a token for each pending operation
	waiting chan *operation // never full, because of room
	worker  *worker
	closing sync.Once

	// Under the context's lock.
	closed bool
	last   *Event
	failed *Event // the first since Sync
}

// An operation is a call's work, and what it must follow.
type operation struct {
	name           string
	event          *Event
	uses           []use
	needs, follows []*Event // only a failure of the former fails it

	// At most one of these is set. submit queues work on the device, and perform
	// does it. Both find the uses prepared.
	submit  func(queue *device.Queue, uses []use) error
	perform func(m *mover, uses []use) error

	admit    func() error // a last step under the context's lock, which may refuse
	hostSide bool         // it needs no device for a resident buffer
	borrows  bool         // it may not outlive a blocking call
	lengthy  bool         // it gets a device event of its own
	kernel   bool
	barrier  bool
	unmaps   *Mapping
	taken    atomic.Bool // by the worker to run it, or by the caller to withdraw it
}

var errNoQueue = invalid("a queue that no context made")

// NewQueue makes a queue on one of the context's devices.
func (c *Context) NewQueue(dev *device.Device, opts QueueOptions) (*Queue, error) {
	if !c.made() {
		return nil, errNoContext
	}
	i, err := c.indexOf(dev)
	if err != nil {
		return nil, err
	}
	native, err := dev.NewQueue(device.QueueOptions{})
	if err != nil {
		return nil, err
	}
	q := &Queue{context: c, member: i, room: make(chan struct{}, queueDepth), waiting: make(chan *operation, queueDepth)}
	c.mu.Lock()
	late := c.closed
	if !late {
		c.queues[q] = struct{}{}
		c.alive.Add(1)
		q.worker = startWorker(q, native, opts.Timed)
	}
	c.mu.Unlock()
	if late {
		_ = native.Close() // it never had work
		return nil, closed("context")
	}
	return q, nil
}

func (q *Queue) made() bool { return q != nil && q.context != nil }

// Sync waits for the operations queued so far, and returns the first failure
// since the last Sync.
func (q *Queue) Sync(ctx context.Context) error {
	if !q.made() {
		return errNoQueue
	}
	c := q.context
	c.mu.Lock()
	last := q.last
	c.mu.Unlock()
	if last != nil && !last.over.Load() {
		select {
		case <-last.done:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	c.mu.Lock()
	failed := q.failed
	q.failed = nil
	c.mu.Unlock()
	if failed == nil {
		return nil
	}
	_, err := failed.Done()
	return err
}

// Close waits for the queue's operations and releases it.
func (q *Queue) Close() (err error) {
	if !q.made() {
		return nil
	}
	q.closing.Do(func() {
		c := q.context
		defer c.alive.Done()
		c.mu.Lock()
		q.closed = true
		close(q.waiting)
		c.mu.Unlock()
		err = q.worker.stop()
		c.mu.Lock()
		delete(c.queues, q)
		c.mu.Unlock()
	})
	return err
}

// enqueue queues op, unless refusal, the result of checking its ranges, is set.
func (q *Queue) enqueue(ctx context.Context, op *operation, order Order, refusal error) (*Event, error) {
	if refusal == nil {
		refusal = q.accept(ctx, op, order.After)
	}
	if refusal != nil {
		return nil, fmt.Errorf("%s: %w", op.name, refusal)
	}
	if !order.Block {
		return op.event, nil
	}
	err := op.event.Wait(ctx)
	if err == nil || !op.borrows {
		return op.event, err
	}
	if !op.event.over.Load() && op.taken.CompareAndSwap(false, true) {
		return nil, fmt.Errorf("%s: %w", op.name, err)
	}
	return op.event, op.event.Wait(context.WithoutCancel(ctx))
}

// check refuses buffers that can never be used on the queue.
func (q *Queue) check(buffers ...*Buffer) error {
	if !q.made() {
		return errNoQueue
	}
	for _, b := range buffers {
		if !b.made() {
			return errNoBuffer
		}
		if b.store.context != q.context {
			return detail(ErrForeign, "a buffer of %d bytes", b.size)
		}
	}
	return nil
}

func (q *Queue) accept(ctx context.Context, op *operation, after []*Event) error {
	for i, e := range after {
		if !e.made() || e.queue == nil {
			return errNoEvent
		}
		if e.queue.context != q.context {
			return detail(ErrForeign, "event %d of the wait list", i)
		}
	}
	select {
	case q.room <- struct{}{}:
	default:
		select {
		case q.room <- struct{}{}:
		case <-ctx.Done():
			return fmt.Errorf("%d operations are pending: %w", queueDepth, context.Cause(ctx))
		}
	}
	op.needs = slices.Clone(after)
	op.event = &Event{queue: q, done: make(chan struct{}), queued: now()}
	q.context.mu.Lock()
	defer q.context.mu.Unlock()
	if err := q.admit(op); err != nil {
		<-q.room
		return err
	}
	op.event.ticket = q.context.tickets.Add(1)
	for i := range op.uses {
		op.follows = op.uses[i].buffer.store.order(&op.uses[i], op.event, op.follows)
	}
	q.last = op.event
	q.waiting <- op
	return nil
}

// admit makes the checks that need the context's lock.
func (q *Queue) admit(op *operation) error {
	if q.closed || q.context.closed {
		return closed("queue")
	}
	for _, u := range op.uses {
		if op.unmaps != nil {
			break // the mapping is its own reference
		}
		if u.buffer.references == 0 {
			return ErrReleased
		}
		if err := u.buffer.store.checkUnmapped(u); err != nil {
			return err
		}
	}
	if op.admit != nil {
		return op.admit()
	}
	return nil
}
