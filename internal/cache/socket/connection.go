package socket

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

const (
	// maxWaitingCalls bounds one client's flushes and announcements, and its lookups that wait for a lower tier.
	maxWaitingCalls = 1024
	// maxEventBacklogBytes is how far a subscriber may fall behind before its events are dropped.
	maxEventBacklogBytes = 4 << 20
)

// A connection carries one client's calls to the owner.
type connection struct {
	*server
	client  *owner.Client
	frames  *Reader
	outbox  *Outbox
	waiting errgroup.Group
	// awaitedHolds has the holds of waiting lookups, until they are made or released.
	awaitedHolds sync.Map
	// losing is set while events are being dropped. The owner's mutex guards it.
	losing bool
}

func newConnection(s *server, client *owner.Client, conn *net.UnixConn) *connection {
	c := &connection{server: s, client: client, frames: NewReader(conn, MaxRequestBytes), outbox: NewOutbox(conn, s.epoch)}
	c.waiting.SetLimit(maxWaitingCalls)
	return c
}

// run serves frames until there is an error, which it returns.
func (c *connection) run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer c.waiting.Wait() //nolint:errcheck // The calls send their errors to the client.
	defer cancel()
	for {
		frame, err := c.frames.Next()
		if err != nil {
			return err
		}
		if frame.Epoch != c.epoch {
			return fmt.Errorf("%w: a frame of epoch %x, where this run's is %x", ErrProtocol, frame.Epoch, c.epoch)
		}
		if err := c.handle(ctx, frame.Call, frame.Message); err != nil {
			return err
		}
	}
}

func (c *connection) handle(ctx context.Context, call uint64, message Message) error {
	switch m := message.(type) {
	case *Lookup:
		if c.lookup(ctx, call, m, false) {
			c.frames.Recycle(m)
		} else {
			c.lookupLater(ctx, call, m)
		}
	case *Release:
		c.awaitedHolds.Delete(m.Hold)
		c.client.Release(m.Hold)
	case *Begin:
		return c.client.Begin(proto.Batch(*m), func(g proto.Grant) { c.outbox.Queue(0, (*Grant)(&g)) })
	case *End:
		c.reply(call, c.client.End(ctx, m.Endings))
	case *Flush:
		c.later(call, func() { c.reply(call, c.client.Flush(ctx)) })
	case *GetStats:
		stats, err := json.Marshal(c.owner.Stats())
		c.outbox.Send(call, &Stats{JSON: string(stats)})
		return err
	case *Subscribe:
		c.reply(call, c.client.Subscribe(ctx, c.notify))
	case *GetIdentities:
		identities, err := c.owner.Identities(m.Directory)
		c.answer(call, &Identities{List: identities}, err)
	case *Announce:
		c.later(call, func() { c.reply(call, c.client.Announce(ctx, proto.Record(*m))) })
	case *GetRecords:
		records, err := c.client.Records(ctx, m.Stem)
		c.answer(call, (*Records)(&records), err)
	case *Forget:
		report(c, call, func() (proto.Erased, error) { return c.forget(ctx, proto.Erasure(*m)) })
	case *GetStatus:
		report(c, call, func() (proto.Status, error) { return c.client.Status(ctx) })
	case *Pin:
		report(c, call, func() (proto.Tally, error) { return c.client.Pin(ctx, proto.Pinning(*m)) })
	case *Prefetch:
		report(c, call, func() (proto.Tally, error) { return c.client.Prefetch(ctx, proto.Target(*m)) })
	case *Ping:
		c.reply(call, nil)
	default:
		return fmt.Errorf("%w: a client sent %T", ErrProtocol, m)
	}
	return nil
}

func (c *connection) reply(call uint64, err error) { c.outbox.Send(call, &Reply{Err: err}) }

func (c *connection) answer(call uint64, answer Message, err error) {
	if err != nil {
		answer = &Reply{Err: err}
	}
	c.outbox.Send(call, answer)
}

// later runs a call that may wait, so that it does not hold up those behind it.
func (c *connection) later(call uint64, run func()) (started bool) {
	if started = c.waiting.TryGo(func() error { run(); return nil }); !started {
		c.reply(call, fmt.Errorf("%w: %d calls of this client are waiting", proto.ErrLimit, maxWaitingCalls))
	}
	return started
}

// lookupLater is for a lookup that has to wait for a lower tier, and be overtaken by the release of its hold.
func (c *connection) lookupLater(ctx context.Context, call uint64, m *Lookup) {
	c.awaitedHolds.Store(m.Hold, nil)
	started := c.later(call, func() {
		c.lookup(ctx, call, m, true)
		if _, wanted := c.awaitedHolds.LoadAndDelete(m.Hold); !wanted {
			c.client.Release(m.Hold)
		}
	})
	if !started {
		c.awaitedHolds.Delete(m.Hold)
	}
}

func (c *connection) lookup(ctx context.Context, call uint64, m *Lookup, mayWait bool) (answered bool) {
	switch answer, countUse, err := c.client.Answer(ctx, proto.Query(*m), mayWait); {
	case errors.Is(err, owner.ErrWouldWait):
		return false
	case err != nil:
		c.reply(call, err)
	case mayWait:
		// This runs beside the client's later calls, which must find it counted.
		countUse()
		c.outbox.Send(call, (*Answer)(&answer))
	default:
		c.outbox.Send(call, (*Answer)(&answer))
		countUse()
	}
	return true
}

func (c *connection) notify(event proto.Event) {
	behind := c.outbox.BacklogBytes() > maxEventBacklogBytes
	// Lost comes first, in case no event follows the gap, and again after it.
	if behind != c.losing {
		c.outbox.Queue(0, &Event{Kind: proto.Lost})
	}
	if c.losing = behind; !behind {
		c.outbox.Queue(0, (*Event)(&event))
	}
}
