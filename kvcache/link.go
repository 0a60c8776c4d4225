package kvcache

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// The pause between attempts to reach a server grows from the first to the second.
const minRedial, maxRedial = 20 * time.Millisecond, 500 * time.Millisecond

// A link is one session, and what has to be undone before its arena can be unmapped.
type link struct {
	proto.Session
	// life ends when the session is lost or the cache closes.
	life  context.Context
	end   context.CancelCauseFunc
	users sync.WaitGroup
	// unflushed is set by a store, and cleared by a Flush.
	unflushed atomic.Bool
	// announced closes when the latest announcement, and each before it, has ended.
	announced atomic.Pointer[chan struct{}]
	// pins is guarded by the cache's mutex.
	pins map[*port]*pins
}

// start begins with a session or, if first is nil, without one for the reason given.
func (c *Cache) start(first proto.Session, failure error) {
	c.life, c.end = context.WithCancelCause(context.Background())
	c.stopped, c.failure = make(chan struct{}), failure
	c.ports, c.jobs = map[*device.Device]*port{}, map[*Job]struct{}{}
	var l *link
	if first != nil {
		l = c.install(first)
	}
	go c.supervise(l)
}

// supervise replaces each lost session with a new one. It does not wait until the old arena is unlocked and unmapped,
// which takes seconds, where a server that has been replaced is back at once.
func (c *Cache) supervise(l *link) {
	defer close(c.stopped)
	defer c.retiring.Wait()
	for c.life.Err() == nil {
		if l != nil {
			select {
			case <-l.Done():
			case <-c.life.Done():
			}
			c.retire(l)
		}
		if c.dial == nil {
			return
		}
		l = c.redial()
	}
	if l != nil {
		c.retire(l)
	}
}

func (c *Cache) redial() *link {
	warned := false
	for pause := minRedial; ; pause = min(2*pause, maxRedial) {
		select {
		case <-time.After(pause):
		case <-c.life.Done():
			return nil
		}
		s, err := c.dial(c.life)
		if err == nil {
			c.log.Info("connected to the server")
			l := c.install(s)
			c.subscribers.resume(l)
			return l
		}
		// Whatever keeps a session from starting, lookups are to miss and not to fail.
		if !errors.Is(err, ErrUnavailable) {
			if !warned {
				c.log.Error("the server refuses this client", "error", err)
			}
			err, warned = fmt.Errorf("%w: %w", ErrUnavailable, err), true
		}
		c.mu.Lock()
		c.failure = err
		c.mu.Unlock()
	}
}

func (c *Cache) install(s proto.Session) *link {
	l := &link{Session: s, pins: map[*port]*pins{}}
	l.life, l.end = context.WithCancelCause(c.life)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.link = l
	c.announceOn(l, slices.Clone(c.records)...)
	for _, p := range c.ports {
		l.pinsFor(p)
	}
	return l
}

// retire drains a link: only then may the owner hear that nothing here touches the arena.
func (c *Cache) retire(l *link) {
	lost := fmt.Errorf("%w: the connection to the server was lost", ErrUnavailable)
	c.mu.Lock()
	c.link, c.failure = nil, lost
	c.noteLostWrites(l) // Under the mutex, so that Close sees either the link or this.
	c.mu.Unlock()
	// A link that ends with its cache gets the cache's cause, which must not lose a race with this one.
	if c.life.Err() == nil {
		c.log.Warn("lost the server: lookups miss and jobs fail until it is back")
		c.subscribers.notify(proto.Event{Kind: proto.Lost})
		l.end(lost)
	}
	l.users.Wait()
	c.noteLostWrites(l)
	c.retiring.Go(func() {
		for _, p := range l.pins {
			p.close()
		}
		l.Close()
	})
}

func (c *Cache) noteLostWrites(l *link) {
	if l.unflushed.Swap(false) && l.Caps().WritesBehind {
		c.lostWrites.Store(true)
	}
}

// acquire returns the current link, whose arena stays mapped until users.Done is called.
func (c *Cache) acquire() (*link, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.acquireLocked()
}

func (c *Cache) acquireLocked() (*link, error) {
	if c.life.Err() != nil {
		return nil, proto.ErrClosed
	}
	if c.link == nil {
		return nil, c.failure
	}
	c.link.users.Add(1)
	return c.link, nil
}

// caps returns the sizes of the tiers, unless there is no session.
func (c *Cache) caps() (caps proto.Caps, known bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.link == nil {
		return caps, false
	}
	return c.link.Caps(), true
}
