package kvcache

import (
	"context"

	"github.com/telpher-io/telpher/internal/cache/client"
)

// An EventKind says what an [Event] reports.
type EventKind uint8

// The kinds of event.
const (
	// Stored says that lookups now find a chunk, whoever stored it.
	Stored EventKind = iota + 1
	// Evicted says that they no longer do.
	Evicted
	// Lost says that events are missing here, because the subscriber fell 65,536
	// behind or the server was down. Look up again whatever matters.
	Lost
)

// An Event reports a change to one group of a chunk.
type Event struct {
	Kind  EventKind
	Key   Key
	Group int
}

// A Subscription queues the events of a namespace, in order. It never slows the cache down.
type Subscription struct{ queue *client.Subscription }

// Subscribe starts a subscription, which lasts across restarts of the server.
func (n *Namespace) Subscribe(ctx context.Context) (*Subscription, error) {
	if n.zero() {
		return nil, errNoNamespace
	}
	queue, err := n.cache.client.Subscribe(ctx, n.shelves[0].Namespace)
	if err != nil {
		return nil, err
	}
	return &Subscription{queue}, nil
}

// Next returns the queued events. If there are none, it waits until there is one or ctx ends.
func (s *Subscription) Next(ctx context.Context) ([]Event, error) {
	if s.zero() {
		return nil, errNoSubscription
	}
	queued, err := s.queue.Next(ctx)
	var events []Event
	for _, e := range queued {
		events = append(events, Event{EventKind(e.Kind), Key(e.Key), int(e.Shelf.Group)})
	}
	return events, err
}

// Close ends the subscription.
func (s *Subscription) Close() error {
	if !s.zero() {
		s.queue.Close()
	}
	return nil
}
