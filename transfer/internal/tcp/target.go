package tcp

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// batchBytes is how much of small frames may share a write.
const batchBytes = 64 << 10

var errUnregistered = fault.Errorf(fault.ErrStale, "the peer has no such region: it was deregistered, or the peer has restarted")

// Serve answers a stream's frames, in order, until it ends.
func (t *Transport) Serve(peer transport.Peer, stream net.Conn) {
	w, err := t.newWire(peer.Life(), stream)
	if err == nil {
		defer w.close()
	}
	s := &server{wire: w, env: &t.env, life: peer.Life(), areas: map[uint64]*memory.Area{}}
	for err == nil {
		err = s.serveFrame()
	}
	if !hungUp(err) && s.life.Err() == nil {
		t.env.Log.Warn("closed a peer's stream", "peer", stream.RemoteAddr(), "error", err)
	}
}

// A server is the target's end of a stream.
type server struct {
	wire
	env  *transport.Env
	life context.Context

	// These describe the current frame.
	spans   []memory.Span
	areas   map[uint64]*memory.Area
	entered []*memory.Area
}

func (s *server) serveFrame() error {
	h, err := s.in.head()
	if err != nil {
		return err
	}
	if err := h.checkRequest(); err != nil {
		return err
	}
	if h.weight() > batchBytes {
		if err := s.flush(); err != nil {
			return err
		}
	}
	sums, err := s.countSums(h)
	if err != nil {
		return err
	}
	pieces, err := s.in.next(int64(h.pieces) * pieceBytes)
	if err != nil {
		return err
	}
	defer s.forget()
	refused := s.admit(h, pieces)
	if errors.Is(refused, errMalformed) {
		return refused
	}
	switch h.op {
	case opPut:
		refused, err = s.put(h, refused)
	case opPutAndAdd:
		refused, err = s.putAndAdd(h, sums, refused)
	case opGet:
		refused = s.get(h, pieces, refused)
	default:
		refused, err = s.atomic(h, refused)
	}
	if err != nil {
		return err
	}
	if refused != nil {
		why := fault.Encode(refused)
		s.out.own = append(head{op: opRefused, size: int64(len(why))}.appendTo(s.out.own), why...)
	}
	if s.out.borrows() || len(s.out.own) >= batchBytes || len(s.in.unread) < headBytes {
		return s.flush()
	}
	return nil
}

func (s *server) flush() error { return s.out.flush(s.release) }

// admit checks every piece of a frame, and holds their areas if all pass.
func (s *server) admit(h head, pieces []byte) error {
	var area *memory.Area
	var size int64
	for ; len(pieces) > 0; pieces = pieces[pieceBytes:] {
		p := parsePiece(pieces)
		if area == nil || area.ID != p.area {
			var err error
			if area, err = s.find(h.op, p); err != nil {
				return err
			}
		}
		if err := area.CheckRange(p.offset, p.size); err != nil {
			return err
		}
		if p.size == 0 {
			return fmt.Errorf("%w: an empty piece", errMalformed)
		}
		s.spans, size = append(s.spans, memory.Span{Area: area, Offset: p.offset, Size: p.size}), size+p.size
	}
	if size != h.size {
		return fmt.Errorf("%w: pieces of %d bytes in a frame of %d", errMalformed, size, h.size)
	}
	return s.hold()
}

func (s *server) find(op opcode, p piece) (*memory.Area, error) {
	if area := s.areas[p.area]; area != nil {
		return area, nil
	}
	area := s.env.Area(p.area)
	if area == nil {
		return nil, errUnregistered
	}
	s.areas[p.area] = area
	switch op {
	case opPut, opPutAndAdd:
		return area, area.CheckAccess(memory.Write)
	case opGet:
		return area, area.CheckAccess(memory.Read)
	}
	return area, area.CheckAtomic(p.offset)
}

func (s *server) hold() error {
	for _, area := range s.areas {
		if !area.Enter() {
			s.release()
			return errUnregistered
		}
		s.entered = append(s.entered, area)
	}
	return nil
}

func (s *server) release() {
	for _, area := range s.entered {
		area.Leave()
	}
	clear(s.entered)
	s.entered = s.entered[:0]
}

// forget keeps an idle stream from pinning a deregistered area's memory.
func (s *server) forget() {
	s.release()
	clear(s.areas)
	clear(s.spans)
	s.spans = s.spans[:0]
}

func (s *server) put(h head, refused error) (failed, broken error) {
	if refused != nil {
		return refused, s.in.discard(h.size)
	}
	if failed, broken = s.in.land(s.life, s.spans, h.size, s); failed == nil {
		s.out.own = head{op: opDone}.appendTo(s.out.own)
	}
	return failed, broken
}

func (s *server) get(h head, pieces []byte, refused error) error {
	if refused != nil {
		return refused
	}
	start := len(s.out.own)
	s.out.own = head{op: opDone, size: h.size}.appendTo(s.out.own)
	var err error
	if s.stream.ChecksGets() {
		err = s.out.loadChecked(s.life, s.spans, h.size, pieces)
	} else {
		err = s.out.load(s.life, s.spans, h.size)
	}
	if err != nil {
		s.out.own = s.out.own[:start]
	}
	return err
}

func (s *server) atomic(h head, refused error) (failed, broken error) {
	s.release() // The operands may be long in coming.
	operands, err := s.in.next(operandsBytes)
	if refused != nil || err != nil {
		return refused, err
	}
	if err := s.hold(); err != nil {
		return err, nil
	}
	op := memory.Atomic{Swap: h.op == opSwap, Compare: order.Uint64(operands), Value: order.Uint64(operands[wordBytes:])}
	old, err := s.env.Engine.Atomic(s.life, s.spans[0].Area, s.spans[0].Offset, op)
	if err == nil {
		s.out.own = order.AppendUint64(head{op: opDone, size: wordBytes}.appendTo(s.out.own), old)
	}
	return err, nil
}
