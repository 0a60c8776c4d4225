package ucx

import (
	"cmp"
	"encoding/binary"
	"runtime/debug"
	"sync"

	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
	"github.com/telpher-io/telpher/transfer/ucx/internal/ucp"
)

// An operation costs more than copying a small piece twice. So small pieces of host memory travel
// many to an active message, a pack, which the target answers. docs/transfer-protocol.md has the layout.
const (
	// maxPackedBytes is the longest piece that is packed.
	maxPackedBytes = 16 << 10
	// packBytes leaves room for UCX's headers in one segment.
	packBytes = 63 << 10
	// maxPacks is about how many a link has unanswered.
	maxPacks = 64

	packHeadBytes   = 8
	packPieceBytes  = 20
	answerHeadBytes = 5
)

var order = binary.LittleEndian

type packBuffer [packBytes]byte

var packBuffers = sync.Pool{New: func() any { return new(packBuffer) }}

// A pack is some pieces of a request, on their way.
type pack struct {
	request  *request
	pieces   []transport.Piece
	buffer   *packBuffer
	answered bool
}

// packable returns as many of the request's next pieces as one pack takes.
func (r *request) packable(longest int64) []transport.Piece {
	pieces, room := r.list.Pieces[r.piece:], int64(packBytes-packHeadBytes)
	for i, piece := range pieces {
		room -= packPieceBytes + piece.Size
		if room < 0 || piece.Size > longest || r.list.Locals[piece.Local].Bytes == nil || r.list.Remotes[piece.Remote].(*remote).Type != ucp.Host {
			return pieces[:i]
		}
	}
	return pieces
}

// postPack sends the request's next pieces.
func (r *request) postPack(s *session, pieces []transport.Piece) (f flight, err error) {
	f.pack = &pack{request: r, pieces: pieces, buffer: packBuffers.Get().(*packBuffer)}
	r.piece += len(pieces)
	s.lastPack++
	message := order.AppendUint16(order.AppendUint16(order.AppendUint32(f.pack.buffer[:0], s.lastPack), uint16(r.direction)), uint16(len(pieces)))
	for _, piece := range pieces {
		region := r.list.Remotes[piece.Remote].(*remote).region
		message = order.AppendUint32(order.AppendUint64(order.AppendUint64(message, region), uint64(piece.RemoteOffset)), uint32(piece.Size))
		f.bytes += piece.Size
	}
	if r.direction == transport.Put {
		payload := message[len(message):][:f.bytes]
		if err := f.pack.copyLocals(payload); err != nil {
			r.cutShort, f.pack.answered = cmp.Or(r.cutShort, err), true
			return f, nil
		}
		message = message[:len(message)+len(payload)]
	}
	s.packs[s.lastPack] = f.pack
	f.operation, err = s.endpoint.Send(message)
	return f, err
}

// copyLocals fills a put's payload, or empties a get's.
func (p *pack) copyLocals(payload []byte) (err error) {
	defer memory.CatchFault(&err, debug.SetPanicOnFault(true))
	for _, piece := range p.pieces {
		switch local := p.request.list.Locals[piece.Local].Bytes[piece.LocalOffset:][:piece.Size]; {
		case len(payload) < len(local):
			return fault.Invalidf("the peer's answer to a pack is cut short")
		case p.request.direction == transport.Put:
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
		r.cutShort = cmp.Or(r.cutShort, p.copyLocals(body))
	}
}
