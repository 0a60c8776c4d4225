package mapped

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/gpu/cuda"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// cudaIPC maps GPU memory of another process on this host.
type cudaIPC struct {
	base
	desk      desk
	closing   chan struct{}
	closeOnce sync.Once
}

func (*cudaIPC) Name() string                         { return transport.CUDAIPC }
func (c *cudaIPC) Link(transport.Peer) transport.Link { return link{c} }

func (c *cudaIPC) Close() error {
	c.closeOnce.Do(func() { close(c.closing) })
	c.background.Wait()
	return c.desk.close()
}

func (c *cudaIPC) Grant(_ context.Context, _ transport.Peer, area *memory.Area) (transport.Grant, error) {
	if area.DeviceName() == "" {
		return nil, fault.Errorf(fault.ErrNoPath, "the region is not in a GPU's memory")
	}
	ipc, err := gpu.Memory(area.Memory).ExportIPC()
	if err != nil {
		return nil, fault.Errorf(fault.ErrNoPath, "%v", err)
	}
	body, _ := binary.Append(nil, binary.LittleEndian, ipc) // its size is fixed
	// A handle opens the whole allocation around the region, for reading and writing.
	return c.desk.deposit(parcel{body: body, excessive: true})
}

func (c *cudaIPC) Attach(ctx context.Context, area memory.Description, ticket []byte) (transport.Remote, error) {
	got, giveBack, err := collect(ctx, ticket)
	if err != nil {
		return nil, err
	}
	got.close()
	return c.attachSlowly(ctx, func() (*remote, error) {
		m, err := c.open(got.body, area.Size)
		if err != nil {
			giveBack()
			return nil, fault.Errorf(fault.ErrNoPath, "opening the peer's GPU memory: %v", err)
		}
		return &remote{area: memory.NewArea(area, memory.Backing{Memory: m}), unmap: func() {
			c.background.Go(func() {
				// Nothing here can reach the memory afterwards, whatever the driver says.
				memory.WhileNoKernelWaits(c.closing, func() { _ = m.Free() })
				giveBack()
			})
		}}, nil
	})
}

// open maps the memory for its own GPU. An agent that uses only other GPUs first tries one
// of those, whose kernels then reach the memory, and spares the owner's GPU a context.
func (c *cudaIPC) open(body []byte, size int64) (device.Memory, error) {
	var ipc gpu.IPC
	if _, err := binary.Decode(body, binary.LittleEndian, &ipc); err != nil {
		return device.Memory{}, err
	}
	own, err := cuda.GPUName(ipc)
	if inUse := c.engine.GPUs(); len(inUse) > 0 && !slices.Contains(inUse, own) {
		m, peerErr := c.openFor(slices.Min(inUse), ipc, size)
		if peerErr == nil {
			return m, nil
		}
		if err != nil {
			err = errors.Join(err, peerErr)
		}
	}
	if err != nil {
		return device.Memory{}, err
	}
	return c.openFor(own, ipc, size)
}

func (c *cudaIPC) openFor(deviceName string, ipc gpu.IPC, size int64) (device.Memory, error) {
	rig, err := c.engine.Rig(deviceName)
	if err != nil {
		return device.Memory{}, err
	}
	m, err := (*gpu.Device)(rig.Device()).OpenIPC(ipc, size)
	return device.Memory(m), err
}
