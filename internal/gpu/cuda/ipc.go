package cuda

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/gpu/cuda/cu"
)

func (d *cudaDevice) ExportIPC(m gpu.Memory) (ipc gpu.IPC, err error) {
	properties, err := cu.Describe(d.context.Ordinal)
	if err != nil {
		return ipc, err
	}
	copy(ipc.GPU[:], properties.PCIAddress)
	err = d.context.Do(func() error {
		mapping, err := cu.MappingAt(m.Address())
		if err != nil {
			return err
		}
		ipc.Offset = int64(m.Address() - mapping.Base)
		if ipc.Handle, err = cu.ExportIPC(mapping.Base); err != nil {
			return fmt.Errorf("CUDA IPC shares only memory from cudaMalloc, and not PyTorch's expandable_segments or cudaMallocAsync: %w", err)
		}
		if m.Address()+uintptr(m.Size()) > mapping.End {
			return gpu.Invalidf("the memory at %#x lies across several allocations", m.Address())
		}
		return nil
	})
	return ipc, err
}

type importKey struct {
	handle  cu.IPCHandle
	ordinal int
}

// A context can open a handle only once, and many regions may lie in its allocation.
var imports onceInProcess[importKey]

func (d *cudaDevice) OpenIPC(ipc gpu.IPC, size int64) (gpu.Region, error) {
	key := importKey{ipc.Handle, d.context.Ordinal}
	base, err := imports.retain(key, key.ordinal, key.handle.Open)
	if err != nil {
		return gpu.Region{}, err
	}
	r := gpu.Region{Kind: gpu.Local, Address: base + uintptr(ipc.Offset)}
	r.Release = func() error { return imports.release(key, cu.CloseIPC) }
	err = d.do(func() error {
		mapping, err := cu.MappingAt(base)
		if has := int64(mapping.End - base); err == nil && (ipc.Offset < 0 || size > has-ipc.Offset) {
			return gpu.Invalidf("offset %d in an allocation of %d bytes", ipc.Offset, has)
		}
		return err
	})
	if err != nil {
		return gpu.Region{}, errors.Join(err, r.Release())
	}
	return r, nil
}

// GPUName returns this process's name for an IPC's GPU, or why it has none.
func GPUName(ipc gpu.IPC) (string, error) {
	devices, err := listCUDA()
	if err != nil {
		return "", err
	}
	address := unix.ByteSliceToString(ipc.GPU[:])
	for ordinal, info := range devices {
		if properties, err := cu.Describe(ordinal); err == nil && properties.PCIAddress == address {
			return info.Name, nil
		}
	}
	return "", fmt.Errorf("the GPU at PCI address %q is not visible to this process", address)
}
