package partmover

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/gpu"
)

// A lane moves in one direction. One goroutine fills batches with whatever waits and
// queues their work; another finishes them in the same order.
type lane struct {
	*resources
	// The copies have queues to themselves, so that the link stays busy while a kernel waits for room on the GPU.
	bus         *bus
	kernelQueue *device.Queue
	// Batches take the slots of scratch in turn, and each waits on the device for its slot's last use.
	scratch  []device.Memory
	lastUse  []*flight
	tables   device.Memory
	backlog  backlog
	inFlight chan *batch
	running  sync.WaitGroup
}

// A direction is what differs between the two lanes.
type direction interface {
	// joins reports whether a waiting move may follow the batch's last share, which started at a layer.
	joins(b *batch, layer int, firstWave bool, next *move) bool
	addCoded(b *batch, sh *share, t *strip, s slabs.Slab) error
	// issue queues the batch's work, which may touch its scratch only after the given flight. If that fails, none of it is left running.
	issue(b *batch, after *flight)
	// conclude is called for each share of a batch that went well, once it is over, and returns the share's error.
	conclude(b *batch, sh *share) error
}

// newLane makes a lane that has up to this many batches in flight.
func newLane(r *resources, batches int, scratch []device.Memory) *lane {
	l := &lane{
		resources: r, bus: newBus(r), kernelQueue: r.queue(),
		scratch: scratch, lastUse: make([]*flight, len(scratch)), inFlight: make(chan *batch, batches),
	}
	l.backlog.tuning, l.backlog.changed.L = &r.tuning, &l.backlog.mu
	var staging extents
	if r.staged() {
		staging = newExtents(r.memory(device.Pinned, r.batchBytes+r.slabBytes))
	}
	sizes := []int64{bytesOf[task](r.batchSlabs), bytesOf[uint64](r.batchPages), bytesOf[uint32](r.batchSlabs)}
	for table := range slices.Chunk(r.memory(device.Pinned, slices.Repeat(sizes, batches)...), len(sizes)) {
		l.tables = table[0]
		l.backlog.free = append(l.backlog.free, &batch{
			tuning: &r.tuning, staging: staging, arguments: kernelArguments{tasks: table[0], pages: table[1], results: table[2]},
			tasks: viewAs[task](table[0])[:0], pages: viewAs[uint64](table[1])[:0], results: viewAs[uint32](table[2]),
		})
	}
	return l
}

func (l *lane) start(d direction) {
	l.running.Go(func() { l.issueBatches(d) })
	l.running.Go(func() { l.finishBatches(d) })
}

func (l *lane) close() {
	l.backlog.stop()
	l.running.Wait()
}

// submit prepares the parts on the caller's goroutine, and hands them over together.
func (l *lane) submit(ctx context.Context, progress *Progress, parts []Part, prepare func(*move) error) {
	refuse := func(m *move, err error) {
		m.waves, m.result.Err = nil, err
		m.report(nil)
		m.end()
	}
	moves := make([]*move, 0, len(parts))
	for _, part := range parts {
		m := &move{Part: part, ctx: ctx, progress: progress}
		if err := prepare(m); err != nil {
			refuse(m, err)
		} else {
			moves = append(moves, m)
		}
	}
	if err := l.backlog.add(moves); err != nil {
		for _, m := range moves {
			refuse(m, err)
		}
	}
}

func (l *lane) issueBatches(d direction) {
	defer close(l.inFlight)
	for slot := 0; ; slot = (slot + 1) % l.slots {
		m, b := l.backlog.await()
		if m == nil {
			return
		}
		b.arguments.scratch, b.flight = l.scratch[slot], &flight{timing: l.timing}
		for m != nil {
			layer, firstWave := m.layer(), !m.started
			ended := take(d, b, m)
			m = l.backlog.exchange(m, ended, func(next *move) bool { return !b.full() && d.joins(b, layer, firstWave, next) })
		}
		d.issue(b, l.lastUse[slot])
		l.lastUse[slot] = b.flight
		l.backlog.issued(b)
		l.inFlight <- b
	}
}

// take adds a move's slabs until its wave ends or the batch is full, and reports whether the move ends there.
func take(d direction, b *batch, m *move) (ended bool) {
	sh := share{move: m, firstTask: len(b.tasks), coded: m.table != nil, err: m.failure}
	if m.ctx.Err() != nil {
		sh.err = context.Cause(m.ctx)
	}
	for stop := false; !stop && sh.err == nil; {
		t, s, endsWave := m.next()
		if sh.coded {
			b.coded, sh.err = true, d.addCoded(b, &sh, t, s)
		} else {
			sh.err = b.addPlain(m, t, s)
		}
		sh.plainBytes, b.plainBytes = sh.plainBytes+s.Bytes(), b.plainBytes+s.Bytes()
		stop = endsWave || b.full()
	}
	if sh.err = cmp.Or(sh.err, b.endRun(m)); sh.err != nil {
		m.waves = nil
	}
	sh.endTask, sh.last = len(b.tasks), m.finished()
	b.shares = append(b.shares, sh)
	return sh.last
}

// launch queues a kernel, with a block for each of the batch's tasks.
func (l *lane) launch(kernel string, b *batch) error {
	blocks, args := len(b.tasks), b.arguments.list()
	if !l.staged() {
		return l.kernelQueue.Launch(l.kernels[kernel], device.Grid{Blocks: blocks, Threads: l.threads}, args...)
	}
	if !(*gpu.Queue)(l.kernelQueue).Call(func() { runOnCPU(hostKernels[kernel], blocks, args) }) {
		return fmt.Errorf("the mover's queue takes no Go code: %w", device.ErrClosed)
	}
	return nil
}

// drain returns once nothing that has been queued can run any more. Sync outlasts the work even when it fails.
func (l *lane) drain() {
	for _, q := range append(l.bus.queues[:], l.kernelQueue) {
		_ = q.Sync(context.Background())
	}
}

// groundIfFailed leaves nothing running of a flight that could not all be queued.
func (l *lane) groundIfFailed(f *flight) {
	if f.err != nil {
		l.drain()
		f.last = nil
	}
}

func (l *lane) finishBatches(d direction) {
	var shares []share
	for b := range l.inFlight {
		err := b.flight.wait()
		if err != nil {
			l.drain()
		}
		dma, kernels := b.flight.land()
		for i := range b.shares {
			sh := &b.shares[i]
			result, fraction := &sh.result, float64(sh.plainBytes)/float64(max(b.plainBytes, 1))
			if result.Err = cmp.Or(result.Err, sh.err, err); result.Err == nil {
				result.Err = d.conclude(b, sh)
			}
			result.DMA += time.Duration(fraction * float64(dma))
			result.Kernels += time.Duration(fraction * float64(kernels))
		}
		// The batch goes back first, so that callbacks never keep the link idle.
		shares, b.shares = b.shares, shares[:0]
		l.backlog.recycle(b)
		for _, sh := range shares {
			if sh.last {
				sh.end()
			}
		}
		clear(shares)
	}
}
