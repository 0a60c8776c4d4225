package cu

import (
	"encoding/binary"
	"errors"
	"structs"
	"time"
	"unsafe"
)

var (
	cuCtxGetStreamPriorityRange = required("cuCtxGetStreamPriorityRange")
	cuStreamCreateWithPriority  = required("cuStreamCreateWithPriority")
	cuStreamDestroy             = required("cuStreamDestroy_v2")
	cuStreamGetCtx              = required("cuStreamGetCtx")
	cuStreamQuery               = required("cuStreamQuery")
	cuStreamSynchronize         = required("cuStreamSynchronize")
	cuStreamWaitEvent           = required("cuStreamWaitEvent")
	cuMemcpyAsync               = required("cuMemcpyAsync")
	cuMemcpyBatchAsync          = optional("cuMemcpyBatchAsync")    // CUDA 12.8
	cuMemcpyBatchAsyncV2        = optional("cuMemcpyBatchAsync_v2") // CUDA 13
	cuMemsetD8Async             = required("cuMemsetD8Async")
	cuMemsetD32Async            = required("cuMemsetD32Async")
	cuMemsetD2D8Async           = required("cuMemsetD2D8Async")
	cuMemsetD2D32Async          = required("cuMemsetD2D32Async")
	cuEventCreate               = required("cuEventCreate")
	cuEventRecord               = required("cuEventRecord")
	cuEventQuery                = required("cuEventQuery")
	cuEventElapsedTime          = required("cuEventElapsedTime")
	cuEventDestroy              = required("cuEventDestroy_v2")
)

const (
	streamNonBlocking  = 1
	eventDisableTiming = 2
	accessOrderStream  = 1
)

// A Stream is a CUstream.
type Stream uintptr

// Zero and StreamLegacy are the default stream. StreamPerThread stands for
// another stream on each thread.
const (
	StreamLegacy    Stream = 1
	StreamPerThread Stream = 2
)

// NewStream makes a stream that is not ordered against the default one.
func NewStream(highPriority bool) (s Stream, err error) {
	var least, priority int32
	if highPriority {
		if err := cuCtxGetStreamPriorityRange.call(uintptr(unsafe.Pointer(&least)), uintptr(unsafe.Pointer(&priority))); err != nil {
			return 0, err
		}
	}
	err = cuStreamCreateWithPriority.call(uintptr(unsafe.Pointer(&s)), streamNonBlocking, uintptr(priority))
	return s, err
}

// Destroy releases the stream once its work is over.
func (s Stream) Destroy() error { return cuStreamDestroy.call(uintptr(s)) }

// BelongsTo reports whether the stream is one of the context's.
func (s Stream) BelongsTo(c *Context) (bool, error) {
	var handle uintptr
	err := cuStreamGetCtx.call(uintptr(s), uintptr(unsafe.Pointer(&handle)))
	return handle == c.handle, err
}

// Busy reports whether the stream has work left.
func (s Stream) Busy() (bool, error) {
	err := cuStreamQuery.call(uintptr(s))
	if errors.Is(err, errNotReady) {
		return true, nil
	}
	return false, err
}

// Synchronize blocks the thread until the stream is empty.
func (s Stream) Synchronize() error { return cuStreamSynchronize.call(uintptr(s)) }

// WaitFor holds later work back until the event is done.
func (s Stream) WaitFor(e Event) error { return cuStreamWaitEvent.call(uintptr(s), uintptr(e), 0) }

// Copy queues a copy between any two kinds of memory. It takes Go pointers as
// call does.
//
//go:uintptrescapes
func (s Stream) Copy(dst, src, size uintptr) error {
	return cuMemcpyAsync.call(dst, src, size, uintptr(s))
}

// copyAttributes is CUmemcpyAttributes.
type copyAttributes struct {
	_                 structs.HostLayout
	sourceAccessOrder int32
	_                 [2][2]int32 // hints for where source and target lie
	_                 uint32      // flags
}

// CopiesInBatches reports whether the loaded driver takes a list of copies in one call.
func CopiesInBatches() bool { return cuMemcpyBatchAsync.address|cuMemcpyBatchAsyncV2.address != 0 }

