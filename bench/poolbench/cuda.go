package poolbench

import (
	"fmt"
	"math"
	"runtime"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/telpher-io/telpher/device"
)

// Values of CUmemPool_attribute.
const (
	releaseThreshold = 4
	reservedHigh     = 6
)

// rawCUDA calls the driver with less overhead than package device can: from one
// locked thread whose context is set once. After a failure it calls nothing
// more, and err says why.
type rawCUDA struct {
	library, context, stream, pool uintptr
	ordinal                        int
	err                            error
}

// openCUDA locks the calling goroutine to its thread until close.
func openCUDA(dev *device.Device) (*rawCUDA, error) {
	c := &rawCUDA{}
	if _, err := fmt.Sscanf(dev.Info().Name, "cuda:%d", &c.ordinal); err != nil {
		return nil, err
	}
	runtime.LockOSThread()
	c.library, c.err = purego.Dlopen("libcuda.so.1", purego.RTLD_NOW|purego.RTLD_LOCAL)
	c.call("cuDevicePrimaryCtxRetain", uintptr(unsafe.Pointer(&c.context)), uintptr(c.ordinal))
	c.call("cuCtxPushCurrent_v2", c.context)
	c.call("cuStreamCreate", uintptr(unsafe.Pointer(&c.stream)), 1)
	c.call("cuDeviceGetDefaultMemPool", uintptr(unsafe.Pointer(&c.pool)), uintptr(c.ordinal))
	// By default the driver's pool gives its memory back at every wait.
	c.setAttribute(releaseThreshold, math.MaxUint64)
	if c.err != nil {
		return nil, c.close()
	}
	return c, nil
}

func (c *rawCUDA) close() error {
	defer runtime.UnlockOSThread()
	c.call("cuStreamDestroy_v2", c.stream)
	c.call("cuCtxPopCurrent_v2", uintptr(unsafe.Pointer(&c.context)))
	c.call("cuDevicePrimaryCtxRelease_v2", uintptr(c.ordinal))
	return c.err
}

func (c *rawCUDA) setAttribute(attribute uintptr, value uint64) {
	c.call("cuMemPoolSetAttribute", c.pool, attribute, uintptr(unsafe.Pointer(&value)))
}

// emptyPool returns the most that the driver's pool held since the last call.
func (c *rawCUDA) emptyPool() (peakBytes int64, err error) {
	c.call("cuStreamSynchronize", c.stream)
	c.call("cuMemPoolGetAttribute", c.pool, reservedHigh, uintptr(unsafe.Pointer(&peakBytes)))
	c.call("cuMemPoolTrimTo", c.pool, 0)
	c.setAttribute(reservedHigh, 0)
	return peakBytes, c.err
}

// A function keeps its arguments, so that a call allocates nothing of ours.
type function struct {
	name    string
	address uintptr
	args    []uintptr
}

func (c *rawCUDA) function(name string, args ...uintptr) function {
	f := function{name: name, args: args}
	if c.err == nil {
		f.address, c.err = purego.Dlsym(c.library, name)
	}
	return f
}

func (f *function) call() error {
	if result, _, _ := purego.SyscallN(f.address, f.args...); uint32(result) != 0 {
		return fmt.Errorf("%s: CUDA error %d", f.name, uint32(result))
	}
	return nil
}

//go:uintptrescapes
func (c *rawCUDA) call(name string, args ...uintptr) {
	if f := c.function(name, args...); c.err == nil {
		c.err = f.call()
	}
}

// rawAllocator is a pair of the driver's functions. Each takes the address, or
// where to put it, first, and the allocating one the size second.
type rawAllocator struct {
	allocate, release function
	addresses         []uintptr
}

func (c *rawCUDA) streamOrdered(slots int) *rawAllocator {
	return &rawAllocator{c.function("cuMemAllocAsync", 0, 0, c.stream), c.function("cuMemFreeAsync", 0, c.stream), make([]uintptr, slots)}
}

func (c *rawCUDA) plain(kind device.Kind) *rawAllocator {
	const attachGlobal, portableAndMapped = 1, 3
	allocate, release := c.function("cuMemAlloc_v2", 0, 0), c.function("cuMemFree_v2", 0)
	switch kind {
	case device.Managed:
		allocate = c.function("cuMemAllocManaged", 0, 0, attachGlobal)
	case device.Pinned:
		allocate, release = c.function("cuMemHostAlloc", 0, 0, portableAndMapped), c.function("cuMemFreeHost", 0)
	}
	return &rawAllocator{allocate, release, make([]uintptr, 1)}
}

func (a *rawAllocator) alloc(slot int, size int64) error {
	// The addresses are on the heap, which does not move.
	a.allocate.args[0], a.allocate.args[1] = uintptr(unsafe.Pointer(&a.addresses[slot])), uintptr(size)
	return a.allocate.call()
}

func (a *rawAllocator) free(slot int) error {
	a.release.args[0] = a.addresses[slot]
	return a.release.call()
}

func (a *rawAllocator) address(slot int) uintptr { return a.addresses[slot] }
