package cuda

import (
	"errors"
	"fmt"
	"sync"

	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/gpu/cuda/cu"
)

func cudaRegion(kind gpu.Kind, address uintptr, size int64) gpu.Region {
	r := gpu.Region{Kind: kind, Address: address}
	if kind != gpu.Local {
		r.Bytes = gpu.BytesAt(address, size)
	}
	return r
}

func (d *cudaDevice) Alloc(kind gpu.Kind, size int64) (gpu.Region, error) {
	allocate, free := cu.Alloc, cu.Free
	switch kind {
	case gpu.Managed:
		allocate = cu.AllocManaged
	case gpu.Pinned:
		allocate, free = cu.AllocPinned, cu.FreePinned
	}
	var address uintptr
	if err := d.do(func() (err error) { address, err = allocate(size); return err }); err != nil {
		return gpu.Region{}, err
	}
	r := cudaRegion(kind, address, size)
	r.Release = func() error { return d.do(func() error { return free(address) }) }
	return r, nil
}

// WrapMemory walks the range, because one tensor of PyTorch's expandable
// segments lies across several mappings.
func (d *cudaDevice) WrapMemory(address uintptr, size int64) (gpu.Region, error) {
	var kind gpu.Kind
	err := d.context.Do(func() error {
		for at := address; at-address < uintptr(size); {
			mapping, err := cu.MappingAt(at)
			if err != nil || mapping.End <= at {
				return errors.Join(gpu.Invalidf("CUDA has no memory at %#x, %d bytes into the range", at, at-address), err)
			}
			found := kindOf(mapping)
			if found == gpu.Local && mapping.Ordinal != d.context.Ordinal {
				return gpu.Invalidf("the memory at %#x is cuda:%d's", at, mapping.Ordinal)
			}
			if at != address && found != kind {
				return gpu.Invalidf("the range at %#x runs from %s into %s memory", address, kind, found)
			}
			kind, at = found, mapping.End
		}
		return nil
	})
	if err != nil {
		return gpu.Region{}, err
	}
	return cudaRegion(kind, address, size), nil
}

func kindOf(mapping cu.Mapping) gpu.Kind {
	switch {
	case mapping.Managed:
		return gpu.Managed
	case mapping.Host:
		return gpu.Pinned
	}
	return gpu.Local
}

type hostRange struct {
	address uintptr
	size    int64
}

// The driver registers a range only once in a process.
var registrations onceInProcess[hostRange]

func (d *cudaDevice) Register(b []byte) (gpu.Region, error) {
	r := gpu.HostRegion(gpu.Pinned, b)
	key := hostRange{r.Address, int64(len(b))}
	_, err := registrations.retain(key, d.context.Ordinal, func() (uintptr, error) {
		return key.address, cu.Register(key.address, key.size)
	})
	if err != nil {
		return gpu.Region{}, fmt.Errorf("at %#x: %w", key.address, err)
	}
	r.Release = func() error { return registrations.release(key, cu.Unregister) }
	if err := d.do(func() (err error) { r.Address, err = cu.DeviceAddress(key.address); return err }); err != nil {
		return gpu.Region{}, errors.Join(err, r.Release())
	}
	return r, nil
}

// onceInProcess counts the users of ranges that the driver maps only once.
type onceInProcess[Key comparable] struct {
	mu    sync.Mutex
	byKey map[Key]*sharedRange
}

// A sharedRange has its own reference to the context that made it, because it
// dies with that context, and may be in use after the device that asked closes.
type sharedRange struct {
	through *cudaDevice
	address uintptr
	users   int
}

// retain calls open, in the GPU's context, for the key's first user.
func (o *onceInProcess[Key]) retain(key Key, ordinal int, open func() (uintptr, error)) (address uintptr, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if known := o.byKey[key]; known != nil {
		known.users++
		return known.address, nil
	}
	context, err := cu.Retain(ordinal)
	if err != nil {
		return 0, err
	}
	through := &cudaDevice{context: context}
	if err := through.do(func() (err error) { address, err = open(); return err }); err != nil {
		return 0, errors.Join(err, context.Release())
	}
	if o.byKey == nil {
		o.byKey = map[Key]*sharedRange{}
	}
	o.byKey[key] = &sharedRange{through: through, address: address, users: 1}
	return address, nil
}

// release calls undo after the key's last user.
func (o *onceInProcess[Key]) release(key Key, undo func(address uintptr) error) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	known := o.byKey[key]
	if known.users--; known.users > 0 {
		return nil
	}
	delete(o.byKey, key)
	err := known.through.do(func() error { return undo(known.address) })
	return errors.Join(err, known.through.context.Release())
}
