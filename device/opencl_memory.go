package device

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"github.com/telpher-io/telpher/device/internal/opencl"
)

// openclMemory is a region's native part. Pinned memory has none: it is plain
// host memory to every context.
type openclMemory struct {
	context *opencl.Context
	buffer  opencl.Buffer // zero for Managed memory
	isPart  bool          // a sub-buffer, which can have none of its own
}

// Buffers have no addresses. Each gets a range that no pointer can have, so
// that addresses still tell whether slices overlap.
var openclAddresses atomic.Uintptr

const (
	openclFirstAddress  = 1 << 62
	openclAddressStride = 1 << 12
)

func (m *openclMemory) region(size int64) region {
	span := (uintptr(size)/openclAddressStride + 1) * openclAddressStride
	address := openclFirstAddress | (openclAddresses.Add(span) - span)
	return region{kind: Local, address: address, native: m, release: m.buffer.Release}
}

func (d openclDevice) alloc(kind Kind, size int64) (r region, err error) {
	switch {
	case kind == Local:
		r, err = d.allocLocal(size)
	case kind == Pinned:
		r, err = openclHostRegion(Pinned, size, d.context.AllocPinned)
	case d.context.FineGrained:
		r, err = openclHostRegion(Managed, size, d.context.AllocShared)
		r.native = &openclMemory{context: d.context}
	default:
		err = fmt.Errorf("managed memory needs fine-grained shared virtual memory, which %s lacks: %w", d.context.Model, errors.ErrUnsupported)
	}
	if err != nil && size > d.context.MaxAllocationBytes && !errors.Is(err, errors.ErrUnsupported) {
		return region{}, fmt.Errorf("%w: the device's largest allocation is %d bytes: %w", ErrOutOfMemory, d.context.MaxAllocationBytes, err)
	}
	return r, openclError(err)
}

func (d openclDevice) allocLocal(size int64) (region, error) {
	buffer, err := d.context.NewBuffer(size)
	if err != nil {
		return region{}, err
	}
	// Touching it makes the driver take the memory now, when a lack can be reported.
	if err := errors.Join(d.context.Service.Fill(buffer, 0, 1, []byte{0}), d.context.Service.Finish()); err != nil {
		return region{}, errors.Join(err, buffer.Release())
	}
	return (&openclMemory{context: d.context, buffer: buffer}).region(size), nil
}

func openclHostRegion(kind Kind, size int64, allocate func(int64) (uintptr, func() error, error)) (region, error) {
	address, free, err := allocate(size)
	if err != nil {
		return region{}, err
	}
	return region{kind: kind, address: address, bytes: bytesAt(address, size), release: free}, nil
}

// register cannot fail: OpenCL copies from any memory, and locking only makes
// that faster. It locks whole pages alone, which no other range can share.
func (d openclDevice) register(b []byte) (region, error) {
	r, page := hostRegion(Pinned, b), os.Getpagesize()
	if r.address%uintptr(page) == 0 && len(b)%page == 0 {
		if unlock, err := d.context.Lock(b); err == nil {
			r.release = unlock
		}
	}
	return r, nil
}

// wrapMemory takes a cl_mem, and holds a reference to it.
func (d openclDevice) wrapMemory(handle uintptr, size int64) (region, error) {
	buffer := opencl.Buffer(handle)
	has, isPart, err := d.context.Inspect(buffer)
	if err != nil {
		return region{}, invalid("%#x is not a cl_mem of this device: %v", handle, err)
	}
	if size > has {
		return region{}, invalid("the cl_mem %#x has only %d bytes", handle, has)
	}
	return (&openclMemory{context: d.context, buffer: buffer, isPart: isPart}).region(size), buffer.Retain()
}

// An openclSpan is host bytes, or else a range of a buffer.
type openclSpan struct {
	bytes []byte
	*openclMemory
	offset, size int64
}

func openclSpanOf(m Memory) openclSpan {
	native, _ := m.of.native.(*openclMemory)
	return openclSpan{m.Bytes(), native, m.offset, m.size}
}

func openclHostSpan(b []byte) openclSpan { return openclSpan{bytes: b, size: int64(len(b))} }

func (s openclSpan) slice(offset, size int64) openclSpan {
	if s.bytes != nil {
		s.bytes = s.bytes[offset:][:size]
	}
	s.offset, s.size = s.offset+offset, size
	return s
}
