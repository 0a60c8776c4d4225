package pool

import (
	"context"
	"fmt"

	"github.com/telpher-io/telpher/device"
)

// A Block is one allocation. It is a comparable value, and any copy can free it.
// It starts at a multiple of 256 bytes within its segment.
type Block struct {
	span
	memory device.Memory
	queue  *device.Queue
	serial uint64 // never used twice in a pool
}

// Memory returns the block's bytes, exactly as many as were asked for. They go
// back through [Pool.Free], never through the Memory's own Free.
// Using them once they are freed is not detected.
func (b Block) Memory() device.Memory { return b.memory }

// Alloc returns a block of undefined contents for work that is queued on queue
// from now on. Work that was queued there before may still be using it, so
// other queues and the host must first wait for this queue. With a nil queue,
// nothing is using the block and anyone may at once.
//
// Alloc waits for work only if the pool cannot grow, and then only for work on
// freed memory. Where there is none it fails with [device.ErrOutOfMemory].
func (p *Pool) Alloc(ctx context.Context, size int64, queue *device.Queue) (block Block, err error) {
	if !p.made() {
		return Block{}, errNotMade
	}
	if size <= 0 || size > maxBlockBytes {
		return Block{}, invalid("allocate %d bytes: the size must be from 1 to %d", size, int64(maxBlockBytes))
	}
	var from *site
	if p.opts.TraceLeaks {
		from = callSite()
	}
	block.queue = queue
	rounded := roundUp(size, alignment)
	p.mu.Lock()
	defer p.mu.Unlock()
	if st := p.stashOf(queue); st != nil && !p.closed && size <= p.opts.BypassBytes && p.reuse(&block.span, rounded, st) {
		p.stats.Hits++
	} else if block.span, err = p.miss(ctx, size, queue); err != nil {
		return Block{}, err
	}
	p.stats.Blocks++
	p.stats.UsedBytes += rounded
	p.stats.PeakUsedBytes = max(p.stats.PeakUsedBytes, p.stats.UsedBytes)
	block.serial = p.nodes.issue(block.id)
	if from != nil {
		p.sites[block.id] = *from
	}
	if block.memory, err = block.segment.memory.Slice(block.offset, size); err != nil {
		// The device was closed, or a user freed the whole segment's Memory.
		_ = p.free(&block, rounded, nil)
		return Block{}, fmt.Errorf("the pool's own %w", err)
	}
	return block, nil
}

// reuse takes memory that the stash's queue may have without asking anyone.
func (p *Pool) reuse(into *span, size int64, st *stash) bool {
	if cached := st.cache.pop(size); cached != nil {
		*into = *cached
	} else {
		n := p.atRest.closerFit(st.closerFit(nil, size), size)
		if n == nil {
			return false
		}
		p.nodes.cut(n, size)
		into.set(n)
	}
	p.occupy(into.segment)
	return true
}

// closerFit returns a node of the stash that fits better than best, or else best.
func (st *stash) closerFit(best *node, size int64) *node {
	if st.shared.usedRows != 0 {
		best = closer(best, st.shared.find(size), size)
	}
	if st.tailored.usedRows != 0 {
		best = closer(best, st.tailored.find(size), size)
	}
	return best
}

func closer(best, n *node, size int64) *node {
	if n != nil && (best == nil || n.size < best.size) && n.segment.suits(size) {
		return n
	}
	return best
}

// Free gives a block back, and does not wait for the work on it. That work
// must be queued already, on the block's own queue or on the further ones. The
// block is reused at once by a queue that is its only user, and by others once
// that work is over.
//
// A second Free gets [device.ErrClosed] and another pool's block
// [device.ErrInvalid]. Neither changes anything.
func (p *Pool) Free(block Block, further ...*device.Queue) error {
	if !p.made() {
		return errNotMade
	}
	if block.segment == nil {
		return invalid("free the zero Block")
	}
	if block.segment.pool != p {
		return invalid("free a block of %d bytes that another pool allocated", block.memory.Size())
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.free(&block, roundUp(block.memory.Size(), alignment), further)
}

func (p *Pool) free(block *Block, size int64, further []*device.Queue) error {
	for p.stashOf(block.queue) == nil || !p.admitted(further) {
		if err := p.admit(append([]*device.Queue{block.queue}, further...)...); err != nil {
			return err
		}
	}
	if p.closed {
		return errClosed
	}
	if p.nodes.serials[block.id] != block.serial {
		return fmt.Errorf("block of %d bytes: %w", block.memory.Size(), device.ErrClosed)
	}
	p.nodes.serials[block.id] = 0
	p.stats.Blocks--
	p.stats.UsedBytes -= size
	st := p.stashOf(block.queue)
	switch own := st.stamp(); {
	case block.segment.purpose == bypass:
		return p.freeBypassed(p.usedBy(block.node, own, further))
	case len(further) > 0:
		p.handOver(p.usedBy(block.node, own, further), st)
	case st.cache.push(&block.span, size):
	case size <= p.stats.UsedBytes/minorDivisor:
		p.mergeSoon(block.node, st)
	default:
		p.nodes.merge(block.node, st, own.epoch)
	}
	p.vacate(block.segment)
	return nil
}

func (p *Pool) usedBy(n *node, own use, further []*device.Queue) *node {
	n.uses = own.addTo(n.uses[:0])
	for _, queue := range further {
		n.uses = p.stashOf(queue).stamp().addTo(n.uses)
	}
	return n
}

// handOver files a node that may not return to its allocator's stash by itself.
// Fences start before anyone misses it: between queues that are never idle,
// each miss would find the last fence too old, and grow the pool.
func (p *Pool) handOver(n *node, allocator *stash) {
	if len(n.uses) > 1 || len(n.uses) == 1 && n.uses[0].stash != allocator {
		p.handedOver += n.size
	}
	if p.file(n); p.handedOver > p.stats.ReservedBytes/8 {
		p.handedOver = 0
		for _, st := range p.stashes {
			p.want(st.lastUse())
		}
	}
}
