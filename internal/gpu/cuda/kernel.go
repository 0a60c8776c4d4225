package cuda

import (
	"encoding/binary"
	"slices"
	"sync"

	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/gpu/cuda/cu"
)

type cudaModule struct {
	device *cudaDevice
	handle cu.Module

	mu          sync.Mutex
	sharedBytes map[cu.Kernel]int // what each kernel has been allowed so far
}

type cudaKernel struct {
	module         *cudaModule
	handle         cu.Kernel
	parameterSizes []int // nil if the driver cannot say
}

func (d *cudaDevice) LoadModule(source gpu.Source) (gpu.NativeModule, error) {
	if source.PTX == "" {
		return nil, gpu.Invalidf("the source has no PTX")
	}
	m := &cudaModule{device: d, sharedBytes: map[cu.Kernel]int{}}
	return m, d.do(func() (err error) { m.handle, err = cu.LoadModule(source.PTX); return err })
}

func (m *cudaModule) Kernel(name string) (gpu.NativeKernel, error) {
	k := &cudaKernel{module: m}
	return k, m.device.do(func() (err error) {
		if k.handle, err = m.handle.Kernel(name); err == nil {
			k.parameterSizes, err = k.handle.ParameterSizes()
		}
		return err
	})
}

func (m *cudaModule) Close() error { return m.device.do(m.handle.Unload) }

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

func (q *cudaQueue) Launch(kernel gpu.NativeKernel, grid gpu.Grid, args []any) error {
	k := kernel.(*cudaKernel)
	parameters, sizes := layOut(args)
	if k.parameterSizes != nil && !slices.Equal(sizes, k.parameterSizes) {
		return gpu.Invalidf("arguments of %v bytes for parameters of %v", sizes, k.parameterSizes)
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
		if m, ok := gpu.MemoryIn(arg); ok {
			arg = uint64(m.Address())
		}
		sizes[i] = binary.Size(arg)
		parameters = parameters[:len(parameters)+len(parameters)%sizes[i]]
		parameters, _ = binary.Append(parameters, binary.LittleEndian, arg) // Launch checked the type
	}
	return parameters, sizes
}
