package cl

import (
	"errors"
	"runtime/debug"
	"unsafe"

	"github.com/ebitengine/purego"
)

var (
	clCreateBuffer          = bind("clCreateBuffer")
	clCreateSubBuffer       = bind("clCreateSubBuffer")
	clGetMemObjectInfo      = bind("clGetMemObjectInfo")
	clRetainMemObject       = bind("clRetainMemObject")
	clReleaseMemObject      = bind("clReleaseMemObject")
	clEnqueueMapBuffer      = bind("clEnqueueMapBuffer")
	clEnqueueUnmapMemObject = bind("clEnqueueUnmapMemObject")
	clSVMAlloc              = bind("clSVMAlloc")
	clSVMFree               = bind("clSVMFree")
)

const (
	clMemReadWrite           = 1 << 0
	clMemReadOnly            = 1 << 2
	clMemUseHostPtr          = 1 << 3
	clMemAllocHostPtr        = 1 << 4
	clMemSVMFineGrainBuffer  = 1 << 10
	clMapRead                = 1 << 0
	clMapWrite               = 1 << 1
	clMemObjectBuffer        = 0x10F0
	clMemType                = 0x1100
	clMemSize                = 0x1102
	clMemContext             = 0x1106
	clMemAssociatedMemobject = 0x1107
	clBufferCreateTypeRegion = 0x1220
)

// A Buffer is a cl_mem.
type Buffer uintptr

// NewBuffer may put off taking the memory until its first use.
func (c *Context) NewBuffer(size int64) (Buffer, error) {
	b, err := clCreateBuffer.create(c.Handle, clMemReadWrite, uintptr(size), 0)
	return Buffer(b), err
}

// Part makes a sub-buffer, at a multiple of the device's SubBufferAlignment.
func (b Buffer) Part(offset, size int64) (Buffer, error) {
	region := [...]int64{offset, size}
	part, err := clCreateSubBuffer.create(uintptr(b), 0, clBufferCreateTypeRegion, uintptr(unsafe.Pointer(&region)))
	return Buffer(part), err
}

// Retain takes a reference.
func (b Buffer) Retain() error { return clRetainMemObject.call(uintptr(b)) }

// Release drops a reference. Queued commands keep theirs.
func (b Buffer) Release() error { return clReleaseMemObject.call(uintptr(b)) }

// Inspect describes someone else's handle, if it is a buffer of the context.
func (c *Context) Inspect(b Buffer) (size int64, isPart bool, err error) {
	// The loader would call through the handle's first word, whatever it is.
	if firstWord(uintptr(b)) != firstWord(c.Handle) {
		return 0, false, errors.New("it is no object of the device's platform")
	}
	q := &query{get: clGetMemObjectInfo, object: []uintptr{uintptr(b)}}
	kind, context := q.number(clMemType), uintptr(q.number(clMemContext))
	size, isPart = q.number(clMemSize), q.number(clMemAssociatedMemobject) != 0
	if q.err == nil && (kind != clMemObjectBuffer || context != c.Handle) {
		return 0, false, errors.New("it is an image, or was made in another context than the device's")
	}
	return size, isPart, q.err
}

// firstWord returns zero for an address that cannot be read.
//
//go:nocheckptr
func firstWord(address uintptr) uintptr {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { _ = recover() }()
	return *(*uintptr)(unsafe.Add(nil, address))
}

// AllocPinned maps a buffer that lies in host memory, which is how drivers
// offer page-locked memory.
func (c *Context) AllocPinned(size int64) (address uintptr, free func() error, err error) {
	b, err := clCreateBuffer.create(c.Handle, clMemReadWrite|clMemAllocHostPtr, uintptr(size), 0)
	if err != nil {
		return 0, nil, err
	}
	address, err = clEnqueueMapBuffer.create(uintptr(c.Service), b, blocking, clMapRead|clMapWrite, 0, uintptr(size), 0, 0, 0)
	if err != nil {
		return 0, nil, errors.Join(err, Buffer(b).Release())
	}
	return address, func() error {
		return errors.Join(clEnqueueUnmapMemObject.call(uintptr(c.Service), b, address, 0, 0, 0), c.Service.Finish(), Buffer(b).Release())
	}, nil
}

// Lock makes a buffer over the caller's memory, which is how drivers are told to
// page-lock it. No command ever names the buffer, so the driver has no occasion
// to write a stale copy of it back.
func (c *Context) Lock(b []byte) (unlock func() error, err error) {
	buffer, err := clCreateBuffer.create(c.Handle, clMemReadOnly|clMemUseHostPtr, uintptr(len(b)), uintptr(unsafe.Pointer(&b[0])))
	return Buffer(buffer).Release, err
}

// AllocShared allocates fine-grained shared virtual memory.
func (c *Context) AllocShared(size int64) (address uintptr, free func() error, err error) {
	address, _, _ = purego.SyscallN(clSVMAlloc.address, c.Handle, clMemReadWrite|clMemSVMFineGrainBuffer, uintptr(size), 0)
	if address == 0 {
		return 0, nil, clSVMAlloc.failure(ErrAllocationFailure)
	}
	return address, func() error { purego.SyscallN(clSVMFree.address, c.Handle, address); return nil }, nil
}
