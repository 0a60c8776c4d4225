package peers

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// maxRemembered bounds each of the two generations of holders.
const maxRemembered = 1 << 16

// holders remembers a peer for each key that was found lately, so that its load need not ask again.
type holders struct {
	mu         sync.Mutex
	young, old map[holding]*peer
}

// A holding has the namespace, since the shares of one key may be on several peers.
type holding struct {
	namespace proto.Namespace
	key       proto.Key
}

func (h *holders) remember(key holding, p *peer) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.young == nil || len(h.young) >= maxRemembered {
		h.young, h.old = map[holding]*peer{}, h.young
	}
	h.young[key] = p
}

// recall is only a hint: the peer may have the key in another group, or no longer.
func (h *holders) recall(key holding) *peer {
	h.mu.Lock()
	defer h.mu.Unlock()
	if p := h.young[key]; p != nil {
		return p
	}
	return h.old[key]
}

// Find implements tier.Tier.
func (n *node) Find(ctx context.Context, q tier.Query) (found []bool, err error) {
	for keys := range slices.Chunk(q.Keys, maxFindKeys) {
		holders, err := n.search(ctx, q.Shelves, keys, nil)
		for i, p := range holders {
			if p == nil && !q.Each {
				return found, err
			} else if p != nil {
				n.holders.remember(holding{q.Shelves[0].Namespace, keys[i]}, p)
			}
			found = append(found, p != nil)
		}
		if err != nil {
			return found, err
		}
	}
	return found, nil
}

type reply struct {
	from  *peer
	found []bool
}

// search asks all peers that are up at once, and returns for each key the first that answers that it has it.
// A peer's failure is a miss, so the only error is that of ctx.
func (n *node) search(ctx context.Context, shelves []proto.Shelf, keys []proto.Key, except []*peer) ([]*peer, error) {
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	peers := slices.DeleteFunc(n.roster.others(false), func(p *peer) bool { return slices.Contains(except, p) })
	question := message{Verb: verbFind, Shelves: shelvesOut(shelves...), Tenant: tenantOut(shelves[0]), Keys: slices.Clone(keys)}
	replies := make(chan reply, len(peers))
	for _, p := range peers {
		// It outlives a search that is over early, so that a silent peer is noticed all the same.
		if !n.spawn(func() { replies <- reply{p, n.askForKeys(p, question)} }) {
			replies <- reply{from: p}
		}
	}
	// Ending before the caller's deadline keeps one slow peer from counting against the whole tier.
	patience := n.patience
	if deadline, has := ctx.Deadline(); has {
		patience = min(patience, time.Until(deadline)/10*9)
	}
	overdue := time.NewTimer(patience)
	defer overdue.Stop()
	holders := make([]*peer, len(keys))
	for awaited := len(peers); awaited > 0 && slices.Contains(holders, nil); awaited-- {
		select {
		case r := <-replies:
			for i, has := range r.found[:min(len(r.found), len(keys))] {
				if has && holders[i] == nil {
					holders[i] = r.from
				}
			}
		case <-overdue.C:
			return holders, nil
		case <-ctx.Done():
			return holders, context.Cause(ctx)
		}
	}
	return holders, nil
}

func (n *node) askForKeys(p *peer, question message) []bool {
	ctx, cancel := within(n.life, n.patience)
	defer cancel()
	answer, err := n.ask(ctx, p, question)
	if err == nil {
		return answer.Found
	}
	if !errors.As(err, new(refusedError)) {
		n.markDown(p, err)
	}
	return nil
}
