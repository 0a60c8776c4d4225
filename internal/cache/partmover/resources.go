package partmover

import (
	_ "embed" // for the kernels
	"errors"
	"slices"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
)

//go:generate go run github.com/telpher-io/telpher/internal/ptxgen kernels.cu
//go:embed kernels.ptx
var kernelsPTX string

// resources is the one place where a mover takes anything from its device.
// After the first failure it takes nothing more, and err says why.
type resources struct {
	tuning
	device *device.Device
	timing bool
	// kernels is nil if the driver runs none of ours. The CPU then works on copies of the pages, in pinned staging.
	kernels  map[string]*device.Kernel
	releases []func() error
	err      error
}

func (r *resources) staged() bool { return r.kernels == nil }

func acquire[T any](r *resources, obtain func() (T, error), release func(T) error) (value T) {
	if r.err != nil {
		return value
	}
	if value, r.err = obtain(); r.err == nil {
		r.releases = append(r.releases, func() error { return release(value) })
	}
	return value
}

func (r *resources) loadKernels(onHost map[string]device.HostKernel) {
	if can := (*gpu.Device)(r.device).Can(); !can.PTXKernels && !can.GoKernels {
		return
	}
	source := device.Source{PTX: kernelsPTX, Host: onHost}
	module := acquire(r, func() (*device.Module, error) { return r.device.LoadModule(source) }, (*device.Module).Close)
	r.kernels = map[string]*device.Kernel{}
	for name := range onHost {
		if r.err == nil {
			r.kernels[name], r.err = module.Kernel(name)
		}
	}
}

func (r *resources) queue() *device.Queue {
	opts := device.QueueOptions{HighPriority: true}
	return acquire(r, func() (*device.Queue, error) { return r.device.NewQueue(opts) }, (*device.Queue).Close)
}

// memory returns pieces of these sizes, out of one allocation.
func (r *resources) memory(kind device.Kind, sizes ...int64) []device.Memory {
	starts := make([]int64, len(sizes)+1)
	for i, size := range sizes {
		starts[i+1] = starts[i] + size + -size&(lineBytes-1)
	}
	whole := acquire(r, func() (device.Memory, error) { return r.device.Alloc(kind, starts[len(sizes)]) }, device.Memory.Free)
	pieces := make([]device.Memory, len(sizes))
	for i, size := range sizes {
		if r.err == nil {
			pieces[i], r.err = whole.Slice(starts[i], size)
		}
	}
	return pieces
}

// scratch is memory that kernels can reach.
func (r *resources) scratch(sizes ...int64) []device.Memory {
	if r.staged() {
		return r.memory(device.Pinned, sizes...)
	}
	return r.memory(device.Local, sizes...)
}

func (r *resources) release() error {
	var errs []error
	for _, release := range slices.Backward(r.releases) {
		// A device that closed first has released everything itself.
		if err := release(); !errors.Is(err, device.ErrClosed) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
