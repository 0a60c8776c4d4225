// Package owner holds a cache's index, its arena, its eviction policies, its
// directories and its backends. It needs no device: clients move the bytes, under leases.
//
// One mutex guards all state, and is never held across I/O. A function whose
// comment does not say otherwise is called with it held. Whoever changes an
// entry calls settle on it, and whoever takes the mutex to change anything
// leaves through unlock, which starts the work that the change has made possible.
package owner

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// indexGrace is how long Open waits for the index, so that small directories never need probing.
const indexGrace = 100 * time.Millisecond

// An Owner serves any number of clients.
type Owner struct {
	config Config
	arena  *arena.Arena
	// life ends when the owner closes, and background counts its goroutines.
	life       context.Context
	end        context.CancelCauseFunc
	background sync.WaitGroup
	closing    sync.Once
	// indexed closes when every directory has been scanned, or has failed, for the first time.
	indexed chan struct{}

	mu         sync.Mutex
	index      index
	space      *arena.Allocator
	ramPolicy  policy.Policy
	diskPolicy policy.Policy
	clients    map[*Client]struct{}
	occupants  map[proto.Namespace]occupant
	stats      proto.Stats
	ramMeter   meter
	diskMeter  meter
	// run is scratch space for the handles of one lookup.
	run []policy.Handle

	// stores wait for room in the arena, and patientStores for the unwritten budget too.
	stores, patientStores queue[*lease]
	// waiters has the leases that wait for a resident to be filled.
	waiters map[*resident]*queue[*lease]
	// moving counts granted leases, which will free their extents soon.
	moving int
	// detachedBytes is the space that only waits for a lost client or stuck I/O to let go of it.
	detachedBytes int64
	guests        guests
	// requeued is set when a queue that has had its turn may be able to move again.
	requeued bool

	dirs []*dir
	// unscanned counts the directories whose size is not known yet. Nothing is written until it is 0.
	unscanned int
	backends  []*backend
	// writer is the directories', and writers has it and those of the backends.
	writer  *writer
	writers []*writer
	backlog backlog
	// removed is signalled when files have been removed.
	removed *sync.Cond
}

// Open starts an owner. It returns before the directories are indexed; until they are, lookups probe them.
func Open(ctx context.Context, config Config) (*Owner, error) {
	if err := config.complete(); err != nil {
		return nil, err
	}
	o := &Owner{
		config:    config,
		indexed:   make(chan struct{}),
		index:     newIndex(),
		clients:   map[*Client]struct{}{},
		occupants: map[proto.Namespace]occupant{},
		waiters:   map[*resident]*queue[*lease]{},
	}
	o.writer = o.newWriter("the directory", fileSlot)
	o.removed = sync.NewCond(&o.mu)
	for _, p := range []*policy.Policy{&o.ramPolicy, &o.diskPolicy} {
		var err error
		if *p, err = policy.New(config.Policy); err != nil {
			return nil, proto.Invalidf("%v", err)
		}
	}
	var err error
	if o.arena, err = arena.Create(config.RAMBytes); err != nil {
		return nil, err
	}
	o.space = arena.NewAllocator(o.arena.Geometry)
	o.life, o.end = context.WithCancelCause(context.Background())
	if err := o.openDirs(ctx); err != nil {
		o.end(proto.ErrClosed)
		o.release()
		return nil, err
	}
	if err := o.openBackends(ctx); err != nil {
		return nil, errors.Join(err, o.Close(ctx))
	}
	o.spawn(func() {
		for segment := range o.arena.Nodes {
			o.arena.Warm(o.life, segment)
		}
	})
	select {
	case <-o.indexed:
	case <-time.After(indexGrace):
	}
	return o, nil
}

// spawn runs work in the background. The arena stays mapped until work returns,
// even past Close, so the late bytes of a stuck read cannot land in other memory.
func (o *Owner) spawn(work func()) {
	o.arena.Retain()
	o.background.Go(func() {
		defer o.arena.Release()
		work()
	})
}

// Caps returns the sizes of the tiers.
func (o *Owner) Caps() proto.Caps {
	uploads := slices.ContainsFunc(o.config.plugins, func(p tier.Plugin) bool { return !p.ReadOnly })
	return proto.Caps{RAMBytes: o.config.RAMBytes, DiskBytes: o.config.CapacityBytes, WritesBehind: uploads || len(o.config.Dirs) > 0}
}

// unlock starts whatever can run now, and releases the mutex.
func (o *Owner) unlock() {
	for again := o.life.Err() == nil; again; {
		o.requeued = false
		o.serveQueues()
		// A write that ends without running frees room and budget, which a lease may be waiting for.
		pending := o.backlog.pending
		o.startWrites()
		for _, b := range o.backends {
			o.startUploads(b)
		}
		again = o.requeued || o.backlog.pending < pending
	}
	o.mu.Unlock()
}

// Close waits until ctx ends for pending writes, and then releases everything.
// It takes the mutex itself.
func (o *Owner) Close(ctx context.Context) (err error) {
	o.closing.Do(func() {
		err = o.awaitWrites(ctx)
		o.mu.Lock()
		o.end(proto.ErrClosed)
		o.removed.Broadcast()
		stuck := o.anyStuck()
		o.mu.Unlock()
		failures := o.closeBackends()

		// Cancelled I/O stops after its current piece, and removes its temporary file.
		patience := o.config.Stall
		if stuck || err != nil {
			patience = min(patience, time.Second/4)
		}
		stopped := make(chan struct{})
		go func() {
			o.background.Wait()
			close(stopped)
		}()
		select {
		case <-stopped:
		case <-time.After(patience):
			err = errors.Join(err, fmt.Errorf("some I/O has not returned, and the arena stays mapped until it does: %w", context.DeadlineExceeded))
		}
		for len(failures) > 0 {
			err = errors.Join(err, <-failures)
		}
		o.release()
	})
	return err
}

func (o *Owner) release() {
	for _, d := range o.dirs {
		d.Close()
	}
	o.arena.Release()
}

// Stats returns the current figures. It takes the mutex itself.
func (o *Owner) Stats() proto.Stats {
	o.mu.Lock()
	defer o.mu.Unlock()
	s := o.stats
	s.RAMCapacityBytes, s.RAMBytes = o.config.RAMBytes, o.config.RAMBytes-o.space.FreeBytes()
	s.DiskCapacityBytes, s.Dirs = o.config.CapacityBytes, int64(len(o.dirs))
	s.QueuedStores = int64(o.stores.length + o.patientStores.length)
	s.QueuedWrites, s.DroppedWrites, s.FailedWrites = int64(o.backlog.pending), o.writer.dropped, o.writer.failed
	for _, w := range o.writers {
		s.UnwrittenBytes += w.unwrittenBytes
	}
	for client := range o.clients {
		if s.Holds += int64(len(client.holds)); !client.guest {
			s.Clients++
		}
	}
	for _, b := range o.backends {
		*s.Backend(b.kind) = b.figures()
		s.QueuedLoads += int64(b.loads.length)
	}
	for _, d := range o.dirs {
		s.DiskBytes += d.usedBytes + d.OverheadBytes()
		s.QueuedLoads += int64(d.loads.length)
		switch d.state {
		case down:
			s.DirsDown++
		case scanning:
			s.DirsIndexing++
		}
	}
	return s
}
