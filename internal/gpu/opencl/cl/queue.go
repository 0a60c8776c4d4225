package cl

import (
	"cmp"
	"errors"
	"unsafe"
)

var (
	clCreateCommandQueue        = bind("clCreateCommandQueue")
	clReleaseCommandQueue       = bind("clReleaseCommandQueue")
	clFinish                    = bind("clFinish")
	clEnqueueMarkerWithWaitList = bind("clEnqueueMarkerWithWaitList")
	clWaitForEvents             = bind("clWaitForEvents")
	clReleaseEvent              = bind("clReleaseEvent")
	clEnqueueReadBuffer         = bind("clEnqueueReadBuffer")
	clEnqueueWriteBuffer        = bind("clEnqueueWriteBuffer")
	clEnqueueCopyBuffer         = bind("clEnqueueCopyBuffer")
	clEnqueueFillBuffer         = bind("clEnqueueFillBuffer")
)

const (
	notBlocking = 0
	blocking    = 1
)

// A Queue is an in-order cl_command_queue. Its methods only enqueue: the host
// memory of a Read or Write must be on the heap or outside Go, and stay alive
// until Finish.
type Queue uintptr

// NewQueue makes a queue.
func (c *Context) NewQueue() (Queue, error) {
	q, err := clCreateCommandQueue.create(c.Handle, c.id, 0)
	return Queue(q), err
}

// Finish waits for the queue's commands. It asks a marker too, because clFinish
// need not report a command that failed.
func (q Queue) Finish() error {
	var marker uintptr
	if err := clEnqueueMarkerWithWaitList.call(uintptr(q), 0, 0, uintptr(unsafe.Pointer(&marker))); err != nil {
		return errors.Join(err, clFinish.call(uintptr(q)))
	}
	return cmp.Or(clFinish.call(uintptr(q)), clWaitForEvents.call(1, uintptr(unsafe.Pointer(&marker))), clReleaseEvent.call(marker))
}

// Release drops the queue.
func (q Queue) Release() error { return clReleaseCommandQueue.call(uintptr(q)) }

// Read copies from a buffer to dst, which is not empty.
func (q Queue) Read(dst []byte, src Buffer, offset int64) error {
	return clEnqueueReadBuffer.call(uintptr(q), uintptr(src), notBlocking, uintptr(offset), uintptr(len(dst)),
		uintptr(unsafe.Pointer(&dst[0])), 0, 0, 0)
}

// Write copies src, which is not empty, to a buffer.
func (q Queue) Write(dst Buffer, offset int64, src []byte) error {
	return clEnqueueWriteBuffer.call(uintptr(q), uintptr(dst), notBlocking, uintptr(offset), uintptr(len(src)),
		uintptr(unsafe.Pointer(&src[0])), 0, 0, 0)
}

// Copy copies between buffers of the queue's context.
func (q Queue) Copy(dst Buffer, dstOffset int64, src Buffer, srcOffset, size int64) error {
	return clEnqueueCopyBuffer.call(uintptr(q), uintptr(src), uintptr(dst), uintptr(srcOffset), uintptr(dstOffset), uintptr(size), 0, 0, 0)
}

// Fill takes a pattern whose length is a power of two, and divides offset and size.
func (q Queue) Fill(dst Buffer, offset, size int64, pattern []byte) error {
	return clEnqueueFillBuffer.call(uintptr(q), uintptr(dst), uintptr(unsafe.Pointer(&pattern[0])), uintptr(len(pattern)),
		uintptr(offset), uintptr(size), 0, 0, 0)
}
