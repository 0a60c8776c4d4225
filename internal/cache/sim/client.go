package sim

import (
	"context"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
)

// A client stands in for a process that uses kvcache. Its methods are for its own tasks.
type client struct {
	*process
	host       *host
	connection *connection
}

func (h *host) addClient() *client {
	c := &client{process: &process{kernel: h.kernel}, host: h}
	h.clients = append(h.clients, c)
	return c
}

// session returns the client's connection, which is a new one if the last was lost, or nil while no owner serves.
func (c *client) session() *connection {
	if r := c.host.run; r == nil {
		return nil
	} else if old := c.connection; old == nil || old.lost && old.moves == 0 {
		c.connection = r.connect(c.process, r.owner.Connect(), new(link))
	}
	return c.connection
}

// disconnect closes the socket under the client's copies, which go on.
func (c *client) disconnect() {
	if c.connection != nil {
		c.connection.hangUp()
	}
}

// kill is SIGKILL. The next call is a new process's.
func (c *client) kill() {
	if c.connection != nil {
		c.connection.killed = true
		c.connection.hangUp()
	}
	c.proceed()
}

// A connection is a session over a socket, or over the network for a guest.
type connection struct {
	*process
	run               *run
	end               *owner.Client
	toOwner, toClient pipe
	numbers           uint64
	// changed is raised whenever a message or a move has arrived.
	changed sched.Signal
	// moves counts the copies under way.
	moves int
	// lateCopy, unless 0, has the socket close halfway through the next copy, which then takes that much longer.
	lateCopy time.Duration
	// closed is set when the socket is, and lost when the client has noticed.
	closed, lost, killed bool
}

func (r *run) connect(from *process, end *owner.Client, over *link) *connection {
	c := &connection{process: from, run: r, end: end, toOwner: pipe{to: r.process, link: over}, toClient: pipe{to: from, link: over}}
	r.connections = append(r.connections, c)
	return c
}

// hangUp has the owner abandon the session, and close it once the client has drained.
func (c *connection) hangUp() {
	if c.closed {
		return
	}
	c.toOwner.send(func() { c.end.Abandon() })
	c.closed = true
	c.run.connections = slices.DeleteFunc(c.run.connections, func(other *connection) bool { return other == c })
	c.toClient.send(func() {
		c.lost = true
		c.changed.Raise()
		c.closeIfDrained()
	})
}

func (c *connection) closeIfDrained() {
	if c.lost && c.moves == 0 {
		c.toOwner.send(c.end.Close)
	}
}

func (c *connection) send(message func()) {
	if !c.closed {
		c.toOwner.send(message)
	}
}

func (c *connection) reply(message func()) {
	if !c.closed {
		c.toClient.send(func() {
			message()
			c.changed.Raise()
		})
	}
}

func (c *connection) number() uint64 {
	c.numbers++
	return c.numbers
}

// call has the owner's process run a call that may wait.
func call[T any](ctx context.Context, c *connection, do func() (T, error)) (result T, err error) {
	if c == nil {
		return result, proto.ErrUnavailable
	}
	type answer struct {
		result T
		err    error
	}
	var got *answer
	c.send(func() {
		c.run.start(func() {
			result, err := do()
			c.reply(func() { got = &answer{result, err} })
		})
	})
	for got == nil {
		if c.lost {
			return result, proto.ErrUnavailable
		} else if err := c.Await(ctx, c.changed.Next()); err != nil {
			return result, err
		}
	}
	return got.result, got.err
}

// lookup returns the tiers of the hits.
func (c *client) lookup(q proto.Query) ([]proto.Tier, error) {
	answer, _, err := c.ask(q)
	return answer.Tiers, err
}

// ask returns the whole answer, and what releases the hold if q.HoldFor asks for one.
func (c *client) ask(q proto.Query) (answer proto.Answer, release func(), err error) {
	s := c.session()
	if s == nil {
		return answer, func() {}, proto.ErrUnavailable
	} else if q.HoldFor != 0 {
		q.Hold = s.number()
	}
	answer, err = call(context.Background(), s, func() (proto.Answer, error) { return s.end.Lookup(context.Background(), q) })
	return answer, func() { s.send(func() { s.end.Release(q.Hold) }) }, err
}

func (c *client) flush() error {
	s := c.session()
	_, err := call(context.Background(), s, func() (struct{}, error) { return struct{}{}, s.end.Flush(context.Background()) })
	return err
}
