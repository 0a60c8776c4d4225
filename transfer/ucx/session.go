package ucx

import (
	"context"
	"fmt"
	"runtime"
	"time"

	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/transport"
	"github.com/telpher-io/telpher/transfer/ucx/internal/ucp"
)

// connectTime bounds UCX's handshake with a peer that has just answered on the control connection.
const connectTime = 5 * time.Second

// A session is the initiator's worker and its endpoint to the target's.
type session struct {
	node     *node
	id       uint64
	worker   *ucp.Worker
	endpoint *ucp.Endpoint
	keys     map[*remote]ucp.Key
	// flights are the operations in UCX's hands, oldest first.
	flights       []flight
	bytesInFlight int64
	// packedBytes is the longest piece that is packed, or 0 if the target takes no packs.
	packedBytes int64
	// packs are those without an answer, by number.
	packs    map[uint32]*pack
	lastPack uint32
	sending  outbox
}

// A flight is one operation, and the requests that are complete once it and all before it are.
type flight struct {
	operation ucp.Request
	// pack, unless nil, has to be answered too.
	pack      *pack
	bytes     int64
	completes []*request
}

// connect returns only when the target has destroyed the link's last worker.
// An error that wraps fault.ErrNoPath says that UCX cannot connect agents that are otherwise well.
func (n *node) connect(ctx context.Context, peer transport.Peer) (*session, error) {
	ids := n.beginSession()
	s := &session{node: n, id: ids[0], keys: map[*remote]ucp.Key{}, packs: map[uint32]*pack{}}
	address, err := n.ask(ctx, peer, askOpen, ids...)
	if err == nil {
		if err = s.shakeHands(ctx, address); err != nil {
			err = fault.Errorf(fault.ErrNoPath, "UCX cannot connect to the peer: %v", err)
		}
		// Asking also after a failure tells a peer that UCX cannot reach from one that has died.
		if offer, lost := n.ask(ctx, peer, askReady, s.id); lost != nil {
			err = lost
		} else if len(offer) > 0 {
			s.packedBytes = n.packedBytes
		}
	}
	if err != nil {
		s.close(false)
		return nil, err
	}
	return s, nil
}

func (s *session) shakeHands(ctx context.Context, address []byte) (err error) {
	if len(address) == 0 {
		return fault.Invalidf("its address is empty")
	}
	if s.worker, _, err = newWorker(s.node.context); err != nil {
		return err
	}
	if err = s.worker.Handle(s.takeAnswer); err != nil {
		return err
	}
	if s.endpoint, err = s.worker.Connect(address); err != nil {
		return fmt.Errorf("%w (both agents need a device on one network; one that listens on loopback has only lo, unless its options name others)", err)
	}
	flush, err := s.worker.Flush()
	if err != nil {
		return err
	}
	defer flush.Free()
	ctx, cancel := context.WithTimeoutCause(ctx, connectTime, fmt.Errorf("no answer in %v", connectTime))
	defer cancel()
	for ctx.Err() == nil {
		busy := s.worker.Progress()
		if err := s.endpoint.Err(); err != nil {
			return err
		}
		if done, err := flush.Done(); done {
			_, _ = connections(int(s.worker.Events)) // A socket that is not found only lives as long as a forked child.
			return err
		}
		if !busy {
			time.Sleep(200 * time.Microsecond)
		}
	}
	return context.Cause(ctx)
}

func (s *session) keyOf(r *remote) (key ucp.Key, err error) {
	key, known := s.keys[r]
	if !known {
		if key, err = s.endpoint.UnpackKey(r.packedKey); err != nil {
			return 0, err
		}
		s.keys[r] = key
	}
	return key, nil
}

func (s *session) accept(r *remote) error {
	if _, err := s.keyOf(r); err != nil {
		return fault.Errorf(fault.ErrNoPath, "UCX cannot use the peer's key: %v", err)
	}
	return nil
}

func (s *session) forget(r *remote) {
	if key, known := s.keys[r]; known {
		key.Close()
		delete(s.keys, r)
	}
}

func (s *session) launch(f flight) {
	s.flights = append(s.flights, f)
	s.bytesInFlight += f.bytes
}

func (s *session) hasRoomForPacks() bool {
	s.sending.reap()
	return len(s.packs) < maxPacks && len(s.sending) < maxUnsent
}

// land removes the oldest flight if it is complete.
func (s *session) land() (f flight, landed bool, err error) {
	if len(s.flights) == 0 {
		return f, false, nil
	}
	f = s.flights[0]
	if done, err := f.operation.Done(); !done || err != nil {
		return f, false, err
	}
	if f.pack != nil && !f.pack.answered {
		return f, false, nil
	}
	f.operation.Free()
	s.flights[0] = flight{}
	s.flights = s.flights[1:]
	s.bytesInFlight -= f.bytes
	return f, true, nil
}

// close returns once nothing of the session can touch local memory.
// midway says that it has requests under way.
func (s *session) close(midway bool) {
	s.node.endSession(s.id, midway)
	if s.endpoint != nil {
		s.endpoint.Close()
		for s.worker.Progress() {
		}
	}
	for _, f := range s.flights {
		f.operation.Free()
	}
	s.sending.abandon()
	for _, key := range s.keys {
		key.Close()
	}
	if s.worker != nil {
		s.worker.Close()
	}
	runtime.KeepAlive(s) // Its outbox has the packs, which UCX may have read until now.
}
