package buffer

import (
	"bytes"
	"context"
	"slices"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
)

const (
	maxPatternBytes = gpu.MaxPatternBytes
	lengthyBytes    = 1 << 20
)

// Write copies src to dst at offset. src must not change until the event is done.
func (q *Queue) Write(ctx context.Context, dst *Buffer, offset int64, src []byte, order Order) (*Event, error) {
	size := int64(len(src))
	area, err := checkSpan(offset, size, dst.Size())
	return q.exchange(ctx, dst.use(area, writes), src, span(0, size), order, err)
}

// Read fills dst from src at offset. dst is the queue's until the event is done.
func (q *Queue) Read(ctx context.Context, dst []byte, src *Buffer, offset int64, order Order) (*Event, error) {
	size := int64(len(dst))
	area, err := checkSpan(offset, size, src.Size())
	return q.exchange(ctx, src.use(area, reads), dst, span(0, size), order, err)
}

// WriteRect is [Queue.Write] for a rectangle.
func (q *Queue) WriteRect(ctx context.Context, dst *Buffer, src []byte, rect Rect, order Order) (*Event, error) {
	to, from, err := rect.check(dst.Size(), int64(len(src)))
	return q.exchange(ctx, dst.use(to, writes), src, from, order, err)
}

// ReadRect is [Queue.Read] for a rectangle.
func (q *Queue) ReadRect(ctx context.Context, dst []byte, src *Buffer, rect Rect, order Order) (*Event, error) {
	to, from, err := rect.check(int64(len(dst)), src.Size())
	return q.exchange(ctx, src.use(from, reads), dst, to, order, err)
}

// exchange moves bytes between a buffer and an area of the caller's slice.
func (q *Queue) exchange(ctx context.Context, u use, slice []byte, area shape, order Order, badRange error) (*Event, error) {
	op := &operation{name: "read", uses: []use{u}, hostSide: true, borrows: true}
	if u.mode == writes {
		op.name = "write"
	}
	op.perform = func(m *mover, uses []use) error { return m.exchange(&uses[0], slice, area) }
	err := firstOf(q.check(u.buffer), badRange)
	if err == nil && u.buffer.store.borrowed.End > 0 {
		// The slice may be part of the very memory that the buffer aliases.
		inStorage := area
		inStorage.offset += addressesOf(slice).Start - u.buffer.store.borrowed.Start
		if u.area.overlaps(inStorage) {
			err = detail(ErrOverlap, "the slice is the buffer's own memory")
		}
	}
	return q.enqueue(ctx, op, order, err)
}

// firstOf is cmp.Or, without comparing interfaces.
func firstOf(errs ...error) error {
	for _, err := range errs {
		if err != nil {
			return err
		}
	}
	return nil
}

// Copy copies size bytes from src to dst. The two ranges must not overlap.
func (q *Queue) Copy(ctx context.Context, dst *Buffer, dstOffset int64, src *Buffer, srcOffset, size int64, order Order) (*Event, error) {
	to, dstErr := checkSpan(dstOffset, size, dst.Size())
	from, srcErr := checkSpan(srcOffset, size, src.Size())
	return q.copy(ctx, dst.use(to, writes), src.use(from, reads), order, firstOf(dstErr, srcErr))
}

// CopyRect is [Queue.Copy] for a rectangle. The rows of one side may lie between
// those of the other.
func (q *Queue) CopyRect(ctx context.Context, dst, src *Buffer, rect Rect, order Order) (*Event, error) {
	to, from, err := rect.check(dst.Size(), src.Size())
	return q.copy(ctx, dst.use(to, writes), src.use(from, reads), order, err)
}

