package tcp

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/telpher-io/telpher/transfer/internal/fault"
)

const (
	maxFrameBytes  = 1 << 20 // which a stage has to hold
	maxFramePieces = 4096

	headBytes     = 8
	pieceBytes    = 20
	wordBytes     = 8
	operandsBytes = 2 * wordBytes
)

type opcode uint16

const (
	opPut opcode = iota + 1
	opGet
	opAdd
	opSwap
	opDone
	opRefused
	opPutAndAdd
)

// puts reports whether a request's bytes follow it, and none its answer.
func (op opcode) puts() bool { return op == opPut || op == opPutAndAdd }

var (
	order        = binary.LittleEndian
	errMalformed = errors.New("malformed frame")
)

// A head starts every frame. In a request, size is the sum of the pieces that follow. In a reply it is what follows.
type head struct {
	op     opcode
	pieces int
	size   int64
}

func (h head) appendTo(b []byte) []byte {
	return order.AppendUint32(order.AppendUint16(order.AppendUint16(b, uint16(h.op)), uint16(h.pieces)), uint32(h.size))
}

func parseHead(b []byte) head {
	return head{opcode(order.Uint16(b)), int(order.Uint16(b[2:])), int64(order.Uint32(b[4:]))}
}

func (h head) checkRequest() error {
	switch h.op {
	case opPut, opGet, opPutAndAdd:
		if h.pieces > 0 && h.pieces <= maxFramePieces && h.size <= maxFrameBytes {
			return nil
		}
	case opAdd, opSwap:
		if h.pieces == 1 && h.size == wordBytes {
			return nil
		}
	}
	return fmt.Errorf("%w: a request with operation %d, %d pieces and %d bytes", errMalformed, h.op, h.pieces, h.size)
}

func (h head) checkReplyTo(request head) error {
	want := request.size
	if request.op.puts() {
		want = 0
	}
	if h.pieces == 0 && (h.op == opDone && h.size == want || h.op == opRefused && h.size <= fault.MaxEncodedBytes) {
		return nil
	}
	return fmt.Errorf("%w: a reply with operation %d and %d bytes, where %d are due", errMalformed, h.op, h.size, want)
}

// weight is what a frame counts for against a stream's window.
func (h head) weight() int64 {
	const overhead = 256
	return h.size + int64(h.pieces)*pieceBytes + overhead
}

type piece struct {
	area         uint64
	offset, size int64
}

func (p piece) appendTo(b []byte) []byte {
	return order.AppendUint32(order.AppendUint64(order.AppendUint64(b, p.area), uint64(p.offset)), uint32(p.size))
}

func parsePiece(b []byte) piece {
	return piece{order.Uint64(b), int64(order.Uint64(b[8:])), int64(order.Uint32(b[16:]))}
}
