// Package client is the half of the cache that lives in a GPU process. It asks
// the owner for extents, and moves the bytes between them and the device.
package client

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// The pause between attempts to reach a server grows from the first to the second.
const minRedial, maxRedial = 20 * time.Millisecond, 500 * time.Millisecond

// Config sets a client up.
type Config struct {
	// Redial makes a new session after one is lost. An embedded owner needs none.
	Redial func(context.Context) (proto.Session, error)
	// Timeout is how long a job may go without progress.
	Timeout time.Duration
	Log     *slog.Logger
	// Mapped, if not nil, is told of each session's arena.
	Mapped func(*arena.Arena)
}

// A Client outlives its sessions. It is safe for concurrent use.
type Client struct {
	config Config
	life   context.Context
	end    context.CancelCauseFunc
	// stopped closes when the last session is released.
	stopped chan struct{}
	// numbers is the source of hold, lease and job numbers.
	numbers atomic.Uint64
	// lostWrites is set when a session is lost with unflushed stores, until a Flush reports that.
	lostWrites atomic.Bool

	mu sync.Mutex
	// link is nil while there is no session, for the reason in failure.
	link    *link
	failure error
	closing bool
	ports   map[*device.Device]*Port
	jobs    map[*Job]struct{}

	subscribers subscribers
}

// A link is one session, and what has to be undone before its arena can be unmapped.
type link struct {
	proto.Session
	// life ends when the session is lost or the client closes.
	life  context.Context
	end   context.CancelCauseFunc
	users sync.WaitGroup
	// unflushed is set by a store, and cleared by a Flush.
	unflushed atomic.Bool
	// pins is guarded by the client's mutex.
	pins map[*Port]*pins
}

// New starts a client on a session. If first is nil, it starts without one, for the reason given.
func New(config Config, first proto.Session, failure error) *Client {
	c := &Client{
		config: config, failure: failure, stopped: make(chan struct{}),
		ports: map[*device.Device]*Port{}, jobs: map[*Job]struct{}{},
	}
	c.life, c.end = context.WithCancelCause(context.Background())
	var l *link
	if first != nil {
		l = c.install(first)
	}
	go c.supervise(l)
	return c
}

// supervise replaces each lost session with a new one. It unmaps the old arena
// first, so that a server's restart does not double the memory.
func (c *Client) supervise(l *link) {
	defer close(c.stopped)
	for c.life.Err() == nil {
		if l != nil {
			select {
			case <-l.Done():
			case <-c.life.Done():
			}
			c.retire(l)
		}
		if c.config.Redial == nil {
			return
		}
		l = c.redial()
	}
	if l != nil {
		c.retire(l)
	}
}

func (c *Client) redial() *link {
	warned := false
	for pause := minRedial; ; pause = min(2*pause, maxRedial) {
		select {
		case <-time.After(pause):
		case <-c.life.Done():
			return nil
		}
		s, err := c.config.Redial(c.life)
		if err == nil {
			c.config.Log.Info("connected to the server")
			l := c.install(s)
			c.subscribers.resume(l)
			return l
		}
		// Whatever keeps a session from starting, lookups are to miss and not to fail.
		if !errors.Is(err, proto.ErrUnavailable) {
			if !warned {
				c.config.Log.Error("the server refuses this client", "error", err)
			}
			err, warned = fmt.Errorf("%w: %w", proto.ErrUnavailable, err), true
		}
		c.mu.Lock()
		c.failure = err
		c.mu.Unlock()
	}
}

