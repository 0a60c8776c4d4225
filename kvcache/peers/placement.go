package peers

import (
	"slices"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// zones is how many parts a large group falls into. A node deals with the members of its own zone and with one contact in each
// other, which relays. So any keeper is two steps away, over a small share of the links that one step would take.
const zones = 16

// A hostID is the hash of a member's name, and a chunkID that of a chunk's shelf and key. A collision costs a question, or a miss.
type (
	hostID  uint64
	chunkID uint64
)

func hostIDOf(name string) hostID { return hostID(xxh3.HashString(name)) }

func (h hostID) zone() int { return int(h % zones) }

func chunkIDOf(s proto.Shelf, key proto.Key) chunkID {
	name := make([]byte, 0, 128)
	name = append(append(name, s.Namespace[:]...), s.Group, s.Ranks)
	return chunkID(xxh3.Hash(append(append(name, s.Tenant[:]...), key[:]...)))
}

// weight ranks the candidates for a subject, as rendezvous hashing does. It is SplitMix64's finalizer.
func weight(subject, candidate uint64) uint64 {
	x := subject ^ candidate
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// A layout has the hosts of each zone.
type layout [zones][]hostID

func (l *layout) add(h hostID) { l[h.zone()] = append(l[h.zone()], h) }

// zoneOf returns the zone of a chunk's keeper.
func (l *layout) zoneOf(c chunkID) (zone int) {
	var best uint64
	for z := range l {
		if w := weight(uint64(c), uint64(z)); len(l[z]) > 0 && w >= best {
			zone, best = z, w
		}
	}
	return zone
}

// keeperIn returns the host of a zone that keeps a chunk's locations, if that is the chunk's zone.
func (l *layout) keeperIn(zone int, c chunkID) (keeper hostID) {
	var best uint64
	for _, h := range l[zone] {
		if w := weight(uint64(c), uint64(h)); w >= best {
			keeper, best = h, w
		}
	}
	return keeper
}

// A member is a host that etcd lists.
type member struct {
	id       hostID
	instance string
	peer     *peer
}

// A placement is one node's view of who keeps what. It never changes.
type placement struct {
	self hostID
	// direct are the peers that every lookup asks: those of the static list, and the members of a small group.
	direct []*peer
	// members has all but this node, in a large group only.
	members map[hostID]member
	// current has them and this node, and lately also those that are in changed because they have left.
	current, lately layout
	// changed has when each host joined, restarted or left, until that has settled.
	changed    map[hostID]time.Time
	lastChange time.Time
	// overfull says that etcd has more than maxMembers.
	overfull bool
}

// large reports whether the group keeps locations.
func (p *placement) large() bool { return len(p.members) > 0 }

// next returns the placement of other members. It drops the changes from before a time.
func (p *placement) next(self hostID, static []*peer, members []member, few int, settled time.Time) *placement {
	next := &placement{self: self, direct: slices.Clone(static)}
	if len(members) < few {
		for _, m := range members {
			if !slices.Contains(next.direct, m.peer) {
				next.direct = append(next.direct, m.peer)
			}
		}
		return next
	}
	now := time.Now()
	next.members, next.changed = make(map[hostID]member, len(members)), map[hostID]time.Time{}
	for h, when := range p.changed {
		if !when.Before(settled) {
			next.changed[h] = when
		}
	}
	if next.current.add(self); !p.large() {
		next.changed[self] = now
	}
	for _, m := range members {
		if next.members[m.id] = m; p.members[m.id] != m {
			next.changed[m.id] = now
		}
		next.current.add(m.id)
	}
	for h := range p.members {
		if next.peerOf(h) == nil {
			next.changed[h] = now
		}
	}
	for z := range next.current {
		next.lately[z] = slices.Clip(next.current[z])
	}
	for h, when := range next.changed {
		if when.After(next.lastChange) {
			next.lastChange = when
		}
		if h != self && next.peerOf(h) == nil {
			next.lately.add(h)
		}
	}
	return next
}

// peerOf returns nil for this node, and for a host that is no member.
func (p *placement) peerOf(h hostID) *peer { return p.members[h].peer }

func (p *placement) hasChangedSince(since time.Time) bool {
	return !p.lastChange.Before(since) && p.large()
}

// movedSince reports whether a chunk may have had another keeper, or another run of it, since a time.
// If the best of all recent hosts has been there throughout, it has been the keeper throughout.
func (p *placement) movedSince(c chunkID, since time.Time) bool {
	when, changed := p.changed[p.lately.keeperIn(p.lately.zoneOf(c), c)]
	return changed && !when.Before(since)
}

// contact returns the peer through which this node reaches another zone, or nil if all there are down.
func (p *placement) contact(zone int) (contact *peer) {
	var best uint64
	for _, h := range p.current[zone] {
		if w := weight(uint64(p.self), uint64(h)); w >= best && !p.peerOf(h).down.Load() {
			contact, best = p.peerOf(h), w
		}
	}
	return contact
}

// zoneMates returns the other members of this node's zone.
func (p *placement) zoneMates() (mates []*peer) {
	for _, h := range p.current[p.self.zone()] {
		if h != p.self {
			mates = append(mates, p.peerOf(h))
		}
	}
	return mates
}

func (p *placement) contacts() (contacts []*peer) {
	for z := range zones {
		if z == p.self.zone() {
			continue
		} else if contact := p.contact(z); contact != nil {
			contacts = append(contacts, contact)
		}
	}
	return contacts
}

// partners returns the peers that this node deals with, whoever has which chunk.
func (p *placement) partners() []*peer { return slices.Concat(p.direct, p.zoneMates(), p.contacts()) }