func (q *Queue) copy(ctx context.Context, dst, src use, order Order, badRange error) (*Event, error) {
	err := firstOf(q.check(dst.buffer, src.buffer), badRange)
	if err == nil && dst.buffer.store == src.buffer.store && dst.area.overlaps(src.area) {
		err = detail(ErrOverlap, "at offsets %d and %d of the whole buffer", src.area.offset, dst.area.offset)
	}
	return q.enqueue(ctx, &operation{
		name: "copy", uses: []use{dst, src}, submit: submitCopy, lengthy: dst.area.width > lengthyBytes || dst.area.rows() > 1,
	}, order, err)
}

func submitCopy(queue *device.Queue, uses []use) error {
	dst, src := &uses[0], &uses[1]
	if dst.area.rows() > 1 {
		return copyAll(queue, dst.replica.memory, src.replica.memory, pairUp(dst.area, src.area))
	}
	return queue.Copy(dst.memory(), src.memory())
}

// memory returns the first row. If the device has closed, that is the zero
// Memory, which every queue refuses.
func (u *use) memory() device.Memory {
	memory, _ := u.replica.memory.Slice(u.area.offset, u.area.width)
	return memory
}

// Fill repeats a pattern of 1 to 4,096 bytes, a whole number of times, over size
// bytes of dst. The pattern is the caller's again on return.
func (q *Queue) Fill(ctx context.Context, dst *Buffer, offset, size int64, pattern []byte, order Order) (*Event, error) {
	area, err := checkSpan(offset, size, dst.Size())
	if err == nil && (len(pattern) == 0 || len(pattern) > maxPatternBytes || size%int64(len(pattern)) != 0) {
		err = detail(ErrPattern, "%d bytes: it must have 1 to %d, and divide the size of %d", len(pattern), maxPatternBytes, size)
	}
	kept := bytes.Clone(pattern)
	return q.enqueue(ctx, &operation{
		name: "fill", uses: []use{dst.use(area, writes)}, lengthy: size > lengthyBytes,
		submit: func(queue *device.Queue, uses []use) error { return queue.Fill(uses[0].memory(), kept) },
	}, order, firstOf(q.check(dst), err))
}

// Barrier holds the queue's later operations back until order.After is done. If
// it fails, so do all that are queued before a call has returned that failure.
func (q *Queue) Barrier(ctx context.Context, order Order) (*Event, error) {
	return q.enqueue(ctx, &operation{name: "barrier", barrier: true}, order, q.check())
}

// Launch runs a kernel of the queue's device. Each argument is a *Buffer, which
// the kernel gets as memory, or a number as in [device.Queue.Launch]. The kernel
// uses all of a buffer, as its [Access] says: pass a sub-buffer to narrow either.
// What only the device can check, such as the grid, fails the event.
//
// Unless a buffer is [ReadOnly], all of it becomes stale on the other devices.
func (q *Queue) Launch(ctx context.Context, kernel *device.Kernel, grid device.Grid, order Order, args ...any) (*Event, error) {
	op := &operation{name: "kernel", kernel: true, lengthy: true}
	err := q.check()
	if kernel == nil {
		err = invalid("no kernel")
	}
	for i, arg := range args {
		switch arg := arg.(type) {
		case int32, uint32, int64, uint64, float32, float64:
		case *Buffer:
			if err = firstOf(err, q.check(arg)); err == nil {
				op.uses = append(op.uses, arg.asArgument())
			}
		default:
			err = firstOf(err, invalid("argument %d is a %T: want a *Buffer or a number of 32 or 64 bits", i, arg))
		}
	}
	bound := slices.Clone(args)
	op.submit = func(queue *device.Queue, uses []use) error {
		for i, arg := range bound {
			if _, isBuffer := arg.(*Buffer); isBuffer {
				bound[i], uses = uses[0].memory(), uses[1:]
			}
		}
		return queue.Launch(kernel, grid, bound...)
	}
	return q.enqueue(ctx, op, order, err)
}

// asArgument reads even a write-only buffer, since nothing says that the kernel
// writes every byte.
func (b *Buffer) asArgument() use {
	if b.access == ReadOnly {
		return b.use(span(0, b.size), reads)
	}
	return b.use(span(0, b.size), reads|writes)
}
