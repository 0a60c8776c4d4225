package device

import "github.com/telpher-io/telpher/internal/gpu"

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
type Module gpu.Module

// A Kernel is valid as long as its module.
type Kernel gpu.Kernel

// LoadModule compiles and loads kernels. On a GPU it may wait for running ones.
func (d *Device) LoadModule(source Source) (*Module, error) {
	onHost := make(map[string]gpu.HostKernel, len(source.Host))
	for name, run := range source.Host {
		onHost[name] = run.inner()
	}
	m, err := d.inner().LoadModule(gpu.Source{PTX: source.PTX, OpenCL: source.OpenCL, Host: onHost})
	return (*Module)(m), err
}

func (run HostKernel) inner() gpu.HostKernel {
	if run == nil {
		return nil
	}
	return func(block int, grid gpu.Grid, args []any) error { return run(block, Grid(grid), args) }
}

// Kernel finds a kernel by name.
func (m *Module) Kernel(name string) (*Kernel, error) {
	k, err := (*gpu.Module)(m).Kernel(name)
	return (*Kernel)(k), err
}

// Close unloads the module. Let its kernels finish first.
func (m *Module) Close() error { return (*gpu.Module)(m).Close() }

// Launch runs a kernel of the queue's device. Each argument is a Memory, which
// a GPU sees as a pointer, or an int32, uint32, int64, uint64, float32 or float64.
func (q *Queue) Launch(kernel *Kernel, grid Grid, args ...any) error {
	for i, arg := range args {
		switch arg.(type) {
		case Memory, int32, uint32, int64, uint64, float32, float64:
		default:
			return gpu.Invalidf("launch %s: argument %d is a %T: want Memory or a number of 32 or 64 bits", (*gpu.Kernel)(kernel).Name(), i, arg)
		}
	}
	return q.inner().Launch((*gpu.Kernel)(kernel), gpu.Grid(grid), args)
}
