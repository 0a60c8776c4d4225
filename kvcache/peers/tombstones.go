package peers

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

const (
	// informants is how many peers are asked at once for their tombstones, since some may have been away too.
	// If none of them answers, others are asked, up to mostInformants.
	informants, mostInformants = 3, 12
	// tombstonesPerPage keeps an answer to verbTombstones within one notification.
	tombstonesPerPage = 512
)

var (
	_ tier.Informant = (*node)(nil)

	errNoInformant = errors.New("no peer has told of its erasures")
)

// A tombstone is a proto.Tombstone, with nil for all.
type tombstone struct {
	_      struct{} `cbor:",toarray"`
	Time   int64
	Tenant *proto.Tenant
	Stem   *proto.Stem
	Model  *proto.ModelTag
}

func tombstoneOut(t proto.Tombstone) tombstone {
	out := tombstone{Time: t.Time}
	if t.OneTenant {
		out.Tenant = &t.Tenant
	}
	if t.OneStem {
		out.Stem = &t.Stem
	}
	if t.OneModel {
		out.Model = &t.Model
	}
	return out
}

func (t tombstone) in() proto.Tombstone {
	in := proto.Tombstone{Time: t.Time, ForPeers: true}
	if in.OneTenant = t.Tenant != nil; in.OneTenant {
		in.Tenant = *t.Tenant
	}
	if in.OneStem = t.Stem != nil; in.OneStem {
		in.Stem = *t.Stem
	} else if in.OneModel = t.Model != nil; in.OneModel {
		in.Model = *t.Model
	}
	return in
}

// Tombstones implements tier.Informant. Every host that an erasure has reached knows of it, so a few will do.
func (n *node) Tombstones(ctx context.Context) (found []proto.Tombstone, err error) {
	peers := slices.DeleteFunc(n.placement.Load().partners(), func(p *peer) bool { return p.down.Load() || p.itself.Load() })
	// Each host has its own order, and keeps to it, which takes the fewest links.
	ranks := make(map[*peer]uint64, len(peers))
	for _, p := range peers {
		ranks[p] = weight(uint64(n.self), uint64(hostIDOf(p.address.String())))
	}
	slices.SortFunc(peers, func(a, b *peer) int { return cmp.Compare(ranks[a], ranks[b]) })
	// The last of the first few takes turns with the rest, since the only host that knows may be nobody's first choice.
	if peers = peers[:min(len(peers), mostInformants)]; len(peers) > informants {
		rest := peers[informants-1:]
		turn := n.hearings.Add(1) % uint64(len(rest))
		rest[0], rest[turn] = rest[turn], rest[0]
	}
	for some := range slices.Chunk(peers, informants) {
		lists, told := make([][]proto.Tombstone, len(some)), make([]bool, len(some))
		var asking sync.WaitGroup
		for i, p := range some {
			asking.Go(func() { lists[i], told[i] = n.tombstonesOf(ctx, p) })
		}
		if asking.Wait(); slices.Contains(told, true) {
			return slices.Concat(lists...), nil
		}
	}
	return nil, errNoInformant
}

// tombstonesOf leaves a peer's health to the probes.
func (n *node) tombstonesOf(ctx context.Context, p *peer) (found []proto.Tombstone, whole bool) {
	ctx, cancel := within(ctx, n.silence)
	defer cancel()
	for len(found) < proto.MaxTombstones {
		answer, err := n.ask(ctx, p, message{Verb: verbTombstones, Cursor: uint32(len(found))})
		if err != nil || p.itself.Load() {
			return found, false
		}
		for _, t := range answer.Tombstones {
			found = append(found, t.in())
		}
		if len(answer.Tombstones) < tombstonesPerPage {
			break
		}
	}
	return found, true
}

// answerTombstones has the newest first, so one that comes between two pages makes the asker miss no other.
func (n *node) answerTombstones(question *message) *message {
	all, answer := n.env.Host.Tombstones(), &message{}
	all = all[min(int(question.Cursor), len(all)):]
	for _, t := range all[:min(len(all), tombstonesPerPage)] {
		answer.Tombstones = append(answer.Tombstones, tombstoneOut(t))
	}
	return answer
}
