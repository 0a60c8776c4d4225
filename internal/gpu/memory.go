package gpu

import (
	"cmp"
	"fmt"
	"math"
	"sync/atomic"
)

// Kind says where memory lives.
type Kind int

// The kinds of memory, as package device describes them.
const (
	Local Kind = iota
	Managed
	Pinned
)

func (k Kind) String() string {
	if k < Local || k > Pinned {
		return fmt.Sprintf("Kind(%d)", int(k))
	}
	return [...]string{"device", "managed", "pinned"}[k]
}

// Memory is a range of an allocation.
type Memory struct{ span }

// A span is embedded so that device.Memory has its method, and MemoryIn can find it among a launch's arguments.
type span struct {
	of           *allocation
	offset, size int64
}

func (s span) memory() Memory { return Memory{s} }

// MemoryIn returns the memory that a launch's argument is, unless it is a number.
func MemoryIn(arg any) (Memory, bool) {
	if m, ok := arg.(interface{ memory() Memory }); ok {
		return m.memory(), true
	}
	return Memory{}, false
}

type allocation struct {
	Region
	device *Device
	size   int64
	life   lifetime
	freed  atomic.Bool // set later than life ends: queued host work still needs Bytes
}

// Alloc is device.Device.Alloc.
func (d *Device) Alloc(kind Kind, size int64) (Memory, error) {
	if kind < Local || kind > Pinned {
		return Memory{}, Invalidf("memory kind %d", int(kind))
	}
	return d.newMemory("allocate", size, func() (Region, error) { return d.native.Alloc(kind, size) })
}

// Register is device.Device.Register.
func (d *Device) Register(b []byte) (Memory, error) {
	return d.newMemory("register", int64(len(b)), func() (Region, error) { return d.native.Register(b) })
}

// WrapMemory is device.Device.WrapMemory.
func (d *Device) WrapMemory(address uintptr, size int64) (Memory, error) {
	if address == 0 || size > 0 && uint64(size) > math.MaxUint64-uint64(address) {
		return Memory{}, Invalidf("wrap %d bytes at address %#x", size, address)
	}
	return d.newMemory("wrap", size, func() (Region, error) { return d.native.WrapMemory(address, size) })
}

func (d *Device) newMemory(verb string, size int64, obtain func() (Region, error)) (Memory, error) {
	if size <= 0 {
		return Memory{}, Invalidf("%s %d bytes: the size must be positive", verb, size)
	}
	if err := d.enter(); err != nil {
		return Memory{}, err
	}
	defer d.life.leave()
	r, err := obtain()
	if err != nil {
		return Memory{}, fmt.Errorf("%s %d bytes on %s: %w", verb, size, d.info.Name, err)
	}
	a := &allocation{Region: r, device: d, size: size}
	d.memories.add(a)
	return Memory{span{of: a, size: size}}, nil
}

// Size is device.Memory.Size.
func (m Memory) Size() int64 { return m.size }

// Slice is device.Memory.Slice.
func (m Memory) Slice(offset, size int64) (Memory, error) {
	if !m.live() {
		return Memory{}, m.whyDead()
	}
	if offset < 0 || size < 0 || size > m.size-offset {
		return Memory{}, Invalidf("%d bytes at offset %d lie outside memory of %d bytes", size, offset, m.size)
	}
	return Memory{span{m.of, m.offset + offset, size}}, nil
}

// Bytes is device.Memory.Bytes.
func (m Memory) Bytes() []byte {
	if m.of == nil || m.of.Bytes == nil || m.of.freed.Load() {
		return nil
	}
	return m.of.Bytes[m.offset : m.offset+m.size : m.offset+m.size]
}

// Address is device.Memory.Address.
func (m Memory) Address() uintptr {
	if m.of == nil {
		return 0
	}
	return m.of.Address + uintptr(m.offset)
}

// Handle is device.Memory.Handle.
func (m Memory) Handle() (handle uintptr, offset int64) {
	if !m.live() {
		return 0, 0
	}
	return cmp.Or(m.of.Handle, m.of.Address), m.offset
}

// Kind is device.Memory.Kind.
func (m Memory) Kind() Kind {
	if m.of == nil {
		return Local
	}
	return m.of.Kind
}

// Device is device.Memory.Device.
func (m Memory) Device() *Device {
	if m.of == nil {
		return nil
	}
	return m.of.device
}

// Free is device.Memory.Free.
func (m Memory) Free() error {
	if !m.live() {
		return m.whyDead()
	}
	if !m.Whole() {
		return Invalidf("free a slice of %d bytes of an allocation of %d", m.size, m.of.size)
	}
	first := false
	err := m.of.life.end(func() error { first = true; return m.of.free() })
	if !first {
		return m.whyDead()
	}
	return err
}

func (a *allocation) Close() error { return a.life.end(a.free) }

func (a *allocation) free() error {
	defer a.device.memories.remove(a)
	defer a.freed.Store(true)
	if a.Release == nil {
		return nil
	}
	return a.Release()
}

func (m Memory) live() bool { return m.of != nil && !m.of.life.ended.Load() }

func (m Memory) whyDead() error {
	if m.of == nil {
		return Invalidf("the zero Memory")
	}
	return Closed("memory")
}

// Offset returns m's place in its allocation.
func (m Memory) Offset() int64 { return m.offset }

// Whole reports whether m is all of its allocation, as Free demands.
func (m Memory) Whole() bool { return m.of != nil && m.size == m.of.size }

// Native returns the Native of the allocation's Region.
func (m Memory) Native() any { return m.of.Native }

// HostCanTouch reports whether the allocation has Bytes.
func (m Memory) HostCanTouch() bool { return m.of.Bytes != nil }

// SameAllocation reports whether both are ranges of one allocation.
func (m Memory) SameAllocation(other Memory) bool { return m.of == other.of }

// Continues reports whether m begins where before, which is not empty, ends.
func (m Memory) Continues(before Memory) bool {
	return m.of == before.of && before.size > 0 && m.offset == before.offset+before.size
}

// Joined returns m together with next, which Continues it.
func (m Memory) Joined(next Memory) Memory { return Memory{span{m.of, m.offset, m.size + next.size}} }

// Overlaps reports whether both have a byte in common.
func (m Memory) Overlaps(other Memory) bool {
	return m.of == other.of && m.offset < other.offset+other.size && other.offset < m.offset+m.size
}
