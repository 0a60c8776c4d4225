package transfer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/telpher-io/telpher/transfer/internal/control"
	"github.com/telpher-io/telpher/transfer/internal/fault"
)

var (
	errEndpointClosed = fault.Errorf(ErrClosed, "the endpoint")
	errSilent         = errors.New("no answer within Options.Silence")
	// errWouldWait sends a request that was tried in its caller's goroutine to one of its own.
	errWouldWait = errors.New("the request has to wait")
)

// EndpointOptions configure an [Endpoint]. In the zero value each pair of regions takes the best path that it can.
type EndpointOptions struct {
	// Path demands one path: data that cannot take it fails with [ErrNoPath].
	// Atomic operations that it cannot carry go over TCP.
	Path Path
}

// An Endpoint posts requests to one peer. If its connection is lost, the requests in flight fail and the next one connects again.
// Keys and lists stay good unless the peer has restarted.
type Endpoint struct {
	agent   *Agent
	address Address
	// dataPaths and atomicPaths index the agent's transports that may be used, best first.
	dataPaths, atomicPaths []int

	session atomic.Pointer[session]
	// dialing is held by whoever replaces the session.
	dialing turn
	// dials counts the attempts to connect. failedDial is the last that the peer failed, and is guarded by dialing.
	dials      atomic.Uint64
	failedDial struct {
		number uint64
		err    error
	}
	// sessions counts those that have not been torn down.
	sessions sync.WaitGroup
	closing  sync.Once

	mu       sync.Mutex
	closed   bool
	posted   uint64
	inFlight map[*Request]struct{}
	// failed is the latest request that failed, unless a flush has reported it.
	failed *Request
}

// Connect connects to the agent at address, which may be this one.
// That serves for copies within a process, as from a GPU to a file.
func (a *Agent) Connect(ctx context.Context, address Address, opts EndpointOptions) (*Endpoint, error) {
	if a.zero() {
		return nil, errNoAgent
	}
	if address == (Address{}) {
		return nil, fault.Invalidf("connect to the zero Address")
	}
	e := &Endpoint{agent: a, address: address, dialing: newTurn(), inFlight: map[*Request]struct{}{}}
	if err := e.choosePaths(opts.Path); err != nil {
		return nil, err
	}
	a.mu.Lock()
	closed := a.closed
	if !closed {
		a.endpoints[e] = struct{}{}
	}
	a.mu.Unlock()
	if closed {
		return nil, errAgentClosed
	}
	if err := e.do(ctx, "connect to", nil, nil, func(*Request) error { return nil }); err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

// connected returns a session that was alive a moment ago.
func (e *Endpoint) connected(ctx context.Context, wait bool) (*session, error) {
	if s := e.session.Load(); s.alive() {
		return s, nil
	} else if !wait {
		return nil, errWouldWait
	}
	earlier := e.dials.Load()
	if err := e.dialing.take(ctx); err != nil {
		return nil, fmt.Errorf("%w: still connecting: %w", ErrUnreachable, err)
	}
	defer e.dialing.give()
	if s := e.session.Load(); s.alive() {
		return s, nil
	}
	// An attempt that began during the wait speaks for this request too. One each would take many times as long.
	if e.failedDial.number > earlier {
		return nil, e.failedDial.err
	}
	number := e.dials.Add(1)
	s, err := e.dial(ctx)
	if err != nil && ctx.Err() == nil {
		e.failedDial.number, e.failedDial.err = number, err
	}
	return s, err
}

func (e *Endpoint) dial(ctx context.Context) (*session, error) {
	s := newSession(e)
	if lost := e.session.Load(); lost != nil {
		s.replaced = lost.conn.Token()
	}
	conn, err := e.replace(ctx, s.replaced, s.serve)
	if err != nil {
		return nil, err
	}
	s.start(conn)
	e.session.Store(s)
	return s, nil
}

// replace makes a connection to the peer, which first ends the lost one, if there is any.
func (e *Endpoint) replace(ctx context.Context, lost control.Token, handler control.Handler) (*control.Conn, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, e.agent.options.Silence, errSilent)
	defer cancel()
	hostPort := e.address.hostPort
	if e.address == e.agent.address {
		// What an agent advertises need not be reachable from inside.
		hostPort = e.agent.listener.Addr().String()
	}
	config := e.agent.control
	config.Handler, config.Replaces = handler, lost
	return control.Dial(ctx, hostPort, reveal(e.address.credentials), config)
}

func (e *Endpoint) requests() []*Request {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Keys(e.inFlight))
}

func (e *Endpoint) cancelIf(cause error, affected func(*Request) bool) {
	for _, r := range e.requests() {
		if affected(r) {
			r.cancel(cause)
		}
	}
}

// Close cancels the endpoint's requests, waits for them to end, and disconnects. Flush first to let them finish.
func (e *Endpoint) Close() error {
	if e.zero() {
		return nil
	}
	e.closing.Do(func() {
		e.mu.Lock()
		e.closed = true
		e.mu.Unlock()
		e.cancelIf(errEndpointClosed, func(*Request) bool { return true })
		for _, r := range e.requests() {
			<-r.done
		}
		if s := e.session.Load(); s != nil {
			s.close()
		}
		e.sessions.Wait()
		e.agent.mu.Lock()
		defer e.agent.mu.Unlock()
		delete(e.agent.endpoints, e)
	})
	return nil
}

// A turn is a mutex whose wait ends with a context.
type turn chan struct{}

func newTurn() turn { return make(turn, 1) }

func (t turn) take(ctx context.Context) error {
	select {
	case t <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (t turn) give() { <-t }
