package device

import (
	"fmt"
	"maps"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/sys/hostmem"
)

// hostDevice runs queues on goroutines, over the process's own memory.
type hostDevice struct{}

func hostInfo(ordinal int) Info {
	return Info{
		Name: fmt.Sprintf("host:%d", ordinal), Driver: "host", Model: runtime.GOARCH + " CPU", NUMANode: -1,
		MemoryBytes: hostmem.Limit(), Processors: runtime.GOMAXPROCS(0),
	}
}

func listHost() ([]Info, error) { return []Info{hostInfo(0)}, nil }

func openHost(ordinal int) (nativeDevice, Info, error) { return hostDevice{}, hostInfo(ordinal), nil }

func (hostDevice) freeBytes() (int64, error) {
	var system unix.Sysinfo_t
	err := unix.Sysinfo(&system)
	return min(int64(system.Freeram)*int64(system.Unit), hostmem.Limit()), err
}

func hostRegion(kind Kind, b []byte) region {
	return region{kind: kind, address: uintptr(unsafe.Pointer(&b[0])), bytes: b}
}

// bytesAt views memory that lies outside the Go heap.
func bytesAt(address uintptr, size int64) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, address)), size)
}

func (hostDevice) alloc(kind Kind, size int64) (region, error) {
	if err := hostmem.Check(size); err != nil {
		return region{}, fmt.Errorf("%w: %w", ErrOutOfMemory, err)
	}
	b, err := unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return region{}, fmt.Errorf("%w: mmap: %w", ErrOutOfMemory, err)
	}
	_ = unix.Madvise(b, unix.MADV_HUGEPAGE) // only a hint
	r := hostRegion(kind, b)
	r.release = func() error { return unix.Munmap(b) }
	return r, nil
}

// register locks nothing: no DMA engine needs the pages to stay put.
func (hostDevice) register(b []byte) (region, error) { return hostRegion(Pinned, b), nil }

func (hostDevice) wrapMemory(address uintptr, size int64) (region, error) {
	if !mapped(address, size) {
		return region{}, invalid("the range at %#x is not all mapped in this process", address)
	}
	return hostRegion(Local, bytesAt(address, size)), nil
}

// mapped asks by msync, which when asynchronous does nothing but fail on a hole.
func mapped(address uintptr, size int64) bool {
	intoPage := address % uintptr(os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MSYNC, address-intoPage, uintptr(size)+intoPage, unix.MS_ASYNC)
	return errno == 0
}

func (hostDevice) newQueue(QueueOptions) (nativeQueue, error) { return newHostQueue(), nil }

func (hostDevice) wrapQueue(stream uintptr) (nativeQueue, error) {
	if stream != 0 {
		return nil, invalid("stream %#x: the host has only stream 0", stream)
	}
	return newHostQueue(), nil
}

func (hostDevice) loadModule(source Source) (nativeModule, error) {
	if len(source.Host) == 0 {
		return nil, invalid("the source has no host kernels")
	}
	return hostModule(maps.Clone(source.Host)), nil
}

func (hostDevice) close() error { return nil }

type hostModule map[string]HostKernel

func (m hostModule) kernel(name string) (nativeKernel, error) {
	if m[name] == nil {
		return nil, invalid("not in the module")
	}
	return m[name], nil
}

func (hostModule) close() error { return nil }
