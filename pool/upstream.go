package pool

import (
	"context"
	"sync"

	"github.com/telpher-io/telpher/device"
)

// An Upstream gives a pool its segments. It may be called from several
// goroutines at once, and may take long.
type Upstream interface {
	// Alloc returns memory that nothing is using. An error that wraps
	// [device.ErrOutOfMemory] makes the pool give back what it can and try again.
	Alloc(ctx context.Context, size int64) (device.Memory, error)
	// Free takes back what Alloc returned, once no work is using it.
	Free(memory device.Memory) error
}

// FromDevice is the driver's own allocator for a kind of memory.
func FromDevice(dev *device.Device, kind device.Kind) Upstream { return fromDevice{dev, kind} }

type fromDevice struct {
	device *device.Device
	kind   device.Kind
}

func (u fromDevice) Alloc(_ context.Context, size int64) (device.Memory, error) {
	return u.device.Alloc(u.kind, size)
}

func (fromDevice) Free(memory device.Memory) error { return memory.Free() }

// FromPool lets pools draw on another, and so share its limit.
func FromPool(parent *Pool) Upstream { return &fromPool{parent: parent} }

type fromPool struct {
	parent *Pool
	blocks sync.Map // Block by device.Memory
}

func (u *fromPool) Alloc(ctx context.Context, size int64) (device.Memory, error) {
	block, err := u.parent.Alloc(ctx, size, nil)
	if err == nil {
		u.blocks.Store(block.memory, block)
	}
	return block.memory, err
}

func (u *fromPool) Free(memory device.Memory) error {
	block, found := u.blocks.LoadAndDelete(memory)
	if !found {
		return invalid("free %d bytes that this upstream has not given out", memory.Size())
	}
	return u.parent.Free(block.(Block))
}
