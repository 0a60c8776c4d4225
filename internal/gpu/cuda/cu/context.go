package cu

import (
	"cmp"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

var (
	cuDeviceGetCount                  = required("cuDeviceGetCount")
	cuDeviceGet                       = required("cuDeviceGet")
	cuDeviceGetName                   = required("cuDeviceGetName")
	cuDeviceGetPCIBusID               = required("cuDeviceGetPCIBusId")
	cuDeviceGetAttribute              = required("cuDeviceGetAttribute")
	cuDeviceTotalMem                  = required("cuDeviceTotalMem_v2")
	cuDevicePrimaryCtxRetain          = required("cuDevicePrimaryCtxRetain")
	cuDevicePrimaryCtxRelease         = required("cuDevicePrimaryCtxRelease_v2")
	cuCtxPushCurrent                  = required("cuCtxPushCurrent_v2")
	cuCtxPopCurrent                   = required("cuCtxPopCurrent_v2")
	cuThreadExchangeStreamCaptureMode = required("cuThreadExchangeStreamCaptureMode")
)

const (
	attributeMultiprocessors = 16
	attributeMaxSharedBytes  = 97
	captureModeRelaxed       = 2
)

// Properties describe a GPU.
type Properties struct {
	Model, PCIAddress            string
	MemoryBytes                  int64
	Multiprocessors, SharedBytes int32
}

// Count returns the number of GPUs.
func Count() (int, error) {
	var count int32
	err := cuDeviceGetCount.call(uintptr(unsafe.Pointer(&count)))
	return int(count), err
}

func deviceAt(ordinal int) (uintptr, error) {
	var device int32
	err := cuDeviceGet.call(uintptr(unsafe.Pointer(&device)), uintptr(ordinal))
	return uintptr(device), err
}

// Describe needs no context, and so takes no memory on the GPU.
func Describe(ordinal int) (p Properties, err error) {
	device, err := deviceAt(ordinal)
	if err != nil {
		return p, err
	}
	var model, address [256]byte
	err = cmp.Or(
		cuDeviceGetName.call(uintptr(unsafe.Pointer(&model)), uintptr(len(model)), device),
		cuDeviceGetPCIBusID.call(uintptr(unsafe.Pointer(&address)), uintptr(len(address)), device),
		cuDeviceTotalMem.call(uintptr(unsafe.Pointer(&p.MemoryBytes)), device),
		cuDeviceGetAttribute.call(uintptr(unsafe.Pointer(&p.Multiprocessors)), attributeMultiprocessors, device),
		cuDeviceGetAttribute.call(uintptr(unsafe.Pointer(&p.SharedBytes)), attributeMaxSharedBytes, device),
	)
	p.Model, p.PCIAddress = unix.ByteSliceToString(model[:]), unix.ByteSliceToString(address[:])
	return p, err
}

// A Context is one reference to a GPU's primary context, the one that PyTorch
// uses too.
type Context struct {
	Ordinal        int
	device, handle uintptr
}

// Retain takes a reference, making the context if it is the first.
func Retain(ordinal int) (*Context, error) {
	device, err := deviceAt(ordinal)
	if err != nil {
		return nil, err
	}
	c := &Context{Ordinal: ordinal, device: device}
	return c, cuDevicePrimaryCtxRetain.call(uintptr(unsafe.Pointer(&c.handle)), device)
}

// Release drops the reference.
func (c *Context) Release() error { return cuDevicePrimaryCtxRelease.call(c.device) }

// Do runs call with the context current.
func (c *Context) Do(call func() error) (err error) {
	visit, err := c.Enter()
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, visit.Leave()) }()
	return call()
}

// A Visit is a goroutine's stay in a context.
type Visit struct {
	popped uintptr
	mode   int32
}

// Enter makes the context current until the same goroutine leaves. That is a
// property of the thread, which may be a foreign caller's and is left as it was.
//
// The capture mode is relaxed meanwhile: otherwise polling an event or
// registering memory would break a CUDA graph that another thread is capturing.
func (c *Context) Enter() (*Visit, error) {
	runtime.LockOSThread()
	if err := cuCtxPushCurrent.call(c.handle); err != nil {
		runtime.UnlockOSThread()
		return nil, err
	}
	v := &Visit{mode: captureModeRelaxed}
	if err := v.swapMode(); err != nil {
		return nil, cmp.Or(err, v.pop())
	}
	return v, nil
}

// Leave undoes Enter.
func (v *Visit) Leave() error { return cmp.Or(v.swapMode(), v.pop()) }

func (v *Visit) swapMode() error {
	return cuThreadExchangeStreamCaptureMode.call(uintptr(unsafe.Pointer(&v.mode)))
}

func (v *Visit) pop() error {
	defer runtime.UnlockOSThread()
	return cuCtxPopCurrent.call(uintptr(unsafe.Pointer(&v.popped)))
}
