package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/device"
)

// maxReadyBytes is how far releases may lag before the pool stops growing. A
// loop over bypassed blocks could otherwise outrun them and fill the device.
const maxReadyBytes = 1 << 30

// Trim gives back segments without a live block until at most keepBytes of the
// pool are unused. It waits for the work on them, and on a GPU the driver then
// waits for all running kernels. If ctx ends first, they still go back.
func (p *Pool) Trim(ctx context.Context, keepBytes int64) error {
	if !p.made() {
		return errNotMade
	}
	if keepBytes < 0 {
		return invalid("trim to %d bytes", keepBytes)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return errClosed
	}
	for _, s := range p.shrinkTo(p.stats.UsedBytes + min(keepBytes, p.stats.ReservedBytes)) {
		if err := p.awaitUntil(ctx, func() bool { return s.gone }); err != nil {
			return err
		}
	}
	err := p.failure
	p.failure = nil
	return err
}

// shrinkTo sends empty segments on their way until at most size bytes are kept.
// Those at rest go first, and of them the smallest, which serve fewest requests.
func (p *Pool) shrinkTo(size int64) (leaving []*segment) {
	p.flushAll()
	cost := func(s *segment) int64 {
		if s.first.freeIn(p.atRest) && s.first.after == nil {
			return s.size
		}
		return s.size + maxBlockBytes
	}
	for _, s := range slices.SortedFunc(slices.Values(p.empty), func(a, b *segment) int { return cmp.Compare(cost(a), cost(b)) }) {
		if p.keptBytes() <= size {
			break
		}
		p.unlistEmpty(s)
		p.nodes.claim(s.first, s.size)
		p.retire(s)
		p.file(s.first)
		leaving = append(leaving, s)
	}
	return leaving
}

// retire marks a segment as leaving. It is one node, without a home.
func (p *Pool) retire(s *segment) {
	s.leaving = true
	p.leavingBytes += s.size
	delete(p.segments, s)
	for _, u := range s.first.uses {
		p.want(u)
	}
}

func (p *Pool) freeBypassed(n *node) error {
	if p.retire(n.segment); len(n.uses) == 0 {
		return p.release(n.segment)
	}
	p.file(n)
	return nil
}

// releaseSoon leaves a segment to the one goroutine that releases them, since
// each release can hold a thread for as long as kernels run.
func (p *Pool) releaseSoon(s *segment) {
	p.ready, p.readyBytes = append(p.ready, s), p.readyBytes+s.size
	if p.releasing {
		return
	}
	p.releasing = true
	p.background.Go(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		for len(p.ready) > 0 {
			next := p.ready[0]
			p.ready, p.readyBytes = p.ready[1:], p.readyBytes-next.size
			p.signal()
			if err := p.release(next); p.failure == nil {
				p.failure = err
			}
		}
		p.releasing = false
	})
}

// release gives up the lock meanwhile. A segment that the upstream fails to
// take is forgotten all the same: nothing says that it is still usable.
func (p *Pool) release(s *segment) (err error) {
	p.unlocked(func() { err = p.upstream.Free(s.memory) })
	p.nodes.put(s.first)
	s.gone = true
	p.leavingBytes -= s.size
	p.stats.ReservedBytes -= s.size
	p.stats.UpstreamFrees++
	p.signal()
	// A device that closed first has released everything itself.
	if err == nil || errors.Is(err, device.ErrClosed) {
		return nil
	}
	return fmt.Errorf("pool: give %s back: %w", bytesText(s.size), err)
}
