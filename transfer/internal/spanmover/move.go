package spanmover

import (
	"fmt"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
)

// Direction says which side of a move is written.
type Direction int

// The two directions.
const (
	ToHost Direction = iota
	ToDevice
)

// A Move copies between Spans of the device and pinned Host memory. Each side is taken end to end.
type Move struct {
	Direction   Direction
	Spans, Host []device.Memory
	// Direct copies even short spans straight. For a few that is quicker than a
	// launch, and needs no room on the GPU.
	Direct bool
}

// A job is a submitted move. It may span several batches.
type job struct {
	Move
	done func(error)

	// These belong to the goroutine that fills batches.
	checked    bool
	near, host cursor
	leftBytes  int64

	// err belongs to the goroutine that finishes batches.
	err error
}

// check makes sure of all that the kernels, which work on bare addresses, rely on.
func (j *job) check(dev *device.Device) error {
	var spanBytes, hostBytes int64
	for i, span := range j.Spans {
		if _, err := span.Slice(0, 0); err != nil {
			return fmt.Errorf("span %d: %w", i, err)
		}
		if owner := span.Device(); owner != dev && owner.Info().Name != dev.Info().Name {
			return gpu.Invalidf("span %d is memory of %s, in a mover of %s", i, owner.Info().Name, dev.Info().Name)
		}
		spanBytes += span.Size()
	}
	for i, extent := range j.Host {
		if _, err := extent.Slice(0, 0); err != nil {
			return fmt.Errorf("host extent %d: %w", i, err)
		}
		if extent.Kind() != device.Pinned {
			return gpu.Invalidf("host extent %d is %s memory: want pinned", i, extent.Kind())
		}
		hostBytes += extent.Size()
	}
	if spanBytes != hostBytes {
		return gpu.Invalidf("spans of %d bytes, but %d bytes of host memory", spanBytes, hostBytes)
	}
	j.near, j.host, j.leftBytes = cursor{pieces: j.Spans}, cursor{pieces: j.Host}, spanBytes
	return nil
}

// A cursor is a position in one side of a move.
type cursor struct {
	pieces []device.Memory
	offset int64 // in the first
}

// piece returns the piece that has the next byte, which must exist, and how much of it is left.
func (c *cursor) piece() (piece device.Memory, left int64) {
	for c.offset == c.pieces[0].Size() {
		c.pieces, c.offset = c.pieces[1:], 0
	}
	return c.pieces[0], c.pieces[0].Size() - c.offset
}

// address is that of the next byte, after a call of piece.
func (c *cursor) address() uintptr { return c.pieces[0].Address() + uintptr(c.offset) }

// take returns the next bytes of the present piece, and steps over them.
func (c *cursor) take(size int64) (device.Memory, error) {
	c.offset += size
	return c.pieces[0].Slice(c.offset-size, size)
}