// maxCallCopies is well below what breaks driver 580: given calls of 2,048 small copies
// in quick succession, it corrupts its own stream of commands (Xid 32), which ends the context.
const maxCallCopies = 128

// CopyBatch queues copies that may run in any order.
func (s Stream) CopyBatch(dst, src, sizes []uintptr) error {
	step := 1
	// The driver takes no batch on the default stream.
	if s > StreamLegacy && CopiesInBatches() {
		step = maxCallCopies
	}
	for first := 0; first < len(dst); first += step {
		end := min(first+step, len(dst))
		if err := s.copyInOneCall(dst[first:end], src[first:end], sizes[first:end]); err != nil {
			return err
		}
	}
	return nil
}

func (s Stream) copyInOneCall(dst, src, sizes []uintptr) error {
	if len(dst) == 1 {
		return s.Copy(dst[0], src[0], sizes[0])
	}
	attributes := copyAttributes{sourceAccessOrder: accessOrderStream}
	var appliesFrom, failedAt uintptr
	if cuMemcpyBatchAsyncV2.address != 0 {
		return cuMemcpyBatchAsyncV2.call(uintptr(unsafe.Pointer(&dst[0])), uintptr(unsafe.Pointer(&src[0])),
			uintptr(unsafe.Pointer(&sizes[0])), uintptr(len(dst)),
			uintptr(unsafe.Pointer(&attributes)), uintptr(unsafe.Pointer(&appliesFrom)), 1, uintptr(s))
	}
	return cuMemcpyBatchAsync.call(uintptr(unsafe.Pointer(&dst[0])), uintptr(unsafe.Pointer(&src[0])),
		uintptr(unsafe.Pointer(&sizes[0])), uintptr(len(dst)),
		uintptr(unsafe.Pointer(&attributes)), uintptr(unsafe.Pointer(&appliesFrom)), 1,
		uintptr(unsafe.Pointer(&failedAt)), uintptr(s))
}

// Fill queues count repeats of a pattern. The driver sets only bytes and
// words, so a longer pattern is set as the columns of a table.
func (s Stream) Fill(dst uintptr, pattern []byte, count uintptr) error {
	pitch := uintptr(len(pattern))
	step, flat, column := uintptr(1), cuMemsetD8Async, cuMemsetD2D8Async
	if (dst|pitch)%4 == 0 {
		step, flat, column = 4, cuMemsetD32Async, cuMemsetD2D32Async
	}
	for at := uintptr(0); at < pitch; at += step {
		var word [4]byte
		copy(word[:step], pattern[at:])
		value := uintptr(binary.LittleEndian.Uint32(word[:]))
		if pitch == step {
			return flat.call(dst, value, count, uintptr(s))
		}
		if err := column.call(dst+at, pitch, value, 1, count, uintptr(s)); err != nil {
			return err
		}
	}
	return nil
}

// An Event is a CUevent.
type Event uintptr

// NewEvent makes an event that is not recorded yet.
func NewEvent(timed bool) (e Event, err error) {
	flags := uintptr(eventDisableTiming)
	if timed {
		flags = 0
	}
	err = cuEventCreate.call(uintptr(unsafe.Pointer(&e)), flags)
	return e, err
}

// Record moves the event to the stream's end. Streams that wait for it already
// still wait for its old place.
func (s Stream) Record(e Event) error { return cuEventRecord.call(uintptr(e), uintptr(s)) }

// Query reports whether the event is done. An error is final, so it counts as done.
func (e Event) Query() (bool, error) {
	err := cuEventQuery.call(uintptr(e))
	if errors.Is(err, errNotReady) {
		return false, nil
	}
	return true, err
}

// Since returns the time between two timed events that are done.
func (e Event) Since(start Event) (time.Duration, error) {
	var milliseconds float32
	err := cuEventElapsedTime.call(uintptr(unsafe.Pointer(&milliseconds)), uintptr(start), uintptr(e))
	return time.Duration(float64(milliseconds) * float64(time.Millisecond)), err
}

// Destroy releases the event, done or not.
func (e Event) Destroy() error { return cuEventDestroy.call(uintptr(e)) }
