package peers

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/transfer"
)

const (
	// maxKnown bounds the members together with the strangers that ask: peers that etcd has not reported yet, or that the static list names otherwise.
	maxKnown = 4 * maxPeers
	// strangerTime is how long the connection to a stranger outlasts its last question.
	strangerTime = time.Minute
)

// A peer is another node, or this one under a name in the static list.
type peer struct {
	address transfer.Address
	// down peers are only probed. itself is set once the peer has turned out to be this node.
	down, itself, probing atomic.Bool
	// reported has a bit for each kind of cause that the log has given since the peer went down.
	reported atomic.Uint32
	// unanswerable keeps the log to one line while answers to the peer fail.
	unanswerable atomic.Bool

	exchange exchange

	// connecting is held while endpoint is made or closed.
	connecting chan struct{}
	endpoint   atomic.Pointer[transfer.Endpoint]
	dropped    bool

	// These are the roster's.
	member   bool
	lastSeen time.Time
}

type roster struct {
	mu      sync.Mutex
	known   map[transfer.Address]*peer
	members []*peer
}

// obtain is called with the mutex held.
func (r *roster) obtain(address transfer.Address) *peer {
	if r.known == nil {
		r.known = map[transfer.Address]*peer{}
	}
	if r.known[address] == nil {
		r.known[address] = &peer{address: address, connecting: make(chan struct{}, 1)}
	}
	return r.known[address]
}

// asker returns the peer that a question came from, or nil if there is no room for another.
func (r *roster) asker(address transfer.Address) *peer {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.known[address] == nil && len(r.known) >= maxKnown {
		return nil
	}
	p := r.obtain(address)
	p.lastSeen = time.Now()
	return p
}

// setMembers returns those that are new.
func (r *roster) setMembers(addresses []transfer.Address) (added []*peer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	members := map[*peer]bool{}
	for _, address := range addresses {
		p := r.obtain(address)
		if !p.member && !members[p] {
			added = append(added, p)
		}
		members[p] = true
	}
	for _, p := range r.known {
		p.member = members[p]
	}
	r.members = slices.Collect(maps.Keys(members))
	return added
}

// others returns the members but this node, that are down or that are not.
func (r *roster) others(down bool) (peers []*peer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.members {
		if !p.itself.Load() && p.down.Load() == down {
			peers = append(peers, p)
		}
	}
	return peers
}

// everyone returns the members and the strangers, which may have this node in a static list without being in its own.
func (r *roster) everyone() []*peer {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.known))
}

// expel forgets the strangers that have gone quiet, and returns them.
func (r *roster) expel() (gone []*peer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for address, p := range r.known {
		if !p.member && time.Since(p.lastSeen) > strangerTime {
			delete(r.known, address)
			gone = append(gone, p)
		}
	}
	return gone
}

// Members implements tier.Group.
func (n *node) Members() (known, down int) {
	down = len(n.roster.others(true))
	return down + len(n.roster.others(false)), down
}

// Stale implements tier.Group.
func (n *node) Stale() bool { return n.join != nil && n.group.Load().Err() != nil }

// readMembers connects to new members ahead of the first lookup. The channel closes when they may have changed again.
func (n *node) readMembers() (changed <-chan struct{}) {
	addresses := slices.Clone(n.static)
	if group := n.group.Load(); group != nil {
		members, next := group.Members()
		for _, member := range members {
			addresses = append(addresses, member.Address)
		}
		changed = next
	}
	if len(addresses) > maxPeers {
		n.log.Error("there are too many peers, and the rest are not asked: split the group", "peers", len(addresses), "limit", maxPeers)
		addresses = addresses[:maxPeers]
	}
	for _, p := range n.roster.setMembers(addresses) {
		n.probe(p)
	}
	return changed
}

// tend follows the membership, tries the peers that are down, and tells those that have missed an announcement.
func (n *node) tend(changed <-chan struct{}) {
	ticker := time.NewTicker(n.beat)
	defer ticker.Stop()
	for beats := 0; ; {
		select {
		case <-changed:
			changed = n.readMembers()
		case <-ticker.C:
			if n.join != nil && n.group.Load() == nil && n.join(n.life) == nil {
				changed = n.readMembers()
			}
			for _, p := range n.roster.others(true) {
				n.probe(p)
			}
			beats++
			for _, p := range n.roster.everyone() {
				if beats%repairBeats == 0 {
					p.exchange.lapse()
				}
				n.startExchange(p)
			}
			for _, p := range n.roster.expel() {
				n.background.Go(p.disconnect)
			}
		case <-n.life.Done():
			return
		}
	}
}

// connect returns the peer's endpoint, which reconnects by itself.
func (n *node) connect(ctx context.Context, p *peer) (*transfer.Endpoint, error) {
	if e := p.endpoint.Load(); e != nil {
		return e, nil
	}
	select {
	case p.connecting <- struct{}{}:
		defer func() { <-p.connecting }()
	case <-ctx.Done():
		return nil, fmt.Errorf("connect to %s: %w", p.address, context.Cause(ctx))
	}
	if e := p.endpoint.Load(); e != nil {
		return e, nil
	} else if p.dropped {
		return nil, fmt.Errorf("%s has left the group", p.address)
	}
	e, err := n.agent.Connect(ctx, p.address, transfer.EndpointOptions{Path: n.path})
	p.endpoint.Store(e)
	return e, err
}

func (p *peer) disconnect() {
	p.connecting <- struct{}{}
	defer func() { <-p.connecting }()
	if p.dropped = true; p.endpoint.Load() != nil {
		p.endpoint.Load().Close()
	}
}
