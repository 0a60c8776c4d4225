package gpu

import (
	"fmt"
	"math"
)

const maxThreads = 1024

// Source is device.Source.
type Source struct {
	PTX, OpenCL string
	Host        map[string]HostKernel
}

// HostKernel is device.HostKernel.
type HostKernel func(block int, grid Grid, args []any) error

// Grid is device.Grid.
type Grid struct{ Blocks, Threads, SharedBytes int }

// A Module is a Source loaded on a device.
type Module struct {
	device *Device
	native NativeModule
	life   lifetime
}

// A Kernel is valid as long as its module.
type Kernel struct {
	module *Module
	name   string
	native NativeKernel
}

// LoadModule is device.Device.LoadModule.
func (d *Device) LoadModule(source Source) (*Module, error) {
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.life.leave()
	native, err := d.native.LoadModule(source)
	if err != nil {
		return nil, fmt.Errorf("load a module on %s: %w", d.info.Name, err)
	}
	m := &Module{device: d, native: native}
	d.modules.add(m)
	return m, nil
}

// Kernel is device.Module.Kernel.
func (m *Module) Kernel(name string) (*Kernel, error) {
	if m == nil || m.native == nil {
		return nil, Invalidf("a module that no device loaded")
	}
	if err := m.life.enter("module"); err != nil {
		return nil, err
	}
	defer m.life.leave()
	native, err := m.native.Kernel(name)
	if err != nil {
		return nil, fmt.Errorf("kernel %q: %w", name, err)
	}
	return &Kernel{module: m, name: name, native: native}, nil
}

// Close is device.Module.Close.
func (m *Module) Close() error {
	if m == nil || m.native == nil {
		return nil
	}
	return m.life.end(func() error {
		defer m.device.modules.remove(m)
		return m.native.Close()
	})
}

// Name returns what the kernel was found by.
func (k *Kernel) Name() string {
	if k == nil {
		return ""
	}
	return k.name
}

// Launch is device.Queue.Launch, which has checked the types of the arguments.
func (q *Queue) Launch(kernel *Kernel, grid Grid, args []any) error {
	if kernel == nil || kernel.module == nil {
		return Invalidf("a kernel that no module gave")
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
		return q.native.Launch(kernel.native, grid, args)
	})
	if err != nil {
		return fmt.Errorf("launch %s: %w", kernel.name, err)
	}
	return nil
}

func (q *Queue) checkLaunch(kernel *Kernel, grid Grid, args []any) error {
	if kernel.module.device != q.device {
		return Invalidf("the kernel was loaded on another device (%s)", kernel.module.device.info.Name)
	}
	if grid.Blocks < 1 || grid.Blocks > math.MaxInt32 || grid.Threads < 1 || grid.Threads > maxThreads ||
		grid.SharedBytes < 0 || grid.SharedBytes > q.device.info.SharedBytes {
		return Invalidf("grid %+v: want 1 to %d blocks, up to %d threads and up to %d shared bytes",
			grid, math.MaxInt32, maxThreads, q.device.info.SharedBytes)
	}
	for i, arg := range args {
		if m, ok := MemoryIn(arg); ok {
			if err := q.checkSized(m, m.size); err != nil {
				return fmt.Errorf("argument %d: %w", i, err)
			}
		}
	}
	return nil
}
