package cl

import (
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"unsafe"
)

var (
	clCreateProgramWithSource = bind("clCreateProgramWithSource")
	clBuildProgram            = bind("clBuildProgram")
	clGetProgramBuildInfo     = bind("clGetProgramBuildInfo")
	clReleaseProgram          = bind("clReleaseProgram")
	clCreateKernel            = bind("clCreateKernel")
	clGetKernelInfo           = bind("clGetKernelInfo")
	clGetKernelArgInfo        = bind("clGetKernelArgInfo")
	clSetKernelArg            = bind("clSetKernelArg")
	clSetKernelArgSVMPointer  = bind("clSetKernelArgSVMPointer")
	clReleaseKernel           = bind("clReleaseKernel")
	clEnqueueNDRangeKernel    = bind("clEnqueueNDRangeKernel")
)

const (
	clProgramBuildLog           = 0x1183
	clKernelNumArgs             = 0x1191
	clKernelArgAddressQualifier = 0x1196
	clKernelArgTypeName         = 0x1198
	clKernelArgTypeQualifier    = 0x1199
	clKernelArgAddressLocal     = 0x119C
	clKernelArgAddressConstant  = 0x119D
	clKernelArgAddressPrivate   = 0x119E
	clKernelArgTypeConst        = 1 << 0
)

// A Program is a built cl_program.
type Program uintptr

// Build compiles OpenCL C. A failure carries the compiler's log.
func (c *Context) Build(source string) (Program, error) {
	defer keepSignals()()
	text, options := append([]byte(source), 0), []byte("-cl-kernel-arg-info\x00")
	first := &text[0]
	p, err := clCreateProgramWithSource.create(c.Handle, 1, uintptr(unsafe.Pointer(&first)), 0)
	if err != nil {
		return 0, err
	}
	if err := clBuildProgram.call(p, 0, 0, uintptr(unsafe.Pointer(&options[0])), 0, 0); err != nil {
		log := (&query{get: clGetProgramBuildInfo, object: []uintptr{p, c.id}}).text(clProgramBuildLog)
		return 0, errors.Join(fmt.Errorf("%w\n%s", err, strings.TrimSpace(log)), Program(p).Release())
	}
	return Program(p), nil
}

// Release drops the program. Its kernels keep their references.
func (p Program) Release() error { return clReleaseProgram.call(uintptr(p)) }

// A Parameter is one of a kernel's.
type Parameter struct {
	Type     string // as the source spells it
	Value    bool   // not a pointer
	Local    bool   // a pointer to a work group's shared memory
	ReadOnly bool
}

// A Kernel is released when nothing refers to it, so that a queued launch may
// outlive its program's owner.
type Kernel struct {
	Parameters []Parameter

	mu     sync.Mutex // the arguments are state of the handle
	handle uintptr
}

// Kernel finds a kernel by name.
func (p Program) Kernel(name string) (*Kernel, error) {
	text := append([]byte(name), 0)
	handle, err := clCreateKernel.create(uintptr(p), uintptr(unsafe.Pointer(&text[0])))
	if err != nil {
		return nil, err
	}
	k := &Kernel{handle: handle}
	runtime.AddCleanup(k, func(handle uintptr) { _ = clReleaseKernel.call(handle) }, handle)
	kernel := &query{get: clGetKernelInfo, object: []uintptr{handle}}
	for i := range uintptr(kernel.number(clKernelNumArgs)) {
		q := &query{get: clGetKernelArgInfo, object: []uintptr{handle, i}}
		space := q.number(clKernelArgAddressQualifier)
		k.Parameters = append(k.Parameters, Parameter{
			Type: q.text(clKernelArgTypeName), Value: space == clKernelArgAddressPrivate, Local: space == clKernelArgAddressLocal,
			ReadOnly: space == clKernelArgAddressConstant || q.number(clKernelArgTypeQualifier)&clKernelArgTypeConst != 0,
		})
		if q.err != nil {
			return nil, q.err
		}
	}
	return k, kernel.err
}

// A SharedPointer points into memory from AllocShared.
type SharedPointer uintptr

// LocalBytes is the size of what a local pointer points to.
type LocalBytes int

func (k *Kernel) set(index int, argument any) error {
	switch i := uintptr(index); a := argument.(type) {
	case Buffer:
		return clSetKernelArg.call(k.handle, i, unsafe.Sizeof(a), uintptr(unsafe.Pointer(&a)))
	case SharedPointer:
		return clSetKernelArgSVMPointer.call(k.handle, i, uintptr(a))
	case LocalBytes:
		return clSetKernelArg.call(k.handle, i, uintptr(a), 0)
	default:
		value := a.([]byte)
		return clSetKernelArg.call(k.handle, i, uintptr(len(value)), uintptr(unsafe.Pointer(&value[0])))
	}
}

// Accepts asks the driver whether a value fits a parameter.
func (k *Kernel) Accepts(index int, value []byte) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.set(index, value)
}

// Launch enqueues the kernel, with one argument for each parameter: a Buffer,
// a SharedPointer, LocalBytes or the bytes of a value.
func (q Queue) Launch(k *Kernel, groups, groupSize int, arguments []any) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	for i, argument := range arguments {
		if err := k.set(i, argument); err != nil {
			return fmt.Errorf("parameter %d: %w", i, err)
		}
	}
	sizes := [...]int{groups * groupSize, groupSize}
	return clEnqueueNDRangeKernel.call(uintptr(q), k.handle, 1, 0,
		uintptr(unsafe.Pointer(&sizes[0])), uintptr(unsafe.Pointer(&sizes[1])), 0, 0, 0)
}
