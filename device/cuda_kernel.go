package device

import (
	"encoding/binary"
	"slices"
	"sync"

	"github.com/telpher-io/telpher/device/internal/cuda"
)

type cudaModule struct {
	device *cudaDevice
	handle cuda.Module

	mu          sync.Mutex
	sharedBytes map[cuda.Kernel]int // what each kernel has been allowed so far
}

type cudaKernel struct {
	module         *cudaModule
	handle         cuda.Kernel
	parameterSizes []int // nil if the driver cannot say
}

func (d *cudaDevice) loadModule(source Source) (nativeModule, error) {
	if source.PTX == "" {
		return nil, invalid("the source has no PTX")
	}
	m := &cudaModule{device: d, sharedBytes: map[cuda.Kernel]int{}}
	return m, d.do(func() (err error) { m.handle, err = cuda.LoadModule(source.PTX); return err })
}

func (m *cudaModule) kernel(name string) (nativeKernel, error) {
	k := &cudaKernel{module: m}
	return k, m.device.do(func() (err error) {
		if k.handle, err = m.handle.Kernel(name); err == nil {
			k.parameterSizes, err = k.handle.ParameterSizes()
		}
		return err
	})
}

func (m *cudaModule) close() error { return m.device.do(m.handle.Unload) }

// allowShared raises the kernel's limit, which starts below the device's.
func (k *cudaKernel) allowShared(bytes int) error {
	k.module.mu.Lock()
	defer k.module.mu.Unlock()
	if bytes <= k.module.sharedBytes[k.handle] {
		return nil
	}
	err := k.handle.AllowShared(bytes)
	if err == nil {
		k.module.sharedBytes[k.handle] = bytes
	}
	return err
}

func (q *cudaQueue) launch(kernel nativeKernel, grid Grid, args []any) error {
	k := kernel.(*cudaKernel)
	parameters, sizes := layOut(args)
	if k.parameterSizes != nil && !slices.Equal(sizes, k.parameterSizes) {
		return invalid("arguments of %v bytes for parameters of %v", sizes, k.parameterSizes)
	}
	return q.work(func() error {
		if err := k.allowShared(grid.SharedBytes); err != nil {
			return err
		}
		return q.stream.Launch(k.handle, grid.Blocks, grid.Threads, grid.SharedBytes, parameters)
	})
}

// layOut aligns each argument to its size, as C does.
func layOut(args []any) (parameters []byte, sizes []int) {
	parameters, sizes = make([]byte, 0, 8*len(args)), make([]int, len(args))
	for i, arg := range args {
		if m, ok := arg.(Memory); ok {
			arg = uint64(m.Address())
		}
		sizes[i] = binary.Size(arg)
		parameters = parameters[:len(parameters)+len(parameters)%sizes[i]]
		parameters, _ = binary.Append(parameters, binary.LittleEndian, arg) // Launch checked the type
	}
	return parameters, sizes
}
