// Package owner holds a cache's index, its arena, its eviction policies and its tiers.
// It needs no device: clients move the bytes, under leases.
//
// The owner is a state machine. One mutex guards all its state, and the clock, randomness, tasks and files come
// from Config, so package sim can replay it. Every unexported function is called with the mutex held, unless it says
// otherwise, and only outside gives the mutex up for I/O or a wait. Whoever changes an entry calls settle on it,
// and whoever has changed anything leaves through unlock, which starts the work that the change has made possible.
package owner

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
)

// indexGrace is how long Open waits for the index, so that small directories never need probing. A successor's clients are waiting already.
const indexGrace = 100 * time.Millisecond

// An Owner serves any number of clients.
type Owner struct {
	config    Config
	scheduler sched.Scheduler
	arena     *arena.Arena
	started   time.Time
	// life ends when the owner closes.
	life    context.Context
	end     context.CancelCauseFunc
	tasks   sched.Group
	closing sync.Once
	// withdrawals are what Bequeath leaves to Withdraw.
	withdrawals []func()

	mu         sync.Mutex
	index      index
	ram        ram
	disk       disk
	tiers      tiers
	clients    clients
	leases     leases
	holds      holds
	backlog    backlog
	identities identities
	tenants    tenants
	expiries   expiries
	erasures   erasures
	tombstones tombstones
	departures departures
	pins       pins
	favours    favours
	stats      proto.Stats
	// frozen keeps all leases waiting and has lookups miss, while the arena passes from one owner to the next.
	frozen bool
	// again is set when a queue that has had its turn may be able to move after all.
	again bool
	// transitions counts the calls of unlock.
	transitions uint64
}

// Open starts an owner. It returns before the directories are indexed; until they are, lookups ask them.
func Open(ctx context.Context, config Config) (*Owner, error) {
	if err := config.complete(); err != nil {
		return nil, err
	}
	o := &Owner{config: config, scheduler: config.Scheduler, arena: config.Arena, started: config.Scheduler.Now(), index: newIndex(config.Scheduler.Uint64())}
	o.life, o.end = context.WithCancelCause(context.Background())
	o.ram = ram{owner: o, ranking: newRanking(o, inRAM), space: arena.NewAllocator(o.arena.Geometry)}
	// The version starts anywhere, so that a client does not take it for an earlier run's.
	o.identities = identities{owner: o, byStem: map[proto.Stem]*identity{}, version: uint64(o.started.UnixNano())}
	o.holds.watches = map[*entry][]watch{}
	o.disk = disk{owner: o, ranking: newRanking(o, onDisk)}
	o.leases.owner, o.holds.owner, o.backlog.owner, o.tiers.owner = o, o, o, o
	o.clients.guests.guest, o.frozen = true, config.Predecessor != nil
	o.tenants.owner, o.erasures = o, erasures{owner: o, floor: math.MinInt64, latest: math.MinInt64}
	o.departures.owner, o.pins, o.favours, o.expiries = o, newPins(o), newFavours(o), newExpiries(o)
	if o.tombstones.owner = o; config.Predecessor != nil {
		o.tombstones.learn(config.Predecessor.Tombstones)
	}
	o.tenants.open()
	o.clients.own = o.connect(&party{own: true})

	o.mu.Lock()
	err := o.tiers.open(ctx)
	if err == nil && o.disk.unmeasured > 0 && config.Predecessor == nil {
		measured := o.disk.measured.Next()
		o.outside(func() { sched.AwaitFor(ctx, o.scheduler, measured, indexGrace) })
	}
	o.unlock()
	if err != nil {
		return nil, errors.Join(err, o.Close(ctx))
	}
	if config.Predecessor == nil {
		o.warm(0)
	}
	return o, nil
}

func (o *Owner) warm(delay time.Duration) {
	o.spawn(func() {
		if delay == 0 || sched.Sleep(o.life, o.scheduler, delay) == nil {
			o.arena.WarmAll(o.life)
		}
	})
}

// Caps returns the sizes of the tiers.
func (o *Owner) Caps() proto.Caps {
	return proto.Caps{RAMBytes: o.config.RAMBytes, DiskBytes: o.config.CapacityBytes, WritesBehind: o.config.writers() > 0}
}

// unlock starts whatever can run now, and releases the mutex.
func (o *Owner) unlock() {
	for o.again = o.life.Err() == nil; o.again; {
		o.again = false
		if !o.frozen {
			o.leases.serve()
		}
		for _, w := range o.tiers.writers {
			w.serve()
		}
	}
	o.transitions++
	o.mu.Unlock()
}

// outside runs what may block, without the mutex. Any state may have changed when it returns.
func (o *Owner) outside(block func()) {
	o.unlock()
	defer o.mu.Lock()
	block()
}

// await is the scheduler's, outside.
func (o *Owner) await(ctx context.Context, ready <-chan struct{}) (err error) {
	o.outside(func() { err = o.scheduler.Await(ctx, ready) })
	return err
}

// after makes a transition once a delay has passed. It needs no mutex.
func (o *Owner) after(delay time.Duration, transition func()) sched.Timer {
	return o.scheduler.AfterFunc(delay, func() {
		o.mu.Lock()
		defer o.unlock()
		transition()
	})
}

// spawn starts a task, which has no mutex. The arena stays mapped until that returns,
// even past Close, so the late bytes of a stuck read cannot land in other memory.
func (o *Owner) spawn(task func()) {
	o.arena.Retain()
	o.tasks.Go(o.scheduler, func() {
		defer o.arena.Release()
		task()
	})
}

// assert stops the process where an invariant is broken: going on could serve wrong bytes.
func assert(holds bool, invariant string) {
	if !holds {
		panic("telpher: a broken invariant: " + invariant)
	}
}

// Close waits until ctx ends for pending writes, and then releases everything.
func (o *Owner) Close(ctx context.Context) (err error) {
	o.closing.Do(func() {
		o.mu.Lock()
		defer o.arena.Release()
		defer o.unlock()
		err = o.backlog.await(ctx)
		o.end(proto.ErrClosed)
		for _, a := range []*alarm{&o.expiries.alarm, &o.pins.alarm, &o.favours.alarm} {
			a.timer.Stop()
		}
		// Cancelled I/O stops after its current piece, and removes its temporary file.
		patience := o.config.Stall
		if err != nil || slices.ContainsFunc(o.tiers.all, func(t *openTier) bool { return t.stuck.Parts > 0 }) {
			patience = min(patience, time.Second/4)
		}
		// Closing a backend hastens the end of its calls. A directory stays locked until they have ended.
		failures := o.tiers.close(false, patience)
		err = errors.Join(err, failures, o.tiers.close(true, min(patience, time.Second/4)))
	})
	return err
}
