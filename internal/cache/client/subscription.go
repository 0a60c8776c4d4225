package client

import (
	"context"
	"sync"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// MaxQueuedEvents is how far a subscriber may fall behind before its events are replaced by one Lost.
const MaxQueuedEvents = 1 << 16

// subscribers has a mutex of its own, since an embedded owner calls notify with its mutex held.
type subscribers struct {
	mu     sync.Mutex
	all    map[*Subscription]struct{}
	closed bool
}

// A Subscription queues the events of one namespace.
type Subscription struct {
	among     *subscribers
	namespace proto.Namespace
	events    []proto.Event
	// changed is closed, and replaced, when the first event is queued or the subscription ends.
	changed chan struct{}
}

// Subscribe starts queueing a namespace's events. Without a session, it starts with the next one.
func (c *Client) Subscribe(ctx context.Context, namespace proto.Namespace) (*Subscription, error) {
	among := &c.subscribers
	s := &Subscription{among: among, namespace: namespace, changed: make(chan struct{})}
	among.mu.Lock()
	if among.closed {
		among.mu.Unlock()
		return nil, proto.ErrClosed
	}
	if among.all == nil {
		among.all = map[*Subscription]struct{}{}
	}
	among.all[s] = struct{}{}
	among.mu.Unlock()
	if l, err := c.acquire(); err == nil {
		defer l.users.Done()
		// Any other failure is a lost session, which the subscriber hears of.
		if err := l.Subscribe(ctx, among.notify); err != nil && ctx.Err() != nil {
			s.Close()
			return nil, err
		}
	}
	return s, nil
}

// resume subscribes a new session, if anyone has subscribed before.
func (among *subscribers) resume(l *link) {
	among.mu.Lock()
	wanted := among.all != nil
	among.mu.Unlock()
	if wanted && l.Subscribe(l.life, among.notify) == nil {
		among.notify(proto.Event{Kind: proto.Lost})
	}
}

func (among *subscribers) notify(event proto.Event) {
	among.mu.Lock()
	defer among.mu.Unlock()
	for s := range among.all {
		if event.Kind != proto.Lost && event.Shelf.Namespace != s.namespace {
			continue
		}
		if len(s.events) == 0 {
			s.signal()
		}
		if len(s.events) >= MaxQueuedEvents {
			s.events = append(s.events[:0], proto.Event{Kind: proto.Lost})
		}
		s.events = append(s.events, event)
	}
}

func (among *subscribers) close() {
	among.mu.Lock()
	defer among.mu.Unlock()
	for s := range among.all {
		s.signal()
	}
	among.all, among.closed = nil, true
}

func (s *Subscription) signal() {
	close(s.changed)
	s.changed = make(chan struct{})
}

// Next returns all queued events, and waits for one if there is none.
func (s *Subscription) Next(ctx context.Context) ([]proto.Event, error) {
	for {
		s.among.mu.Lock()
		_, open := s.among.all[s]
		events, changed := s.events, s.changed
		s.events = nil
		s.among.mu.Unlock()
		if len(events) > 0 {
			return events, nil
		} else if !open {
			return nil, proto.ErrClosed
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// Close ends the subscription.
func (s *Subscription) Close() {
	s.among.mu.Lock()
	defer s.among.mu.Unlock()
	delete(s.among.all, s)
	s.signal()
}
