package ucx

import (
	"cmp"
	"runtime/debug"

	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
	"github.com/telpher-io/telpher/transfer/ucx/internal/ucp"
)

var errMalformedPack = fault.Invalidf("a malformed pack")

// An unpacker is the target's end of a session's packs. It belongs to the server's loop.
type unpacker struct {
	area    func(id uint64) *memory.Area
	sending outbox
	// begun has the packs of which some messages are still to come, in any order.
	begun map[uint32]progress
}

type progress struct {
	messages byte
	failure  error
}

// takePack is the target's ucp.Handler.
func (u *unpacker) takePack(message []byte, from ucp.Sender) {
	if len(message) < packHeadBytes || from == 0 {
		return
	}
	afterReceiving()
	buffer := u.sending.buffer()
	reply, err := u.carryOut(message, append(append(buffer[:0], message[:4]...), 0))
	whole, err := u.count(order.Uint32(message), message[5], err)
	if !whole {
		packBuffers.Put(buffer)
		return
	}
	if err != nil {
		reply = append(append(buffer[:4], 1), fault.Encode(err)...)
	}
	beforeSending()
	// An answer that cannot be sent has lost its connection, which the initiator notices.
	operation, _ := from.Answer(reply)
	u.sending = append(u.sending, outgoing{operation, buffer})
}

// count notes one of a pack's messages. It reports whether an answer is due, and the pack's first failure.
func (u *unpacker) count(number uint32, messages byte, err error) (whole bool, failure error) {
	p := u.begun[number]
	delete(u.begun, number)
	switch p = (progress{p.messages + 1, cmp.Or(p.failure, err)}); {
	case p.messages >= messages:
		return true, p.failure
	case len(u.begun) == maxPacks:
		return true, errMalformedPack
	}
	u.begun[number] = p
	return false, nil
}

// carryOut copies a pack's pieces, and appends those of a get to reply.
func (u *unpacker) carryOut(message, reply []byte) (_ []byte, err error) {
	direction, end := transport.Direction(message[4]), packHeadBytes+int(order.Uint16(message[6:]))*packPieceBytes
	if direction > transport.Get || end > len(message) {
		return nil, errMalformedPack
	}
	isPut := direction == transport.Put
	var area *memory.Area
	defer func() {
		if area != nil {
			area.Leave()
		}
	}()
	defer memory.CatchFault(&err, debug.SetPanicOnFault(true))
	for pieces, payload := message[packHeadBytes:end], message[end:]; len(pieces) > 0; pieces = pieces[packPieceBytes:] {
		id, offset, size := order.Uint64(pieces), int64(order.Uint64(pieces[8:])), int(order.Uint32(pieces[16:]))
		if area == nil || area.ID != id {
			if area != nil {
				area.Leave()
			}
			if area, err = u.enter(id, isPut); err != nil {
				return nil, err
			}
		}
		if err := area.CheckRange(offset, int64(size)); err != nil {
			return nil, err
		}
		switch place := area.Bytes[offset:][:size]; {
		case isPut && size <= len(payload):
			payload = payload[copy(place, payload):]
		case !isPut && size <= cap(reply)-len(reply):
			reply = append(reply, place...)
		default:
			return nil, errMalformedPack
		}
	}
	return reply, nil
}

func (u *unpacker) enter(id uint64, isPut bool) (*memory.Area, error) {
	need := memory.Read
	if isPut {
		need = memory.Write
	}
	area := u.area(id)
	if area != nil {
		if err := area.CheckAccess(need); err != nil {
			return nil, err
		} else if area.Bytes == nil {
			return nil, errMalformedPack
		} else if area.Enter() {
			return area, nil
		}
	}
	return nil, fault.Errorf(fault.ErrStale, "the peer has deregistered the region")
}
