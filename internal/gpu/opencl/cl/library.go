// Package cl binds OpenCL 1.2 through the ICD loader, opened at run time
// without cgo. The driver never calls back into Go.
package cl

import (
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// A Status is an error code of the API.
type Status int32

// The statuses that callers tell apart.
const (
	errDeviceNotFound    Status = -1
	ErrAllocationFailure Status = -4
	ErrOutOfHostMemory   Status = -6
	ErrBuildFailure      Status = -11
	ErrInvalidKernelName Status = -46
	ErrInvalidBufferSize Status = -61
	errPlatformNotFound  Status = -1001
)

var statusNames = map[Status]string{
	-2: "CL_DEVICE_NOT_AVAILABLE", -3: "CL_COMPILER_NOT_AVAILABLE", -4: "CL_MEM_OBJECT_ALLOCATION_FAILURE",
	-5: "CL_OUT_OF_RESOURCES", -6: "CL_OUT_OF_HOST_MEMORY", -8: "CL_MEM_COPY_OVERLAP", -11: "CL_BUILD_PROGRAM_FAILURE",
	-30: "CL_INVALID_VALUE", -36: "CL_INVALID_COMMAND_QUEUE", -38: "CL_INVALID_MEM_OBJECT", -46: "CL_INVALID_KERNEL_NAME",
	-50: "CL_INVALID_ARG_VALUE", -51: "CL_INVALID_ARG_SIZE", -54: "CL_INVALID_WORK_GROUP_SIZE",
	-59: "CL_INVALID_OPERATION", -61: "CL_INVALID_BUFFER_SIZE",
}

func (s Status) Error() string {
	if name, known := statusNames[s]; known {
		return fmt.Sprintf("%s (%d)", name, int32(s))
	}
	return fmt.Sprintf("OpenCL error %d", int32(s))
}

type function struct {
	name    string
	address uintptr
}

var functions []*function

func bind(name string) *function {
	f := &function{name: name}
	functions = append(functions, f)
	return f
}

func (f *function) failure(status Status) error {
	if status == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", f.name, status)
}

// call is for a function that returns a status. Like create, it takes Go
// pointers only as uintptr(unsafe.Pointer(p)) written in the argument list.
//
//go:uintptrescapes
func (f *function) call(args ...uintptr) error {
	status, _, _ := purego.SyscallN(f.address, args...)
	return f.failure(Status(status))
}

//go:uintptrescapes
func (f *function) callAfter(first []uintptr, args ...uintptr) error {
	return f.call(slices.Concat(first, args)...)
}

// create is for a function that returns an object, and its status through a
// last parameter.
//
//go:uintptrescapes
func (f *function) create(args ...uintptr) (uintptr, error) {
	status := new(Status)
	return f.createInto(status, args, uintptr(unsafe.Pointer(status)))
}

//go:uintptrescapes
func (f *function) createInto(status *Status, args []uintptr, statusAddress uintptr) (uintptr, error) {
	object, _, _ := purego.SyscallN(f.address, append(args, statusAddress)...)
	return object, f.failure(*status)
}

// A query asks clGet...Info functions about one object, and keeps the first error.
type query struct {
	get    *function
	object []uintptr // the arguments before the property's name
	err    error
}

//go:uintptrescapes
func (q *query) ask(property, size, value, sizeOut uintptr) {
	if q.err == nil {
		q.err = q.get.callAfter(q.object, property, size, value, sizeOut)
	}
}

// number reads a property of up to 64 bits, on a little-endian machine.
func (q *query) number(property uintptr) int64 {
	var value int64
	q.ask(property, unsafe.Sizeof(value), uintptr(unsafe.Pointer(&value)), 0)
	return value
}

func (q *query) text(property uintptr) string {
	var size uintptr
	q.ask(property, 0, 0, uintptr(unsafe.Pointer(&size)))
	text := make([]byte, size+1)
	q.ask(property, size, uintptr(unsafe.Pointer(&text[0])), 0)
	return unix.ByteSliceToString(text)
}

var load = sync.OnceValue(func() error {
	library, err := purego.Dlopen("libOpenCL.so.1", purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return fmt.Errorf("no OpenCL loader: %w", err)
	}
	for _, f := range functions {
		if f.address, err = purego.Dlsym(library, f.name); err != nil {
			return fmt.Errorf("the OpenCL loader is older than version 2.0: it lacks %s", f.name)
		}
	}
	return nil
})
