// Package device is Telpher's one seam to hardware: devices, memory, queues,
// events and kernels, alike on every driver. Vendor libraries are opened at
// run time, so one binary serves machines with and without a GPU.
//
// Everything here is safe for concurrent use.
package device

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// Errors wrap one of these, with detail, unless the driver itself failed.
var (
	ErrInvalid     = errors.New("invalid argument")
	ErrUnavailable = errors.New("device unavailable")
	ErrOutOfMemory = errors.New("out of memory")
	ErrClosed      = errors.New("already closed or freed")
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

// Unavailable says why a driver offers no device on this machine.
type Unavailable struct {
	Driver, Reason string
}

// List returns this machine's devices, best first, and the drivers that have none.
func List() ([]Info, []Unavailable) {
	var devices, last []Info
	var missing []Unavailable
	for _, d := range drivers {
		found, err := d.list()
		if err != nil {
			missing = append(missing, Unavailable{Driver: d.name, Reason: err.Error()})
		}
		for _, info := range found {
			if worseThanHost(info) {
				last = append(last, info)
			} else {
				devices = append(devices, info)
			}
		}
	}
	return append(devices, last...), missing
}

// best names List's first device, without loading the drivers after its own.
func best() string {
	for _, d := range drivers {
		if found, _ := d.list(); len(found) > 0 && !worseThanHost(found[0]) {
			return found[0].Name
		}
	}
	return "host"
}

// A Device owns the memory, queues, events and modules made from it.
type Device struct {
	info     Info
	native   nativeDevice
	life     lifetime
	queues   owned
	events   owned
	modules  owned
	memories owned
}

// Open opens a device by driver and optional number, such as "cuda" or
// "cuda:1". The empty name picks the best device. "host:N" exists for every N.
func Open(name string) (*Device, error) {
	if name == "" {
		name = best()
	}
	d, ordinal, err := parseName(name)
	if err != nil {
		return nil, err
	}
	native, info, err := d.open(ordinal)
	if err != nil {
		return nil, fmt.Errorf("%w: %s: %w", ErrUnavailable, name, err)
	}
	return &Device{info: info, native: native}, nil
}

func parseName(name string) (driver, int, error) {
	driverName, number, numbered := strings.Cut(name, ":")
	if !numbered {
		number = "0"
	}
	ordinal, err := strconv.ParseUint(number, 10, 31)
	var known []string
	for _, d := range drivers {
		if d.name == driverName && err == nil {
			return d, int(ordinal), nil
		}
		known = append(known, d.name)
	}
	return driver{}, 0, invalid("device %q: want %s, with an optional number as in host:1", name, strings.Join(known, " or "))
}

// Info describes the device.
func (d *Device) Info() Info {
	if d == nil {
		return Info{}
	}
	return d.info
}

// FreeBytes returns how much of the device's memory no process has taken. On
// opencl, which cannot tell, the error is [errors.ErrUnsupported].
func (d *Device) FreeBytes() (int64, error) {
	if err := d.enter(); err != nil {
		return 0, err
	}
	defer d.life.leave()
	return d.native.freeBytes()
}

// Close waits for the device's queues, then releases everything made from it.
func (d *Device) Close() error {
	if d == nil || d.native == nil {
		return nil
	}
	return d.life.end(func() error {
		// Queues go first: until they drain, their work may touch the rest.
		return errors.Join(d.queues.closeAll(), d.events.closeAll(), d.modules.closeAll(),
			d.memories.closeAll(), d.native.close())
	})
}

func (d *Device) enter() error {
	if d == nil || d.native == nil {
		return invalid("a device that was not opened")
	}
	return d.life.enter("device")
}

func (d *Device) sameDriver(other *Device) bool {
	return d == other || d.info.Driver == other.info.Driver
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}
