package pool

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/dustin/go-humanize"

	"github.com/telpher-io/telpher/device"
)

// miss is the slow path of Alloc. Its remedies come in the order of their
// harm: what idle queues hold, more memory, a wait for a busy queue, and giving
// segments back, which on a GPU waits for every kernel. Most of them give up
// the lock, so each round starts afresh.
func (p *Pool) miss(ctx context.Context, asked int64, queue *device.Queue) (span, error) {
	p.missing++
	defer func() { p.missing--; p.signal() }()
	r := request{asked: asked, size: roundUp(asked, alignment), queue: queue, pooled: asked <= p.opts.BypassBytes}
	for {
		var s span
		var err error
		switch st := p.stashOf(queue); {
		case p.closed:
			err = errClosed
		case st == nil:
			err = p.admit(queue)
		case r.pooled && p.reuseMerged(&s, r.size, st):
			p.stats.Hits++
		case r.size > p.opts.LimitBytes-p.stats.UsedBytes:
			err = p.outOfMemory(&r)
		case r.pooled && !r.settled && (queue == nil || len(p.stashes) > 1): // a lone queue has nobody to ask
			p.settle()
			r.settled = true
		case r.refusal != nil || r.size > p.room():
			s, err = p.makeDo(ctx, &r)
		case p.readyBytes > maxReadyBytes:
			err = p.await(ctx)
		default:
			s, err = p.grow(ctx, &r)
		}
		if s.node != nil || err != nil {
			return s, err
		}
	}
}

// A request is a miss, and what has been tried for it.
type request struct {
	asked, size int64
	queue       *device.Queue
	pooled      bool

	settled  bool
	frugal   bool  // the upstream refused a segment with room to spare
	refusal  error // it refused the bare size too
	released int64 // the count of upstream frees before that call
}

// reuseMerged is reuse after merging what the fast path leaves apart: cached
// blocks, and the stash's largest nodes with their neighbours at rest.
func (p *Pool) reuseMerged(into *span, size int64, st *stash) bool {
	p.flush(st)
	if p.flush(p.atRest); p.reuse(into, size, st) {
		return true
	}
	usable := func(n *node) bool { return (n.freeIn(st) || n.freeIn(p.atRest)) && n.segment.suits(size) }
	n, length := longestRun([]*stash{st, p.atRest}, usable, size, probes)
	if length < size {
		return false
	}
	p.nodes.claim(n, size)
	p.occupy(n.segment)
	*into = n.span()
	return true
}

// grow serves the request from a new segment. If the upstream is out of memory
// it returns nothing, and notes that in the request.
func (p *Pool) grow(ctx context.Context, r *request) (span, error) {
	size, purpose := p.nextSegment(r)
	r.released = p.stats.UpstreamFrees
	s, err := p.reserve(ctx, size, purpose)
	switch {
	case err == nil:
		p.nodes.cut(s.first, r.size)
		p.occupy(s)
		p.stats.Misses++
		return s.first.span(), nil
	case !errors.Is(err, device.ErrOutOfMemory):
		return span{}, err
	case size > r.size:
		r.frugal = true
	default:
		r.refusal = err
	}
	return span{}, nil
}

// makeDo is for a pool that cannot grow. It returns nothing if the request is
// worth another round.
func (p *Pool) makeDo(ctx context.Context, r *request) (span, error) {
	if r.pooled {
		if n, length := p.longestFreeRun(r.size); length >= r.size {
			return p.takeOver(ctx, n, r)
		}
	}
	var hope bool
	switch {
	case r.refusal == nil:
		// Another caller's new segment may have room to spare, or be refused.
		p.shrinkTo(p.opts.LimitBytes - p.growingBytes - r.size)
		hope = p.growingBytes > 0 || r.size <= p.opts.LimitBytes-p.keptBytes() && p.leavingBytes > 0
	case r.released != p.stats.UpstreamFrees:
		r.refusal = nil
		return span{}, nil
	default:
		p.shrinkTo(0)
		hope = p.leavingBytes > 0
	}
	if hope {
		return span{}, p.await(ctx)
	}
	return span{}, p.outOfMemory(r)
}

// takeOver claims a run that other queues may be using, and puts the request's
// queue behind them. Where it cannot, the caller waits for them instead.
func (p *Pool) takeOver(ctx context.Context, n *node, r *request) (span, error) {
	if !n.segment.suits(r.size) {
		n.segment.purpose = shared // or every small block would come this slow way
	}
	p.nodes.claim(n, r.size)
	p.occupy(n.segment)
	for _, u := range n.uses {
		ordered := u.over() || u.stash.queue == r.queue
		if !ordered && r.queue != nil {
			p.unlocked(func() { ordered = order(u.stash.queue, r.queue) == nil })
		}
		if ordered {
			continue
		}
		p.want(u)
		if err := p.awaitUntil(ctx, u.over); err != nil {
			s := n.segment
			p.file(n)
			p.vacate(s)
			return span{}, err
		}
	}
	p.stats.Hits++
	return n.span(), nil
}

// order fails if either queue is closed, or they are of different drivers.
func order(first, then *device.Queue) error {
	event, err := first.Record()
	if err != nil {
		return err
	}
	defer event.Close()
	return then.WaitFor(event)
}

func (p *Pool) outOfMemory(r *request) error {
	_, largest := p.longestFreeRun(math.MaxInt64)
	state := fmt.Sprintf("asked for %s, with %s used, %s reserved and a largest free block of %s",
		bytesText(r.asked), bytesText(p.stats.UsedBytes), bytesText(p.stats.ReservedBytes), bytesText(largest))
	if r.refusal != nil {
		return fmt.Errorf("pool: %s: %w", state, r.refusal)
	}
	limit := bytesText(p.opts.LimitBytes)
	if left := p.opts.LimitBytes - p.stats.UsedBytes; r.asked <= left && left < r.size {
		limit += fmt.Sprintf(", since the block counts as %s: sizes are rounded up to a multiple of %d", bytesText(r.size), alignment)
	}
	return fmt.Errorf("pool: %s: %w at the limit of %s", state, device.ErrOutOfMemory, limit)
}

// bytesText is exact, since rounded sizes can seem to add up when they do not.
func bytesText(size int64) string { return humanize.Comma(size) + " bytes" }
