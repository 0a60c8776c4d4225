package main

// #include "telpher.h"
import "C"

import (
	"errors"
	"sync"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
)

// devices are those that a cache or an agent has opened for its caller's memory.
type devices struct {
	owner string
	// mu is held while a device opens or closes, so only calls that may wait take it.
	mu     sync.Mutex
	opened map[string]*device.Device
	closed bool
}

// open returns the device that an argument names.
func (d *devices) open(argument string, text *C.char) (*device.Device, error) {
	name := C.GoString(text)
	if name == "" {
		return nil, invalidf(`%s names no device: want "host", "cuda" or "cuda:N"`, argument)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return nil, gone(d.owner)
	}
	if d.opened == nil {
		d.opened = map[string]*device.Device{}
	}
	if d.opened[name] == nil {
		opened, err := device.Open(name)
		if err != nil {
			return nil, err
		}
		d.opened[name] = opened
	}
	return d.opened[name], nil
}

func (d *devices) close() (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, opened := range d.opened {
		err = errors.Join(err, opened.Close())
	}
	d.opened, d.closed = nil, true
	return err
}

// unwrap ends a loan of the caller's memory, unless its device has closed and done so.
func unwrap(memory device.Memory) error {
	if err := memory.Free(); !errors.Is(err, device.ErrClosed) {
		return err
	}
	return nil
}

// A marker records events on the caller's streams.
type marker struct {
	// queue borrows the stream of the latest event, which is nearly always that of the next.
	mu     sync.Mutex
	queue  *device.Queue
	stream uintptr
}

// mark returns an event that follows what a stream holds now, or nil if there is nothing to follow. A nil dev is the host.
func (m *marker) mark(dev *device.Device, stream uintptr, unordered bool) (*device.Event, error) {
	if unordered || stream == 0 && !isGPU(dev) {
		return nil, nil
	} else if dev == nil {
		return nil, invalidf("the stream is %#x, and the local side is on no GPU", stream)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.queue == nil || m.stream != stream || m.queue.Device() != dev {
		queue, err := dev.WrapQueue(stream)
		if err != nil {
			return nil, err
		}
		m.queue.Close()
		m.queue, m.stream = queue, stream
	}
	return m.queue.Record()
}

func (m *marker) close() error { return m.queue.Close() }

func isGPU(dev *device.Device) bool { return dev != nil && !(*gpu.Device)(dev).Can().HostMemory }
