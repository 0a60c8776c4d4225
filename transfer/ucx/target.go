package ucx

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/transport"
	"github.com/telpher-io/telpher/transfer/ucx/internal/ucp"
)

// maxServers bounds the peers that reach an agent through UCX at once. Each takes a worker and a thread.
const maxServers = 256

// A target serves the peers that reach into this agent's memory.
type target struct {
	node *node
	// mu is held until a server has stopped, so a server that is not in the map touches nothing.
	mu      sync.Mutex
	servers map[transport.Peer]*server
	grants  map[*grant]bool
	closed  bool
}

func newTarget(n *node) *target {
	return &target{node: n, servers: map[transport.Peer]*server{}, grants: map[*grant]bool{}}
}

// A server is the target's end of a session.
type server struct {
	*loop
	unpacker
	session uint64
	peer    transport.Peer
	worker  *ucp.Worker
	unwatch func() bool
}

func (s *server) step() bool {
	defer s.sending.reap()
	return s.worker.Progress()
}

func (s *server) awaits() (*ucp.Worker, bool) { return s.worker, false }

func (s *server) finish() {
	s.sending.abandon()
	s.worker.Close()
	s.sending = nil
}

// serve answers askOpen.
func (t *target) serve(peer transport.Peer, session uint64, abandoned []uint64) ([]byte, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range t.servers {
		if s.peer == peer || slices.Contains(abandoned, s.session) {
			t.stopLocked(s)
		}
	}
	switch {
	case t.closed || peer.Life().Err() != nil:
		return nil, fault.Errorf(fault.ErrUnreachable, "the connection has ended")
	case len(t.servers) >= maxServers:
		return nil, fault.Errorf(fault.ErrNoPath, "the peer already serves %d others through UCX", maxServers)
	}
	s := &server{session: session, peer: peer, unpacker: unpacker{area: t.node.env.Area, begun: map[uint32]progress{}}}
	address, err := s.start(t.node.context)
	if err != nil {
		return nil, fault.Errorf(fault.ErrNoPath, "the peer cannot start a UCX worker: %v", err)
	}
	t.servers[peer] = s
	s.unwatch = context.AfterFunc(peer.Life(), func() { t.stop(s) })
	return address, nil
}

func (s *server) start(context *ucp.Context) (address []byte, err error) {
	if s.worker, address, err = newWorker(context); err != nil {
		return nil, err
	}
	if err = s.worker.Handle(s.takePack); err == nil {
		s.loop, err = newLoop()
	}
	if err != nil {
		s.worker.Close()
		return nil, err
	}
	go s.run(s)
	return address, nil
}

// ready answers askReady.
func (t *target) ready(ctx context.Context, peer transport.Peer, session uint64) error {
	s := t.serverOf(peer)
	result := make(chan error, 1)
	if s == nil || s.session != session || !s.post(func() { result <- ignoreResets(int(s.worker.Events)) }) {
		return fault.Errorf(fault.ErrUnreachable, "the peer has closed the UCX session")
	}
	if err := <-result; err != nil {
		t.node.env.Log.WarnContext(ctx, "UCX may abort this process if a peer dies during a transfer over TCP", "error", err)
	}
	return nil
}

func (t *target) serverOf(peer transport.Peer) *server {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.servers[peer]
}

// stop returns once s, which may be nil, touches no memory.
func (t *target) stop(s *server) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopLocked(s)
}

// stopSessions answers askStop.
func (t *target) stopSessions(ids []uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range t.servers {
		if slices.Contains(ids, s.session) {
			t.stopLocked(s)
		}
	}
}

func (t *target) stopLocked(s *server) {
	if s != nil && t.servers[s.peer] == s {
		s.unwatch()
		s.stop()
		delete(t.servers, s.peer)
	}
}

func (t *target) close() (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	for _, s := range t.servers {
		t.stopLocked(s)
	}
	for g := range t.grants {
		err = errors.Join(err, g.memory.Unmap())
	}
	clear(t.grants)
	return err
}
