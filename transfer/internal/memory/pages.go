package memory

import (
	"cmp"
	"context"
	"encoding/binary"
	"slices"
	"unsafe"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer/internal/fault"
)

const (
	narrowIndexBytes = 4
	// stepPages is how many pairs of indices a stage holds.
	stepPages   = StageBytes / (2 * narrowIndexBytes)
	indexStages = 2
)

// Indices pick pages of one side. The zero value picks all, in order.
type Indices struct {
	// Checked are within the side.
	Checked []uint32
	// In, unless nil, is the stage from Room in which Checked lie.
	In *Stage
	// OnGPU has 64-bit indices that nobody has checked.
	OnGPU device.Memory
}

// Pages are the addresses of a local and a remote side's pages, which are of one size and on one GPU.
// They stay there, so that a copy by index costs the host no more than its indices.
type Pages struct {
	table     *Table
	counts    [2]int
	pageBytes int64
}

// NewPages uploads addresses, of which the first localCount are local. Where there is no room, the error wraps device.ErrOutOfMemory.
func (r *Rig) NewPages(addresses []uint64, localCount int, pageBytes int64) (*Pages, error) {
	table, err := r.upload(bytesOf(addresses))
	if err != nil {
		return nil, err
	}
	return &Pages{table, [2]int{localCount, len(addresses) - localCount}, pageBytes}, nil
}

func bytesOf[T any](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(values[0])))
}

// Room returns a stage for count indices, which spares Copy a copy of them, or nil if none is free.
func (p *Pages) Room(count int) *Stage {
	if count > StageBytes/narrowIndexBytes {
		return nil
	}
	select {
	case stage := <-p.table.rig.indexStages.free:
		return stage
	default:
		return nil
	}
}

// Indices returns the buffer as room for indices.
func (s *Stage) Indices() []uint32 {
	return unsafe.Slice((*uint32)(unsafe.Pointer(&s.bytes[0])), len(s.bytes)/narrowIndexBytes)
}

// pinnedPart returns the memory of indices that lie in the stage.
func (s *Stage) pinnedPart(indices []uint32) (device.Memory, error) {
	offset := uintptr(unsafe.Pointer(&indices[0])) - uintptr(unsafe.Pointer(&s.bytes[0]))
	return s.pinned.Slice(int64(offset), int64(len(indices))*narrowIndexBytes)
}

// Copy copies count pages, which each side picks, and waits. If it refuses an index, it copies none.
func (p *Pages) Copy(ctx context.Context, sides [2]Indices, count int, toLocal bool) error {
	if err := p.check(ctx, sides, count); err != nil {
		return err
	}
	var stage *Stage
	if slices.ContainsFunc(sides[:], func(side Indices) bool { return side.Checked != nil && side.In == nil }) {
		var err error
		if stage, err = p.table.rig.Stage(ctx); err != nil {
			return err
		}
		defer stage.Release()
	}
	step := int(max(min(stepPages, WithinGPUStepBytes/p.pageBytes), 1))
	for first := 0; first < count; first += step {
		if err := p.copyStep(ctx, stage, sides, first, min(step, count-first), toLocal); err != nil {
			return err
		}
	}
	return nil
}

func (p *Pages) check(ctx context.Context, sides [2]Indices, count int) error {
	var none device.Memory
	if sides[0].OnGPU == none && sides[1].OnGPU == none {
		return nil
	}
	r, grid := p.table.rig, device.Grid{Blocks: (count + blockThreads - 1) / blockThreads, Threads: blockThreads}
	var refusal error
	err := r.run(ctx, wordBytes, func(q *device.Queue, note device.Memory) (err error) {
		clear(note.Bytes()[:2*wordBytes])
		for i, side := range sides {
			if side.OnGPU != none && err == nil {
				err = q.Launch(r.checkIndices, grid, side.OnGPU, uint32(count), uint32(p.counts[i]), uint64(note.Address())+uint64(i*wordBytes))
			}
		}
		return err
	}, func(note []byte) {
		for i, name := range [...]string{"local", "remote"} {
			if wrong := binary.NativeEndian.Uint32(note[i*wordBytes:]); wrong != 0 && refusal == nil {
				refusal = fault.Invalidf("%s index %d is out of range, in a list of %d descriptors", name, wrong-1, p.counts[i])
			}
		}
	})
	return cmp.Or(err, refusal)
}

func (p *Pages) copyStep(ctx context.Context, stage *Stage, sides [2]Indices, first, count int, toLocal bool) error {
	r, table := p.table.rig, uint64(p.table.block.Memory().Address())
	var args [2][]any // a struct Side each
	var parts []device.Memory
	for i, side := range sides {
		pages, pageCount := table+uint64(i*p.counts[0]*wordBytes), uint32(p.counts[i])
		switch {
		case side.Checked != nil:
			at, indices := len(parts)*count, side.Checked[first:first+count]
			if side.In == nil {
				indices = append(stage.Indices()[at:at], indices...)
			}
			part, err := cmp.Or(side.In, stage).pinnedPart(indices)
			if err != nil {
				return err
			}
			parts = append(parts, part)
			args[i] = []any{pages, pageCount, uint64(r.passingTable.Address()) + uint64(at*narrowIndexBytes), uint32(narrowIndexBytes)}
		case side.OnGPU != device.Memory{}:
			args[i] = []any{pages, pageCount, uint64(side.OnGPU.Address()) + uint64(first*wordBytes), uint32(wordBytes)}
		default:
			args[i] = []any{pages + uint64(first*wordBytes), uint32(count), uint64(0), uint32(0)}
		}
	}
	if !toLocal {
		args[0], args[1] = args[1], args[0]
	}
	tilesInPage := int((p.pageBytes + MinTileBytes - 1) / MinTileBytes)
	launch := func(q *device.Queue) error {
		return q.Launch(r.copyPages, gridOf(count*tilesInPage),
			append(append(args[0], args[1]...), uint32(count), uint64(p.pageBytes), uint32(MinTileBytes), uint32(tilesInPage))...)
	}
	if parts != nil {
		return r.runStaged(ctx, parts, launch)
	}
	return r.run(ctx, int64(count)*p.pageBytes, func(q *device.Queue, _ device.Memory) error { return launch(q) }, nil)
}

// Close does not wait.
func (p *Pages) Close() { p.table.Close() }

// ReadIndices brings 64-bit indices to the host, where an int has as many.
func (e *Engine) ReadIndices(ctx context.Context, m device.Memory) ([]int, error) {
	_, backing, err := e.Adopt(m)
	if err != nil {
		return nil, err
	}
	indices := make([]int, m.Size()/wordBytes)
	if copy(bytesOf(indices), backing.Bytes); backing.Bytes == nil {
		r, err := e.Rig(backing.DeviceName())
		if err == nil {
			err = r.brief.Read(ctx, bytesOf(indices), m)
		}
		if err != nil {
			return nil, err
		}
	}
	return indices, nil
}
