package mapped

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// overBusStepBytes is memory.WithinGPUStepBytes for a copy over the bus.
const overBusStepBytes = 256 << 20

// byDriver is the part for few or large pieces between memories that one driver knows.
type byDriver struct {
	rig *memory.Rig
	*list
	stepBytes int64
}

func (p *byDriver) run(ctx context.Context, direction transport.Direction) error {
	var dsts, srcs []device.Memory
	return p.inShares(ctx, p.stepBytes, 1, func(step share) error {
		dsts, srcs = dsts[:0], srcs[:0]
		for dst, src := range p.spans(step, direction) {
			to, errTo := dst.Area.Memory.Slice(dst.Offset, dst.Size)
			from, errFrom := src.Area.Memory.Slice(src.Offset, src.Size)
			if err := cmp.Or(errTo, errFrom); err != nil {
				return err
			}
			dsts, srcs = append(dsts, to), append(srcs, from)
		}
		return p.rig.Copy(ctx, dsts, srcs, step.bytes)
	})
}

func (*byDriver) close() {}

// Tiles are longer than memory.MinTileBytes where a list would have far more than enoughTiles.
const enoughTiles = 1 << 16

// byKernel is the part for several pieces within one GPU, which go in one launch.
type byKernel struct {
	rig *memory.Rig
	*list
	table *memory.Table // nil unless the tiles stay on the GPU
}

func newByKernel(rig *memory.Rig, l *list, reused bool) (part, error) {
	p := &byKernel{rig: rig, list: l}
	if !reused {
		return p, nil
	}
	var err error
	if p.table, err = rig.NewTable(p.tiles, l.bytes); errors.Is(err, device.ErrOutOfMemory) {
		return p, nil
	}
	return p, err
}

func (l *list) tiles(yield func(memory.Tile) bool) {
	tileBytes := uint64(l.bytes/(enoughTiles*memory.MinTileBytes)+1) * memory.MinTileBytes
	for _, piece := range l.pieces {
		local := uint64(l.locals[piece.Local].Memory.Address()) + uint64(piece.LocalOffset)
		remote := uint64(l.remotes[piece.Remote].Memory.Address()) + uint64(piece.RemoteOffset)
		for at, size := uint64(0), uint64(piece.Size); at < size; at += tileBytes {
			if !yield(memory.Tile{Local: local + at, Remote: remote + at, Size: min(tileBytes, size-at)}) {
				return
			}
		}
	}
}

// quickOnGPU returns the rig of the GPU that has all of the list, if it is short enough to share a launch with others.
func (c *copier) quickOnGPU(l *list) *memory.Rig {
	if l.bytes/memory.MinTileBytes+int64(len(l.pieces)) > memory.ExpressTiles {
		return nil
	}
	return c.rigOfAll(l.locals, l.remotes)
}

// rigOfAll returns the rig of the GPU that has all the areas, or nil.
func (c *copier) rigOfAll(locals, remotes []*memory.Area) *memory.Rig {
	name := locals[0].DeviceName()
	elsewhere := func(a *memory.Area) bool { return a.DeviceName() != name }
	if name == "" || slices.ContainsFunc(locals, elsewhere) || slices.ContainsFunc(remotes, elsewhere) {
		return nil
	}
	if rig, err := c.engine.Rig(name); err == nil && rig.HasKernels() {
		return rig
	}
	return nil
}

func (p *byKernel) run(ctx context.Context, direction transport.Direction) error {
	if p.table != nil {
		return p.table.Copy(ctx, direction == transport.Get)
	}
	return p.rig.CopyTiles(ctx, p.tiles, direction == transport.Get)
}

func (p *byKernel) close() {
	if p.table != nil {
		p.table.Close()
	}
}
