package poolbench

import (
	"context"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/pool"
)

// An allocator keeps its blocks in numbered slots.
type allocator interface {
	alloc(slot int, size int64) error
	free(slot int) error
	address(slot int) uintptr
}

type pooled struct {
	ctx    context.Context
	pool   *pool.Pool
	queue  *device.Queue
	blocks []pool.Block
}

func (a *pooled) alloc(slot int, size int64) (err error) {
	a.blocks[slot], err = a.pool.Alloc(a.ctx, size, a.queue)
	return err
}

func (a *pooled) free(slot int) error      { return a.pool.Free(a.blocks[slot]) }
func (a *pooled) address(slot int) uintptr { return a.blocks[slot].Memory().Address() }

// unpooled is the baseline of a driver that has no cheaper way in.
type unpooled struct {
	device *device.Device
	kind   device.Kind
	blocks []device.Memory
}

func (a *unpooled) alloc(slot int, size int64) (err error) {
	a.blocks[slot], err = a.device.Alloc(a.kind, size)
	return err
}

func (a *unpooled) free(slot int) error      { return a.blocks[slot].Free() }
func (a *unpooled) address(slot int) uintptr { return a.blocks[slot].Address() }
