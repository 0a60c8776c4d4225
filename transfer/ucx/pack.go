package ucx

import (
	"cmp"
	"encoding/binary"
	"runtime/debug"

	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
	"github.com/telpher-io/telpher/transfer/ucx/internal/ucp"
)

// An operation costs more than copying a small piece twice. So small pieces of host memory travel
// many to an active message, in a pack, which the target answers. docs/reference/protocols.md has the layout.
const (
	// maxPackedBytes is the longest piece that is packed.
	maxPackedBytes = 16 << 10
	// packBytes leaves room for UCX's headers in one segment.
	packBytes = 63 << 10
	// putMessages may share a pack, since an answer costs a sixth of a full message.
	putMessages = 8
	// maxPacks is how many a link has unanswered. It starts none while UCX has maxUnsent messages, whose bytes would leave the cache.
	maxPacks, maxUnsent = 32, 4

	packHeadBytes   = 8
	packPieceBytes  = 20
	answerHeadBytes = 5
)

var order = binary.LittleEndian

// A pack is some pieces of a request, on their way.
type pack struct {
	request  *request
	pieces   []transport.Piece
	answered bool
}

// packable returns as many of pieces as one message takes.
func (r *request) packable(pieces []transport.Piece, longest int64) []transport.Piece {
	room := int64(packBytes - packHeadBytes)
	for i, piece := range pieces {
		room -= packPieceBytes + piece.Size
		if room < 0 || piece.Size > longest || r.list.Locals[piece.Local].Bytes == nil || r.list.Remotes[piece.Remote].(*remote).Type != ucp.Host {
			return pieces[:i]
		}
	}
	return pieces
}

// postPack sends the request's next pieces, of which the first fill a message.
func (r *request) postPack(s *session, first []transport.Piece) (f flight, err error) {
	messages, start := append(make([][]transport.Piece, 0, putMessages), first), r.piece
	for r.piece += len(first); r.direction == transport.Put && len(messages) < putMessages; {
		next := r.packable(r.list.Pieces[r.piece:], s.packedBytes)
		if len(next) == 0 {
			break
		}
		messages, r.piece = append(messages, next), r.piece+len(next)
	}
	s.lastPack++
	f.pack = &pack{request: r, pieces: r.list.Pieces[start:r.piece]}
	s.packs[s.lastPack] = f.pack
	for _, pieces := range messages {
		buffer := s.sending.buffer()
		message, size := r.encode(append(order.AppendUint32(buffer[:0], s.lastPack), byte(r.direction), byte(len(messages))), pieces)
		operation, err := s.endpoint.Send(message)
		if err != nil {
			return f, err
		}
		s.sending, f.bytes = append(s.sending, outgoing{operation, buffer}), f.bytes+size
	}
	return f, nil
}

// encode appends a count, the pieces and a put's bytes. Where it cannot read those, it leaves all out, and the request fails.
func (r *request) encode(head []byte, pieces []transport.Piece) (message []byte, size int64) {
	message = order.AppendUint16(head, uint16(len(pieces)))
	for _, piece := range pieces {
		region := r.list.Remotes[piece.Remote].(*remote).region
		message = order.AppendUint32(order.AppendUint64(order.AppendUint64(message, region), uint64(piece.RemoteOffset)), uint32(piece.Size))
		size += piece.Size
	}
	if r.direction == transport.Get {
		return message, size
	}
	if err := r.copyLocals(pieces, message[len(message):][:size]); err != nil {
		r.cutShort = cmp.Or(r.cutShort, err)
		return order.AppendUint16(head, 0), 0
	}
	return message[:int64(len(message))+size], size
}

// copyLocals fills a put's payload, or empties a get's.
func (r *request) copyLocals(pieces []transport.Piece, payload []byte) (err error) {
	defer memory.CatchFault(&err, debug.SetPanicOnFault(true))
	for _, piece := range pieces {
		switch local := r.list.Locals[piece.Local].Bytes[piece.LocalOffset:][:piece.Size]; {
		case len(payload) < len(local):
			return fault.Invalidf("the peer's answer to a pack is cut short")
		case r.direction == transport.Put:
			copy(payload, local)
		default:
			copy(local, payload)
		}
		payload = payload[piece.Size:]
	}
	return nil
}

// takeAnswer is the initiator's ucp.Handler.
func (s *session) takeAnswer(answer []byte, _ ucp.Sender) {
	if len(answer) < answerHeadBytes {
		return
	}
	number, refused, body := order.Uint32(answer), answer[4] != 0, answer[answerHeadBytes:]
	p := s.packs[number]
	if p == nil {
		return
	}
	delete(s.packs, number)
	p.answered = true
	if r := p.request; refused {
		r.cutShort = cmp.Or(r.cutShort, fault.Decode(body))
	} else if r.direction == transport.Get {
		r.cutShort = cmp.Or(r.cutShort, r.copyLocals(p.pieces, body))
	}
}
