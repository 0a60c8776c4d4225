package tcp

import (
	"context"
	"runtime/debug"
	"time"

	"github.com/telpher-io/telpher/internal/crc32c"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
)

const (
	// A checked get's bytes are followed by their checksum. That begins with the request's pieces, which may change on the way too.
	checksumBytes = 4
	// Each end has the kernel copy a sip at a time, and checksums it while it is still in the core's cache.
	sipBytes = 256 << 10
)

// A checker is the checksum of the payload that is passing.
type checker struct {
	sum uint32
	// left is how much of the payload is yet to pass, and skip how much passes before it.
	left, skip int
	window     [][]byte
}

// sip returns what the next system call may move of vectors.
func (c *checker) sip(vectors [][]byte) [][]byte {
	if c.left == 0 {
		return vectors
	}
	c.window = c.window[:0]
	for room := c.skip + min(c.left, sipBytes); room > 0 && len(vectors) > 0; vectors = vectors[1:] {
		v := vectors[0][:min(len(vectors[0]), room)]
		c.window, room = append(c.window, v), room-len(v)
	}
	return c.window
}

// pass takes the first size bytes of vectors in.
func (c *checker) pass(vectors [][]byte, size int) {
	for ; size > 0 && c.left > 0; vectors = vectors[1:] {
		v := vectors[0][:min(len(vectors[0]), size)]
		skipped := min(len(v), c.skip)
		c.sum = crc32c.Update(c.sum, v[skipped:])
		size, c.skip, c.left = size-len(v), c.skip-skipped, c.left-len(v)+skipped
	}
	clear(c.window)
}

// loadChecked is load for the answer to a checked get.
func (o *outlet) loadChecked(ctx context.Context, spans []memory.Span, size int64, pieces []byte) error {
	start, sum := len(o.own), crc32c.Update(0, pieces)
	if err := o.load(ctx, spans, size); err != nil {
		return err
	}
	if o.borrows() {
		o.check.sum, o.check.left, o.check.skip = sum, int(size), start
	} else {
		o.own = order.AppendUint32(o.own, crc32c.Update(sum, o.own[start:]))
	}
	return nil
}

// drainChecked sends the batch up to the end of a checked payload, and leaves the checksum unsent.
func (o *outlet) drainChecked(deadline time.Time) (err error) {
	defer memory.CatchFault(&err, debug.SetPanicOnFault(true))
	for o.check.left > 0 {
		n, err := o.socket.move(o.check.sip(o.unsent), deadline)
		if o.check.pass(o.unsent, n); err != nil {
			return err
		}
		o.unsent = advance(o.unsent, n)
	}
	o.appendChecksum()
	return nil
}

// appendChecksum works out the rest of the checksum, and has it follow what is unsent.
func (o *outlet) appendChecksum() {
	o.check.pass(o.unsent, o.check.skip+o.check.left)
	o.unsent = append(o.unsent, order.AppendUint32(nil, o.check.sum))
}

// landChecked is land for the answer to a checked get.
func (n *initiatorStream) landChecked() (failed, broken error) {
	c := &n.in.check
	c.sum, c.left = n.current.piecesSum, int(n.current.size)
	failed, broken = n.land()
	if c.left = 0; broken != nil {
		return failed, broken
	}
	n.release() // The checksum may be long in coming.
	stated, err := n.in.next(checksumBytes)
	if failed == nil && err == nil && order.Uint32(stated) != c.sum {
		failed = fault.ErrAltered
	}
	return failed, err
}
