package cu

import (
	"errors"
	"fmt"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

var (
	cuModuleLoadDataEx  = required("cuModuleLoadDataEx")
	cuModuleUnload      = required("cuModuleUnload")
	cuModuleGetFunction = required("cuModuleGetFunction")
	cuFuncSetAttribute  = required("cuFuncSetAttribute")
	cuFuncGetParamInfo  = optional("cuFuncGetParamInfo") // CUDA 12.4
	cuLaunchKernel      = required("cuLaunchKernel")
)

const (
	jitErrorLog            = 5
	jitErrorLogBytes       = 6
	functionMaxSharedBytes = 8
	launchBufferPointer    = 1
	launchBufferSize       = 2
	launchEnd              = 0
)

// A Module is a CUmodule.
type Module uintptr

// LoadModule compiles PTX. Its error carries the compiler's log.
func LoadModule(ptx string) (m Module, err error) {
	image, log := append([]byte(ptx), 0), make([]byte, 4096)
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(&log[0])
	options := [...]int32{jitErrorLog, jitErrorLogBytes}
	values := [...]uintptr{uintptr(unsafe.Pointer(&log[0])), uintptr(len(log))}
	err = cuModuleLoadDataEx.call(uintptr(unsafe.Pointer(&m)), uintptr(unsafe.Pointer(&image[0])),
		uintptr(len(options)), uintptr(unsafe.Pointer(&options)), uintptr(unsafe.Pointer(&values)))
	if text := unix.ByteSliceToString(log); err != nil && text != "" {
		err = fmt.Errorf("%w: %s", err, text)
	}
	return m, err
}

// Unload releases the module.
func (m Module) Unload() error { return cuModuleUnload.call(uintptr(m)) }

// A Kernel is a CUfunction.
type Kernel uintptr

// Kernel finds and loads a kernel.
func (m Module) Kernel(name string) (k Kernel, err error) {
	cName, err := unix.BytePtrFromString(name)
	if err != nil {
		return 0, ErrNotFound
	}
	err = cuModuleGetFunction.call(uintptr(unsafe.Pointer(&k)), uintptr(m), uintptr(unsafe.Pointer(cName)))
	return k, err
}

// ParameterSizes returns the size of each parameter, or nil if the driver is
// too old to say.
func (k Kernel) ParameterSizes() ([]int, error) {
	if cuFuncGetParamInfo.address == 0 {
		return nil, nil
	}
	for sizes := []int{}; ; {
		var offset, size int
		err := cuFuncGetParamInfo.call(uintptr(k), uintptr(len(sizes)), uintptr(unsafe.Pointer(&offset)), uintptr(unsafe.Pointer(&size)))
		if errors.Is(err, ErrInvalidValue) { // past the last one
			return sizes, nil
		}
		if err != nil {
			return nil, err
		}
		sizes = append(sizes, size)
	}
}

// AllowShared sets how much dynamic shared memory a launch may ask for.
func (k Kernel) AllowShared(bytes int) error {
	return cuFuncSetAttribute.call(uintptr(k), functionMaxSharedBytes, uintptr(bytes))
}

// Launch queues a kernel. parameters are laid out as the fields of a C struct.
func (s Stream) Launch(k Kernel, blocks, threads, sharedBytes int, parameters []byte) error {
	var extra *[5]uintptr
	if size := len(parameters); size > 0 {
		var pinner runtime.Pinner
		defer pinner.Unpin()
		pinner.Pin(&parameters[0])
		pinner.Pin(&size)
		extra = &[...]uintptr{
			launchBufferPointer, uintptr(unsafe.Pointer(&parameters[0])),
			launchBufferSize, uintptr(unsafe.Pointer(&size)), launchEnd,
		}
	}
	return cuLaunchKernel.call(uintptr(k), uintptr(blocks), 1, 1, uintptr(threads), 1, 1,
		uintptr(sharedBytes), uintptr(s), 0, uintptr(unsafe.Pointer(extra)))
}
