package mover

import (
	"context"
	_ "embed" // for the kernels
	"errors"
	"slices"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/pool"
)

// limitBytes is the most memory of one kind that a mover takes.
const limitBytes = 256 << 20

//go:generate go run github.com/telpher-io/telpher/internal/ptxgen kernels.cu
//go:embed kernels.ptx
var kernelsPTX string

// resources is the one place where a mover takes anything from its device.
// After the first failure it takes nothing more, and err says why.
type resources struct {
	device   *device.Device
	module   *device.Module
	pools    [device.Pinned + 1]*pool.Pool // by kind
	releases []func() error
	err      error
}

// packs reports whether the device has pack and scatter kernels.
func (r *resources) packs() bool { return (*gpu.Device)(r.device).Can().PTXKernels }

func acquire[T any](r *resources, obtain func() (T, error), release func(T) error) (value T) {
	if r.err != nil {
		return value
	}
	if value, r.err = obtain(); r.err == nil {
		r.releases = append(r.releases, func() error { return release(value) })
	}
	return value
}

func (r *resources) memory(kind device.Kind, size int64) device.Memory {
	if r.pools[kind] == nil {
		upstream, opts := pool.FromDevice(r.device, kind), pool.Options{LimitBytes: limitBytes}
		r.pools[kind] = acquire(r, func() (*pool.Pool, error) { return pool.New(upstream, opts) }, (*pool.Pool).Close)
	}
	// No queue is named: a mover frees its memory only after its last batch.
	from := r.pools[kind]
	obtain := func() (pool.Block, error) { return from.Alloc(context.Background(), size, nil) }
	return acquire(r, obtain, func(b pool.Block) error { return from.Free(b) }).Memory()
}

func (r *resources) queue() *device.Queue {
	opts := device.QueueOptions{HighPriority: true}
	return acquire(r, func() (*device.Queue, error) { return r.device.NewQueue(opts) }, (*device.Queue).Close)
}

func (r *resources) kernel(name string) (kernel *device.Kernel) {
	if r.module == nil {
		source := device.Source{PTX: kernelsPTX}
		r.module = acquire(r, func() (*device.Module, error) { return r.device.LoadModule(source) }, (*device.Module).Close)
	}
	if r.err == nil {
		kernel, r.err = r.module.Kernel(name)
	}
	return kernel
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
