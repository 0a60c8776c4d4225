package transfer

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/telpher-io/telpher/transfer/internal/control"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// maxStrays bounds the connections with failed writes that an agent remembers. Only those to peers that never come back add up.
const maxStrays = 4096

// A fence keeps what is left of an agent's failed writes from landing on its later ones, whatever their endpoints and paths.
type fence struct {
	// count is that of the strays, so that a write usually takes no lock.
	count atomic.Int32

	mu       sync.Mutex
	failures uint64
	strays   map[incarnation][]stray
}

// A stray is a connection that may still deliver bytes of failed writes.
type stray struct {
	conn control.Token
	// session is nil once it has closed.
	session *session
	// latest numbers its latest failure among the agent's.
	latest uint64
}

// note is called before a write that the target had to carry out is reported as failed.
func (f *fence) note(s *session) {
	f.mu.Lock()
	defer f.mu.Unlock()
	peer := s.conn.Peer().Incarnation
	f.failures++
	if known := f.find(s); known != nil {
		known.latest = f.failures
		return
	}
	if f.count.Load() == maxStrays {
		f.forgetOldest()
	}
	f.strays[peer] = append(f.strays[peer], stray{s.conn.Token(), s, f.failures})
	f.count.Add(1)
}

func (f *fence) find(s *session) *stray {
	strays := f.strays[s.conn.Peer().Incarnation]
	if i := slices.IndexFunc(strays, func(known stray) bool { return known.session == s }); i >= 0 {
		return &strays[i]
	}
	return nil
}

func (f *fence) forgetOldest() {
	var of incarnation
	oldest := f.failures
	for peer, strays := range f.strays {
		for _, known := range strays {
			if known.latest < oldest {
				of, oldest = peer, known.latest
			}
		}
	}
	f.forget(of, oldest)
}

// forget drops the peer's strays that have had no failure after the given one.
func (f *fence) forget(peer incarnation, failure uint64) {
	before := len(f.strays[peer])
	left := slices.DeleteFunc(f.strays[peer], func(known stray) bool { return known.latest <= failure })
	if f.strays[peer] = left; len(left) == 0 {
		delete(f.strays, peer)
	}
	f.count.Add(int32(len(left) - before))
}

// closed lets go of a session's buffers.
func (f *fence) closed(s *session) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if known := f.find(s); known != nil {
		known.session = nil
	}
}

// of returns a peer's strays, and the number of the latest failure.
func (f *fence) of(peer incarnation) ([]stray, uint64) {
	if f.count.Load() == 0 {
		return nil, 0
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.strays[peer]), f.failures
}

// passFence returns nil once no write to the peer that had failed before the call can land any more.
func (s *session) passFence(ctx context.Context, wait bool) error {
	f, peer := &s.endpoint.agent.fence, s.conn.Peer().Incarnation
	if strays, _ := f.of(peer); len(strays) == 0 {
		return nil
	} else if !wait {
		return errWouldWait
	}
	if err := s.clearStrays(ctx, f, peer); err != nil {
		return fmt.Errorf("an earlier write that failed may still land: %w", err)
	}
	return nil
}

func (s *session) clearStrays(ctx context.Context, f *fence, peer incarnation) error {
	if err := s.fencing.take(ctx); err != nil {
		return err
	}
	defer s.fencing.give()
	strays, latest := f.of(peer)
	if len(strays) == 0 {
		return nil
	}
	for _, known := range strays {
		if err := s.clearStray(ctx, known); err != nil {
			return err
		}
	}
	for _, t := range s.endpoint.agent.transports {
		if fencer, ok := t.(transport.Fencer); ok {
			if err := fencer.Fence(ctx, s.conn); err != nil {
				return err
			}
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.forget(peer, latest)
	return nil
}

// clearStray waits for the answers on a connection that lives, and has the peer end one that does not.
func (s *session) clearStray(ctx context.Context, known stray) error {
	if known.conn == s.replaced {
		return nil
	}
	if known.session != nil {
		if err := known.session.settle(ctx); err == nil || ctx.Err() != nil || known.session == s {
			return err
		}
	}
	conn, err := s.endpoint.replace(ctx, known.conn, nil)
	if err == nil {
		conn.Close()
	}
	return err
}

func (s *session) settle(ctx context.Context) error {
	for _, link := range s.links {
		if settler, ok := link.(transport.Settler); ok {
			if err := settler.Settle(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}
