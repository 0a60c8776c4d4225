package peers

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/sched"
)

// eagerBeats is how long a peer that has gone down is probed at each beat. After that it is the time between probes, unless lookups ask everyone.
const eagerBeats = 10

// probe is check in the background.
func (n *node) probe(p *peer) {
	if p.probing.CompareAndSwap(false, true) {
		n.spawn(func() {
			defer p.probing.Store(false)
			n.check(p)
		})
	}
}

// check finds out whether a peer answers.
func (n *node) check(p *peer) {
	// The first question may have to connect. The second has to be as quick as a lookup needs it.
	for _, limit := range []time.Duration{n.silence, n.patience} {
		ctx, cancel := within(n.life, limit)
		_, err := n.ask(ctx, p, message{Verb: verbFind})
		if cancel(); err != nil {
			p.failedProbes.Add(1)
			n.markDown(p, err)
			return
		}
	}
	p.proven.Store(true)
	p.failedProbes.Store(0)
	if p.reported.Store(0); p.down.Swap(false) {
		n.log.Info("a peer answers again", "peer", p.address)
	}
	if slices.Contains(n.placement.Load().partners(), p) {
		n.startExchange(p)
	}
}

// checkAll is for going through the members one by one, where each that is silent would add its wait to the others'.
func (n *node) checkAll(ctx context.Context, progress func()) {
	peers := slices.DeleteFunc(n.roster.others(false), func(p *peer) bool { return p.proven.Load() })
	_ = sched.Each(sched.Real{}, len(peers), maxDialing, func(i int) error { // The caller looks at ctx.
		n.check(peers[i])
		progress()
		return ctx.Err()
	})
}

// markDown logs each kind of cause once, since a peer that is not up yet may turn out to be set up wrongly.
func (n *node) markDown(p *peer, cause error) {
	kind := slices.IndexFunc([]error{errOtherSecret, errUnanswered, errStalled}, func(e error) bool { return errors.Is(cause, e) })
	bit := uint32(1) << (kind + 1)
	p.down.Store(true)
	p.proven.Store(false)
	if p.exchange.lapse(); p.reported.Or(bit)&bit == 0 && n.life.Err() == nil {
		n.log.Warn("a peer is down, and its chunks are misses until it answers again", "peer", p.address, "error", cause)
	}
}
