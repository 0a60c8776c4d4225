package tcp

import (
	"container/list"
	"context"
	"iter"

	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// A request is a put, get or atomic operation on its way through a link.
type request struct {
	ctx     context.Context
	op      opcode
	list    *transport.List
	gathers bool // Sending waits for a stage.
	onGPU   bool // It may take more streams.
	atomic  memory.Atomic
	old     uint64
	sums    int // how many of the last pieces are added to
	done    func(error)

	// The link's lock guards the rest.
	unwatch func() bool
	queue   *list.List
	place   *list.Element // nil once no more frames will be cut
	next    cursor
	uncut   int64
	stripe  int64
	frames  int // cut and not yet answered
	holds   int // users of the list and its memory
	err     error
	orphan  bool
	ended   bool
	later   *request // the next that has ended
}

func (r *request) answered() bool { return r.uncut == 0 && r.frames == 0 }

func (r *request) dequeue() {
	if r.place != nil {
		r.queue.Remove(r.place)
		r.place = nil
	}
}

// A cursor is a byte of a list.
type cursor struct {
	piece  int
	offset int64
}

// A frame is a stretch of a request's list.
type frame struct {
	head
	request *request
	from    cursor
	// piecesSum is the checksum of a checked get's pieces, as they were sent.
	piecesSum uint32
}

// cut takes the next frame.
func (r *request) cut() frame {
	f := frame{head: head{op: r.op}, request: r, from: r.next}
	for pieces := r.list.Pieces; f.size < r.stripe && f.pieces < maxFramePieces && r.next.piece < len(pieces); f.pieces++ {
		size := pieces[r.next.piece].Size - r.next.offset
		if room := r.stripe - f.size; size > room {
			size, r.next.offset = room, r.next.offset+room
		} else {
			r.next = cursor{piece: r.next.piece + 1}
		}
		f.size += size
	}
	r.uncut -= f.size
	return f
}

// all yields the frame's pieces, the first and last trimmed to it.
func (f *frame) all() iter.Seq[transport.Piece] {
	return func(yield func(transport.Piece) bool) {
		skipped, left := f.from.offset, f.size
		for _, p := range f.request.list.Pieces[f.from.piece:][:f.pieces] {
			p.LocalOffset, p.RemoteOffset, p.Size = p.LocalOffset+skipped, p.RemoteOffset+skipped, min(p.Size-skipped, left)
			if skipped, left = 0, left-p.Size; !yield(p) {
				return
			}
		}
	}
}

// appendTo encodes all of the frame but a put's payload.
func (f *frame) appendTo(b []byte) []byte {
	b = f.head.appendTo(b)
	if f.op == opPutAndAdd {
		b = order.AppendUint16(b, uint16(f.request.sums))
	}
	remotes := f.request.list.Remotes
	for p := range f.all() {
		b = piece{remotes[p.Remote].(*remote).id, p.RemoteOffset, p.Size}.appendTo(b)
	}
	if f.op == opAdd || f.op == opSwap {
		b = order.AppendUint64(order.AppendUint64(b, f.request.atomic.Compare), f.request.atomic.Value)
	}
	return b
}

func (f *frame) appendLocals(spans []memory.Span) []memory.Span {
	locals := f.request.list.Locals
	for p := range f.all() {
		spans = append(spans, memory.Span{Area: locals[p.Local], Offset: p.LocalOffset, Size: p.Size})
	}
	return spans
}

// A fifo is a queue of frames.
type fifo struct {
	frames []frame
	front  int
}

func (q *fifo) empty() bool  { return q.front == len(q.frames) }
func (q *fifo) peek() *frame { return &q.frames[q.front] }
func (q *fifo) push(f frame) { q.frames = append(q.frames, f) }

func (q *fifo) pop() frame {
	f := q.frames[q.front]
	if q.front++; 2*q.front >= len(q.frames) {
		kept := copy(q.frames, q.frames[q.front:])
		clear(q.frames[kept:])
		q.frames, q.front = q.frames[:kept], 0
	}
	return f
}
