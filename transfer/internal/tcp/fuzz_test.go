package tcp

import (
	"bytes"
	"context"
	"io"
	"net"
	"slices"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/control"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

const guardBytes = 64

// guarded returns 64 bytes, and a check that their neighbours are untouched.
func guarded() (inner []byte, intact func() bool) {
	outer := filled('g', 3*guardBytes)
	return outer[guardBytes : 2*guardBytes], func() bool {
		return bytes.Equal(slices.Concat(outer[:guardBytes], outer[2*guardBytes:]), filled('g', 2*guardBytes))
	}
}

// sayAndListen sends input, and nothing more, and waits for the other end to hang up.
func sayAndListen(stream net.Conn, input []byte) {
	go func() {
		_, _ = stream.Write(input)
		_ = stream.(*control.Stream).Socket().CloseWrite()
	}()
	_, _ = io.Copy(io.Discard, stream)
}

func FuzzRequests(f *testing.F) {
	frame := func(op opcode, size int64, payload int, pieces ...piece) []byte {
		b := head{op, len(pieces), size}.appendTo(nil)
		for _, p := range pieces {
			b = p.appendTo(b)
		}
		return append(b, make([]byte, payload)...)
	}
	f.Add(slices.Concat(frame(opPut, 12, 12, piece{1, 0, 4}, piece{1, 56, 8}), frame(opGet, 64, 0, piece{2, 0, 64})))
	f.Add(slices.Concat(frame(opAdd, 8, 16, piece{1, 8, 8}), frame(opSwap, 8, 16, piece{2, 8, 8}), frame(opAdd, 8, 16, piece{1, 64, 8})))
	f.Add(slices.Concat(frame(opPut, 8, 8, piece{1, 60, 8}), frame(opPut, 8, 8, piece{1, -8, 8}), frame(opPut, 16, 16, piece{1, 0, 8}, piece{2, 0, 8})))
	summing := func(sums byte, size int64, pieces ...piece) []byte {
		return slices.Insert(frame(opPutAndAdd, size, int(size), pieces...), headBytes, sums, 0)
	}
	f.Add(slices.Concat(summing(1, 12, piece{1, 0, 4}, piece{1, 56, 8}), summing(2, 16, piece{1, 8, 8}, piece{2, 8, 8}), summing(1, 8, piece{1, 4, 8})))
	f.Add(summing(1, 1, piece{1, 63, 1}))
	f.Add(summing(2, 8, piece{1, 0, 8}))
	f.Add(summing(0, 8, piece{1, 0, 8}))
	f.Add(frame(opPut, 64, 64, piece{1, 56, 8}))
	f.Add(frame(opPut, 0, 0, piece{1, 0, 0}))
	f.Add(frame(opPut, 1<<32-1, 9, piece{1, 0, 1<<32 - 1}))
	f.Add(frame(opPut, 64, 9, piece{1, 0, 64}))
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))

	target := newSide(f, 1, true)
	region, intact := guarded()
	open := target.host(region)
	readOnly := target.register(memory.Host, memory.Read, guardBytes, memory.Backing{Bytes: filled('r', guardBytes)})
	peer := newSide(f, 1, true).connect(f, target.listen(f)).peer
	f.Fuzz(func(t *testing.T, input []byte) {
		stream := testutil.OrPanic(peer.OpenStream(t.Context()))
		defer stream.Close()
		sayAndListen(stream, input)
		if wantOnly(t, readOnly, 'r'); !intact() {
			t.Error("bytes landed outside the region")
		}
	})
	receive(f, open.End())
	receive(f, readOnly.End())
}

func FuzzReplies(f *testing.F) {
	why := fault.Encode(fault.ErrDenied)
	f.Add(append(head{op: opDone, size: guardBytes}.appendTo(nil), filled('d', guardBytes)...))
	f.Add(append(head{op: opDone, size: guardBytes}.appendTo(nil), filled('d', 9)...))
	f.Add(append(head{op: opDone, size: guardBytes + 1}.appendTo(nil), filled('d', guardBytes+1)...))
	f.Add(append(head{op: opRefused, size: int64(len(why))}.appendTo(nil), why...))
	f.Add(head{op: opRefused, size: 1<<32 - 1}.appendTo(nil))
	f.Add(head{op: opDone}.appendTo(nil))

	replies := make(chan []byte, 1)
	s := newSide(f, 1, true)
	s.config.Stream = func(_ *control.Conn, stream net.Conn) {
		testutil.OrPanic(io.ReadFull(stream, make([]byte, headBytes+pieceBytes)))
		sayAndListen(stream, <-replies)
	}
	address := s.listen(f)
	f.Fuzz(func(t *testing.T, input []byte) {
		replies <- input
		local, intact := guarded()
		err := receive(t, start(context.Background(), s.connect(t, address), transport.Get, listOf(s.host(local), 1, transport.Piece{Size: guardBytes})))
		valid := bytes.HasPrefix(input, head{op: opDone, size: guardBytes}.appendTo(nil)) && len(input) >= headBytes+guardBytes
		if valid != (err == nil) || valid && !bytes.HasPrefix(input[headBytes:], local) || !intact() {
			t.Errorf("the get ended with %v and %q", err, local)
		}
	})
}
