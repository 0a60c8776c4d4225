package buffer

import (
	"context"
	"iter"

	"github.com/telpher-io/telpher/device"
)

// A port is one end of a staged move. Unless the CPU can reach its place, bytes
// pass packed through two pinned slots, which the device and the CPU use in turn.
type port struct {
	place
	queue   *device.Queue // nil if the CPU reaches the place
	staging device.Memory
	busy    [2]*device.Event
}

// stage moves pieces by way of the host. While the CPU relays one batch, the
// source's device fetches the next and the target's delivers the last.
func (m *mover) stage(dst, src place, pieces iter.Seq[piece]) error {
	return m.through(dst, func(to *port) error {
		return m.through(src, func(from *port) error {
			var previous []piece
			slot := 0
			for batch := range batches(pieces, slotBytes) {
				if err := from.start(slot, batch, false); err != nil {
					return err
				}
				slot = 1 - slot
				if err := relay(to, from, slot, previous); err != nil {
					return err
				}
				previous = batch
			}
			return relay(to, from, 1-slot, previous)
		})
	})
}

func (m *mover) through(at place, work func(*port) error) (err error) {
	if at.bytes != nil {
		return holding(at.owner, func() error { return work(&port{place: at}) })
	}
	l := &m.links[at.member]
	if l.staging.Memory().Size() == 0 {
		allocator := m.context.members[at.member].allocator
		if l.staging, err = allocator.Alloc(context.Background(), device.Pinned, 2*slotBytes, nil); err != nil {
			return err
		}
	}
	return m.on(at.member, func(q *device.Queue) error {
		p := &port{place: at, queue: q, staging: l.staging.Memory()}
		return holding(p.staging, func() error { return firstOf(work(p), p.wait(0), p.wait(1)) })
	})
}

func relay(to, from *port, slot int, batch []piece) error {
	if len(batch) == 0 {
		return nil
	}
	if err := firstOf(from.wait(slot), to.wait(slot)); err != nil {
		return err
	}
	packed := int64(slot) * slotBytes
	for _, p := range batch {
		copyBytes(to.window(p.dst, packed, p.size), from.window(p.src, packed, p.size))
		packed += p.size
	}
	return to.start(slot, batch, true)
}

// window returns where the CPU finds a piece.
func (p *port) window(offset, packed, size int64) []byte {
	if p.queue == nil {
		return p.bytes[offset : offset+size]
	}
	return p.staging.Bytes()[packed : packed+size]
}

// start queues the copies between a slot and the device.
func (p *port) start(slot int, batch []piece, inward bool) (err error) {
	if p.queue == nil {
		return nil
	}
	legs, packed := make([]piece, len(batch)), int64(slot)*slotBytes
	for i, whole := range batch {
		if legs[i] = (piece{packed, whole.src, whole.size}); inward {
			legs[i] = piece{whole.dst, packed, whole.size}
		}
		packed += whole.size
	}
	dst, src := p.staging, p.memory
	if inward {
		dst, src = src, dst
	}
	if err := copyBatch(p.queue, dst, src, legs); err != nil {
		return err
	}
	p.busy[slot], err = p.queue.Record()
	return err
}

func (p *port) wait(slot int) error {
	event := p.busy[slot]
	if event == nil {
		return nil
	}
	p.busy[slot] = nil
	return firstOf(event.Wait(context.Background()), event.Close())
}
