package memory

import (
	"context"
	"errors"
	"iter"
	"math"
	"slices"
	"unsafe"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/pool"
)

// A Tile is struct Tile of kernels.cu: what one warp copies, between two addresses of one GPU.
type Tile struct{ Local, Remote, Size uint64 }

const (
	tileRecordBytes = int64(unsafe.Sizeof(Tile{}))
	tilesInBlock    = 8
	warpThreads     = 32
	blockThreads    = tilesInBlock * warpThreads
	// MinTileBytes is what a warp copies, unless a list would then have far too many tiles.
	MinTileBytes = 8 << 10
	// WithinGPUStepBytes take a few milliseconds. Queued work cannot be recalled, so a context is checked between such steps.
	WithinGPUStepBytes = 8 << 30
	// maxTableBytes bounds the tables that stay on a GPU.
	maxTableBytes = 256 << 20
)

// gridOf has a warp for each tile.
func gridOf(tiles int) device.Grid {
	return device.Grid{Blocks: (tiles + tilesInBlock - 1) / tilesInBlock, Threads: blockThreads}
}

func (r *Rig) launch(q *device.Queue, table device.Memory, count int, toLocal bool) error {
	return q.Launch(r.copyTiles, gridOf(count), table, uint32(count), flag(toLocal))
}

// runStaged uploads pinned parts to the passing table, end to end, launches what reads them, and waits.
func (r *Rig) runStaged(ctx context.Context, parts []device.Memory, launch func(*device.Queue) error) error {
	return r.run(ctx, math.MaxInt64, func(bulk *device.Queue, _ device.Memory) error {
		r.uploading.Lock()
		defer r.uploading.Unlock()
		var at int64
		for _, part := range parts {
			uploaded, err := r.passingTable.Slice(at, part.Size())
			if err == nil {
				err = bulk.Copy(uploaded, part)
			}
			if at += part.Size(); err != nil {
				return err
			}
		}
		return launch(bulk)
	}, nil)
}

// copyStaged copies the first count tiles of a stage.
func (r *Rig) copyStaged(ctx context.Context, stage *Stage, count int, toLocal bool) error {
	table, err := stage.pinned.Slice(0, int64(count)*tileRecordBytes)
	if err != nil {
		return err
	}
	return r.runStaged(ctx, []device.Memory{table}, func(q *device.Queue) error { return r.launch(q, r.passingTable, count, toLocal) })
}

func flag(set bool) uint32 {
	if set {
		return 1
	}
	return 0
}

// CopyTiles copies tiles, and waits. They pass through
// a stage, so nothing is allocated, and there is one launch for each stageful.
func (r *Rig) CopyTiles(ctx context.Context, tiles iter.Seq[Tile], toLocal bool) error {
	stage, err := r.copyStages.take(ctx)
	if err != nil {
		return err
	}
	defer stage.Release()
	table := tilesIn(stage.pinned)[:0]
	for tile := range tiles {
		if len(table) == cap(table) {
			if err := r.copyStaged(ctx, stage, len(table), toLocal); err != nil {
				return err
			}
			table = table[:0]
		}
		table = append(table, tile)
	}
	return r.copyStaged(ctx, stage, len(table), toLocal)
}

// A Table is tiles that stay on their GPU.
type Table struct {
	rig   *Rig
	block pool.Block
	count int
	size  int64
}

// NewTable uploads tiles of size bytes in all. Where there is no room, the error wraps device.ErrOutOfMemory.
func (r *Rig) NewTable(tiles iter.Seq[Tile], size int64) (*Table, error) {
	all := slices.Collect(tiles)
	t, err := r.upload(bytesOf(all))
	if err == nil {
		t.count, t.size = len(all), size
	}
	return t, err
}

func (r *Rig) upload(records []byte) (*Table, error) {
	ctx := context.Background()
	block, err := r.tables.Alloc(ctx, int64(len(records)), nil)
	if err != nil {
		return nil, err
	}
	if err := r.bulk.Write(ctx, block.Memory(), records); err != nil {
		return nil, errors.Join(err, r.tables.Free(block))
	}
	return &Table{rig: r, block: block}, nil
}

// Copy copies the tiles in one launch, and waits.
func (t *Table) Copy(ctx context.Context, toLocal bool) error {
	return t.rig.run(ctx, t.size, func(q *device.Queue, _ device.Memory) error {
		return t.rig.launch(q, t.block.Memory(), t.count, toLocal)
	}, nil)
}

// Close does not wait.
func (t *Table) Close() {
	_ = t.rig.tables.Free(t.block) // fails only if the engine has closed
}
