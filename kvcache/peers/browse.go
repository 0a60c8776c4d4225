package peers

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// browseParts keeps an answer to verbBrowse within one notification.
const browseParts = 512

var _ tier.Browser = (*node)(nil)

// Walk implements tier.Browser. A peer that fails is passed over, as in a lookup.
func (n *node) Walk(ctx context.Context, of proto.Selection, progress func(), visit func([]tier.Stored) error) error {
	n.checkAll(ctx, progress)
	for _, p := range n.roster.others(false) {
		for cursor, more := uint32(0), true; more; {
			bounded, cancel := within(ctx, n.silence)
			answer, err := n.ask(bounded, p, message{Verb: verbBrowse, Selection: selectionOut(of), Cursor: cursor})
			cancel()
			if progress(); err != nil {
				break
			} else if err := visit(n.storedOf(p, answer.Parts)); err != nil {
				return err
			}
			cursor, more = answer.Cursor, answer.Cursor > cursor
		}
	}
	return context.Cause(ctx)
}

func (n *node) storedOf(p *peer, parts []listed) (stored []tier.Stored) {
	for _, l := range parts {
		file := tier.Stored{Part: proto.Part{Shelf: l.Shelf.of(l.Tenant), Key: l.Key, Rank: l.Rank}}
		if l.InRAM {
			file.Modified = 1
		}
		if file.Part.Shelf.Valid() && l.Rank < l.Shelf.Ranks {
			n.holders.remember(holding{l.Shelf.Namespace, l.Key}, p)
			stored = append(stored, file)
		}
	}
	return stored
}

func (n *node) answerBrowse(question *message) *message {
	answer := &message{}
	if question.Node == n.id || question.Selection == nil {
		return answer
	}
	var parts []tier.Stored
	parts, answer.Cursor = n.env.Host.Browse(question.Selection.in(), question.Cursor, browseParts)
	for _, file := range parts {
		part := file.Part
		answer.Parts = append(answer.Parts, listed{Shelf: shelvesOut(part.Shelf)[0], Tenant: part.Shelf.Tenant, Key: part.Key, Rank: part.Rank, InRAM: file.Modified != 0})
	}
	return answer
}

// Describe implements tier.Browser. It asks the peer that last had the key, and then whichever has it now.
func (n *node) Describe(ctx context.Context, part proto.Part) (*format.Header, error) {
	question := message{Verb: verbDescribe, Shelves: shelvesOut(part.Shelf), Tenant: tenantOut(part.Shelf), Keys: []proto.Key{part.Key}, Rank: part.Rank}
	for _, p := range []*peer{n.holders.recall(holding{part.Shelf.Namespace, part.Key}), nil} {
		if p == nil || p.down.Load() {
			holders, err := n.search(ctx, []proto.Shelf{part.Shelf}, question.Keys, false, nil)
			if err != nil || holders[0] == nil {
				break
			}
			p = holders[0]
		}
		bounded, cancel := within(ctx, n.silence)
		answer, err := n.ask(bounded, p, question)
		if cancel(); err == nil && answer.Bytes > 0 && answer.Bytes <= proto.MaxPartBytes {
			label := proto.LabelOf(answer.Label)
			return &format.Header{Part: part, PlainBytes: answer.Bytes, Label: label}, nil
		} else if err != nil && ctx.Err() == nil && !errors.As(err, new(refusedError)) {
			n.markDown(p, err)
		}
	}
	return nil, cmp.Or(context.Cause(ctx), fmt.Errorf("%w: no peer has it", proto.ErrNotFound))
}

func (n *node) answerDescribe(question *message) *message {
	part, err := question.part()
	if err != nil {
		return refusal(err)
	}
	ctx, cancel := within(n.life, n.silence/2)
	defer cancel()
	header, err := n.env.Host.Describe(ctx, part)
	if err != nil {
		return refusal(err)
	}
	return &message{Bytes: header.PlainBytes, Label: proto.LabelOf(header.Label)}
}
