package device

import "github.com/telpher-io/telpher/internal/gpu"

// Errors wrap one of these, with detail, unless the driver itself failed.
var (
	ErrInvalid     = gpu.ErrInvalid
	ErrUnavailable = gpu.ErrUnavailable
	ErrOutOfMemory = gpu.ErrOutOfMemory
	ErrClosed      = gpu.ErrClosed
)

// Info describes a device.
type Info struct {
	Name        string // what Open takes, such as "cuda:0"
	Driver      string
	Model       string
	NUMANode    int // -1 when unknown
	MemoryBytes int64
	Processors  int // multiprocessors of a GPU, cores of the host
	SharedBytes int // the most shared memory that one block of a kernel can have
}

// A Device owns the memory, queues, events and modules made from it.
type Device gpu.Device

func (d *Device) inner() *gpu.Device { return (*gpu.Device)(d) }

// Info describes the device.
func (d *Device) Info() Info { return Info(d.inner().Info()) }

// FreeBytes returns how much of the device's memory no process has taken. On
// opencl, which cannot tell, the error is [errors.ErrUnsupported].
func (d *Device) FreeBytes() (int64, error) { return d.inner().FreeBytes() }

// Close waits for the device's queues, then releases everything made from it.
func (d *Device) Close() error { return d.inner().Close() }
