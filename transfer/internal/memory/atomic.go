package memory

import (
	"context"
	"encoding/binary"
	"fmt"
	"runtime/debug"
	"sync/atomic"
	"unsafe"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer/internal/fault"
)

// MaxSums is the most in one call of Engine.Add.
const MaxSums = 2048

// A Sum adds Delta to a 64-bit word, atomically.
type Sum struct {
	Area   *Area
	Offset int64
	Delta  uint64
}

// A sumRecord is struct Sum of kernels.cu.
type sumRecord struct{ word, delta uint64 }

const sumRecordBytes = int64(unsafe.Sizeof(sumRecord{}))

// Atomic changes the word at offset, and returns its earlier value. In host memory it does not wait.
func (e *Engine) Atomic(ctx context.Context, a *Area, offset int64, op Atomic) (old uint64, err error) {
	if err := a.checkWord(offset); err != nil {
		return 0, err
	}
	if a.Bytes != nil {
		return updateOnHost(a, offset, op)
	}
	r, err := e.atomicRig(a)
	if err != nil {
		return 0, err
	}
	target, err := a.Memory.Slice(offset, wordBytes)
	if err != nil {
		return 0, err
	}
	err = r.run(ctx, wordBytes, func(q *device.Queue, answer device.Memory) error {
		return q.Launch(r.update, device.Grid{Blocks: 1}, target, flag(op.Swap), op.Compare, op.Value, answer)
	}, func(answer []byte) { old = binary.NativeEndian.Uint64(answer) })
	return old, err
}

// Add adds up to MaxSums, in no order, with one launch for each GPU. If a word is refused, none changes.
func (e *Engine) Add(ctx context.Context, sums []Sum) (err error) {
	var area *Area
	var rig *Rig
	records := map[*Rig][]sumRecord{}
	for _, s := range sums {
		if err := s.Area.checkWord(s.Offset); err != nil {
			return err
		}
		if s.Area.Bytes != nil {
			continue
		}
		if s.Area != area {
			if rig, err = e.atomicRig(s.Area); err != nil {
				return err
			}
			area = s.Area
		}
		records[rig] = append(records[rig], sumRecord{uint64(area.Address()) + uint64(s.Offset), s.Delta})
	}
	for _, s := range sums {
		if s.Area.Bytes != nil && err == nil {
			_, err = updateOnHost(s.Area, s.Offset, Atomic{Value: s.Delta})
		}
	}
	for rig, records := range records {
		if err == nil {
			err = rig.add(ctx, records)
		}
	}
	return err
}

func (r *Rig) add(ctx context.Context, records []sumRecord) error {
	return r.run(ctx, wordBytes, func(q *device.Queue, table device.Memory) error {
		count := copy(unsafe.Slice((*sumRecord)(unsafe.Pointer(&table.Bytes()[0])), MaxSums)[:len(records)], records)
		// A block is one warp, which is all the room that a receiver's grid has to leave.
		return q.Launch(r.addSums, device.Grid{Blocks: (count + warpThreads - 1) / warpThreads, Threads: warpThreads}, table, uint32(count))
	}, nil)
}

// CheckWord refuses a word that Add would. One that passes speaks for all of its area's at multiples of 8.
func (e *Engine) CheckWord(a *Area, offset int64) error {
	err := a.checkWord(offset)
	if err == nil && a.Bytes == nil {
		_, err = e.atomicRig(a)
	}
	return err
}

func (a *Area) checkWord(offset int64) error {
	if err := a.CheckRange(offset, wordBytes); err != nil {
		return err
	}
	if a.File != nil {
		return fault.Invalidf("a file takes no atomic operations")
	}
	if (a.Address()+uintptr(offset))%wordBytes != 0 {
		return fault.Invalidf("the word at offset %d is not aligned in memory: the region starts %d bytes past a multiple of 8",
			offset, a.Address()%wordBytes)
	}
	return nil
}

func (e *Engine) atomicRig(a *Area) (*Rig, error) {
	r, err := e.Rig(a.DeviceName())
	if err == nil && !r.HasKernels() {
		return nil, fault.Invalidf("%s memory of %s takes no atomic operations: use pinned memory", a.Kind, a.DeviceName())
	}
	return r, err
}

// Address returns where the first byte is: to the CPU if Bytes is set, and otherwise to the device. It is 0 for a file.
func (b *Backing) Address() uintptr {
	if b.Bytes != nil {
		return uintptr(unsafe.Pointer(unsafe.SliceData(b.Bytes)))
	}
	return b.Memory.Address()
}

func updateOnHost(a *Area, offset int64, op Atomic) (old uint64, err error) {
	defer CatchFault(&err, debug.SetPanicOnFault(true))
	word := (*uint64)(unsafe.Pointer(&a.Bytes[offset]))
	if !op.Swap {
		return atomic.AddUint64(word, op.Value) - op.Value, nil
	}
	for {
		if old = atomic.LoadUint64(word); old != op.Compare || atomic.CompareAndSwapUint64(word, old, op.Value) {
			return old, nil
		}
	}
}

// ErrFault says that the CPU or the kernel could not touch an area.
var ErrFault = fault.Invalidf("the registered memory is unmapped, read-only, or beyond the end of its file")

// CatchFault turns a fault in memory that its owner has unmapped into an error:
//
//	defer CatchFault(&err, debug.SetPanicOnFault(true))
func CatchFault(err *error, panickedOnFault bool) {
	debug.SetPanicOnFault(panickedOnFault)
	switch cause := recover().(type) {
	case nil:
	case interface{ Addr() uintptr }:
		*err = fmt.Errorf("%w, at %#x", ErrFault, cause.Addr())
	default:
		panic(cause)
	}
}
