// Package cu binds the CUDA driver API, opened at run time without cgo.
//
// Calls that need a current context must run inside [Context.Do].
package cu

import (
	"fmt"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// A Result is a CUresult other than success.
type Result uint32

// The results that callers tell apart.
const (
	ErrInvalidValue      Result = 1
	ErrOutOfMemory       Result = 2
	ErrInvalidImage      Result = 200
	ErrInvalidPTX        Result = 218
	ErrNotFound          Result = 500
	errNotReady          Result = 600
	ErrAlreadyRegistered Result = 712
)

func (r Result) Error() string {
	var name, text *byte
	purego.SyscallN(cuGetErrorName.address, uintptr(r), uintptr(unsafe.Pointer(&name)))
	purego.SyscallN(cuGetErrorString.address, uintptr(r), uintptr(unsafe.Pointer(&text)))
	return fmt.Sprintf("%s (%s, %d)", unix.BytePtrToString(text), unix.BytePtrToString(name), uint32(r))
}

// A function is an exact versioned symbol: versions differ in their arguments.
type function struct {
	name     string
	optional bool
	address  uintptr // zero if the driver is too old for an optional one
}

var functions []*function

func required(name string) *function {
	f := &function{name: name}
	functions = append(functions, f)
	return f
}

func optional(name string) *function {
	f := required(name)
	f.optional = true
	return f
}

var (
	cuInit           = required("cuInit")
	cuGetErrorName   = required("cuGetErrorName")
	cuGetErrorString = required("cuGetErrorString")
)

// call takes Go pointers only as uintptr(unsafe.Pointer(p)) written in the
// argument list, which the directive keeps alive and in place.
//
//go:uintptrescapes
func (f *function) call(args ...uintptr) error {
	r, _, _ := purego.SyscallN(f.address, args...)
	switch result := Result(r); result {
	case 0:
		return nil
	case errNotReady: // polled for, so not worth formatting
		return errNotReady
	default:
		return fmt.Errorf("%s: %w", f.name, result)
	}
}

// Load opens and initialises the driver, once. Nothing else works before it.
var Load = sync.OnceValue(func() error {
	library, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return fmt.Errorf("no NVIDIA driver: %w", err)
	}
	for _, f := range functions {
		if f.address, err = purego.Dlsym(library, f.name); err != nil && !f.optional {
			return fmt.Errorf("the NVIDIA driver is older than CUDA 11: it lacks %s", f.name)
		}
	}
	return cuInit.call(0)
})
