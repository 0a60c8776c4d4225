package peers

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

const (
	// maxStandIns is how many of the following keys' keepers are asked, one by one, where a key's own is not sure. Whoever has those is likely to have it too.
	maxStandIns = 3
	// maxFollowed bounds the holders that one search asks on a keeper's word.
	maxFollowed = 64
	// hedges is the number of times that a search may stop waiting for an answer and take its next step meanwhile.
	hedges = 5
)

// A search finds a holder for each of some keys. It asks the direct peers about all of them. In a large group it asks the keeper of the
// first key that is left who has that, then such a holder about all keys, and so on, until a keeper is sure that there is nobody else.
type search struct {
	*node
	place *placement
	find  message
	shelf proto.Shelf
	each  bool
	keys  []sought
	// asked has the peers that need not be asked again.
	asked    map[*peer]bool
	followed int

	replies chan reply
	over    chan struct{}
	// awaited counts the questions that are open, and fresh those among them of the latest step.
	awaited, fresh, step int
}

// sought is what a search knows of one key.
type sought struct {
	holder *peer
	leads  []hostID
	// located says that its keeper has been asked, and sure that it has answered and knows.
	located, sure bool
}

type reply struct {
	from *peer
	// answer is nil if there is none.
	answer *message
	// keys are those that a verbLocate was about.
	keys []int
	step int
}

// search returns a holder of each key, or without each of those up to the first that has none.
// A peer's failure is a miss, so the only error is that of ctx.
func (n *node) search(ctx context.Context, shelves []proto.Shelf, keys []proto.Key, each bool, except []*peer) ([]*peer, error) {
	s := &search{
		node: n, place: n.placement.Load(), shelf: shelves[0], each: each, keys: make([]sought, len(keys)), asked: map[*peer]bool{},
		find:    message{Verb: verbFind, Shelves: shelvesOut(shelves...), Tenant: tenantOut(shelves[0]), Keys: slices.Clone(keys)},
		replies: make(chan reply), over: make(chan struct{}),
	}
	defer close(s.over)
	for _, p := range except {
		s.asked[p] = true
	}
	err := s.run(ctx)
	holders := make([]*peer, len(keys))
	for i := range holders {
		holders[i] = s.keys[i].holder
	}
	return holders, err
}

func (s *search) run(ctx context.Context) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	// The first to answer lends, so each gets its turn at being asked first.
	for _, i := range rand.Perm(len(s.place.direct)) {
		s.askAboutKeys(s.place.direct[i])
	}
	// Ending before the caller's deadline keeps one slow peer from counting against the whole tier.
	patience := s.patience
	if deadline, has := ctx.Deadline(); has {
		patience = min(patience, time.Until(deadline)/10*9)
	}
	overdue, hedge := time.NewTimer(patience), time.NewTimer(patience/hedges)
	defer overdue.Stop()
	defer hedge.Stop()
	for wanted := s.wanted(); len(wanted) > 0; wanted = s.wanted() {
		if s.fresh == 0 && s.place.large() {
			if s.step++; !s.follow(wanted) && !s.locate(wanted) && !s.keys[wanted[len(wanted)-1]].sure {
				// No keeper can tell. The last chunk of a hand-over is where the others came from.
				for _, p := range s.holders.latest() {
					s.askAboutKeys(p)
				}
			}
			hedge.Reset(patience / hedges)
		}
		if s.awaited == 0 {
			break
		}
		select {
		case r := <-s.replies:
			s.take(r)
		case <-hedge.C:
			s.fresh = 0
		case <-overdue.C:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// wanted returns the keys whose holders are of use now.
func (s *search) wanted() (wanted []int) {
	for i, k := range s.keys {
		if k.holder != nil {
			continue
		}
		if wanted = append(wanted, i); !s.each && (!k.located || k.sure || len(wanted) > maxStandIns) {
			break
		}
	}
	return wanted
}

// start runs a question in the background. It outlives a search that is over early, so that a silent peer is noticed all the same.
func (s *search) start(r reply, ask func() *message) {
	r.step = s.step
	started := s.spawn(func() {
		r.answer = ask()
		select {
		case s.replies <- r:
		case <-s.over:
		}
	})
	if started {
		s.awaited, s.fresh = s.awaited+1, s.fresh+1
	}
}

func (s *search) askAboutKeys(p *peer) (asked bool) {
	if asked = p != nil && !s.asked[p] && !p.down.Load() && !p.itself.Load(); asked {
		s.asked[p] = true
		s.start(reply{from: p}, func() *message { return s.askPromptly(p, s.find) })
	}
	return asked
}

// follow asks a holder that has been named for each key, or without each for the first that has one, and reports whether there was any.
func (s *search) follow(wanted []int) bool {
	var now []hostID
	for _, i := range wanted {
		leads := s.keys[i].leads
		if s.followed == maxFollowed || len(now) > 0 && !s.each || slices.ContainsFunc(leads, func(h hostID) bool { return slices.Contains(now, h) }) {
			continue
		}
		if first := slices.IndexFunc(leads, func(h hostID) bool { return s.askAboutKeys(s.place.peerOf(h)) }); first >= 0 {
			now, s.followed = append(now, leads[first]), s.followed+1
		}
	}
	return len(now) > 0
}

// locate asks the keepers that have not been asked, with one question for each zone, and reports whether there was any.
func (s *search) locate(wanted []int) (asked bool) {
	var keys [zones][]int
	var chunks [zones][]chunkID
	for _, i := range wanted {
		if k := &s.keys[i]; !k.located {
			c := chunkIDOf(s.shelf, s.find.Keys[i])
			zone := s.place.current.zoneOf(c)
			k.located, keys[zone], chunks[zone] = true, append(keys[zone], i), append(chunks[zone], c)
		}
	}
	for zone := range zones {
		if len(keys[zone]) > 0 {
			asked = true
			s.start(reply{keys: keys[zone]}, func() *message {
				return s.askZone(s.place, zone, message{Verb: verbLocate, Relay: true, Chunks: chunks[zone]})
			})
		}
	}
	return asked
}

// askZone returns nil if neither the zone's contact nor its successor answers.
func (n *node) askZone(place *placement, zone int, question message) (answer *message) {
	if zone == n.self.zone() {
		return n.answerLocate(&question)
	}
	for tries := 0; tries < 2 && answer == nil; tries++ {
		if contact := place.contact(zone); contact != nil {
			answer = n.askPromptly(contact, question)
		}
	}
	return answer
}

func (s *search) take(r reply) {
	if s.awaited--; r.step == s.step && s.fresh > 0 {
		s.fresh--
	}
	switch {
	case r.answer == nil:
	case r.keys != nil:
		for k, l := range r.answer.Locations[:min(len(r.answer.Locations), len(r.keys))] {
			s.keys[r.keys[k]].leads, s.keys[r.keys[k]].sure = l.Holders[:min(len(l.Holders), maxLeads)], l.Sure
		}
	default:
		for i, has := range r.answer.Found[:min(len(r.answer.Found), len(s.keys))] {
			if has && s.keys[i].holder == nil {
				s.keys[i].holder = r.from
			}
		}
	}
}