func (c *Client) install(s proto.Session) *link {
	l := &link{Session: s, pins: map[*Port]*pins{}}
	l.life, l.end = context.WithCancelCause(c.life)
	if c.config.Mapped != nil {
		c.config.Mapped(s.Arena())
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.link = l
	for _, port := range c.ports {
		l.pinsFor(port)
	}
	return l
}

// retire drains a link: only then may the owner hear that nothing here touches the arena.
func (c *Client) retire(l *link) {
	lost := fmt.Errorf("%w: the connection to the server was lost", proto.ErrUnavailable)
	c.mu.Lock()
	c.link, c.failure = nil, lost
	c.mu.Unlock()
	// A link that ends with its client gets the client's cause, which must not lose a race with this one.
	if c.life.Err() == nil {
		c.config.Log.Warn("lost the server: lookups miss and jobs fail until it is back")
		c.subscribers.notify(proto.Event{Kind: proto.Lost})
		l.end(lost)
	}
	l.users.Wait()
	if l.unflushed.Load() && l.Caps().WritesBehind {
		c.lostWrites.Store(true)
	}
	for _, p := range l.pins {
		p.close()
	}
	l.Close()
}

// acquire returns the current link, whose arena stays mapped until users.Done is called.
func (c *Client) acquire() (*link, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.acquireLocked()
}

func (c *Client) acquireLocked() (*link, error) {
	if c.life.Err() != nil {
		return nil, proto.ErrClosed
	}
	if c.link == nil {
		return nil, c.failure
	}
	c.link.users.Add(1)
	return c.link, nil
}

// Lookup looks keys up, with a hold if q.HoldFor is set. release gives that hold up, and may be called twice.
func (c *Client) Lookup(ctx context.Context, q proto.Query) (answer proto.Answer, release func(), err error) {
	l, err := c.acquire()
	if err != nil {
		return answer, nil, err
	}
	defer l.users.Done()
	if q.HoldFor != 0 {
		q.Hold = c.numbers.Add(1)
		hold := q.Hold
		release = func() { l.Release(hold) }
	}
	if answer, err = l.Lookup(ctx, q); err != nil && release != nil {
		release() // The owner may have made the hold all the same.
	}
	return answer, release, err
}

// Stats returns the owner's figures.
func (c *Client) Stats(ctx context.Context) (proto.Stats, error) {
	l, err := c.acquire()
	if err != nil {
		return proto.Stats{}, err
	}
	defer l.users.Done()
	return l.Stats(ctx)
}

// Caps returns the sizes of the tiers, unless there is no session.
func (c *Client) Caps() (caps proto.Caps, known bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.link == nil {
		return caps, false
	}
	return c.link.Caps(), true
}

// Flush waits for the stores that have been submitted, and then for their files.
func (c *Client) Flush(ctx context.Context) error {
	for _, job := range c.runningJobs(func(job *Job) bool { return job.spec.Store }) {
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
		lost := fmt.Errorf("%w: the server was lost, and what was stored before may not have reached its directory", proto.ErrUnavailable)
		return errors.Join(err, lost)
	}
	return err
}

func (l *link) flush(ctx context.Context) error {
	// Closing waits for the link's users, so it has to end this wait.
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(l.life, func() { cancel(context.Cause(l.life)) })()
	unflushed := l.unflushed.Swap(false)
	err := l.Flush(ctx)
	if unflushed && ctx.Err() != nil {
		l.unflushed.Store(true)
	}
	return err
}

func (c *Client) runningJobs(wanted func(*Job) bool) []*Job {
	c.mu.Lock()
	defer c.mu.Unlock()
	var jobs []*Job
	for job := range c.jobs {
		if wanted(job) {
			jobs = append(jobs, job)
		}
	}
	return jobs
}

// Close flushes until ctx ends, cancels what still runs, and releases everything. Call it once.
func (c *Client) Close(ctx context.Context) error {
	c.mu.Lock()
	c.closing = true
	atStake := len(c.jobs) > 0 || c.lostWrites.Load() || c.link != nil && c.link.unflushed.Load()
	c.mu.Unlock()
	err := c.Flush(ctx)
	// A server that is gone is no failure to a client with nothing to flush, whether or not it has noticed yet.
	if !atStake && errors.Is(err, proto.ErrUnavailable) {
		err = nil
	}
	c.end(proto.ErrClosed)
	<-c.stopped
	c.subscribers.close()
	c.mu.Lock()
	ports := c.ports
	c.ports = nil
	c.mu.Unlock()
	for _, port := range ports {
		err = errors.Join(err, port.mover.Close())
	}
	return err
}
