package socket

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// The most that one frame's body may hold.
const (
	MaxRequestBytes = 16 << 20
	MaxReplyBytes   = 128 << 20
)

// headerBytes is the body's length (4), the message's number (1), the epoch (8) and the call (8).
const headerBytes = 21

// ErrProtocol marks bytes that are not a frame of this protocol.
var ErrProtocol = errors.New("protocol error")

// A Frame is a message with its addressing.
type Frame struct {
	// Epoch names one run of the server. Every frame after Hello carries it,
	// so no hold, lease or extent can be taken for one of another run.
	Epoch uint64
	// Call pairs an answer with its call. It is 0 in frames that are neither.
	Call    uint64
	Message Message
}

// Append encodes a frame at the end of b.
func Append(b []byte, f Frame) []byte {
	start := len(b)
	c := codec{b: append(b, make([]byte, headerBytes)...)}
	number := f.Message.code(&c)
	header := c.b[start:]
	binary.LittleEndian.PutUint32(header, uint32(len(header)-headerBytes))
	header[4] = number
	binary.LittleEndian.PutUint64(header[5:], f.Epoch)
	binary.LittleEndian.PutUint64(header[13:], f.Call)
	return c.b
}

// A Reader decodes a stream of frames.
type Reader struct {
	source   *bufio.Reader
	maxBytes int
	// spareKeys is where the next Lookup's keys go.
	spareKeys []proto.Key
}

// NewReader returns a reader that refuses a body of more than maxBytes.
func NewReader(source io.Reader, maxBytes int) *Reader {
	return &Reader{source: bufio.NewReaderSize(source, 64<<10), maxBytes: maxBytes}
}

// Recycle takes back a Lookup that nobody uses any more. Memory that is still in
// the CPU's cache makes the next one several microseconds faster.
func (r *Reader) Recycle(m *Lookup) {
	if cap(m.Keys)*len(proto.Key{}) <= r.source.Size() {
		r.spareKeys = m.Keys[:0]
	}
}

// Next returns the next frame, which shares no memory with the reader.
func (r *Reader) Next() (Frame, error) {
	header, err := r.source.Peek(headerBytes)
	if err != nil {
		return Frame{}, err
	}
	size, number := int(binary.LittleEndian.Uint32(header)), int(header[4])
	f := Frame{Epoch: binary.LittleEndian.Uint64(header[5:]), Call: binary.LittleEndian.Uint64(header[13:])}
	if number >= len(newMessage) || newMessage[number] == nil {
		return Frame{}, fmt.Errorf("%w: unknown message %d", ErrProtocol, number)
	}
	if size > r.maxBytes {
		return Frame{}, fmt.Errorf("%w: a message of %d bytes, where %d is the most", ErrProtocol, size, r.maxBytes)
	}
	body, err := r.take(headerBytes + size)
	if err != nil {
		return Frame{}, err
	}
	f.Message = newMessage[number]()
	if lookup, ok := f.Message.(*Lookup); ok {
		lookup.Keys, r.spareKeys = r.spareKeys, nil
	}
	c := codec{b: body[headerBytes:], reading: true}
	if f.Message.code(&c); len(c.b) > 0 {
		c.failf("%d bytes follow its last field", len(c.b))
	}
	if c.err != nil {
		return Frame{}, fmt.Errorf("%w: message %d: %w", ErrProtocol, number, c.err)
	}
	return f, nil
}

// take returns the next size bytes, which are valid until the next read.
func (r *Reader) take(size int) ([]byte, error) {
	if size <= r.source.Size() {
		b, err := r.source.Peek(size)
		if err == nil {
			_, err = r.source.Discard(size)
		}
		return b, err
	}
	// Memory grows with the bytes that arrive, not with the length that is claimed.
	b, err := io.ReadAll(io.LimitReader(r.source, int64(size)))
	if err == nil && len(b) < size {
		err = io.ErrUnexpectedEOF
	}
	return b, err
}
