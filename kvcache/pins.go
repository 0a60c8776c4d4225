package kvcache

import (
	"context"
	"fmt"
	"sync"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// pinBytes is how much one call page-locks. CUDA takes about 2 ms for it, during which no other thread can use the driver.
const pinBytes = 32 << 20

// pinPacer is shared, because the driver's lock is the whole process's.
var pinPacer = newPacer()

// A registrar is what pins needs of a device.
type registrar interface {
	Info() device.Info
	Register(b []byte) (device.Memory, error)
}

// pins page-locks an arena for one device, a piece at a time in the background,
// so that start-up does not wait. A piece that a job needs goes first.
type pins struct {
	arena      *arena.Arena
	device     registrar
	pacer      *pacer
	pieceBytes int64
	life       context.Context
	end        context.CancelCauseFunc
	workers    sync.WaitGroup
	// pieces has those of each segment.
	pieces [][]pinnedPiece
}

type pinnedPiece struct {
	arena.Extent
	wanted sync.Once
	// done closes when memory or err is set, which happens only in the pacer's turn.
	done   chan struct{}
	memory device.Memory
	err    error
}

func startPins(ctx context.Context, a *arena.Arena, dev *device.Device) *pins {
	return startPacedPins(ctx, a, dev, pinPacer, pinBytes)
}

func startPacedPins(ctx context.Context, a *arena.Arena, dev registrar, pacer *pacer, pieceBytes int64) *pins {
	p := &pins{arena: a, device: dev, pacer: pacer, pieceBytes: pieceBytes, pieces: make([][]pinnedPiece, len(a.Nodes))}
	p.life, p.end = context.WithCancelCause(ctx)
	for i := range p.pieces {
		segment := a.Segment(i)
		for at := int64(0); at < segment.Size; at += pieceBytes {
			extent := arena.Extent{Offset: segment.Offset + at, Size: min(pieceBytes, segment.Size-at)}
			p.pieces[i] = append(p.pieces[i], pinnedPiece{Extent: extent, done: make(chan struct{})})
		}
	}
	warmed := make(chan int, len(p.pieces))
	p.workers.Go(func() { p.warm(warmed) })
	p.workers.Go(func() {
		for segment := range warmed {
			for i := range p.pieces[segment] {
				if piece := &p.pieces[segment][i]; !piece.isDone() {
					p.pacer.inBackground(p.life, func() { p.pin(piece) })
				}
			}
		}
	})
	return p
}

// warm faults the segments in, the nearest first. The driver would do that too, but under its lock.
func (p *pins) warm(warmed chan<- int) {
	defer close(warmed)
	near := p.device.Info().NUMANode
	for _, wantNear := range []bool{true, false} {
		for segment, node := range p.arena.Nodes {
			if (node == near) == wantNear && p.life.Err() == nil {
				p.arena.Warm(p.life, segment)
				warmed <- segment
			}
		}
	}
}

func (p *pins) pin(piece *pinnedPiece) {
	if piece.isDone() {
		return
	}
	defer close(piece.done)
	if piece.memory, piece.err = p.device.Register(p.arena.Slice(piece.Extent)); piece.err != nil {
		piece.err = fmt.Errorf("page-locking the arena at offset %d: %w", piece.Offset, piece.err)
	}
}

func (piece *pinnedPiece) isDone() bool {
	select {
	case <-piece.done:
		return true
	default:
		return false
	}
}

// hurry takes a piece out of its order. That runs apart from the job, which can then be cancelled at any time.
func (p *pins) hurry(segment int, piece *pinnedPiece) {
	piece.wanted.Do(func() {
		p.workers.Go(func() {
			p.arena.Warm(p.life, segment)
			p.pacer.urgently(p.life, func() { p.pin(piece) })
		})
	})
}

func (p *pins) await(ctx context.Context, piece *pinnedPiece) error {
	select {
	case <-piece.done:
		return piece.err
	case <-p.life.Done():
		return context.Cause(p.life)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// awaitAll waits for the background work, and does not hurry it.
func (p *pins) awaitAll(ctx context.Context) error {
	for _, pieces := range p.pieces {
		for i := range pieces {
			if err := p.await(ctx, &pieces[i]); err != nil {
				return err
			}
		}
	}
	return nil
}

// memory returns extents as the device sees them. They are cut at the pieces' borders, which no copy can cross.
func (p *pins) memory(ctx context.Context, extents []arena.Extent) ([]device.Memory, error) {
	memory := make([]device.Memory, 0, len(extents)+1)
	for _, e := range extents {
		segment, offset := p.arena.Locate(e)
		for end := offset + e.Size; offset < end; {
			piece, within := &p.pieces[segment][offset/p.pieceBytes], offset%p.pieceBytes
			if !piece.isDone() {
				p.hurry(segment, piece)
			}
			if err := p.await(ctx, piece); err != nil {
				return nil, err
			}
			part, err := piece.memory.Slice(within, min(end-offset, p.pieceBytes-within))
			if err != nil {
				return nil, err
			}
			memory, offset = append(memory, part), offset+part.Size()
		}
	}
	return memory, nil
}

// close unlocks the pieces. No job may use them any more.
func (p *pins) close() {
	p.end(proto.ErrClosed)
	p.workers.Wait()
	for _, pieces := range p.pieces {
		for i := range pieces {
			if piece := &pieces[i]; piece.isDone() && piece.err == nil {
				// The engine may be running, as when a server restarts.
				p.pacer.urgently(context.Background(), func() {
					_ = piece.memory.Free() // Fails only if the device is closed or lost, which has unlocked it.
				})
			}
		}
	}
}
