// Package host is the driver that needs no hardware: its memory is the process's, and its queues are goroutines.
package host

import (
	"fmt"
	"maps"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/sys/hostmem"
)

// Driver opens an independent device for every number.
var Driver = gpu.Driver{
	Name: "host", List: listHost, Open: openHost,
	Can: gpu.Capabilities{HostMemory: true, Pointers: true, GoKernels: true, SkipsAfterFailure: true},
}

// hostDevice runs queues on goroutines, over the process's own memory.
type hostDevice struct{}

func hostInfo(ordinal int) gpu.Info {
	return gpu.Info{
		Name: fmt.Sprintf("host:%d", ordinal), Driver: "host", Model: runtime.GOARCH + " CPU", NUMANode: -1,
		MemoryBytes: hostmem.Limit(), Processors: runtime.GOMAXPROCS(0),
	}
}

func listHost() ([]gpu.Info, error) { return []gpu.Info{hostInfo(0)}, nil }

func openHost(ordinal int) (gpu.NativeDevice, gpu.Info, error) {
	return hostDevice{}, hostInfo(ordinal), nil
}

func (hostDevice) FreeBytes() (int64, error) {
	var system unix.Sysinfo_t
	err := unix.Sysinfo(&system)
	return min(int64(system.Freeram)*int64(system.Unit), hostmem.Limit()), err
}

func (hostDevice) Alloc(kind gpu.Kind, size int64) (gpu.Region, error) {
	if err := hostmem.Check(size); err != nil {
		return gpu.Region{}, fmt.Errorf("%w: %w", gpu.ErrOutOfMemory, err)
	}
	b, err := unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return gpu.Region{}, fmt.Errorf("%w: mmap: %w", gpu.ErrOutOfMemory, err)
	}
	_ = unix.Madvise(b, unix.MADV_HUGEPAGE) // only a hint
	r := gpu.HostRegion(kind, b)
	r.Release = func() error { return unix.Munmap(b) }
	return r, nil
}

// Register locks nothing: no DMA engine needs the pages to stay put.
func (hostDevice) Register(b []byte) (gpu.Region, error) { return gpu.HostRegion(gpu.Pinned, b), nil }

func (hostDevice) WrapMemory(address uintptr, size int64) (gpu.Region, error) {
	if !gpu.Mapped(address, size) {
		return gpu.Region{}, gpu.Invalidf("the range at %#x is not all mapped in this process", address)
	}
	return gpu.HostRegion(gpu.Local, gpu.BytesAt(address, size)), nil
}

func (hostDevice) NewQueue(gpu.QueueOptions) (gpu.NativeQueue, error) { return NewQueue(), nil }

func (hostDevice) WrapQueue(stream uintptr) (gpu.NativeQueue, error) {
	if stream != 0 {
		return nil, gpu.Invalidf("stream %#x: the host has only stream 0", stream)
	}
	return NewQueue(), nil
}

func (hostDevice) LoadModule(source gpu.Source) (gpu.NativeModule, error) {
	if len(source.Host) == 0 {
		return nil, gpu.Invalidf("the source has no host kernels")
	}
	return hostModule(maps.Clone(source.Host)), nil
}

func (hostDevice) Close() error { return nil }

type hostModule map[string]gpu.HostKernel

func (m hostModule) Kernel(name string) (gpu.NativeKernel, error) {
	if m[name] == nil {
		return nil, gpu.Invalidf("not in the module")
	}
	return m[name], nil
}

func (hostModule) Close() error { return nil }
