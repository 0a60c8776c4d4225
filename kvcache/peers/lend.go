package peers

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/transfer"
)

const (
	// maxServing bounds the questions that are being answered, and the loans among them.
	maxServing = 1 << 14
	loanBeats  = 5
)

var errNoLoan = fmt.Errorf("%w: the loan has expired", proto.ErrNotFound)

// A lender is the side of a node that answers.
type lender struct {
	guest     proto.Session
	serving   atomic.Int32
	lastLease atomic.Uint64
	loans     sync.Map
	// errands has the erasures that peers have asked for, by loanName too.
	errands sync.Map
}

type loanName struct{ node, id uint64 }

// A loan keeps one part in the arena while a peer reads it.
type loan struct {
	expiry *time.Timer
	// returned gets the question that ends the loan.
	returned chan *message
}

// serve starts on a question. A loan is entered before the next question is looked at, which may be its end.
func (n *node) serve(question *message) error {
	address, err := transfer.ParseAddress(string(question.ReplyTo))
	if err != nil {
		return err
	}
	from, limit := n.roster.asker(address), int32(maxServing)
	if question.Verb == verbRenew || question.Verb == verbReturn {
		limit *= 2 // Loans that could not end would keep the lender at its limit.
	}
	if from == nil || n.lender.serving.Load() >= limit {
		return fmt.Errorf("%w: %d peers or %d questions at a time", proto.ErrLimit, maxKnown, maxServing)
	}
	if from.down.Load() {
		n.probe(from)
	}
	if work := n.workFor(from, question); work != nil {
		n.lender.serving.Add(1)
		n.background.Go(func() {
			defer n.lender.serving.Add(-1)
			if answer := work(); answer != nil {
				n.answer(from, question.ID, answer)
			}
		})
	}
	return nil
}

// workFor returns what makes the answer to a question, or nil where its loan will.
func (n *node) workFor(from *peer, question *message) func() *message {
	loans, refuse := &n.lender.loans, func(err error) func() *message { return func() *message { return refusal(err) } }
	switch question.Verb {
	case verbFind:
		return func() *message { return n.lookUp(question) }
	case verbLocate:
		return func() *message { return n.answerLocate(question) }
	case verbRecords:
		return func() *message { return n.answerRecords(question) }
	case verbForget, verbLift:
		return n.workOnErrand(question)
	case verbTombstones:
		return func() *message { return n.answerTombstones(question) }
	case verbBrowse:
		return func() *message { return n.answerBrowse(question) }
	case verbDescribe:
		return func() *message { return n.answerDescribe(question) }
	case verbBorrow:
		name, l := loanName{question.Node, question.ID}, &loan{time.NewTimer(loanBeats * n.beat), make(chan *message, 1)}
		loans.Store(name, l)
		return func() *message {
			defer loans.CompareAndDelete(name, l)
			return n.lend(from, question, l)
		}
	case verbRenew:
		if l, open := loans.Load(loanName{question.Node, question.Loan}); open {
			l.(*loan).expiry.Reset(loanBeats * n.beat)
			return func() *message { return &message{} }
		}
		return refuse(errNoLoan)
	case verbReturn:
		if l, open := loans.LoadAndDelete(loanName{question.Node, question.Loan}); open {
			l.(*loan).returned <- question
			return nil
		}
		return refuse(errNoLoan)
	}
	return refuse(proto.Invalidf("question %d is unknown to this release", question.Verb))
}

func (n *node) lookUp(question *message) *message {
	if len(question.Keys) == 0 || question.Node == n.id {
		return &message{}
	}
	// Half the asker's patience, so that a directory which is slow here does not make the host count as down.
	ctx, cancel := context.WithTimeout(n.life, n.patience/2)
	defer cancel()
	found, err := n.lender.guest.Lookup(ctx, proto.Query{Shelves: question.shelves(), Keys: question.Keys, Each: true, Peek: true})
	if err != nil {
		return refusal(err)
	}
	answer := &message{Found: make([]bool, len(found.Tiers))}
	for i, t := range found.Tiers {
		answer.Found[i] = t != proto.NoTier
	}
	return answer
}

// lend sees a loan through. It returns the answer to a verbBorrow that fails, and sends the others itself.
func (n *node) lend(to *peer, question *message, l *loan) *message {
	part, err := question.part()
	if err != nil {
		return refusal(err)
	}
	guest, lease, granted := n.lender.guest, n.lender.lastLease.Add(1), make(chan proto.Grant, 1)
	batch := proto.Batch{Requests: []proto.Request{{Lease: lease, Part: part, Bytes: question.Bytes}}}
	if err := guest.Begin(batch, func(g proto.Grant) { granted <- g }); err != nil {
		return refusal(err)
	}
	ending := proto.Ending{Lease: lease}
	end := sync.OnceFunc(func() { _ = guest.End(n.life, []proto.Ending{ending}) }) // It fails only once the owner is closed.
	defer end()
	var sums []uint32
	var form proto.Form
	for {
		select {
		case g := <-granted:
			place, err := n.describe(g)
			if err != nil {
				return refusal(err)
			}
			// The checksums are worked out while the peer reads.
			n.background.Go(func() { n.answer(to, question.ID, place) })
			if form = g.Form; question.Summed {
				sums = checksums(tier.Memory{Buffers: n.env.Arena.Slices(g.Extents)}, form.Bytes)
			}
		case last := <-l.returned:
			ending.Moved = form.Bytes > 0 && last.Bytes == form.Bytes
			end()
			n.answer(to, last.ID, &message{Sums: sums})
			return nil
		case <-l.expiry.C:
			return nil
		case <-n.life.Done():
			return nil
		}
	}
}

func (n *node) describe(g proto.Grant) (*message, error) {
	switch {
	case errors.Is(g.Err, proto.ErrInvalid):
		// A part of another size is not what its key promises.
		return nil, fmt.Errorf("%w: %w", proto.ErrCorrupt, g.Err)
	case g.Err != nil:
		return nil, g.Err
	case len(g.Extents) > maxExtents:
		return nil, fmt.Errorf("%w: the part lies in %d extents, and a loan names %d at most", proto.ErrLimit, len(g.Extents), maxExtents)
	}
	place := &message{Codec: g.Form.Codec, Tokens: g.Form.Tokens, Bytes: g.Form.Bytes, Expiry: g.Form.Expiry, Segments: map[int]transfer.Key{}}
	for _, e := range g.Extents {
		segment, offset := n.env.Arena.Locate(e)
		place.Segments[segment] = n.segments[segment]
		place.Extents = append(place.Extents, extent{Segment: segment, Page: uint32(offset / proto.PageBytes), Pages: uint32(e.Size / proto.PageBytes)})
	}
	return place, nil
}

func checksums(m tier.Memory, size int64) (sums []uint32) {
	for offset := int64(0); offset < size; offset += pieceBytes {
		sums = append(sums, m.Sum(offset, min(pieceBytes, size-offset)))
	}
	return sums
}
