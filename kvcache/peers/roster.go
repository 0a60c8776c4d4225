package peers

import (
	"cmp"
	"maps"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/transfer"
)

const (
	// maxKnown bounds the members together with the strangers that ask: peers that etcd has not reported yet, or that the static list names otherwise.
	maxKnown = 2 * maxMembers
	// strangerTime is how long a stranger is remembered after its last question.
	strangerTime = time.Minute
)

// A peer is another node, or this one under a name in the static list.
type peer struct {
	address transfer.Address
	// down peers are only probed, and proven ones have answered a probe since. itself is set once the peer has turned out to be this node.
	down, proven, itself, probing atomic.Bool
	// failedProbes counts those in a row.
	failedProbes atomic.Uint32
	// reported has a bit for each kind of cause that the log has given since the peer went down.
	reported atomic.Uint32
	// unanswerable keeps the log to one line while answers to the peer fail.
	unanswerable atomic.Bool

	exchange exchange
	// outbox has the notices that the peer is to keep.
	outbox outbox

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
		r.known[address] = &peer{address: address}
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

// setMembers returns the peer of each address.
func (r *roster) setMembers(addresses []transfer.Address) (peers []*peer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.members {
		p.member = false
	}
	r.members = nil
	for _, address := range addresses {
		p := r.obtain(address)
		if peers = append(peers, p); !p.member {
			p.member, r.members = true, append(r.members, p)
		}
	}
	return peers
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

// strangers returns the peers that ask without being members. They may have this node in a static list without being in its own.
func (r *roster) strangers() (peers []*peer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.known) == len(r.members) {
		return nil
	}
	for _, p := range r.known {
		if !p.member {
			peers = append(peers, p)
		}
	}
	return peers
}

// expel forgets the strangers that have gone quiet.
func (r *roster) expel() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.known) > len(r.members) {
		maps.DeleteFunc(r.known, func(_ transfer.Address, p *peer) bool { return !p.member && time.Since(p.lastSeen) > strangerTime })
	}
}

// Members implements tier.Group.
func (n *node) Members() (known, down int) {
	down = len(n.roster.others(true))
	return down + len(n.roster.others(false)), down
}

// Stale implements tier.Group.
func (n *node) Stale() bool { return n.join != nil && n.group.Load().Err() != nil }

// readMembers connects to new partners ahead of the first lookup. The channel closes when the members may have changed again.
func (n *node) readMembers() (changed <-chan struct{}) {
	group := cmp.Or[membership](n.membership, n.group.Load())
	listed, changed := group.Members()
	overfull := len(listed) >= maxMembers
	if overfull {
		n.log.Error("there are too many peers, and the rest are not asked: split the group", "peers", len(listed)+1, "limit", maxMembers)
		listed = listed[:maxMembers-1]
	}
	addresses := slices.Clone(n.static)
	for _, m := range listed {
		addresses = append(addresses, m.Address)
	}
	peers := n.roster.setMembers(addresses)
	members := make([]member, len(listed))
	for i, m := range listed {
		members[i] = member{hostIDOf(m.Name), group.Instance(m.Name), peers[len(n.static)+i]}
	}
	before := n.placement.Load()
	after := before.next(n.self, peers[:len(n.static)], members, n.few, n.settledBefore())
	after.overfull = overfull
	n.placement.Store(after)
	for _, m := range members {
		if earlier, known := before.members[m.id]; known && earlier.instance != m.instance {
			m.peer.proven.Store(false)
			if m.peer.exchange.lapse(); m.peer.down.Load() {
				n.probe(m.peer)
			}
		}
	}
	for _, p := range after.partners() {
		if !p.proven.Load() && !p.down.Load() {
			n.probe(p)
		}
	}
	return changed
}

// partners returns the peers that this node exchanges records with.
func (n *node) partners() []*peer {
	return append(n.placement.Load().partners(), n.roster.strangers()...)
}

// tend follows the membership, and does what is due at each beat.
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
			beats++
			n.tendPeers(beats)
		case <-n.life.Done():
			return
		}
	}
}

// tendPeers tries the peers that are down, and tells those that have missed an announcement or a notice.
func (n *node) tendPeers(beats int) {
	place := n.placement.Load()
	for _, p := range n.roster.others(true) {
		if p.failedProbes.Load() < eagerBeats || beats%eagerBeats == 0 || slices.Contains(place.direct, p) {
			n.probe(p)
		}
	}
	n.roster.expel()
	// An exchange that has missed some of a zone is made again, at intervals that double.
	again := bits.OnesCount64(n.announcedBeats.Add(1)) == 1
	for _, p := range n.partners() {
		if beats%max(repairBeats, len(place.members)) == 0 || again && p.exchange.partial.Load() {
			p.exchange.lapse()
		}
		n.startExchange(p)
	}
	n.flushAll(beats%goneBeats == 0)
	n.closeIdleLinks(place.direct)
}
