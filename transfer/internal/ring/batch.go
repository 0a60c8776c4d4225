package ring

import (
	"encoding/binary"
	"fmt"

	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// A batch takes no further command once it has this much, so that its signals do not wait for ever more data.
const (
	batchBytes  = 64 << 20
	batchPieces = 1 << 16
)

// A batch is a run of one channel's commands: a list for each direction, and one sum for each signal.
type batch struct {
	handle  *Handle
	pieces  [2][]transport.Piece
	bytes   int64
	signals []Signal
	places  map[word]int
	// values are the bytes of inline writes and pockets. valuesAt says where they begin, to the carrier.
	values   []byte
	valuesAt transport.Piece
	overlay  overlay
}

type word struct {
	remote uint32
	offset int64
}

// A Signal is all that a batch adds to one word. Remote is as in a piece.
type Signal struct {
	Remote uint32
	Offset int64
	Delta  uint64
}

// fill replaces the batch with the commands from a ticket on, and returns the ticket after them.
func (b *batch) fill(q queue, ticket uint64) (uint64, error) {
	b.pieces[transport.Put], b.pieces[transport.Get] = b.pieces[transport.Put][:0], b.pieces[transport.Get][:0]
	// Growing a new map would be half the work of a signal, and clear would cost every batch as much as the largest.
	for _, s := range b.signals {
		delete(b.places, word{s.Remote, s.Offset})
	}
	b.bytes, b.signals, b.values = 0, b.signals[:0], b.values[:0]
	for end := ticket + uint64(len(q.commands)); ticket < end; ticket++ {
		c, whole := q.read(ticket)
		if !whole || c.op != opAdd && (b.bytes >= batchBytes || len(b.pieces[transport.Put])+len(b.pieces[transport.Get]) >= batchPieces) {
			break
		}
		// The kernel has checked its call. But a stray write can reach the ring, and transports trust their ranges.
		if status := b.add(c, q.pocket(ticket, uint64(c.bytes)+c.amount)); status != OK {
			return 0, fmt.Errorf("the ring is damaged, and holds %+v: %w", c, status.Err())
		}
	}
	b.pieces[transport.Put] = b.overlay.resolve(b.pieces[transport.Put])
	return ticket, nil
}

func (b *batch) add(c command, pocket []byte) Status {
	spec := &b.handle.spec
	switch {
	case c.op < opPut || c.op > opAdd:
		return BadIndex
	case c.op == opPutAll:
		return b.addAll(opPut)
	case c.op == opGetAll:
		return b.addAll(opGet)
	}
	if _, status := find(b.handle.table, len(spec.Pairs), c); status != OK {
		return status
	}
	offset := int64(c.offset)
	switch c.op {
	case opPut, opGet:
		p := spec.Pairs[c.index].Piece
		p.LocalOffset, p.RemoteOffset, p.Size = p.LocalOffset+offset, p.RemoteOffset+offset, int64(c.amount)
		b.addPiece(transport.Direction(c.op-opPut), p)
	case opPutPocket:
		if pocket = pocket[c.bytes:]; c.amount > uint64(len(pocket)) {
			return BadRange
		}
		return b.addValue(spec.Pairs[c.index].Piece, offset, pocket[:c.amount])
	case opWrite:
		return b.addValue(spec.Inline[c.index].Piece, offset, binary.LittleEndian.AppendUint64(nil, c.amount)[:c.bytes])
	case opAdd:
		p := spec.Inline[c.index].Piece
		b.addSignal(word{p.Remote, p.RemoteOffset + offset}, c.amount)
	}
	return OK
}

// addValue adds a put of bytes that have come through the ring.
func (b *batch) addValue(to transport.Piece, offset int64, value []byte) Status {
	if len(value) > cap(b.values)-len(b.values) {
		return BadRange
	}
	to.Local, to.LocalOffset = b.valuesAt.Local, b.valuesAt.LocalOffset+int64(len(b.values))
	to.RemoteOffset, to.Size = to.RemoteOffset+offset, int64(len(value))
	b.values = append(b.values, value...)
	b.addPiece(transport.Put, to)
	return OK
}

// addAll adds the pairs that the kernel has not copied itself.
func (b *batch) addAll(op uint8) Status {
	for i, e := range b.handle.spec.Pairs {
		if e.Remote == 0 {
			if status := b.add(command{op: op, index: uint32(i), amount: uint64(e.Piece.Size)}, nil); status != OK {
				return status
			}
		}
	}
	return OK
}

func (b *batch) addPiece(direction transport.Direction, p transport.Piece) {
	if p.Size > 0 {
		b.pieces[direction], b.bytes = transport.AppendPiece(b.pieces[direction], p), b.bytes+p.Size
	}
}

func (b *batch) addSignal(w word, delta uint64) {
	place, known := b.places[w]
	if !known {
		place = len(b.signals)
		b.places[w], b.signals = place, append(b.signals, Signal{Remote: w.remote, Offset: w.offset})
	}
	b.signals[place].Delta += delta
}
