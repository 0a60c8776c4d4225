package ring

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// A Carrier moves bytes for the proxy. Its methods keep the promises of transport.Plan.Start, and none of their slices past done.
type Carrier interface {
	Move(ctx context.Context, direction transport.Direction, pieces []transport.Piece, done func(error))
	Add(ctx context.Context, signals []Signal, done func(error))
	// PutAndAdd is both in one trip, the signals after the bytes. Where it cannot be, it returns false and does not call done.
	PutAndAdd(ctx context.Context, pieces []transport.Piece, signals []Signal, done func(error)) bool
}

// A Proxy is what Serve needs.
type Proxy struct {
	Carrier Carrier
	// Values has room for the values and pockets of each channel's batch. It is the carrier's local area ValuesArea.
	Values     []byte
	ValuesArea uint32
	// Timeout bounds a batch.
	Timeout time.Duration
	// Fail has to end Serve's context.
	Fail func(error)
}

// ValuesBytes returns the length that Proxy.Values needs.
func (s *Spec) ValuesBytes() int {
	return s.Channels * (s.RingCommands*crumbBytes + pocketCount*pocketBytes)
}

type channel struct {
	queue
	bell chan struct{}
}

func newChannel(q queue) *channel { return &channel{q, make(chan struct{}, 1)} }

func (c *channel) wake() {
	select {
	case c.bell <- struct{}{}:
	default:
	}
}

func (c *channel) hasCommand() bool {
	_, whole := c.read(c.taken.Load())
	return whole
}

// queued returns a ticket beyond those of all the commands that were there when it was called.
func (c *channel) queued() uint64 {
	first := c.taken.Load()
	// From the back, since a thread may still be filling its place in front of a call that has returned.
	end := first + uint64(len(c.commands))
	for ; end > first; end-- {
		if _, whole := c.read(end - 1); whole {
			break
		}
	}
	// The proxy may have overtaken us, and places been written again.
	return max(end, c.taken.Load())
}

// Serve carries out the kernels' commands in the background, until ctx ends.
func (h *Handle) Serve(ctx context.Context, p Proxy) {
	linger := lingerTime
	if h.spec.Can.GoKernels {
		linger = spinTime // its kernels ring the bell
	}
	for i, c := range h.channels {
		each := len(p.Values) / len(h.channels)
		b := &batch{
			handle: h, places: map[word]int{},
			values: p.Values[i*each:][:0:each], valuesAt: transport.Piece{Local: p.ValuesArea, LocalOffset: int64(i * each)},
		}
		h.workers.Go(func() { p.serve(ctx, c, b, linger) })
	}
}

func (p *Proxy) serve(ctx context.Context, c *channel, b *batch, linger time.Duration) {
	// A channel that has never been used does not linger.
	for patience := time.Duration(0); ctx.Err() == nil; {
		if !spin(patience, func() bool { return c.hasCommand() || ctx.Err() != nil }) {
			patience = 0
			c.sleep(ctx.Done())
		} else if patience = linger; ctx.Err() == nil {
			if err := p.carry(ctx, c, b); err != nil {
				p.Fail(err)
			}
		}
	}
}

// carry takes what the channel has, and sends it. The kernel refills the ring meanwhile.
func (p *Proxy) carry(ctx context.Context, c *channel, b *batch) error {
	taken, err := b.fill(c.queue, c.taken.Load())
	if err != nil {
		return err
	}
	c.taken.Store(taken)
	ctx, cancel := context.WithTimeout(ctx, p.Timeout)
	defer cancel()
	// The kernel is told at once: a copy that the GPU has been given may be waiting for that kernel to end.
	defer context.AfterFunc(ctx, func() {
		p.Fail(fmt.Errorf("a batch was not carried out within %v: %w", p.Timeout, context.Cause(ctx)))
	})()
	if err := p.send(ctx, b); err != nil {
		return err
	}
	c.done.Store(taken)
	return nil
}

// send moves first a batch's data and then its signals.
func (p *Proxy) send(ctx context.Context, b *batch) error {
	if len(b.pieces[transport.Get]) == 0 && len(b.pieces[transport.Put]) > 0 && len(b.signals) > 0 && b.bytes <= transport.JoinedBytes {
		if both := newGroup(); p.Carrier.PutAndAdd(ctx, b.pieces[transport.Put], b.signals, both.add()) {
			return both.wait()
		}
	}
	data := newGroup()
	for direction, pieces := range b.pieces {
		if len(pieces) > 0 {
			p.Carrier.Move(ctx, transport.Direction(direction), pieces, data.add())
		}
	}
	if err := data.wait(); err != nil || len(b.signals) == 0 {
		return err
	}
	signals := newGroup()
	p.Carrier.Add(ctx, b.signals, signals.add())
	return signals.wait()
}

// A group is operations that are in flight together.
type group struct {
	left    atomic.Int64
	failure atomic.Pointer[error]
	over    chan struct{}
}

func newGroup() *group {
	g := &group{over: make(chan struct{})}
	g.left.Store(1)
	return g
}

func (g *group) add() (done func(error)) {
	g.left.Add(1)
	return g.done
}

func (g *group) done(err error) {
	if err != nil {
		failure := err
		g.failure.CompareAndSwap(nil, &failure)
	}
	if g.left.Add(-1) == 0 {
		close(g.over)
	}
}

func (g *group) wait() error {
	if g.done(nil); !spin(spinTime, func() bool { return g.left.Load() == 0 }) {
		<-g.over
	}
	if failure := g.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// Flush waits for the commands that kernels have queued, and reports whether they were carried out before stop closed.
// stop has to close when Serve's context ends.
func (h *Handle) Flush(stop <-chan struct{}) bool {
	if !h.flushes.Enter() {
		return false
	}
	defer h.flushes.Leave()
	targets := make([]uint64, len(h.channels))
	for i, c := range h.channels {
		if targets[i] = c.queued(); c.hasCommand() {
			c.wake()
		}
	}
	for i, c := range h.channels {
		if !waitUntil(stop, func() bool { return c.done.Load() >= targets[i] }) {
			return false
		}
	}
	return true
}
