package gpu

import (
	"errors"
	"time"
)

// A Driver is a back end. This package checks arguments and lifetimes, so the
// interfaces below see only live objects of their own driver.
type Driver struct {
	Name string
	Can  Capabilities
	List func() ([]Info, error)
	Open func(ordinal int) (NativeDevice, Info, error)
	// WorseThanHost, if it is set, picks out the listed devices that only add copies.
	WorseThanHost func(ordinal int) bool
}

// IsLastResort reports whether a listed device is used only by name.
func (d Driver) IsLastResort(ordinal int) bool {
	return d.WorseThanHost != nil && d.WorseThanHost(ordinal)
}

// Capabilities say what a driver's devices can do. Code asks these, and never what the driver is called.
type Capabilities struct {
	// HostMemory says that every kind of memory is the host's, which the CPU reaches best.
	HostMemory bool
	// Pointers says that kernels see memory at its Address, and so work on Pinned memory in place.
	Pointers bool
	// GoKernels and PTXKernels say which form of a Source runs.
	GoKernels, PTXKernels bool
	// CUDAInterop says that other CUDA libraries can use the device's addresses and context.
	CUDAInterop bool
	// SkipsAfterFailure says that a queue is known to start nothing after work that failed.
	SkipsAfterFailure bool
}

// A NativeDevice is the driver's side of a Device.
type NativeDevice interface {
	FreeBytes() (int64, error)
	Alloc(kind Kind, size int64) (Region, error)
	Register(b []byte) (Region, error)
	WrapMemory(address uintptr, size int64) (Region, error)
	NewQueue(opts QueueOptions) (NativeQueue, error)
	WrapQueue(stream uintptr) (NativeQueue, error)
	LoadModule(source Source) (NativeModule, error)
	Close() error
}

// A SinglyCopyingDevice may have a driver that is too old to queue a list of copies as one operation.
type SinglyCopyingDevice interface {
	CopiesSingly() bool
}

// A Region is the driver's side of an allocation.
type Region struct {
	Kind    Kind
	Address uintptr
	Handle  uintptr      // the driver's name for it, unless that is its address
	Bytes   []byte       // nil unless the host can touch the memory
	Native  any          // what else the driver knows of it
	Release func() error // nil when there is nothing to undo
}

// A NativeQueue is the driver's side of a Queue.
type NativeQueue interface {
	Copy(dst, src []Memory) error
	Fill(dst Memory, pattern []byte) error
	Launch(kernel NativeKernel, grid Grid, args []any) error
	Record(timed bool) (NativeEvent, error)
	WaitFor(event NativeEvent) error
	// Idle never waits, and says false when in doubt. After it, CloseWaits is true.
	Idle() bool
	CloseWaits() bool
	// Write, Read and Drain return once their work is done.
	Write(dst Memory, src []byte) error
	Read(dst []byte, src Memory) error
	Drain() error
	Close() error
}

// A PatientQueue can stop waiting for room, and then returns ErrStillFull.
type PatientQueue interface {
	RecordUnless(cancel <-chan struct{}) (NativeEvent, error)
}

// ErrStillFull is the answer of a PatientQueue that has stopped waiting.
var ErrStillFull = errors.New("the queue is still full")

// An AttachingQueue is cheaper to call between Attach and detach.
type AttachingQueue interface {
	Attach() (detach func(), err error)
}

// A CallingQueue runs Go functions in order with its other work.
type CallingQueue interface {
	Call(run func()) error
}

// A NativeEvent is the driver's side of an Event.
type NativeEvent interface {
	Query() (done bool, err error)
	// Watch returns a channel that closes once Query has its final answer.
	Watch() <-chan struct{}
	Since(start NativeEvent) (time.Duration, error)
	Close() error
}

// A NativeModule is the driver's side of a Module.
type NativeModule interface {
	Kernel(name string) (NativeKernel, error)
	Close() error
}

// A NativeKernel means something only to the queues of its driver.
type NativeKernel any
