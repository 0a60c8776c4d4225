// Package split says how an engine divides a described group among its workers and hosts,
// and so which parts of one engine another needs. docs/reference/formats.md states how shares are named.
package split

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// MaxWorkers bounds a split's stages times its ranks, so that its text fits a record.
const MaxWorkers = 512

// A Split is an engine's shape. Its workers are numbered stage by stage.
type Split struct {
	Ranks int `json:"ranks"`
	// Stages has the first layer number of each.
	Stages []int `json:"stages"`
	// Hosts has each worker's.
	Hosts []int `json:"hosts"`
}

// String returns the split as a record has it.
func (s Split) String() string {
	text, _ := json.Marshal(s) // Numbers cannot fail.
	return string(text)
}

// Parse is String's opposite. It takes any text, and returns only a complete split of the groups.
func Parse(text string, groups []Group) (s Split, err error) {
	if err := json.Unmarshal([]byte(text), &s); err != nil {
		return s, proto.Invalidf("a record's split: %v", err)
	}
	return s.Complete(groups)
}

// A Group is what a split needs to know of one: the layer number of each cache, and the model's heads.
type Group struct {
	Layers []int
	Heads  int
}

// A Tile is what one worker has of a group: a range of its caches by a range of its heads.
type Tile struct{ FirstLayer, Layers, FirstHead, Heads int }

// Common returns the number of layers times heads that two tiles share.
func (t Tile) Common(u Tile) int {
	layers := min(t.FirstLayer+t.Layers, u.FirstLayer+u.Layers) - max(t.FirstLayer, u.FirstLayer)
	heads := min(t.FirstHead+t.Heads, u.FirstHead+u.Heads) - max(t.FirstHead, u.FirstHead)
	return max(layers, 0) * max(heads, 0)
}

// A Share is what one host keeps of a group: its workers' tiles, in order and each once. A tile's index is its part's rank.
type Share []Tile

// Complete returns a checked copy of s, with its defaults filled in.
func (s Split) Complete(groups []Group) (Split, error) {
	s.Stages, s.Hosts = slices.Clone(s.Stages), slices.Clone(s.Hosts)
	if len(s.Stages) == 0 {
		s.Stages = []int{0}
	}
	workers := s.Ranks * len(s.Stages)
	switch {
	case s.Ranks < 1 || s.Ranks > proto.MaxRanks || workers > MaxWorkers:
		return s, proto.Invalidf("%d stages of %d ranks: want 1 to %d ranks, and %d workers at most", len(s.Stages), s.Ranks, proto.MaxRanks, MaxWorkers)
	case s.Stages[0] != 0 || !slices.IsSorted(s.Stages) || len(slices.Compact(slices.Clone(s.Stages))) < len(s.Stages):
		return s, proto.Invalidf("stages that start at layers %v: want rising numbers from 0", s.Stages)
	case len(s.Hosts) == 0:
		s.Hosts = make([]int, workers)
	case len(s.Hosts) != workers:
		return s, proto.Invalidf("hosts for %d workers, where %d stages of %d ranks make %d", len(s.Hosts), len(s.Stages), s.Ranks, workers)
	case slices.Min(s.Hosts) < 0 || slices.Max(s.Hosts) >= workers:
		return s, proto.Invalidf("hosts %v: want numbers from 0 to %d", s.Hosts, workers-1)
	}
	for i, g := range groups {
		if g.Heads%s.Ranks != 0 && s.Ranks%g.Heads != 0 {
			return s, proto.Invalidf("group %d has %d heads for %d ranks: one has to divide the other", i, g.Heads, s.Ranks)
		}
		for host, share := range s.Shares(g) {
			if len(share) > proto.MaxRanks {
				return s, proto.Invalidf("host %d would keep group %d in %d parts: the limit is %d", host, i, len(share), proto.MaxRanks)
			}
		}
	}
	return s, nil
}

// Tile returns a worker's. It has no layers if the stage has none of the group's.
func (s Split) Tile(g Group, stage, rank int) Tile {
	first, _ := slices.BinarySearch(g.Layers, s.Stages[stage])
	end := len(g.Layers)
	if stage+1 < len(s.Stages) {
		end, _ = slices.BinarySearch(g.Layers, s.Stages[stage+1])
	}
	return Tile{first, end - first, rank * g.Heads / s.Ranks, max(g.Heads/s.Ranks, 1)}
}

// Shares returns each host's, which may be empty.
func (s Split) Shares(g Group) []Share {
	shares := make([]Share, slices.Max(s.Hosts)+1)
	for worker, host := range s.Hosts {
		// Replicas are neighbours in a stage, so they follow each other on a host too.
		t, share := s.Tile(g, worker/s.Ranks, worker%s.Ranks), shares[host]
		if t.Layers > 0 && (len(share) == 0 || share[len(share)-1] != t) {
			shares[host] = append(share, t)
		}
	}
	return shares
}

// Namespace returns the name that the share's parts have in an identity's chunks.
func (s Share) Namespace(digest proto.Namespace) proto.Namespace {
	b := append([]byte("telpher share 1"), digest[:]...)
	for _, t := range s {
		for _, n := range [...]int{t.FirstLayer, t.Layers, t.FirstHead, t.Heads} {
			b = binary.LittleEndian.AppendUint64(b, uint64(n))
		}
	}
	sum := sha256.Sum256(b)
	copy(digest[len(proto.Stem{}):], sum[:])
	return digest
}

// A Part is one tile of a share.
type Part struct {
	Share Share
	Rank  int
}

// Tile returns the part's.
func (p Part) Tile() Tile { return p.Share[p.Rank] }

// Cover returns parts of a split's shares that have all of what is needed, and none of it twice.
// Where several hosts have a tile, it takes that of the share which has the most of use, and then the least else.
func Cover(shares []Share, needed Share) (parts []Part) {
	var offers [][]Part
	for _, share := range shares {
		var useful []Part
		for rank, t := range share {
			if slices.ContainsFunc(needed, func(n Tile) bool { return n.Common(t) > 0 }) {
				useful = append(useful, Part{share, rank})
			}
		}
		if len(useful) > 0 {
			offers = append(offers, useful)
		}
	}
	slices.SortStableFunc(offers, func(a, b []Part) int { return cmp.Or(len(b)-len(a), len(a[0].Share)-len(b[0].Share)) })
	taken := map[Tile]bool{}
	for _, p := range slices.Concat(offers...) {
		if !taken[p.Tile()] {
			taken[p.Tile()], parts = true, append(parts, p)
		}
	}
	return parts
}
