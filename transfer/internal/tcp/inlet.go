package tcp

import (
	"context"
	"errors"
	"io"
	"runtime/debug"
	"slices"
	"time"

	"github.com/telpher-io/telpher/transfer/internal/memory"
)

// lookaheadBytes lets one read bring many small frames, and is all of a large one that is copied twice.
const lookaheadBytes = 16 << 10

type lookahead struct {
	buffer [1][]byte
	unread []byte
}

func (l *lookahead) room(size int) [][]byte {
	if l.buffer[0] == nil {
		l.buffer[0] = make([]byte, size)
	}
	return l.buffer[:]
}

func (l *lookahead) filled(n int) { l.unread = l.buffer[0][:n] }

func (l *lookahead) take(p []byte) int {
	n := copy(p, l.unread)
	l.unread = l.unread[n:]
	return n
}

// An inlet receives frames.
type inlet struct {
	transport *Transport
	socket    spinner
	tls       io.Reader // nil in cleartext
	deadline  time.Time
	lookahead
	vectors [][]byte
	scratch []byte
	check   checker
}

// A holder is the right to touch a frame's registered memory.
type holder interface {
	// hold takes the right again after release, or says why it is gone.
	hold() error
	release()
}

func (in *inlet) read(vectors [][]byte) (int, error) {
	if in.tls != nil {
		return in.tls.Read(vectors[0])
	}
	return in.socket.read(vectors, in.deadline)
}

// fill reads size bytes into vectors, and uses them up.
func (in *inlet) fill(vectors [][]byte, size int64, deadline time.Time) (got int64, err error) {
	defer memory.CatchFault(&err, debug.SetPanicOnFault(true))
	in.deadline = deadline
	for got < size && err == nil {
		var n int
		switch {
		case len(in.unread) > 0:
			n = in.take(vectors[0])
		case size-got < lookaheadBytes:
			n, err = in.read(in.room(lookaheadBytes))
			in.filled(n)
			continue
		default:
			n, err = in.read(in.check.sip(vectors))
		}
		in.check.pass(vectors, n)
		got, vectors = got+int64(n), advance(vectors, n)
	}
	if got == size && errors.Is(err, errStalled) {
		return got, nil // TLS has looked beyond the last byte.
	}
	return got, err
}

func (in *inlet) fillBytes(p []byte, deadline time.Time) (int64, error) {
	in.vectors = append(in.vectors[:0], p)
	return in.fill(in.vectors, int64(len(p)), deadline)
}

func (in *inlet) spare(size int64) []byte {
	in.scratch = slices.Grow(in.scratch[:0], int(size))
	return in.scratch[:size]
}

// next returns the next bytes, which are valid until the inlet is used again.
func (in *inlet) next(size int64) (p []byte, err error) {
	if size <= int64(len(in.unread)) {
		p, in.unread = in.unread[:size], in.unread[size:]
		return p, nil
	}
	p = in.spare(size)
	_, err = in.fillBytes(p, forever)
	return p, err
}

func (in *inlet) head() (head, error) {
	b, err := in.next(headBytes)
	return parseHead(b), err
}

func (in *inlet) discard(size int64) error {
	_, err := in.next(size)
	return err
}

// land reads a payload into spans, which h holds. failed says why the bytes did not all land.
// The stream goes on with the next frame unless it is broken.
func (in *inlet) land(ctx context.Context, spans []memory.Span, size int64, h holder) (failed, broken error) {
	switch staged := firstStaged(spans); {
	case staged == nil && !crumbs(spans, size):
		in.vectors = appendVectors(in.vectors[:0], spans)
		landed, err := in.fill(in.vectors, size, in.transport.deadline(nil))
		if clear(in.vectors); errors.Is(err, memory.ErrFault) {
			// A copy that faults takes nothing from the stream.
			h.release()
			return err, in.discard(size - landed)
		} else if !errors.Is(err, errStalled) {
			return nil, err
		}
		return in.landLate(ctx, skip(spans, landed), in.spare(size-landed), 0, h)
	case staged != nil && size > smallPayloadBytes:
		stage, err := in.transport.env.Engine.Stage(ctx, staged)
		if err != nil {
			h.release()
			return err, in.discard(size)
		}
		if count, _ := suited(stage, spans); count == len(spans) {
			return in.landThrough(ctx, stage, spans, size, h)
		}
		stage.Release()
	}
	buffer := in.spare(size)
	if got, err := in.fillBytes(buffer, in.transport.deadline(nil)); errors.Is(err, errStalled) {
		return in.landLate(ctx, spans, buffer, got, h)
	} else if err != nil {
		return nil, err
	}
	return shuttle(ctx, in.transport.env.Engine, buffer, spans, scatter), nil
}

func (in *inlet) landThrough(ctx context.Context, stage *memory.Stage, spans []memory.Span, size int64, h holder) (failed, broken error) {
	got, err := in.fillBytes(stage.Bytes()[:size], in.transport.deadline(stage))
	if errors.Is(err, errStalled) {
		buffer := in.spare(size)
		copy(buffer, stage.Bytes()[:got])
		stage.Release()
		return in.landLate(ctx, spans, buffer, got, h)
	}
	defer stage.Release()
	if err != nil {
		return nil, err
	}
	return await(stage.Scatter, spans), nil
}

// landLate holds nothing while it waits for the rest of buffer, of which it has got a part.
func (in *inlet) landLate(ctx context.Context, spans []memory.Span, buffer []byte, got int64, h holder) (failed, broken error) {
	h.release()
	if _, err := in.fillBytes(buffer[got:], forever); err != nil {
		return nil, err
	}
	if err := h.hold(); err != nil {
		return err, nil
	}
	return shuttle(ctx, in.transport.env.Engine, buffer, spans, scatter), nil
}
