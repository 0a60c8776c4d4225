package pool

import (
	"context"
	"errors"

	"github.com/telpher-io/telpher/device"
)

const (
	// segmentBytes is the unit in which GPUs map memory.
	segmentBytes = 2 << 20
	// A pool grows by at least one part in growthDivisor.
	growthDivisor = 16
)

// A purpose says which requests a segment serves.
type purpose int8

const (
	shared   purpose = iota // any
	tailored                // it was made for one large block, so small ones must not pin it
	bypass                  // none but its first
)

// A segment is one allocation of the upstream.
type segment struct {
	pool    *Pool
	memory  device.Memory
	size    int64
	first   *node
	purpose purpose
	live    int // blocks, and nodes being taken over
	emptyAt int // its index in the pool's list, while live is zero

	leaving, gone bool
}

func (s *segment) suits(size int64) bool {
	return s.purpose != tailored || size >= s.size/growthDivisor
}

// room is how much more the limit allows.
func (p *Pool) room() int64 {
	return (p.opts.LimitBytes - p.stats.ReservedBytes - p.growingBytes) &^ (alignment - 1)
}

// keptBytes is what stays reserved once the leaving segments are gone.
func (p *Pool) keptBytes() int64 { return p.stats.ReservedBytes - p.leavingBytes }

func (p *Pool) nextSegment(r *request) (int64, purpose) {
	if !r.pooled {
		return r.size, bypass
	}
	size, purpose := max(segmentBytes, p.keptBytes()/growthDivisor), shared
	if r.size > size {
		size, purpose = r.size, tailored
	}
	if r.frugal {
		return r.size, purpose
	}
	// A segment above the idle bound would go back each time it fell empty.
	return max(r.size, min(roundUp(size, segmentBytes), p.room(), p.opts.MaxIdleBytes&^(alignment-1))), purpose
}

// reserve adds an empty segment, and gives up the lock meanwhile.
func (p *Pool) reserve(ctx context.Context, size int64, purpose purpose) (*segment, error) {
	s := &segment{pool: p, size: size, purpose: purpose}
	var err error
	p.growingBytes += size
	p.unlocked(func() {
		if s.memory, err = p.upstream.Alloc(ctx, size); err == nil && s.memory.Size() < size {
			err = errors.Join(invalid("the upstream gave %d bytes for %d", s.memory.Size(), size), p.upstream.Free(s.memory))
		}
	})
	p.growingBytes -= size
	p.stats.UpstreamAllocs++
	if p.signal(); err != nil {
		return nil, err
	}
	p.stats.ReservedBytes += size
	p.stats.PeakReservedBytes = max(p.stats.PeakReservedBytes, p.stats.ReservedBytes)
	s.first = p.nodes.get()
	s.first.segment, s.first.offset, s.first.size, s.first.before, s.first.after = s, 0, size, nil, nil
	s.first.place(p.atRest, 0)
	p.segments[s] = struct{}{}
	p.listEmpty(s)
	return s, nil
}

func (p *Pool) listEmpty(s *segment) {
	s.emptyAt, p.empty = len(p.empty), append(p.empty, s)
}

func (p *Pool) unlistEmpty(s *segment) {
	last := p.empty[len(p.empty)-1]
	last.emptyAt, p.empty[s.emptyAt] = s.emptyAt, last
	p.empty = p.empty[:len(p.empty)-1]
}

func (p *Pool) occupy(s *segment) {
	if s.live++; s.live == 1 {
		p.unlistEmpty(s)
	}
}

func (p *Pool) vacate(s *segment) {
	if s.live--; s.live == 0 {
		p.listEmpty(s)
	}
	if len(p.empty) > 0 && p.keptBytes()-p.stats.UsedBytes > p.opts.MaxIdleBytes {
		p.shrinkTo(p.stats.UsedBytes + p.opts.MaxIdleBytes)
	}
	p.signal()
}
