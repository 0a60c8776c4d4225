package kvcache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/socket"
)

// A Cache is an open cache, with any number of namespaces.
type Cache struct {
	// owner is nil when a server has it.
	owner *owner.Owner
	// dial makes a new session with the server after one is lost.
	dial    func(context.Context) (proto.Session, error)
	timeout time.Duration
	log     *slog.Logger

	noCompression bool

	life context.Context
	end  context.CancelCauseFunc
	// stopped closes when the last session is released.
	stopped   chan struct{}
	closeOnce sync.Once
	// numbers is the source of hold, lease and job numbers.
	numbers atomic.Uint64
	// steering counts the erasures, pins and prefetches under way.
	steering atomic.Int32
	// retiring has the lost sessions whose arenas are still being unlocked.
	retiring sync.WaitGroup
	// lostWrites is set when a session is lost with unflushed stores, until a Flush reports that.
	lostWrites atomic.Bool

	mu sync.Mutex
	// link is nil while there is no session, for the reason in failure.
	link    *link
	failure error
	closing bool
	ports   map[*device.Device]*port
	jobs    map[*Job]struct{}
	// records are those of its latest namespaces, in order, which each session has to hear of.
	records []proto.Record

	subscribers subscribers
}

// Open opens a cache. ctx bounds only the opening. What the directories hold can
// be looked up at once, while they are indexed in the background.
func Open(ctx context.Context, opts Options) (*Cache, error) { return open(ctx, opts, owner.Open) }

func open(ctx context.Context, opts Options, openOwner func(context.Context, owner.Config) (*owner.Owner, error)) (*Cache, error) {
	if err := opts.complete(); err != nil {
		return nil, err
	}
	c := &Cache{timeout: opts.Timeout, log: opts.Logger, noCompression: opts.NoCompression}
	if opts.Server != "" {
		c.dial = func(ctx context.Context) (proto.Session, error) {
			return dial(ctx, opts.Server, opts.MaxServerRAMBytes)
		}
		first, err := c.dial(ctx)
		if err != nil && (!opts.ServerMayBeDown || !errors.Is(err, ErrUnavailable)) {
			return nil, err
		}
		c.start(first, err)
		return c, nil
	}

	tiers := opts.ownerConfig()
	tiers.Log = opts.Logger
	var err error
	if c.owner, err = openOwner(ctx, tiers); err != nil {
		return nil, err
	}
	c.start(c.owner.Connect(), nil)
	return c, nil
}

func dial(ctx context.Context, server string, maxRAMBytes int64) (proto.Session, error) {
	s, err := socket.Dial(ctx, server)
	if err != nil || maxRAMBytes == 0 || s.Arena().Bytes <= maxRAMBytes {
		return s, err
	}
	defer s.Close()
	return nil, fmt.Errorf("%w: the server at %s has %d MiB of RAM, and this client was started with room for %d MiB: restart the client",
		ErrUnavailable, server, s.Arena().Bytes>>20, maxRAMBytes>>20)
}

// Flush waits until the stores submitted so far have ended, and are in every tier that takes writes.
// It returns an error, with the first cause, if any chunk that this Cache stored
// since the last Flush could not be written: a full disk is reported here.
// So are an I/O error, a spent write budget, and a directory too slow to keep up. Such a chunk is still
// served from RAM, and its next hit gets it another write.
func (c *Cache) Flush(ctx context.Context) error {
	if c.zero() {
		return errNoCache
	}
	for _, job := range c.runningJobs(func(job *Job) bool { return job.store }) {
		select {
		case <-job.done:
		case <-ctx.Done():
			return fmt.Errorf("a store is still running: %w", context.Cause(ctx))
		}
	}
	l, err := c.acquire()
	if err == nil {
		defer l.users.Done()
		err = l.flush(ctx)
	}
	if c.life.Err() == nil && c.lostWrites.Swap(false) {
		lost := fmt.Errorf("%w: the server was lost, and what was stored before may not have reached its directory", ErrUnavailable)
		return errors.Join(err, lost)
	}
	return err
}

// bound returns a context that ends with the link too. Closing waits for the link's users, so it has to end their waits.
func (l *link) bound(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(l.life, func() { cancel(context.Cause(l.life)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

func (l *link) flush(ctx context.Context) error {
	ctx, cancel := l.bound(ctx)
	defer cancel()
	l.awaitAnnounced(ctx)
	unflushed := l.unflushed.Swap(false)
	err := l.Flush(ctx)
	if unflushed && ctx.Err() != nil {
		l.unflushed.Store(true)
	}
	return err
}

// Close flushes until ctx ends, cancels what still runs, and releases everything,
// its workers included. It reports what Flush would. Close the devices afterwards.
// Later calls do nothing, nor does one on the nil that a failed Open returns.
func (c *Cache) Close(ctx context.Context) (err error) {
	if c.zero() {
		return nil
	}
	c.closeOnce.Do(func() {
		if _, bounded := ctx.Deadline(); !bounded {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, c.timeout)
			defer cancel()
		}
		err = c.shutDown(ctx)
		if c.owner != nil {
			err = cmp.Or(err, c.owner.Close(ctx))
		}
	})
	return err
}

// shutDown is Close for everything but an embedded owner.
func (c *Cache) shutDown(ctx context.Context) error {
	c.mu.Lock()
	c.closing = true
	atStake := len(c.jobs) > 0 || c.lostWrites.Load() || c.link != nil && c.link.unflushed.Load()
	c.mu.Unlock()
	err := c.Flush(ctx)
	// A server that is gone is no failure to a client with nothing to flush, whether or not it has noticed yet.
	if !atStake && errors.Is(err, ErrUnavailable) {
		err = nil
	}
	c.end(proto.ErrClosed)
	<-c.stopped
	c.subscribers.close()
	c.mu.Lock()
	ports := c.ports
	c.ports = nil
	c.mu.Unlock()
	for _, p := range ports {
		err = errors.Join(err, p.mover.Close())
	}
	return err
}
