package transfer

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"

	"github.com/telpher-io/telpher/transfer/internal/control"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/mapped"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/tcp"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

var errAgentClosed = fault.Errorf(ErrClosed, "the agent")

// An Agent is one process's end of transfers: it serves its regions to peers, and has endpoints to theirs.
type Agent struct {
	options  Options
	control  control.Config
	address  Address
	listener *control.Listener
	engine   *memory.Engine
	// transports are ordered best first. The last is TCP, which can carry anything.
	transports []transport.Transport
	inbox      *inbox
	fence      fence
	// life ends when Close has given up on the peers that still have regions mapped.
	life    context.Context
	end     context.CancelCauseFunc
	closing sync.Once
	// closeFailure is what every Close returns.
	closeFailure error

	mu      sync.RWMutex
	closed  bool
	regions map[uint64]*Region
	// leaving has the regions whose deregistration is not over.
	leaving   map[*Region]struct{}
	endpoints map[*Endpoint]struct{}
}

// NewAgent starts an agent, which listens at once.
func NewAgent(opts Options) (*Agent, error) {
	if err := opts.complete(); err != nil {
		return nil, err
	}
	identity, err := control.NewIdentity(opts.Secret)
	if err != nil {
		return nil, err
	}
	opts.Secret = "" // so that printing the agent cannot show it
	a := &Agent{
		options: opts, engine: memory.NewEngine(opts.Logger), inbox: newInbox(), fence: fence{strays: map[incarnation][]stray{}},
		regions: map[uint64]*Region{}, leaving: map[*Region]struct{}{}, endpoints: map[*Endpoint]struct{}{},
	}
	a.life, a.end = context.WithCancelCause(context.Background())
	a.control = control.Config{
		Identity: identity, Hello: control.Hello{Name: opts.Name, Cleartext: opts.Cleartext, CheckGets: opts.CheckGets}, Log: opts.Logger, Silence: opts.Silence,
	}
	rand.Read(a.control.Hello.Incarnation[:])
	if err := a.start(); err != nil {
		return nil, errors.Join(err, a.release())
	}
	return a, nil
}

func (a *Agent) start() error {
	bind, err := net.ResolveTCPAddr("tcp", a.options.Listen)
	if err != nil {
		return fault.Invalidf("listen on %q: %v", a.options.Listen, err)
	}
	env := transport.Env{
		Engine: a.engine, Log: a.options.Logger, Area: a.area, Ask: ask,
		Streams: cmp.Or(a.options.Streams, defaultStreams), GPUStreams: cmp.Or(a.options.Streams, defaultGPUStreams),
		Loopback: bind.IP.IsLoopback(), TrustOtherUsers: a.options.TrustOtherUsers,
	}
	if a.transports, err = mapped.New(env); err != nil {
		return err
	}
	for i, plugin := range a.options.Transports {
		extra, err := transport.Open(plugin, env)
		if err != nil {
			return err
		} else if extra == nil {
			return fault.Invalidf("transport %d is the zero Transport", i)
		}
		if a.transports = append(a.transports, extra); a.pathIndex(Path(extra.Name())) != len(a.transports)-1 {
			return fault.Invalidf("the transport %s is given twice", extra.Name())
		}
	}
	streams := tcp.New(env)
	a.transports = append(a.transports, streams)

	target := a.control
	target.Handler = a.serve
	target.Stream = func(conn *control.Conn, stream net.Conn) { streams.Serve(conn, stream) }
	if a.listener, err = control.Listen(bind.String(), target); err != nil {
		return err
	}
	a.address.credentials = hide(a.control.Identity.Credentials)
	a.address.hostPort, err = advertised(a.options.Advertise, a.listener.Addr().(*net.TCPAddr))
	return err
}

// Name returns [Options.Name], or the name that was chosen for it.
func (a *Agent) Name() string {
	if a.zero() {
		return ""
	}
	return a.options.Name
}

// Address returns what peers connect to. The agent itself can too.
func (a *Agent) Address() Address {
	if a.zero() {
		return Address{}
	}
	return a.address
}

// pathIndex returns a path's place among the transports, or -1.
func (a *Agent) pathIndex(path Path) int {
	return slices.IndexFunc(a.transports, func(t transport.Transport) bool { return t.Name() == string(path) })
}

func (a *Agent) openEndpoints() []*Endpoint {
	a.mu.RLock()
	defer a.mu.RUnlock()
	return slices.Collect(maps.Keys(a.endpoints))
}

// bounded gives ctx the agent's timeout, unless it has a deadline.
func (a *Agent) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, has := ctx.Deadline(); has {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, a.options.Timeout)
}

// Close closes the agent's endpoints, deregisters its regions and stops listening. Close the agent before the
// devices whose memory it knows. It fails, now and ever after, if ctx ends while a peer may still write to a
// region, as [Region.Close] describes. That memory must then never be used again.
func (a *Agent) Close(ctx context.Context) error {
	if a.zero() {
		return nil
	}
	a.closing.Do(func() {
		ctx, cancel := a.bounded(ctx)
		defer cancel()
		a.mu.Lock()
		a.closed = true
		a.mu.Unlock()
		a.inbox.close()
		regions := a.allRegions()

		var endpoints sync.WaitGroup
		for _, e := range a.openEndpoints() {
			endpoints.Go(func() { e.Close() })
		}
		endpoints.Wait()
		for _, r := range regions {
			r.deregister()
		}
		// A region waits only for peers, which ends with the agent's life, and for copies that have begun.
		defer context.AfterFunc(ctx, func() { a.end(context.Cause(ctx)) })()
		for _, r := range regions {
			<-r.gone
			a.closeFailure = cmp.Or(a.closeFailure, r.failure)
		}
		a.closeFailure = errors.Join(a.closeFailure, a.release())
	})
	return a.closeFailure
}

// allRegions includes those that are being deregistered.
func (a *Agent) allRegions() []*Region {
	a.mu.RLock()
	defer a.mu.RUnlock()
	return slices.AppendSeq(slices.Collect(maps.Values(a.regions)), maps.Keys(a.leaving))
}

func (a *Agent) release() error {
	a.end(errAgentClosed)
	if a.listener != nil {
		a.listener.Close()
	}
	var errs []error
	for _, t := range a.transports {
		if err := t.Close(); err != nil {
			errs = append(errs, fmt.Errorf("close the %s transport: %w", t.Name(), err))
		}
	}
	return errors.Join(append(errs, a.engine.Close())...)
}
