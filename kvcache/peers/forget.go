package peers

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

var (
	_ tier.Spreader = (*node)(nil)
	_ tier.Member   = (*node)(nil)

	errNoErrand = errors.New("it has lost touch with this host, or restarted, before all hosts were done")
)

// An errand is an erasure for a peer. Its chunks stay barred until the peer lifts that, or stops asking.
type errand struct {
	expiry *time.Timer
	lift   context.CancelFunc
	// reported closes once report is set, and ended once the bar has.
	reported, ended chan struct{}
	report          tier.Erased
}

// workOnErrand is workFor for verbForget and verbLift.
func (n *node) workOnErrand(question *message) func() *message {
	name, patience := loanName{question.Node, question.Loan}, loanBeats*n.beat+n.silence
	if question.Node == n.id {
		return func() *message { return &message{} }
	}
	found, known := n.lender.errands.Load(name)
	if !known && question.Verb == verbForget && question.Selection != nil {
		found = n.startErrand(name, question.Selection.in(), question.Time, patience)
	} else if !known || !found.(*errand).expiry.Reset(patience) {
		return func() *message { return refusal(errNoErrand) }
	}
	e := found.(*errand)
	return func() *message {
		if question.Verb == verbLift {
			e.lift()
			<-e.ended
			return &message{}
		}
		select {
		case <-e.reported:
			return &message{Erased: &erased{Chunks: e.report.Chunks, Bytes: e.report.Bytes, Format1Chunks: e.report.Format1Chunks, Unreached: e.report.Unreached}, Sharers: e.report.Sharers}
		case <-time.After(min(n.beat, n.silence) / 2):
			return &message{}
		}
	}
}

func (n *node) startErrand(name loanName, of proto.Selection, began int64, patience time.Duration) *errand {
	ctx, lift := context.WithCancel(n.life)
	e := &errand{lift: lift, reported: make(chan struct{}), ended: make(chan struct{})}
	e.expiry = time.AfterFunc(patience, func() {
		n.lender.errands.CompareAndDelete(name, e)
		lift()
	})
	n.lender.errands.Store(name, e)
	n.background.Go(func() {
		defer close(e.ended)
		n.env.Host.Erase(ctx, proto.Erasure{Selection: of, Everything: !of.ByIdentity() && of.Tenant == nil, Time: began}, func(report tier.Erased) {
			n.log.Info("forgot chunks for a peer", "chunks", report.Chunks, "unreached", len(report.Unreached))
			e.report = report
			close(e.reported)
		})
		<-ctx.Done() // One that failed at once still has to tell why.
		e.expiry.Stop()
		n.lender.errands.CompareAndDelete(name, e)
	})
	return e
}

// Spread implements tier.Spreader. It asks the members that are down too, since they may be back.
func (n *node) Spread(ctx context.Context, what proto.Erasure, progress func()) (all tier.Erased) {
	if n.Stale() {
		all.Leavef("peers that this host has not heard of, since it is out of touch with etcd")
	}
	if n.placement.Load().overfull {
		all.Leavef("the peers beyond the limit of %d", maxMembers)
	}
	peers, number := slices.Concat(n.roster.others(false), n.roster.others(true)), n.lastID.Add(1)
	reports, failures := make([]*message, len(peers)), make([]error, len(peers))
	var erasing, asking sync.WaitGroup
	everyone := make(chan struct{})
	erasing.Add(len(peers))
	dialing := sched.Tokens(maxDialing)
	for i, p := range peers {
		asking.Go(func() {
			done := sync.OnceFunc(erasing.Done)
			defer done()
			<-dialing
			heard := sync.OnceFunc(func() { dialing <- struct{}{} })
			defer progress()
			defer heard()
			question := message{Verb: verbForget, Loan: number, Selection: selectionOut(what.Selection), Time: what.Time}
			reports[i], failures[i] = n.seeThrough(ctx, p, question, func() { heard(); progress() }, done, everyone)
		})
	}
	erasing.Wait()
	close(everyone)
	asking.Wait()
	for i, p := range peers {
		if reports[i] != nil {
			r := reports[i].Erased
			theirs := proto.Erased{Chunks: r.Chunks, Bytes: r.Bytes, Format1Chunks: r.Format1Chunks, Peers: 1}
			all.Sharers = append(all.Sharers, reports[i].Sharers...)
			for _, place := range r.Unreached {
				theirs.Leavef("%s", printable(place))
			}
			all.Add(fmt.Sprintf("peer %s: ", p.address), theirs)
		}
		if failures[i] != nil {
			all.Leavef("peer %s: %v", p.address, failures[i])
		}
	}
	return all
}

// seeThrough has one peer erase, calls done when it has, and keeps its bar up until everyone has.
func (n *node) seeThrough(ctx context.Context, p *peer, question message, progress, done func(), everyone <-chan struct{}) (report *message, err error) {
	for ; ; question.Selection = nil {
		bounded, cancel := within(ctx, n.silence)
		answer, err := n.ask(bounded, p, question)
		if cancel(); err != nil || p.itself.Load() || question.Verb == verbLift {
			return report, err
		}
		if progress(); answer.Erased == nil {
			continue
		}
		report = answer
		done()
		select {
		case <-everyone:
			question.Verb = verbLift
		case <-time.After(n.beat):
		}
	}
}
