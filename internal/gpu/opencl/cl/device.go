package cl

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"sync"
	"unsafe"
)

var (
	clGetPlatformIDs = bind("clGetPlatformIDs")
	clGetDeviceIDs   = bind("clGetDeviceIDs")
	clGetDeviceInfo  = bind("clGetDeviceInfo")
	clCreateContext  = bind("clCreateContext")
)

const (
	clDeviceTypeGPU            = 1 << 2
	clDeviceTypeAll            = 0xFFFFFFFF
	clDeviceType               = 0x1000
	clDeviceMaxComputeUnits    = 0x1002
	clDeviceMaxWorkGroupSize   = 0x1004
	clDeviceMaxMemAllocSize    = 0x1010
	clDeviceMemBaseAddrAlign   = 0x1019
	clDeviceGlobalMemSize      = 0x101F
	clDeviceLocalMemSize       = 0x1023
	clDeviceName               = 0x102B
	clDeviceSVMCapabilities    = 0x1053
	clDeviceSVMFineGrainBuffer = 1 << 1
	clContextPlatform          = 0x1084
)

// maxListed bounds the platforms, and the devices of each.
const maxListed = 256

// A Device is one device of one platform.
type Device struct {
	Model                            string
	GPU                              bool
	FineGrained                      bool // the host and kernels can share memory without mapping it
	MemoryBytes, MaxAllocationBytes  int64
	SubBufferAlignment               int64
	Processors, Threads, SharedBytes int

	// Context returns the device's own context. It is made once and never
	// released, so that everything opened on the device shares objects.
	Context func() (*Context, error)

	platform, id uintptr
}

// Devices returns the devices of all platforms, GPUs first. A platform that
// fails is left out, and is the error if no other has a device.
var Devices = sync.OnceValues(func() ([]*Device, error) {
	defer keepSignals()()
	if err := load(); err != nil {
		return nil, err
	}
	platforms, failure := list(clGetPlatformIDs)
	var gpus, others []*Device
	for _, platform := range platforms {
		ids, err := list(clGetDeviceIDs, platform, clDeviceTypeAll)
		failure = cmp.Or(failure, err)
		for _, id := range ids {
			switch d, err := describe(platform, id); {
			case err != nil:
				failure = err
			case d.GPU:
				gpus = append(gpus, d)
			default:
				others = append(others, d)
			}
		}
	}
	if len(gpus)+len(others) == 0 {
		return nil, cmp.Or(failure, errors.New("no installed OpenCL platform has a device"))
	}
	return slices.Concat(gpus, others), nil
})

func list(get *function, of ...uintptr) ([]uintptr, error) {
	var found struct {
		ids   [maxListed]uintptr
		count uint32
	}
	err := get.callAfter(of, maxListed, uintptr(unsafe.Pointer(&found.ids)), uintptr(unsafe.Pointer(&found.count)))
	switch {
	case errors.Is(err, errDeviceNotFound), errors.Is(err, errPlatformNotFound):
		return nil, nil
	case err != nil:
		return nil, err
	}
	return found.ids[:min(found.count, maxListed)], nil
}

func describe(platform, id uintptr) (*Device, error) {
	q := &query{get: clGetDeviceInfo, object: []uintptr{id}}
	since2 := *q // a device of OpenCL 1.2 refuses the question
	d := &Device{
		Model: strings.TrimSpace(q.text(clDeviceName)), GPU: q.number(clDeviceType)&clDeviceTypeGPU != 0,
		FineGrained: since2.number(clDeviceSVMCapabilities)&clDeviceSVMFineGrainBuffer != 0,
		MemoryBytes: q.number(clDeviceGlobalMemSize), MaxAllocationBytes: q.number(clDeviceMaxMemAllocSize),
		SubBufferAlignment: max(q.number(clDeviceMemBaseAddrAlign)/8, 1),
		Processors:         int(q.number(clDeviceMaxComputeUnits)), Threads: int(q.number(clDeviceMaxWorkGroupSize)),
		SharedBytes: int(q.number(clDeviceLocalMemSize)),
		platform:    platform, id: id,
	}
	d.Context = sync.OnceValues(d.newContext)
	return d, q.err
}

// A Context holds one device. In a context of several, the driver would move
// whole buffers between them as it saw fit.
type Context struct {
	*Device
	Handle uintptr
	// Service is for short work that belongs to no queue of this device.
	Service Queue
}

func (d *Device) newContext() (c *Context, err error) {
	defer keepSignals()()
	c, properties := &Context{Device: d}, [...]uintptr{clContextPlatform, d.platform, 0}
	c.Handle, err = clCreateContext.create(uintptr(unsafe.Pointer(&properties)), 1, uintptr(unsafe.Pointer(&d.id)), 0, 0)
	if err == nil {
		c.Service, err = c.NewQueue()
	}
	return c, err
}
