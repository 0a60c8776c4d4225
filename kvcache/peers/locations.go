package peers

import (
	"slices"
	"sync"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

const (
	// maxLocations bounds each of a keeper's two generations, and maxHolders the holders of one chunk in each.
	maxLocations = 1 << 21
	maxHolders   = 256
	// maxLeads is how many holders a keeper names.
	maxLeads = 4
	// generationBeats is when a generation ends at the latest. Holders repeat their notices sooner.
	generationBeats = refreshBeats * 3 / 2
	// settlingBeats is how long the holders may take to tell a chunk's new keeper.
	settlingBeats = 10
)

// locations has who holds the chunks that this node is the keeper of. They are only hints: a lookup asks the holder too.
type locations struct {
	mu sync.Mutex
	// Each list has the holder that is to be named next at its end.
	young, old map[chunkID][]hostID
	// count is of the holders in young.
	count int
}

// age forgets the locations that have not been repeated since it was last called.
func (l *locations) age() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.young, l.old, l.count = nil, l.young, 0
}

func (l *locations) note(about notice) {
	l.mu.Lock()
	defer l.mu.Unlock()
	strike(l.old, about)
	if l.count -= strike(l.young, about); about.Gone {
		return
	}
	if l.count >= maxLocations {
		l.young, l.old, l.count = nil, l.young, 0
	}
	if l.young == nil {
		l.young = map[chunkID][]hostID{}
	}
	holders := l.young[about.Chunk]
	if len(holders) < maxHolders {
		l.count++
	} else {
		holders = slices.Delete(holders, 0, 1)
	}
	l.young[about.Chunk] = append(holders, about.Holder)
}

// strike takes a notice's holder off its chunk's list, and returns 1 if it was there.
func strike(generation map[chunkID][]hostID, about notice) int {
	holders := generation[about.Chunk]
	switch i := slices.Index(holders, about.Holder); {
	case i < 0:
		return 0
	case len(holders) == 1:
		delete(generation, about.Chunk)
	default:
		generation[about.Chunk] = slices.Delete(holders, i, i+1)
	}
	return 1
}

// leads returns some holders of a chunk. The latest to get it comes first, since it is likely to have
// the longest prefix. Whoever has come first then goes last, so that a crowd of askers spreads over all.
func (l *locations) leads(c chunkID, isMember func(hostID) bool) (leads []hostID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, holders := range [][]hostID{l.young[c], l.old[c]} {
		for _, h := range slices.Backward(holders) {
			if len(leads) == maxLeads {
				break
			} else if isMember(h) {
				leads = append(leads, h)
			}
		}
		if last := len(holders) - 1; last > 0 {
			named := holders[last]
			copy(holders[1:], holders)
			holders[0] = named
		}
	}
	return leads
}

func (n *node) answerLocate(question *message) *message {
	if len(question.Chunks) > maxFindKeys {
		return refusal(proto.Invalidf("a question about %d chunks: the limit is %d", len(question.Chunks), maxFindKeys))
	}
	place, answer := n.placement.Load(), &message{Locations: make([]location, len(question.Chunks))}
	isMember := func(h hostID) bool { return h == n.self || place.peerOf(h) != nil }
	settled := time.Now().Add(-settlingBeats * n.beat)
	onward, places := map[*peer]message{}, map[*peer][]int{}
	for i, c := range question.Chunks {
		if keeper := place.peerOf(place.current.keeperIn(n.self.zone(), c)); keeper != nil && question.Relay {
			onward[keeper], places[keeper] = message{Verb: verbLocate, Chunks: append(onward[keeper].Chunks, c)}, append(places[keeper], i)
		} else {
			answer.Locations[i] = location{Holders: n.locations.leads(c, isMember), Sure: place.large() && !place.movedSince(c, settled)}
		}
	}
	// Half the asker's patience, so that a silent keeper does not make this host count as down.
	for keeper, theirs := range n.askEach(onward, n.patience/2) {
		for k, l := range theirs.Locations[:min(len(theirs.Locations), len(places[keeper]))] {
			answer.Locations[places[keeper][k]] = l
		}
	}
	return answer
}
