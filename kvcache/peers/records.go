package peers

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// repairBeats is the time between exchanges that nothing has called for. They reach a peer that has restarted unseen, and keep this node known to it.
// One through the zones costs a message for each member, so a larger group takes a beat for each instead.
const repairBeats = 30

// An exchange is the state of telling one peer the records of the described identities that are open here, and hearing its own.
type exchange struct {
	mu sync.Mutex
	// done is the announcement up to which the peer has been told, or 0 if it may have missed any.
	done uint64
	// ended is closed when the round under way ends, and is nil without one.
	ended chan struct{}
	// partial says that the peer is a contact, and has not passed the last round on to all of its zone.
	partial atomic.Bool
}

// lapse has the peer told everything again.
func (x *exchange) lapse() {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.done = 0
}

// Exchange implements tier.Exchanger.
func (n *node) Exchange(ctx context.Context) {
	n.announcements.Add(1)
	n.announcedBeats.Store(0)
	// A round that is under way may have begun before the announcement.
	for range 2 {
		var rounds []<-chan struct{}
		for _, p := range n.partners() {
			if ended := n.startExchange(p); ended != nil {
				rounds = append(rounds, ended)
			}
		}
		for _, ended := range rounds {
			select {
			case <-ended:
			case <-ctx.Done():
			}
		}
	}
}

// startExchange returns the end of a round with the peer, or nil if it needs none. One that fails is made again at the next beat.
func (n *node) startExchange(p *peer) <-chan struct{} {
	x, latest := &p.exchange, n.announcements.Load()
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.ended != nil || x.done == latest || p.down.Load() || p.itself.Load() {
		return x.ended
	}
	ended := make(chan struct{})
	started := n.spawn(func() {
		err := n.exchangeAll(p)
		if err != nil && !errors.As(err, new(refusedError)) {
			n.markDown(p, err)
		}
		x.mu.Lock()
		defer x.mu.Unlock()
		if x.ended = nil; err == nil && !p.down.Load() {
			x.done = latest
		}
		close(ended)
	})
	if started {
		x.ended = ended
	}
	return x.ended
}

func (n *node) exchangeAll(p *peer) error {
	p.exchange.partial.Store(false)
	identities, err := n.lender.guest.Identities(n.life, 0)
	for _, id := range identities {
		if err == nil && id.Open {
			err = n.exchangeOne(p, id.Digest.Stem())
		}
	}
	return err
}

// exchangeOne passes one record each way in each question, since two may not fit a message. Each is
// passed once, so that the exchange ends even if either side has no use or no room for it.
func (n *node) exchangeOne(p *peer, of proto.Stem) error {
	var theirs, heard []recordName
	for round := 0; round <= proto.MaxSplits; round++ {
		own, unknown, err := n.recordsOf(of, theirs)
		if err != nil || round == 0 && (unknown == nil || !unknown.Described()) {
			return err
		}
		question := message{Verb: verbRecords, Stem: of[:], Names: append(own, heard...), Relay: slices.Contains(n.placement.Load().contacts(), p)}
		if unknown != nil && round > 0 {
			question.Record, theirs = format.EncodeRecord(unknown), append(theirs, nameOut(unknown.Name()))
		}
		ctx, cancel := within(n.life, n.silence)
		answer, err := n.ask(ctx, p, question)
		if cancel(); err != nil {
			return err
		}
		if answer.Partial {
			p.exchange.partial.Store(true)
		}
		if round == 0 {
			theirs = answer.Names
		}
		if name, sound := n.hear(of, answer.Record); sound {
			heard, theirs = append(heard, name), append(theirs, name)
		} else if !slices.ContainsFunc(own, func(name recordName) bool { return !slices.Contains(theirs, name) }) {
			break
		}
	}
	return nil
}

// recordsOf returns the names of an identity's records, and the newest that is not among those known, or nil.
func (n *node) recordsOf(of proto.Stem, known []recordName) (names []recordName, unknown *proto.Record, err error) {
	records, err := n.lender.guest.Records(n.life, of)
	for _, r := range records.List {
		name := nameOut(r.Name())
		if names = append(names, name); !slices.Contains(known, name) {
			unknown = &r
		}
	}
	return names, unknown, err
}

// hear gives the owner a peer's record, unless there is none, or it is damaged or of another identity.
func (n *node) hear(of proto.Stem, encoded []byte) (name recordName, sound bool) {
	r, err := format.DecodeRecord(encoded)
	if err != nil || r.Digest.Stem() != of {
		return name, false
	}
	_ = n.lender.guest.Announce(n.life, r) // It fails only once the owner is closed.
	return nameOut(r.Name()), true
}

// answerRecords is the other end of exchangeOne.
func (n *node) answerRecords(question *message) *message {
	if len(question.Stem) != len(proto.Stem{}) {
		return refusal(proto.Invalidf("a stem of %d bytes", len(question.Stem)))
	}
	of := proto.Stem(question.Stem)
	n.hear(of, question.Record)
	names, unknown, err := n.recordsOf(of, question.Names)
	if err != nil {
		return refusal(err)
	}
	answer := &message{Names: names}
	if unknown != nil {
		answer.Record = format.EncodeRecord(unknown)
	}
	if question.Relay {
		n.addZonesRecords(question, answer)
	}
	return answer
}

// addZonesRecords passes a question on to the rest of this node's zone, so that to the asker the zone is like one peer.
// It offers the records that any of them has. It names only those that all have who keep some, so that the asker sends the others.
func (n *node) addZonesRecords(question, answer *message) {
	questions := map[*peer]message{}
	for _, p := range n.placement.Load().zoneMates() {
		questions[p] = message{Verb: verbRecords, Stem: question.Stem, Names: question.Names, Record: question.Record}
	}
	answers, keeps := n.askEach(questions, n.patience), len(answer.Names) > 0
	answer.Partial = len(answers) < len(questions)
	for _, theirs := range answers {
		if !keeps {
			answer.Names, keeps = theirs.Names, len(theirs.Names) > 0
		} else if len(theirs.Names) > 0 {
			answer.Names = slices.DeleteFunc(answer.Names, func(name recordName) bool { return !slices.Contains(theirs.Names, name) })
		}
		if answer.Record == nil {
			answer.Record = theirs.Record
		}
	}
}
