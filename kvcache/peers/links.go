package peers

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"
)

const (
	// idleBeats is how long a link outlasts its last use, and crowdedBeats how long while there are more than maxLinks.
	idleBeats    = 60
	crowdedBeats = 2
	maxLinks     = 256
	// maxDialing bounds the peers that are being connected to for something that goes to everyone.
	maxDialing = 128
)

// links has a connection to each peer that has been dealt with lately.
type links struct {
	mu   sync.Mutex
	open map[*peer]*connection
}

type connection struct {
	// dialing is held while link is read or made.
	dialing chan struct{}
	link    link
	// These are guarded by the mutex of links.
	users    int
	lastUsed time.Time
}

// through has use work with the link to a peer, which stays open meanwhile.
func (n *node) through(ctx context.Context, p *peer, use func(link) error) (err error) {
	c := n.links.take(p)
	defer n.links.release(c)
	select {
	case c.dialing <- struct{}{}:
	case <-ctx.Done():
		return fmt.Errorf("connect to %s: %w", p.address, context.Cause(ctx))
	}
	if c.link == nil {
		c.link, err = n.network.dial(ctx, p.address)
	}
	l := c.link
	if <-c.dialing; err != nil {
		return err
	}
	return use(l)
}

func (s *links) take(p *peer) *connection {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open == nil {
		s.open = map[*peer]*connection{}
	}
	if s.open[p] == nil {
		s.open[p] = &connection{dialing: make(chan struct{}, 1)}
	}
	s.open[p].users++
	return s.open[p]
}

func (s *links) release(c *connection) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c.users, c.lastUsed = c.users-1, time.Now()
}

// closeIdleLinks spares those to the peers that every lookup asks.
func (n *node) closeIdleLinks(spared []*peer) {
	s := &n.links
	s.mu.Lock()
	defer s.mu.Unlock()
	var idle []*peer
	for p, c := range s.open {
		if c.users == 0 && time.Since(c.lastUsed) > crowdedBeats*n.beat && !slices.Contains(spared, p) {
			idle = append(idle, p)
		}
	}
	slices.SortFunc(idle, func(a, b *peer) int { return s.open[a].lastUsed.Compare(s.open[b].lastUsed) })
	for _, p := range idle {
		c := s.open[p]
		if len(s.open) <= maxLinks && time.Since(c.lastUsed) <= idleBeats*n.beat {
			return
		}
		if delete(s.open, p); c.link != nil {
			n.background.Go(func() { c.link.Close() })
		}
	}
}
