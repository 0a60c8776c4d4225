package device

import (
	"fmt"
	"math"
)

const maxThreads = 1024

// Source holds a set of kernels, in the form that each driver runs.
type Source struct {
	PTX    string                // for cuda
	OpenCL string                // for opencl, in OpenCL C
	Host   map[string]HostKernel // for host, by name
}

// A HostKernel is called once for each block of the grid, on many cores at
// once, with the launch's arguments. An error or a panic fails the queue.
type HostKernel func(block int, grid Grid, args []any) error

// Grid is the shape of a launch.
type Grid struct {
	Blocks      int
	Threads     int // in each block, at most 1,024; zero means one
	SharedBytes int // dynamic shared memory of each block
}

// A Module is a Source loaded on a device.
type Module struct {
	device *Device
	native nativeModule
	life   lifetime
}

// A Kernel is valid as long as its module.
type Kernel struct {
	module *Module
	name   string
	native nativeKernel
}

// LoadModule compiles and loads kernels. On a GPU it may wait for running ones.
func (d *Device) LoadModule(source Source) (*Module, error) {
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.life.leave()
	native, err := d.native.loadModule(source)
	if err != nil {
		return nil, fmt.Errorf("load a module on %s: %w", d.info.Name, err)
	}
	m := &Module{device: d, native: native}
	d.modules.add(m)
	return m, nil
}

// Kernel finds a kernel by name.
func (m *Module) Kernel(name string) (*Kernel, error) {
	if m == nil || m.native == nil {
		return nil, invalid("a module that no device loaded")
	}
	if err := m.life.enter("module"); err != nil {
		return nil, err
	}
	defer m.life.leave()
	native, err := m.native.kernel(name)
	if err != nil {
		return nil, fmt.Errorf("kernel %q: %w", name, err)
	}
	return &Kernel{module: m, name: name, native: native}, nil
}

// Close unloads the module. Let its kernels finish first.
func (m *Module) Close() error {
	if m == nil || m.native == nil {
		return nil
	}
	return m.life.end(func() error {
		defer m.device.modules.remove(m)
		return m.native.close()
	})
}

// Launch runs a kernel of the queue's device. Each argument is a Memory, which
// a GPU sees as a pointer, or an int32, uint32, int64, uint64, float32 or float64.
func (q *Queue) Launch(kernel *Kernel, grid Grid, args ...any) error {
	if kernel == nil || kernel.module == nil {
		return invalid("a kernel that no module gave")
	}
	if err := kernel.module.life.enter("module"); err != nil {
		return err
	}
	defer kernel.module.life.leave()
	if grid.Threads == 0 {
		grid.Threads = 1
	}
	err := q.do(func() error {
		if err := q.checkLaunch(kernel, grid, args); err != nil {
			return err
		}
		return q.native.launch(kernel.native, grid, args)
	})
	if err != nil {
		return fmt.Errorf("launch %s: %w", kernel.name, err)
	}
	return nil
}

func (q *Queue) checkLaunch(kernel *Kernel, grid Grid, args []any) error {
	if kernel.module.device != q.device {
		return invalid("the kernel was loaded on another device (%s)", kernel.module.device.info.Name)
	}
	if grid.Blocks < 1 || grid.Blocks > math.MaxInt32 || grid.Threads < 1 || grid.Threads > maxThreads ||
		grid.SharedBytes < 0 || grid.SharedBytes > q.device.info.SharedBytes {
		return invalid("grid %+v: want 1 to %d blocks, up to %d threads and up to %d shared bytes",
			grid, math.MaxInt32, maxThreads, q.device.info.SharedBytes)
	}
	for i, arg := range args {
		switch arg := arg.(type) {
		case int32, uint32, int64, uint64, float32, float64:
		case Memory:
			if err := q.checkSized(arg, arg.size); err != nil {
				return fmt.Errorf("argument %d: %w", i, err)
			}
		default:
			return invalid("argument %d is a %T: want Memory or a number of 32 or 64 bits", i, arg)
		}
	}
	return nil
}
