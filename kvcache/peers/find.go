package peers

import (
	"context"
	"slices"
	"sync"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// maxRemembered bounds each of the two generations of holders.
const maxRemembered = 1 << 16

// holders remembers a peer for each key that was found lately, so that its load need not ask again.
type holders struct {
	mu         sync.Mutex
	young, old map[holding]*peer
	// recent has the last few of them, the latest at its end.
	recent []*peer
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
	h.recent = append(slices.DeleteFunc(h.recent, func(other *peer) bool { return other == p }), p)
	h.recent = slices.Delete(h.recent, 0, max(0, len(h.recent)-maxLeads))
}

func (h *holders) latest() []*peer {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.recent)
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
		holders, err := n.search(ctx, q.Shelves, keys, q.Each, nil)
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
