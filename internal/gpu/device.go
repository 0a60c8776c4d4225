package gpu

import (
	"errors"
	"fmt"
)

// Errors wrap one of these, with detail, unless the driver itself failed.
var (
	ErrInvalid     = errors.New("invalid argument")
	ErrUnavailable = errors.New("device unavailable")
	ErrOutOfMemory = errors.New("out of memory")
	ErrClosed      = errors.New("already closed or freed")
)

// Info is device.Info.
type Info struct {
	Name, Driver, Model     string
	NUMANode                int
	MemoryBytes             int64
	Processors, SharedBytes int
}

// A Device owns the memory, queues, events and modules made from it.
type Device struct {
	info     Info
	can      Capabilities
	native   NativeDevice
	life     lifetime
	queues   owned
	events   owned
	modules  owned
	memories owned
}

// Open opens one of a driver's devices.
func Open(driver Driver, ordinal int) (*Device, error) {
	native, info, err := driver.Open(ordinal)
	if err != nil {
		return nil, err
	}
	return &Device{info: info, can: driver.Can, native: native}, nil
}

// Can says what the device can do. A nil device can do nothing.
func (d *Device) Can() Capabilities {
	if d == nil {
		return Capabilities{}
	}
	return d.can
}

// CopiesSingly reports whether each copy of a batch takes up a place in a queue.
func (d *Device) CopiesSingly() bool {
	if d == nil {
		return false
	}
	native, ok := d.native.(SinglyCopyingDevice)
	return ok && native.CopiesSingly()
}

// Info is device.Device.Info.
func (d *Device) Info() Info {
	if d == nil {
		return Info{}
	}
	return d.info
}

// FreeBytes is device.Device.FreeBytes.
func (d *Device) FreeBytes() (int64, error) {
	if err := d.enter(); err != nil {
		return 0, err
	}
	defer d.life.leave()
	return d.native.FreeBytes()
}

// Close is device.Device.Close.
func (d *Device) Close() error {
	if d == nil || d.native == nil {
		return nil
	}
	return d.life.end(func() error {
		// Queues go first: until they drain, their work may touch the rest.
		return errors.Join(d.queues.closeAll(), d.events.closeAll(), d.modules.closeAll(),
			d.memories.closeAll(), d.native.Close())
	})
}

func (d *Device) enter() error {
	if d == nil || d.native == nil {
		return Invalidf("a device that was not opened")
	}
	return d.life.enter("device")
}

func (d *Device) sameDriver(other *Device) bool {
	return d == other || d.info.Driver == other.info.Driver
}

// Invalidf describes a caller's mistake.
func Invalidf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}
