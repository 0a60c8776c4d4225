package transfer

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/internal/limit"
	"github.com/telpher-io/telpher/transfer/internal/control"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
	"github.com/telpher-io/telpher/transfer/internal/use"
)

// farewellTime bounds the wait for a peer to hear that its regions are let go of.
const farewellTime = time.Second

// maxKnownRegions bounds a session's memory of keys. A peer says nothing when a region that went over TCP is deregistered.
var maxKnownRegions = 2 * limit.Regions

// A session is one connection of an endpoint, with what was learnt and mapped through it.
type session struct {
	endpoint *Endpoint
	conn     *control.Conn
	// replaced is the connection that the peer ended before it accepted this one.
	replaced control.Token
	// fencing is held by whoever clears the peer's strays.
	fencing turn
	// links match the agent's transports.
	links   []transport.Link
	users   *use.Count
	closing sync.Once
	// retiring counts the remote regions that are being let go of.
	retiring sync.WaitGroup
	attempts atomic.Uint64

	mu      sync.Mutex
	regions map[memory.Description]*remoteRegion
	// kept has the plans of prepared lists, which must close before the links.
	kept map[*binding]struct{}
}

// A remoteRegion is a peer's region as one session knows it.
type remoteRegion struct {
	memory.Description
	users     *use.Count
	attaching turn
	// attachments match the session's links, and are nil until the path has been tried.
	attachments []atomic.Pointer[attachment]
	retiring    sync.Once
	gone        chan struct{}
}

// An attachment is a region on one path, or the reason why it cannot be.
type attachment struct {
	remote  transport.Remote
	refusal error
}

func newSession(e *Endpoint) *session {
	return &session{endpoint: e, fencing: newTurn(), users: use.New(), regions: map[memory.Description]*remoteRegion{}, kept: map[*binding]struct{}{}}
}

func (s *session) start(conn *control.Conn) {
	s.conn = conn
	for _, t := range s.endpoint.agent.transports {
		s.links = append(s.links, t.Link(conn))
	}
	s.endpoint.sessions.Go(func() {
		<-conn.Life().Done()
		s.close()
	})
}

func (s *session) alive() bool { return s != nil && s.conn.Life().Err() == nil }

// enterRegion returns a key's region, which the caller has to Leave.
func (s *session) enterRegion(key Key) (*remoteRegion, error) {
	if peer := s.conn.Peer(); key.agent != peer.Incarnation {
		return nil, fault.Errorf(ErrStale, "the key is not of the agent %q that runs there now: that has restarted, or the key is another's", peer.Name)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	region := s.regions[key.region]
	if region == nil {
		if len(s.regions) >= maxKnownRegions {
			s.forgetUnmapped()
		}
		region = &remoteRegion{
			Description: key.region, users: use.New(), attaching: newTurn(),
			attachments: make([]atomic.Pointer[attachment], len(s.links)), gone: make(chan struct{}),
		}
		s.regions[key.region] = region
	}
	if !region.users.Enter() {
		return nil, errNoRegion
	}
	return region, nil
}

// forgetUnmapped drops the regions that nothing was granted for, and that nobody uses. It is called with the mutex held.
func (s *session) forgetUnmapped() {
	for _, region := range s.regions {
		if region.users.Idle() && !s.granted(region) {
			delete(s.regions, region.Description)
			s.retire(region)
		}
	}
}

func (s *session) granted(region *remoteRegion) bool {
	for path, t := range s.endpoint.agent.transports {
		if at := region.attachments[path].Load(); at != nil && at.remote != nil && needsGrant(t) {
			return true
		}
	}
	return false
}

// retire lets go of a region once its users have left. It is called with the mutex held.
func (s *session) retire(region *remoteRegion) {
	region.retiring.Do(func() {
		unused := region.users.End()
		s.retiring.Go(func() {
			<-unused
			for i := range region.attachments {
				if at := region.attachments[i].Load(); at != nil && at.remote != nil {
					at.remote.Close()
				}
			}
			s.mu.Lock()
			defer s.mu.Unlock()
			if s.regions[region.Description] == region {
				delete(s.regions, region.Description)
			}
			close(region.gone)
		})
	})
}

// serve answers the target's calls.
func (s *session) serve(ctx context.Context, conn *control.Conn, method byte, request []byte) ([]byte, error) {
	if method == methodAsk {
		return s.endpoint.agent.answer(ctx, conn, request)
	} else if method != methodRevoke {
		return nil, fault.Invalidf("method %d is unknown to this release", method)
	}
	description, _, err := cutDescription(request)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	region := s.regions[description]
	if region != nil {
		s.retire(region)
	}
	s.mu.Unlock()
	if region == nil {
		return nil, nil
	}
	s.endpoint.cancelIf(errNoRegion, func(r *Request) bool {
		return !r.landed.Load() && slices.ContainsFunc(r.remoteKeys, func(key Key) bool { return key.region == description })
	})
	select {
	case <-region.gone:
		return nil, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// close lets go of everything, and tells the peer so if it can still hear.
func (s *session) close() {
	s.closing.Do(func() {
		unused := s.users.End()
		if cause := context.Cause(s.conn.Life()); cause != nil {
			// A notification ends with the connection anyway, and may have been answered just before.
			s.endpoint.cancelIf(cause, func(r *Request) bool { return r.session.Load() == s && !r.landed.Load() })
		}
		<-unused
		s.mu.Lock()
		kept, granted := slices.Collect(maps.Keys(s.kept)), false
		for _, region := range s.regions {
			granted = granted || s.granted(region)
			s.retire(region)
		}
		s.mu.Unlock()
		for _, b := range kept {
			b.close()
		}
		s.retiring.Wait()
		for _, link := range s.links {
			link.Close()
		}
		if granted {
			ctx, cancel := context.WithTimeout(s.conn.Life(), farewellTime)
			defer cancel()
			_, _ = s.conn.Call(ctx, methodRelease, nil) // A peer that does not hear it finds out by itself.
		}
		s.conn.Close()
		s.endpoint.agent.fence.closed(s)
	})
}
