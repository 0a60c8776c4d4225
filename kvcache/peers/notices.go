package peers

import (
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
)

const (
	// maxQueued bounds each outbox. A notice past it is dropped, and the next refresh makes up for that.
	maxQueued = 1 << 14
	// goneBeats is how long the notice of an eviction waits for another to travel with.
	goneBeats = 10
	// refreshBeats is the time between repeats of all notices.
	refreshBeats = 600
	// A repeat takes the parts in pages, and pauses for so many parts of a beat after each.
	pageParts     = 4096
	pagesEachBeat = 100
)

// A publisher is the side of a node that tells the keepers what its owner has.
type publisher struct {
	// outboxes has one for each other zone.
	outboxes [zones]outbox
	// toldUntil is the time before which all new keepers have been told.
	toldUntil atomic.Pointer[time.Time]
}

// An outbox has the notices that take the same next step. One message of it travels at a time, and the next has what has come meanwhile.
type outbox struct {
	mu      sync.Mutex
	notices []notice
	// due says that some of them should not wait.
	due, sending bool
}

// A route is an outbox with its way out. to returns nil while there is none.
type route struct {
	*outbox
	to    func() *peer
	relay bool
}

func (n *node) routeToZone(zone int) route {
	return route{&n.publisher.outboxes[zone], func() *peer { return n.placement.Load().contact(zone) }, true}
}

func routeToKeeper(p *peer) route {
	return route{outbox: &p.outbox, to: func() *peer {
		if p.down.Load() {
			return nil
		}
		return p
	}}
}

// publishEvent is called with the owner's mutex held.
func (n *node) publishEvent(e proto.Event) {
	if place := n.placement.Load(); place.large() {
		n.publish(place, notice{Chunk: chunkIDOf(e.Shelf, e.Key), Holder: n.self, Gone: e.Kind == proto.Evicted})
	}
}

func (n *node) publish(place *placement, about notice) {
	if zone := place.current.zoneOf(about.Chunk); zone != n.self.zone() {
		n.post(n.routeToZone(zone), about)
	} else {
		n.passToKeeper(place, about)
	}
}

// passToKeeper is for a chunk of this node's zone.
func (n *node) passToKeeper(place *placement, about notice) {
	if keeper := place.peerOf(place.current.keeperIn(n.self.zone(), about.Chunk)); keeper != nil {
		n.post(routeToKeeper(keeper), about)
	} else {
		n.locations.note(about)
	}
}

func (n *node) hearNotices(m *message) {
	place := n.placement.Load()
	for _, about := range m.Notices {
		if m.Relay {
			n.passToKeeper(place, about)
		} else {
			n.locations.note(about)
		}
	}
}

func (n *node) post(r route, about notice) {
	r.mu.Lock()
	if len(r.notices) < maxQueued {
		r.notices = append(r.notices, about)
	}
	due := !about.Gone || len(r.notices) >= maxNotices
	r.mu.Unlock()
	if due {
		n.flush(r, true)
	}
}

// flushAll tries again what has had no way out, and with all sends what can wait too.
func (n *node) flushAll(all bool) {
	for zone := range zones {
		n.flush(n.routeToZone(zone), all)
	}
	for _, p := range n.placement.Load().zoneMates() {
		n.flush(routeToKeeper(p), all)
	}
}

func (n *node) flush(r route, all bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.due = (r.due || all) && len(r.notices) > 0; r.due && !r.sending && r.to() != nil {
		r.sending = n.spawn(func() { n.drain(r) })
	}
}

func (n *node) drain(r route) {
	for {
		r.mu.Lock()
		p, batch := r.to(), slices.Clone(r.notices[:min(len(r.notices), maxNotices)])
		r.sending = r.due && p != nil && n.life.Err() == nil
		if !r.sending {
			r.mu.Unlock()
			return
		}
		r.mu.Unlock()
		// Notices have no answer, so a peer that ignores them, as one of another release does, would not be found out.
		if !p.proven.Load() {
			n.check(p)
			continue
		}
		ctx, cancel := within(n.life, n.silence)
		err := n.send(ctx, p, message{Verb: verbNotify, Relay: r.relay, Notices: batch})
		if cancel(); err != nil {
			n.markDown(p, err)
			continue
		}
		r.mu.Lock()
		if r.notices = r.notices[len(batch):]; len(r.notices) == 0 {
			r.notices, r.due = nil, false
		}
		r.mu.Unlock()
	}
}

// settledBefore returns the time before which a change of the members no longer matters.
func (n *node) settledBefore() time.Time {
	told, settled := n.publisher.toldUntil.Load(), time.Now().Add(-settlingBeats*n.beat)
	if told == nil {
		return time.Time{}
	} else if told.Before(settled) {
		return *told
	}
	return settled
}

// republish tells each new keeper of the owner's chunks, and all of them now and then, since a relay may die with notices.
func (n *node) republish() {
	var since time.Time
	// The hosts of a group start together, and should not refresh together.
	for beats := rand.N(refreshBeats / 2); sched.Sleep(n.life, sched.Real{}, n.beat) == nil; {
		if beats++; beats%generationBeats == 0 {
			n.locations.age()
		}
		// A change is told once more at the next beat if it is fresh, since the relays may hear of it later than this node.
		until := time.Now().Add(-n.beat)
		place, all := n.placement.Load(), beats%refreshBeats == 0
		if all && place.large() || place.hasChangedSince(since) {
			n.publishAll(func(c chunkID) bool { return all || place.movedSince(c, since) })
		}
		since = until
		n.publisher.toldUntil.Store(&until)
	}
}

func (n *node) publishAll(wanted func(chunkID) bool) {
	for from := uint32(0); ; {
		parts, next := n.env.Host.Browse(proto.Selection{}, from, pageParts)
		place := n.placement.Load()
		for _, file := range parts {
			if file.Part.Rank != 0 || !place.large() {
				continue
			} else if c := chunkIDOf(file.Part.Shelf, file.Part.Key); wanted(c) {
				n.publish(place, notice{Chunk: c, Holder: n.self})
			}
		}
		if from = next; next == 0 || sched.Sleep(n.life, sched.Real{}, n.beat/pagesEachBeat) != nil {
			return
		}
	}
}
