package peers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/telpher-io/telpher/transfer"
)

// warningInterval spaces out the log lines about messages that are ignored.
const warningInterval = 10 * time.Second

var (
	errOtherSecret = errors.New("has another secret than this host, or none")
	errUnanswered  = errors.New("no answer")
)

// questions has those that wait for their answers. The owner bounds how many it starts.
type questions struct{ waiting sync.Map }

// ask sends a question, under a new ID unless it has one, and waits for the answer.
func (n *node) ask(ctx context.Context, p *peer, question message) (*message, error) {
	question.ID, question.ReplyTo = cmp.Or(question.ID, n.lastID.Add(1)), n.address
	answered := make(chan *message, 1)
	n.questions.waiting.Store(question.ID, answered)
	defer n.questions.waiting.Delete(question.ID)
	if err := n.send(ctx, p, question); errors.Is(err, transfer.ErrStale) && slices.Contains(n.static, p.address) {
		return nil, fmt.Errorf("%s %w", p.address, errOtherSecret)
	} else if err != nil {
		return nil, err
	}
	select {
	case answer := <-answered:
		if answer.Node == n.id {
			p.itself.Store(true)
		}
		return answer, answer.refused()
	case <-n.life.Done():
		return nil, transfer.ErrClosed
	case <-ctx.Done():
		return nil, fmt.Errorf("%w from %s, which has to reach this host at %s: %w", errUnanswered, p.address, n.network.Address(), context.Cause(ctx))
	}
}

// within bounds a question, with a cause that says so in the log.
func within(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, limit, lateError(limit))
}

type lateError time.Duration

func (e lateError) Error() string { return fmt.Sprintf("it took longer than %v", time.Duration(e)) }

func (n *node) send(ctx context.Context, p *peer, m message) error {
	data, err := n.encode(m)
	if err != nil {
		return err
	}
	return n.through(ctx, p, func(l link) error { return l.notify(ctx, data) })
}

// askPromptly is for a question of a lookup. It returns nil for a peer that refuses, or that takes too long and so is down.
func (n *node) askPromptly(p *peer, question message) *message {
	ctx, cancel := within(n.life, n.patience)
	defer cancel()
	answer, err := n.ask(ctx, p, question)
	if err == nil {
		return answer
	} else if !errors.As(err, new(refusedError)) {
		n.markDown(p, err)
	}
	return nil
}

// askEach puts its question to each peer that is up, and returns the answers that come in time.
func (n *node) askEach(questions map[*peer]message, limit time.Duration) map[*peer]*message {
	replies, awaited := make(chan reply, len(questions)), 0
	for p, question := range questions {
		if !p.down.Load() && n.spawn(func() { replies <- reply{from: p, answer: n.askPromptly(p, question)} }) {
			awaited++
		}
	}
	answers, overdue := map[*peer]*message{}, time.After(limit)
	for range awaited {
		select {
		case r := <-replies:
			if r.answer != nil {
				answers[r.from] = r.answer
			}
		case <-overdue:
			return answers
		}
	}
	return answers
}

// receive hands on what peers send, and never waits for any of them.
func (n *node) receive() {
	var warned time.Time
	for ignored := 0; n.life.Err() == nil; {
		notification, err := n.network.Receive(n.life)
		if err != nil {
			return
		}
		m, err := decode(notification.Data)
		switch {
		case err != nil:
		case m.Verb == verbNotify:
			n.hearNotices(m)
		case m.Verb != verbAnswer:
			err = n.serve(m)
		default:
			if answered, waiting := n.questions.waiting.LoadAndDelete(m.ID); waiting {
				answered.(chan *message) <- m
			}
		}
		if err == nil {
			continue
		}
		if ignored++; time.Since(warned) > warningInterval {
			warned = time.Now()
			n.log.Warn("a peer's message is ignored", "peer", notification.Sender, "error", err, "ignored_so_far", ignored)
		}
	}
}

func (n *node) answer(to *peer, id uint64, answer *message) {
	ctx, cancel := within(n.life, n.silence)
	defer cancel()
	answer.ID = id
	err := n.send(ctx, to, *answer)
	if before := to.unanswerable.Swap(err != nil); err != nil && !before && n.life.Err() == nil {
		n.log.Warn("a peer cannot be answered at the address that it advertises", "peer", to.address, "error", err)
	}
}
