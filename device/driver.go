package device

import (
	"errors"
	"time"
)

// A driver is a back end. The exported types check arguments and lifetimes, so
// the interfaces below see only live objects of their own driver.
type driver struct {
	name string
	list func() ([]Info, error)
	open func(ordinal int) (nativeDevice, Info, error)
}

// drivers is ordered best first. The last one always has a device.
var drivers = []driver{
	{"cuda", listCUDA, openCUDA},
	{"opencl", listOpenCL, openOpenCL},
	{"host", listHost, openHost},
}

type nativeDevice interface {
	freeBytes() (int64, error)
	alloc(kind Kind, size int64) (region, error)
	register(b []byte) (region, error)
	wrapMemory(address uintptr, size int64) (region, error)
	newQueue(opts QueueOptions) (nativeQueue, error)
	wrapQueue(stream uintptr) (nativeQueue, error)
	loadModule(source Source) (nativeModule, error)
	close() error
}

// A region is the driver's side of an allocation.
type region struct {
	kind    Kind
	address uintptr
	bytes   []byte       // nil unless the host can touch the memory
	native  any          // what else the driver knows of it
	release func() error // nil when there is nothing to undo
}

type nativeQueue interface {
	copy(dst, src []Memory) error
	fill(dst Memory, pattern []byte) error
	launch(kernel nativeKernel, grid Grid, args []any) error
	record(timed bool) (nativeEvent, error)
	waitFor(event nativeEvent) error
	// idle never waits, and says false when in doubt. After it, closeWaits is true.
	idle() bool
	closeWaits() bool
	// write, read and drain return once their work is done.
	write(dst Memory, src []byte) error
	read(dst []byte, src Memory) error
	drain() error
	close() error
}

// A patientQueue can stop waiting for room, and then returns errStillFull.
type patientQueue interface {
	recordUnless(cancel <-chan struct{}) (nativeEvent, error)
}

var errStillFull = errors.New("the queue is still full")

type nativeEvent interface {
	query() (done bool, err error)
	// watch returns a channel that closes once query has its final answer.
	watch() <-chan struct{}
	since(start nativeEvent) (time.Duration, error)
	close() error
}

type nativeModule interface {
	kernel(name string) (nativeKernel, error)
	close() error
}

// A nativeKernel means something only to the queues of its driver.
type nativeKernel any
