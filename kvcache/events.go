package kvcache

import (
	"context"
	"sync"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// maxQueuedEvents is how far a subscriber may fall behind before its events are replaced by one Lost.
const maxQueuedEvents = 1 << 16

// An Event reports a change to one group of a chunk. With described groups, it is a change to what one host of one split keeps.
// So a chunk that is [Evicted] may still hit in another split. No event covers a tier that other hosts use too.
type Event struct {
	Kind  EventKind
	Key   Key
	Group int
}

// subscribers has a mutex of its own, since an embedded owner calls notify with its mutex held.
type subscribers struct {
	mu     sync.Mutex
	all    map[*Subscription]struct{}
	closed bool
}

// A Subscription queues the events of a namespace, in order. It never slows the cache down.
type Subscription struct {
	among  *subscribers
	stem   proto.Stem
	events []Event
	// changed is closed, and replaced, when the first event is queued or the subscription ends.
	changed chan struct{}
}

// Subscribe starts a subscription, which lasts across restarts of the server.
func (n *Namespace) Subscribe(ctx context.Context) (*Subscription, error) {
	if n.zero() {
		return nil, errNoNamespace
	}
	among := &n.cache.subscribers
	s := &Subscription{among: among, stem: n.digest.Stem(), changed: make(chan struct{})}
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
	// Without a session, it starts with the next one.
	if l, err := n.cache.acquire(); err == nil {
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
		if event.Kind != proto.Lost && event.Shelf.Namespace.Stem() != s.stem {
			continue
		}
		if len(s.events) == 0 {
			s.signal()
		}
		if len(s.events) >= maxQueuedEvents {
			s.events = append(s.events[:0], Event{Kind: Lost})
		}
		s.events = append(s.events, Event{event.Kind, event.Key, int(event.Shelf.Group)})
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

// Next returns the queued events. If there are none, it waits until there is one or ctx ends.
func (s *Subscription) Next(ctx context.Context) ([]Event, error) {
	if s.zero() {
		return nil, errNoSubscription
	}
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
func (s *Subscription) Close() error {
	if s.zero() {
		return nil
	}
	s.among.mu.Lock()
	defer s.among.mu.Unlock()
	delete(s.among.all, s)
	s.signal()
	return nil
}
