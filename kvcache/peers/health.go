package peers

import (
	"errors"
	"slices"
	"time"
)

// probe finds out in the background whether a peer answers.
func (n *node) probe(p *peer) {
	if !p.probing.CompareAndSwap(false, true) {
		return
	}
	n.spawn(func() {
		defer p.probing.Store(false)
		// The first question may have to connect. The second has to be as quick as a lookup needs it.
		for _, limit := range []time.Duration{n.silence, n.patience} {
			ctx, cancel := within(n.life, limit)
			_, err := n.ask(ctx, p, message{Verb: verbFind})
			if cancel(); err != nil {
				n.markDown(p, err)
				return
			}
		}
		if p.reported.Store(0); p.down.Swap(false) {
			n.log.Info("a peer answers again", "peer", p.address)
		}
		n.startExchange(p)
	})
}

// markDown logs each kind of cause once, since a peer that is not up yet may turn out to be set up wrongly.
func (n *node) markDown(p *peer, cause error) {
	kind := slices.IndexFunc([]error{errOtherSecret, errUnanswered, errStalled}, func(e error) bool { return errors.Is(cause, e) })
	bit := uint32(1) << (kind + 1)
	p.down.Store(true)
	if p.exchange.lapse(); p.reported.Or(bit)&bit == 0 && n.life.Err() == nil {
		n.log.Warn("a peer is down, and its chunks are misses until it answers again", "peer", p.address, "error", cause)
	}
}
