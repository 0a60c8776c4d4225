// Package memory reads, writes and copies whatever an agent can register: host
// memory, device memory and files.
package memory

import (
	"context"
	"fmt"
	"os"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/use"
)

// Kind says where an area's bytes are. Keys carry these numbers.
type Kind uint8

// The kinds.
const (
	Host Kind = iota
	Pinned
	Managed
	Device
	File
)

func (k Kind) String() string {
	if k > File {
		return fmt.Sprintf("kind %d", uint8(k))
	}
	return [...]string{"host", "pinned", "managed", "device", "file"}[k]
}

// Access is what peers may do. Keys carry these bits.
type Access uint8

// The rights. An atomic operation needs both.
const (
	Read Access = 1 << iota
	Write
)

// A Description is what a key says of an area.
type Description struct {
	// ID is random, so a later area at the same address has another.
	ID     uint64
	Size   int64
	Kind   Kind
	Access Access
}

// OnDevice reports whether the area is a device's own memory, or managed by one.
func (d Description) OnDevice() bool { return d.Kind == Device || d.Kind == Managed }

// CheckRange refuses a range that does not lie within the area.
func (d Description) CheckRange(offset, size int64) error {
	if offset < 0 || size < 0 || offset > d.Size || size > d.Size-offset {
		return fault.Invalidf("%d bytes at offset %d lie outside a region of %d bytes", size, offset, d.Size)
	}
	return nil
}

// CheckAccess refuses a peer that needs a right which the area does not give.
func (d Description) CheckAccess(need Access) error {
	switch missing := need &^ d.Access; {
	case missing&Write != 0:
		return fault.Errorf(fault.ErrDenied, "the region is not registered for writing")
	case missing != 0:
		return fault.Errorf(fault.ErrDenied, "the region is not registered for reading")
	}
	return nil
}

// CheckAtomic refuses a peer's atomic operation that the area cannot take. That the word is
// aligned in memory, and not only in the area, is checked where the address is known.
func (d Description) CheckAtomic(offset int64) error {
	if d.Kind == File {
		return fault.Invalidf("a file takes no atomic operations")
	}
	if offset%8 != 0 {
		return fault.Invalidf("an atomic operation at offset %d, which is not a multiple of 8", offset)
	}
	if err := d.CheckRange(offset, 8); err != nil {
		return err
	}
	return d.CheckAccess(Read | Write)
}

// Backing is where an area's bytes are.
type Backing struct {
	// Bytes is set if system calls and the CPU can use the memory as it is. That excludes a GPU's managed memory.
	Bytes []byte
	// Memory is set if a device knows the memory.
	Memory device.Memory
	// File is set for Kind File, and then nothing else is.
	File *os.File
	// Shared is the memfd behind Bytes, if an agent allocated them.
	Shared *os.File
	// Crowded says that the device may have no room for a kernel until the bytes have moved, so stages use none.
	Crowded bool
}

// An Area is registered memory, or a peer's that is mapped here.
// Whoever touches its bytes does so between Enter and Leave.
type Area struct {
	Description
	Backing
	users *use.Count
	guard gpu.Memory // the Memory, if there is any
	life  context.Context
	end   context.CancelCauseFunc
}

// NewArea returns an area without users.
func NewArea(d Description, b Backing) *Area {
	a := &Area{Description: d, Backing: b, users: use.New(), guard: gpu.Memory(b.Memory)}
	a.life, a.end = context.WithCancelCause(context.Background())
	return a
}

// Enter admits a user, who has to Leave, unless the area has ended or its owner has freed
// its Memory. Freeing that waits for the users, so enter only for the length of an operation.
func (a *Area) Enter() bool {
	if !a.users.Enter() {
		return false
	}
	if !a.guard.Enter() {
		a.users.Leave()
		return false
	}
	return true
}

// Leave undoes Enter.
func (a *Area) Leave() {
	a.guard.Leave()
	a.users.Leave()
}

// Keep holds off the end of a deregistration until Drop, unless the area has ended. It gives no right to touch
// the bytes, and so, unlike Enter, does not make an owner who frees the Memory first wait for ever.
func (a *Area) Keep() bool { return a.users.Enter() }

// Drop undoes Keep.
func (a *Area) Drop() { a.users.Leave() }

// Life ends when the area is deregistered. A user that is waiting for a peer then has to stop, and Leave.
func (a *Area) Life() context.Context { return a.life }

// End turns new users away. The channel closes when the last one has left.
func (a *Area) End() <-chan struct{} {
	unused := a.users.End()
	a.end(fault.Errorf(fault.ErrStale, "the region was deregistered"))
	return unused
}

// A Span is a range of an area.
type Span struct {
	Area         *Area
	Offset, Size int64
}

// An Atomic is a fetch-add of Value, or with Swap a compare-and-swap to Value, of a 64-bit word in the machine's byte order.
type Atomic struct {
	Swap           bool
	Compare, Value uint64
}
