package memory

import (
	"context"
	"iter"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/sys/polling"
)

const (
	// ExpressTiles is the most in one call of Rig.Express.
	ExpressTiles = 1 << 10
	// batchTiles is the most in one launch.
	batchTiles = 4 * ExpressTiles
	// pollTime is how long the GPU is polled before the goroutine parks.
	pollTime = 200 * time.Microsecond
	// LingerTime is how long the next short copy is polled for, since waking a thread takes longer than such a copy.
	LingerTime = 50 * time.Microsecond
)

// SpareCores is how many goroutines may poll for work that may not come.
var SpareCores = max(runtime.GOMAXPROCS(0)/2-1, 0)

// An express runs short copies within a GPU. One goroutine puts all that wait into one
// launch: threads that each call the driver mostly wait for each other.
type express struct {
	rig   *Rig
	queue *device.Queue
	table device.Memory // pinned
	// finished is a pinned word, which the latest launch of one tile sets to launches.
	finished device.Memory
	launches uint64

	mu      sync.Mutex
	waiting []shortCopy
	awake   atomic.Bool // changes under mu
	arrived atomic.Bool
	running sync.WaitGroup
}

type shortCopy struct {
	ctx     context.Context
	tiles   iter.Seq[Tile]
	toLocal bool
	done    func(error)
}

func (r *Rig) openExpress() (err error) {
	if !r.HasKernels() {
		return nil
	}
	r.express.rig = r
	if r.express.queue, err = r.device.NewQueue(device.QueueOptions{HighPriority: true}); err != nil {
		return err
	}
	if r.express.table, err = r.device.Alloc(device.Pinned, batchTiles*tileRecordBytes); err != nil {
		return err
	}
	r.express.finished, err = r.device.Alloc(device.Pinned, wordBytes)
	clear(r.express.finished.Bytes())
	return err
}

// ExpressAwake reports whether Express would find its goroutine running.
func (r *Rig) ExpressAwake() bool { return r.express.awake.Load() }

// Express copies up to ExpressTiles. It returns at once, and calls done, which must not block, on another goroutine.
func (r *Rig) Express(ctx context.Context, tiles iter.Seq[Tile], toLocal bool, done func(error)) {
	e := &r.express
	e.mu.Lock()
	defer e.mu.Unlock()
	e.waiting = append(e.waiting, shortCopy{ctx, tiles, toLocal, done})
	e.arrived.Store(true)
	if !e.awake.Swap(true) {
		e.running.Go(e.run)
	}
}

func (e *express) run() {
	var taken []shortCopy
	for {
		e.mu.Lock()
		taken, e.waiting = e.waiting, taken[:0]
		e.awake.Store(len(taken) > 0)
		e.arrived.Store(false)
		e.mu.Unlock()
		if len(taken) == 0 {
			return
		}
		var polled bool
		for left := taken; len(left) > 0; {
			left, polled = e.copyBatch(left)
		}
		clear(taken)
		if SpareCores > 0 {
			// Whoever was just woken is next on this thread, and must not wait for the polling. But a yield takes as long as a launch.
			if !polled {
				runtime.Gosched()
			}
			polling.For(LingerTime, func(time.Duration) bool { return e.arrived.Load() })
		}
	}
}

// copyBatch finishes as many copies as fit in one launch, and returns the rest. polled is polling.Anyone at their end.
func (e *express) copyBatch(copies []shortCopy) (rest []shortCopy, polled bool) {
	tiles, batch := tilesIn(e.table)[:0], copies[:0]
	for ; len(copies) > 0 && len(tiles)+ExpressTiles <= batchTiles; copies = copies[1:] {
		c := copies[0]
		if c.ctx.Err() != nil {
			c.done(context.Cause(c.ctx))
			continue
		}
		for tile := range c.tiles {
			if c.toLocal {
				tile.Local, tile.Remote = tile.Remote, tile.Local
			}
			tiles = append(tiles, tile)
		}
		batch = append(batch, c)
	}
	if len(batch) > 0 {
		err := e.launch(tiles)
		polled = polling.Anyone()
		for _, c := range batch {
			c.done(err)
		}
	}
	return copies, polled
}

func (e *express) launch(tiles []Tile) (err error) {
	over := func() bool { idle, _ := e.queue.Idle(); return idle }
	if len(tiles) == 1 {
		// The kernel needs no trip over the bus for its table, and the host no call of the driver for its end.
		e.launches++
		finished := (*atomic.Uint64)(unsafe.Pointer(&e.finished.Bytes()[0]))
		over = func() bool { return finished.Load() == e.launches }
		err = e.queue.Launch(e.rig.copyOne, device.Grid{Blocks: 1, Threads: warpThreads},
			tiles[0].Remote, tiles[0].Local, uint32(tiles[0].Size), e.finished, e.launches)
	} else {
		err = e.rig.launch(e.queue, e.table, len(tiles), false)
	}
	if err != nil || Spin(pollTime, over) {
		return err
	}
	return e.queue.Sync(context.Background())
}

func tilesIn(pinned device.Memory) []Tile {
	return unsafe.Slice((*Tile)(unsafe.Pointer(&pinned.Bytes()[0])), pinned.Size()/tileRecordBytes)
}

// Spin polls until happened says true, and reports whether that was within limit.
func Spin(limit time.Duration, happened func() bool) bool {
	for began := time.Now(); time.Since(began) < limit; {
		if happened() {
			return true
		}
	}
	return false
}
