package ucx

import (
	"context"
	"encoding/binary"
	"sync"

	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// A link hands its requests to a driver, which it starts when it first attaches.
type link struct {
	node *node
	peer transport.Peer

	once   sync.Once
	driver *driver
	err    error
}

func (n *node) Link(peer transport.Peer) transport.Link { return &link{node: n, peer: peer} }

// A remote is a ticket that UCX has been seen to accept.
type remote struct {
	ticketHeader
	region    uint64
	packedKey []byte
	driver    *driver
}

func (r *remote) Mapped() *memory.Area { return nil }

func (r *remote) Close() { r.driver.post(func() { r.driver.forget(r) }) }

// Attach connects, so that a peer that UCX cannot reach is given another path.
func (l *link) Attach(ctx context.Context, area memory.Description, ticket []byte) (transport.Remote, error) {
	r := &remote{region: area.ID}
	headerBytes, err := binary.Decode(ticket, binary.LittleEndian, &r.ticketHeader)
	switch {
	case err != nil || headerBytes == len(ticket):
		return nil, fault.Invalidf("a UCX ticket of %d bytes", len(ticket))
	case r.Size != area.Size:
		return nil, fault.Invalidf("a key for %d bytes of a region that has %d", area.Size, r.Size)
	case !l.node.context.Knows(r.Type):
		return nil, errNoCUDA
	}
	l.once.Do(func() { l.driver, l.err = startDriver(l.node, l.peer) })
	if l.err != nil {
		return nil, l.err
	}
	r.packedKey, r.driver = append([]byte(nil), ticket[headerBytes:]...), l.driver
	if err := l.await(&request{ctx: ctx, list: &transport.List{}, attaches: r}); err != nil {
		return nil, err
	}
	return r, nil
}

// Register implements transport.Registrar, with a put of nothing.
func (l *link) Register(ctx context.Context, locals []*memory.Area) error {
	return l.await(&request{ctx: ctx, list: &transport.List{Locals: locals}, direction: transport.Put})
}

func (l *link) await(r *request) error {
	result := make(chan error, 1)
	r.done = func(err error) { result <- err }
	l.driver.submit(r)
	return <-result
}

// An endpoint that survives its peer has no protocol for atomic operations, and one that has may abort
// the process when its peer dies. A card's atomic operations would not be atomic with the CPU's either.
var errNoAtomics = fault.Errorf(fault.ErrNoPath, "UCX has no atomic operations on a connection that survives a peer's failure")

func (l *link) Carries(local *memory.Area, _ transport.Remote) error {
	if local == nil {
		return errNoAtomics
	}
	_, _, err := l.node.locate(local)
	return err
}

func (l *link) Atomic(_ context.Context, _ transport.Remote, _ int64, _ memory.Atomic, done func(uint64, error)) {
	done(0, errNoAtomics)
}

func (l *link) Add(_ context.Context, _ []transport.Sum, done func(error)) { done(errNoAtomics) }

type plan struct {
	driver *driver
	list   *transport.List
}

func (l *link) Plan(list *transport.List, _ bool) (transport.Plan, error) {
	return plan{l.driver, list}, nil
}

func (p plan) Start(ctx context.Context, direction transport.Direction, done func(error)) {
	p.driver.submit(&request{ctx: ctx, list: p.list, direction: direction, done: done})
}

func (p plan) Close() {}

func (l *link) Close() {
	l.once.Do(func() { l.err = fault.ErrClosed })
	if l.driver != nil {
		l.driver.close()
	}
}
