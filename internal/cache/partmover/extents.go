package partmover

import (
	"cmp"
	"io"
	"slices"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
)

// extents is pieces of pinned memory, taken end to end.
type extents struct {
	pieces []device.Memory
	// starts has one entry more than pieces.
	starts []int64
}

func newExtents(pieces []device.Memory) extents {
	e := extents{pieces, make([]int64, len(pieces)+1)}
	for i, piece := range pieces {
		e.starts[i+1] = e.starts[i] + piece.Size()
	}
	return e
}

func (e *extents) size() int64 { return e.starts[len(e.pieces)] }

// slice returns up to size bytes from an offset that lies within the extents.
func (e *extents) slice(offset, size int64) (device.Memory, error) {
	after, _ := slices.BinarySearch(e.starts, offset+1)
	return e.pieces[after-1].Slice(offset-e.starts[after-1], min(size, e.starts[after]-offset))
}

// restOfPiece returns how many bytes lie between such an offset and the end of its piece.
func (e *extents) restOfPiece(offset int64) int64 {
	after, _ := slices.BinarySearch(e.starts, offset+1)
	return e.starts[after] - offset
}

// ReadAt is io.ReaderAt's.
func (e *extents) ReadAt(b []byte, offset int64) (n int, err error) {
	for n < len(b) && err == nil {
		if offset+int64(n) >= e.size() {
			return n, io.EOF
		}
		var piece device.Memory
		piece, err = e.slice(offset+int64(n), int64(len(b)-n))
		n += copy(b[n:], piece.Bytes())
	}
	return n, err
}

// writeStart fills the first bytes of the extents.
func (e *extents) writeStart(b []byte) {
	for _, piece := range e.pieces {
		b = b[copy(piece.Bytes(), b):]
	}
}

// copies is a list of them, between pinned memory and the device's, in either direction.
type copies struct{ host, near []device.Memory }

func (c *copies) reset() {
	clear(c.host)
	clear(c.near)
	c.host, c.near = c.host[:0], c.near[:0]
}

// add joins a copy to the last one where it continues both sides.
func (c *copies) add(host, near device.Memory) {
	if last := len(c.host) - 1; last >= 0 {
		lastHost, lastNear := (*gpu.Memory)(&c.host[last]), (*gpu.Memory)(&c.near[last])
		if gpu.Memory(host).Continues(*lastHost) && gpu.Memory(near).Continues(*lastNear) {
			*lastHost, *lastNear = lastHost.Joined(gpu.Memory(host)), lastNear.Joined(gpu.Memory(near))
			return
		}
	}
	c.host, c.near = append(c.host, host), append(c.near, near)
}

// addRange adds the copies of size bytes, at an offset in each side.
func (c *copies) addRange(host *extents, hostOffset int64, near device.Memory, nearOffset, size int64) error {
	for done := int64(0); done < size; {
		hostPiece, err := host.slice(hostOffset+done, size-done)
		nearPiece, nearErr := near.Slice(nearOffset+done, hostPiece.Size())
		if err := cmp.Or(err, nearErr); err != nil {
			return err
		}
		c.add(hostPiece, nearPiece)
		done += hostPiece.Size()
	}
	return nil
}
