package kvcache

import (
	"context"
	"fmt"
	"sync"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// pins page-locks an arena for one device, a segment at a time in the background,
// so that start-up does not wait. A segment that a job needs goes first.
type pins struct {
	arena    *arena.Arena
	device   *device.Device
	life     context.Context
	end      context.CancelCauseFunc
	segments []pinnedSegment
}

type pinnedSegment struct {
	start sync.Once
	// done closes when memory or err is set.
	done   chan struct{}
	memory device.Memory
	err    error
}

func startPins(ctx context.Context, a *arena.Arena, dev *device.Device) *pins {
	p := &pins{arena: a, device: dev, segments: make([]pinnedSegment, len(a.Nodes))}
	p.life, p.end = context.WithCancelCause(ctx)
	for i := range p.segments {
		p.segments[i].done = make(chan struct{})
	}
	go func() {
		near := dev.Info().NUMANode
		for _, wantNear := range []bool{true, false} {
			for i, node := range a.Nodes {
				if (node == near) == wantNear {
					_, _ = p.segment(p.life, i) // The job that needs the segment reports its error.
				}
			}
		}
	}()
	return p
}

func (p *pins) segment(ctx context.Context, i int) (device.Memory, error) {
	s := &p.segments[i]
	s.start.Do(func() { go p.pin(i) })
	select {
	case <-s.done:
		return s.memory, s.err
	case <-ctx.Done():
		return device.Memory{}, context.Cause(ctx)
	}
}

func (p *pins) pin(i int) {
	s := &p.segments[i]
	defer close(s.done)
	p.arena.Warm(p.life, i)
	if s.err = context.Cause(p.life); s.err != nil {
		return
	}
	if s.memory, s.err = p.device.Register(p.arena.Slice(p.arena.Segment(i))); s.err != nil {
		s.err = fmt.Errorf("page-locking segment %d of the arena: %w", i, s.err)
	}
}

// memory returns extents as the device sees them.
func (p *pins) memory(ctx context.Context, extents []arena.Extent) ([]device.Memory, error) {
	memory := make([]device.Memory, len(extents))
	for i, e := range extents {
		index, offset := p.arena.Locate(e)
		segment, err := p.segment(ctx, index)
		if err != nil {
			return nil, err
		}
		if memory[i], err = segment.Slice(offset, e.Size); err != nil {
			return nil, err
		}
	}
	return memory, nil
}

// close unlocks the segments. No move may use them any more.
func (p *pins) close() {
	p.end(proto.ErrClosed)
	for i := range p.segments {
		s := &p.segments[i]
		s.start.Do(func() {
			s.err = proto.ErrClosed
			close(s.done)
		})
		if <-s.done; s.err == nil {
			_ = s.memory.Free() // Fails only if the device is closed or lost, which has unlocked it.
		}
	}
}
