package buffer

import (
	"cmp"
	"errors"

	"github.com/telpher-io/telpher/device"
)

// Access says what kernels do with a buffer. Other operations may do anything.
type Access int

// The zero Access means ReadWrite in a new buffer, and the parent's in a sub-buffer.
const (
	// ReadOnly is a promise: it keeps the copies on other devices valid, and lets
	// kernels run side by side.
	ReadOnly Access = 1 << iota
	// WriteOnly keeps the bytes that a kernel does not write, so they migrate too.
	WriteOnly
	ReadWrite = ReadOnly | WriteOnly
)

// Options configure a buffer. In the zero value it is read-write, and its
// contents are undefined.
//
// Kernels of host and cuda work in place on a buffer that is Pinned or an Alias. On opencl, and on memory that CUDA
// cannot register, each operation copies its range to the device and back.
type Options struct {
	Access Access
	// Data is copied, and becomes the contents.
	Data []byte
	// Pinned keeps the buffer in page-locked host memory.
	Pinned bool
	// Alias is the buffer's very memory. The caller may use any part of it that no
	// pending operation touches, and must keep it until [Buffer.Freed].
	Alias []byte
	// Import is memory of one of the context's devices, with no work pending. It
	// becomes the buffer's memory there, and holds the contents. Unless it is
	// Owned, it is brought up to date before [Buffer.Freed].
	Import device.Memory
	// Owned has the buffer free Import, which must be a whole allocation.
	Owned bool
}

// A Buffer is a range of bytes that any queue of its context can use.
type Buffer struct {
	store        *storage
	offset, size int64
	access       Access
	references   int // under the context's lock
}

var errNoBuffer = invalid("a buffer that no context made")

// NewBuffer makes a buffer with one reference. Data, Alias and Import must have
// exactly size bytes.
func (c *Context) NewBuffer(size int64, opts Options) (*Buffer, error) {
	if !c.made() {
		return nil, errNoContext
	}
	if err := opts.check(size); err != nil {
		return nil, err
	}
	s, err := c.newStorage(size, opts)
	if err != nil {
		return nil, err
	}
	return &Buffer{store: s, size: size, access: cmp.Or(opts.Access, ReadWrite), references: 1}, nil
}

func (o Options) check(size int64) error {
	if _, err := checkSpan(0, size, size); err != nil {
		return err
	}
	imported := o.Import != device.Memory{}
	given := size
	switch {
	case o.Access&^ReadWrite != 0:
		return detail(ErrFlags, "access %d", o.Access)
	case o.Alias != nil && (o.Data != nil || o.Pinned || imported):
		return detail(ErrFlags, "Alias goes with none of Data, Pinned and Import")
	case imported && (o.Data != nil || o.Pinned):
		return detail(ErrFlags, "Import goes with neither Data nor Pinned")
	case o.Owned && !imported:
		return detail(ErrFlags, "Owned without Import")
	case o.Data != nil || o.Alias != nil:
		given = int64(len(o.Data) + len(o.Alias))
	case imported:
		given = o.Import.Size()
	}
	if given != size {
		return detail(ErrRange, "%d bytes are given for a buffer of %d", given, size)
	}
	return nil
}

// Sub returns size bytes of b from offset on, at any alignment, as a buffer with
// one reference. It keeps the whole alive, and its access cannot be wider than b's.
func (b *Buffer) Sub(offset, size int64, access Access) (sub *Buffer, err error) {
	err = b.locked(func() error {
		if _, err := checkSpan(offset, size, b.size); err != nil {
			return err
		}
		if access&^b.access != 0 {
			return detail(ErrFlags, "access %d is wider than the parent's, %d", access, b.access)
		}
		b.store.handles++
		sub = &Buffer{store: b.store, offset: b.offset + offset, size: size, access: cmp.Or(access, b.access), references: 1}
		return nil
	})
	return sub, err
}

func (b *Buffer) made() bool { return b != nil && b.store != nil }

// Size returns the length in bytes.
func (b *Buffer) Size() int64 {
	if !b.made() {
		return 0
	}
	return b.size
}

// Context returns the context that made the buffer.
func (b *Buffer) Context() *Context {
	if !b.made() {
		return nil
	}
	return b.store.context
}

// Retain adds a reference.
func (b *Buffer) Retain() error {
	return b.locked(func() error { b.references++; return nil })
}

// Release drops a reference, and does not wait for pending operations. The
// memory stays until they are over, and every sub-buffer and mapping is gone.
// If that is so already, Release frees it.
// On cuda without a pool, that waits for running kernels.
func (b *Buffer) Release() error {
	last := false
	err := b.locked(func() error {
		if b.references--; b.references == 0 {
			b.store.handles--
			last = b.store.unused() && b.store.retire()
		}
		return nil
	})
	if last {
		err = errors.Join(err, b.store.free())
	}
	return err
}

// Freed returns an event that is done once the memory, which a buffer shares with
// its parent and sub-buffers, has been given back. It cannot be in a wait list.
func (b *Buffer) Freed() *Event {
	if !b.made() {
		return nil
	}
	return b.store.freed
}

func (b *Buffer) locked(call func() error) error {
	if !b.made() {
		return errNoBuffer
	}
	c := b.store.context
	c.mu.Lock()
	defer c.mu.Unlock()
	if b.references == 0 || c.closed {
		return ErrReleased
	}
	return call()
}
