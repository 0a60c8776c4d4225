package partmover

import (
	"cmp"

	"github.com/telpher-io/telpher/device"
)

// A bus carries one direction's copies in order, and lets the engine's own through between them.
//
// A GPU's copy engine stays with a queue for as long as that has a copy ready, whatever the priorities.
// So copies go in pieces, to two queues in turn, and each piece waits for the one before. That needs no help from the host.
type bus struct {
	*tuning
	queues   [2]*device.Queue
	turn     int
	dst, src []device.Memory // the piece at hand
}

func newBus(r *resources) *bus {
	return &bus{queues: [2]*device.Queue{r.queue(), r.queue()}, tuning: &r.tuning}
}

// next returns the queue that the next copies will start on. It already waits for all earlier ones.
func (b *bus) next() *device.Queue { return b.queues[b.turn] }

// carry queues copies as the flight's span of DMA. It uses the lists up.
func (b *bus) carry(f *flight, dst, src []device.Memory) {
	var left int64
	for _, memory := range src {
		left += memory.Size()
	}
	f.begin(&f.dma, b.next())
	last := b.next()
	for pieces := (left + b.pieceBytes - 1) / b.pieceBytes; pieces > 0 && f.err == nil; pieces-- {
		size := left
		if pieces > 1 {
			size = left / pieces
			size += -size & (lineBytes - 1)
		}
		if dst, src, f.err = b.cut(dst, src, size); f.err == nil {
			last, left = b.next(), left-size
			f.err = b.send()
		}
	}
	f.end(&f.dma, last)
}

// cut moves the first size bytes of the lists into the piece, and returns the rest.
func (b *bus) cut(dst, src []device.Memory, size int64) (_, _ []device.Memory, err error) {
	slice := func(m device.Memory, offset, size int64) device.Memory {
		piece, failure := m.Slice(offset, size)
		err = cmp.Or(err, failure)
		return piece
	}
	b.dst, b.src = b.dst[:0], b.src[:0]
	for ; len(src) > 0 && src[0].Size() <= size; dst, src = dst[1:], src[1:] {
		b.dst, b.src, size = append(b.dst, dst[0]), append(b.src, src[0]), size-src[0].Size()
	}
	if size > 0 {
		rest := src[0].Size() - size
		b.dst, b.src = append(b.dst, slice(dst[0], 0, size)), append(b.src, slice(src[0], 0, size))
		dst[0], src[0] = slice(dst[0], size, rest), slice(src[0], size, rest)
	}
	return dst, src, err
}

// send queues the piece, and passes the turn on.
func (b *bus) send() error {
	if err := b.next().CopyBatch(b.dst, b.src); err != nil {
		return err
	}
	sent, err := b.next().Record()
	if err != nil {
		return err
	}
	defer sent.Close()
	b.turn = 1 - b.turn
	return b.next().WaitFor(sent)
}
