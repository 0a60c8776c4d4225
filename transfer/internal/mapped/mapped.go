// Package mapped has the transports that bring a peer's area into this process,
// and the copy engine that they share. The target does nothing while bytes move.
package mapped

import (
	"context"
	"sync"

	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// New returns the process, shm and cuda-ipc transports, in that order. They take nothing until they are used.
func New(env transport.Env) ([]transport.Transport, error) {
	c := &copier{engine: env.Engine, fileTurns: make(chan struct{}, maxFileCalls)}
	c.crew.helpers = crewSize()
	return []transport.Transport{
		&process{base: base{copier: c}},
		&shm{base: base{copier: c}, desk: desk{trustsAll: env.TrustOtherUsers}},
		&cudaIPC{base: base{copier: c}, desk: desk{awaitsExit: true, trustsAll: env.TrustOtherUsers}, closing: make(chan struct{})},
	}, nil
}

// base is the part of a transport that is the same for all three. They keep nothing
// for a connection, so each is its own link.
type base struct {
	*copier
	// background has the calls to a driver that may wait for running kernels.
	background sync.WaitGroup
}

// A link is a transport with a Close that does nothing.
type link struct{ attacher }

type attacher interface {
	transport.Indexer
	Attach(ctx context.Context, area memory.Description, ticket []byte) (transport.Remote, error)
	Carries(local *memory.Area, remote transport.Remote) error
	Plan(list *transport.List, reused bool) (transport.Plan, error)
	Atomic(ctx context.Context, remote transport.Remote, offset int64, op memory.Atomic, done func(old uint64, err error))
	Add(ctx context.Context, sums []transport.Sum, done func(error))
}

func (link) Close() {}

// A remote is a peer's area in this address space.
type remote struct {
	area  *memory.Area
	unmap func()
	once  sync.Once
}

func (r *remote) Mapped() *memory.Area { return r.area }
func (r *remote) Close()               { r.once.Do(r.unmap) }

// attachSlowly calls attach, and leaves it to finish and be undone in the background if ctx ends first.
func (b *base) attachSlowly(ctx context.Context, attach func() (*remote, error)) (transport.Remote, error) {
	var r *remote
	attached := make(chan error)
	b.background.Go(func() {
		var err error
		r, err = attach()
		select {
		case attached <- err:
		case <-ctx.Done():
			if err == nil {
				r.Close()
			}
		}
	})
	select {
	case err := <-attached:
		if err != nil {
			return nil, err
		}
		return r, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// await returns nil once released is closed, even if ctx has ended too.
func await(ctx context.Context, released <-chan struct{}) error {
	select {
	case <-released:
	case <-ctx.Done():
	}
	select {
	case <-released:
		return nil
	default:
		return context.Cause(ctx)
	}
}
