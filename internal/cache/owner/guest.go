package owner

import (
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// guests are the leases of other hosts.
type guests struct {
	// all is their share of the arena. Those that need a file pass through cold
	// first, which is half of it, so that a slow disk leaves the rest to RAM hits.
	all, cold share
	// granted counts those that have their extents.
	granted int
}

// A share is a number of bytes that leases take in turn. It admits one, however large.
type share struct {
	waiting    queue[*lease]
	takenBytes int64
}

// admit returns the next lease if it fits, or nil.
func (s *share) admit(limitBytes int64) *lease {
	l := s.waiting.head()
	if l == nil || s.takenBytes > 0 && s.takenBytes+proto.RoundUp(l.Bytes) > limitBytes {
		return nil
	}
	l.place.leave()
	l.shares = append(l.shares, s)
	s.takenBytes += proto.RoundUp(l.Bytes)
	return l
}

// ConnectGuest starts a session on behalf of other hosts, as tier.Env.Connect describes it.
func (o *Owner) ConnectGuest() *Client { return o.newClient(true) }

func (o *Owner) queueGuest(l *lease) {
	if e := o.index.find(&l.shelf, &l.Part.Key); e.hasFile(l.Part.Rank) && e.inRAM>>l.Part.Rank&1 == 0 {
		l.join(&o.guests.cold.waiting)
	} else {
		l.join(&o.guests.all.waiting)
	}
}

// admitGuests lets guests' loads go ahead, in order, as far as their share of the arena goes.
func (o *Owner) admitGuests() {
	g, limit := &o.guests, o.config.RAMBytes/tier.ServingDivisor
	for l := g.cold.admit(limit / 2); l != nil; l = g.cold.admit(limit / 2) {
		l.join(&g.all.waiting)
	}
	for l := g.all.admit(limit); l != nil; l = g.all.admit(limit) {
		o.serve(l)
	}
}

// turnGuestsAway is called when loads from disk lack room. Guests wait only for room that this host makes
// by itself: a hold may last an hour, and a read from a peer may be waiting for the very same thing there.
func (o *Owner) turnGuestsAway() {
	if o.guests.all.takenBytes == 0 || o.roomWillComeWithoutPeers() {
		return
	}
	for _, d := range o.dirs {
		var leaving []*lease
		for p := d.loads.first; p != nil; p = p.next {
			if p.item.client.guest {
				leaving = append(leaving, p.item)
			}
		}
		for _, l := range leaving {
			o.refuse(l, errArenaTaken)
		}
	}
}

// forget takes a lease that has ended from its client, and from the guests' shares.
func (o *Owner) forget(l *lease) {
	delete(l.client.leases, l.Lease)
	if l.client.guest && l.resident != nil {
		o.guests.granted--
	}
	for _, s := range l.shares {
		s.takenBytes -= proto.RoundUp(l.Bytes)
		o.requeued = true
	}
	l.shares = nil
}
