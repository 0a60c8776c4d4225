package opencl

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/gpu/opencl/cl"
)

// openclMemory is a region's native part. Pinned memory has none: it is plain
// host memory to every context.
type openclMemory struct {
	context *cl.Context
	buffer  cl.Buffer // zero for Managed memory
	isPart  bool      // a sub-buffer, which can have none of its own
}

// Buffers have no addresses. Each gets a range that no pointer can have, so
// that addresses still tell whether slices overlap.
var openclAddresses atomic.Uintptr

const (
	openclFirstAddress  = 1 << 62
	openclAddressStride = 1 << 12
)

func (m *openclMemory) region(size int64) gpu.Region {
	span := (uintptr(size)/openclAddressStride + 1) * openclAddressStride
	address := openclFirstAddress | (openclAddresses.Add(span) - span)
	return gpu.Region{Kind: gpu.Local, Address: address, Handle: uintptr(m.buffer), Native: m, Release: m.buffer.Release}
}

func (d openclDevice) Alloc(kind gpu.Kind, size int64) (r gpu.Region, err error) {
	switch {
	case kind == gpu.Local:
		r, err = d.allocLocal(size)
	case kind == gpu.Pinned:
		r, err = openclHostRegion(gpu.Pinned, size, d.context.AllocPinned)
	case d.context.FineGrained:
		r, err = openclHostRegion(gpu.Managed, size, d.context.AllocShared)
		r.Native = &openclMemory{context: d.context}
	default:
		err = fmt.Errorf("managed memory needs fine-grained shared virtual memory, which %s lacks: %w", d.context.Model, errors.ErrUnsupported)
	}
	if err != nil && size > d.context.MaxAllocationBytes && !errors.Is(err, errors.ErrUnsupported) {
		return gpu.Region{}, fmt.Errorf("%w: the device's largest allocation is %d bytes: %w", gpu.ErrOutOfMemory, d.context.MaxAllocationBytes, err)
	}
	return r, openclError(err)
}

func (d openclDevice) allocLocal(size int64) (gpu.Region, error) {
	buffer, err := d.context.NewBuffer(size)
	if err != nil {
		return gpu.Region{}, err
	}
	// Touching it makes the driver take the memory now, when a lack can be reported.
	if err := errors.Join(d.context.Service.Fill(buffer, 0, 1, []byte{0}), d.context.Service.Finish()); err != nil {
		return gpu.Region{}, errors.Join(err, buffer.Release())
	}
	return (&openclMemory{context: d.context, buffer: buffer}).region(size), nil
}

func openclHostRegion(kind gpu.Kind, size int64, allocate func(int64) (uintptr, func() error, error)) (gpu.Region, error) {
	address, free, err := allocate(size)
	if err != nil {
		return gpu.Region{}, err
	}
	return gpu.Region{Kind: kind, Address: address, Bytes: gpu.BytesAt(address, size), Release: free}, nil
}

// Register cannot fail: OpenCL copies from any memory, and locking only makes
// that faster. It locks whole pages alone, which no other range can share.
func (d openclDevice) Register(b []byte) (gpu.Region, error) {
	r, page := gpu.HostRegion(gpu.Pinned, b), os.Getpagesize()
	if r.Address%uintptr(page) == 0 && len(b)%page == 0 {
		if unlock, err := d.context.Lock(b); err == nil {
			r.Release = unlock
		}
	}
	return r, nil
}

// WrapMemory takes a cl_mem, and holds a reference to it.
func (d openclDevice) WrapMemory(handle uintptr, size int64) (gpu.Region, error) {
	buffer := cl.Buffer(handle)
	has, isPart, err := d.context.Inspect(buffer)
	if err != nil {
		return gpu.Region{}, gpu.Invalidf("%#x is not a cl_mem of this device: %v", handle, err)
	}
	if size > has {
		return gpu.Region{}, gpu.Invalidf("the cl_mem %#x has only %d bytes", handle, has)
	}
	return (&openclMemory{context: d.context, buffer: buffer, isPart: isPart}).region(size), buffer.Retain()
}

// An openclSpan is host bytes, or else a range of a buffer.
type openclSpan struct {
	bytes []byte
	*openclMemory
	offset, size int64
}

func openclSpanOf(m gpu.Memory) openclSpan {
	native, _ := m.Native().(*openclMemory)
	return openclSpan{m.Bytes(), native, m.Offset(), m.Size()}
}

func openclHostSpan(b []byte) openclSpan { return openclSpan{bytes: b, size: int64(len(b))} }

func (s openclSpan) slice(offset, size int64) openclSpan {
	if s.bytes != nil {
		s.bytes = s.bytes[offset:][:size]
	}
	s.offset, s.size = s.offset+offset, size
	return s
}
