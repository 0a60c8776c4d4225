package mover

import (
	"fmt"
	"math"
	"slices"

	"github.com/telpher-io/telpher/device"
)

// Direction says which side of a move is written.
type Direction int

// The two directions.
const (
	ToHost Direction = iota
	ToDevice
)

func (d Direction) String() string {
	if d == ToHost {
		return "to-host"
	}
	return "to-device"
}

// A Tensor is paged device memory: page b lies at b*Stride.
type Tensor struct {
	Memory            device.Memory
	Stride, PageBytes int64
}

// A Move copies between pages and pinned memory. The pages form a stream: for
// each tensor, for each block, its page. Host is that stream, cut anywhere into
// extents. A plain list of spans is one tensor for each, with Blocks {0}.
type Move struct {
	Direction Direction
	Tensors   []Tensor
	Blocks    []int
	Host      []device.Memory
	// Direct copies even small pages straight. For a few that is quicker than a
	// launch, and needs no room on the GPU.
	Direct bool
}

// check returns the length of the stream if dev can run the move.
func (m *Move) check(dev *device.Device) (int64, error) {
	lastBlock := 0
	if len(m.Blocks) > 0 {
		if lowest := slices.Min(m.Blocks); lowest < 0 {
			return 0, invalid("block %d", lowest)
		}
		lastBlock = slices.Max(m.Blocks)
	}
	var blockBytes, hostBytes int64
	for i, t := range m.Tensors {
		if err := t.check(dev, int64(lastBlock)); err != nil {
			return 0, fmt.Errorf("tensor %d: %w", i, err)
		}
		blockBytes += t.PageBytes
	}
	for i, extent := range m.Host {
		if err := checkExtent(dev, extent); err != nil {
			return 0, fmt.Errorf("host extent %d: %w", i, err)
		}
		hostBytes += extent.Size()
	}
	blocks := int64(len(m.Blocks))
	if blockBytes > math.MaxInt64/max(blocks, 1) || blockBytes*blocks != hostBytes {
		return 0, invalid("%d blocks of %d bytes, but %d bytes of host memory", blocks, blockBytes, hostBytes)
	}
	return hostBytes, nil
}

func (t Tensor) check(dev *device.Device, lastBlock int64) error {
	if _, err := t.Memory.Slice(0, 0); err != nil {
		return err
	}
	size := t.Memory.Size()
	switch owner := t.Memory.Device(); {
	case owner != dev && owner.Info().Name != dev.Info().Name:
		return invalid("memory of %s, in a mover of %s", owner.Info().Name, dev.Info().Name)
	case t.PageBytes <= 0 || t.Stride < 0 || lastBlock > 0 && t.Stride < t.PageBytes:
		return invalid("pages of %d bytes at a stride of %d", t.PageBytes, t.Stride)
	case t.PageBytes > size || lastBlock > 0 && lastBlock > (size-t.PageBytes)/t.Stride:
		return invalid("block %d, of %d bytes at a stride of %d, lies outside %d bytes", lastBlock, t.PageBytes, t.Stride, size)
	}
	return nil
}

func checkExtent(dev *device.Device, extent device.Memory) error {
	if _, err := extent.Slice(0, 0); err != nil {
		return err
	}
	if owner := extent.Device(); extent.Kind() != device.Pinned || owner != dev && owner.Info().Driver != dev.Info().Driver {
		return invalid("%s memory of %s: want pinned memory of the %s driver", extent.Kind(), owner.Info().Name, dev.Info().Driver)
	}
	return nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", device.ErrInvalid, fmt.Sprintf(format, args...))
}

// A cursor is a position in a move's stream, on both sides.
type cursor struct {
	tensor, block, extent int
	inPage, inExtent      int64
}

// page returns the present tensor, and the offset in it and length of what is
// left of the present page.
func (c *cursor) page(m *Move) (t *Tensor, offset, size int64) {
	t = &m.Tensors[c.tensor]
	return t, int64(m.Blocks[c.block])*t.Stride + c.inPage, t.PageBytes - c.inPage
}

// host returns what is left of the present extent, which is never nothing.
func (c *cursor) host(m *Move) (device.Memory, error) {
	for c.inExtent == m.Host[c.extent].Size() {
		c.extent, c.inExtent = c.extent+1, 0
	}
	extent := m.Host[c.extent]
	return extent.Slice(c.inExtent, extent.Size()-c.inExtent)
}

// advance steps over n bytes, which lie within the present page and extent.
func (c *cursor) advance(m *Move, n int64) {
	c.inExtent += n
	if c.inPage += n; c.inPage < m.Tensors[c.tensor].PageBytes {
		return
	}
	c.inPage = 0
	if c.block++; c.block == len(m.Blocks) {
		c.tensor, c.block = c.tensor+1, 0
	}
}
