package split

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

// anySplit puts its workers on up to four hosts, in any order.
func anySplit(t *testing.T, random *rand.Rand, g Group) Split {
	s := Split{Ranks: 1 << random.IntN(5), Stages: []int{0}}
	for range random.IntN(4) {
		s.Stages = append(s.Stages, slices.Max(s.Stages)+1+random.IntN(3))
	}
	workers := s.Ranks * len(s.Stages)
	for hosts := min(1+random.IntN(4), workers); len(s.Hosts) < workers; {
		s.Hosts = append(s.Hosts, random.IntN(hosts))
	}
	parsed := testutil.Must(Parse(s.String(), []Group{g}))(t)
	if !reflect.DeepEqual(parsed, s) {
		t.Fatalf("%v came back as %v", s, parsed)
	}
	return s
}

func TestACoverHasEachWorkersRowsOnce(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		g := Group{Layers: []int{0, 1, 1, 2, 5, 6, 6}[random.IntN(7):], Heads: 1 << random.IntN(5)}
		ours, theirs := anySplit(t, random, g), anySplit(t, random, g)
		for worker, host := range ours.Hosts {
			needed, tile := ours.Shares(g)[host], ours.Tile(g, worker/ours.Ranks, worker%ours.Ranks)
			for cell := range tile.Layers * tile.Heads {
				count := 0
				for _, part := range Cover(theirs.Shares(g), needed) {
					count += part.Tile().Common(Tile{tile.FirstLayer + cell/tile.Heads, 1, tile.FirstHead + cell%tile.Heads, 1})
				}
				testutil.Equal(t, fmt.Sprint("parts that have a head of ", ours, " in ", theirs), count, 1)
			}
			for _, part := range Cover(ours.Shares(g), needed) {
				if !slices.Equal(part.Share, needed) {
					t.Fatalf("host %d of %v would use the share %v, and not its own", host, ours, part.Share)
				}
			}
		}
	}
}

func TestTheLargestSplitFitsARecord(t *testing.T) {
	s := Split{Ranks: 1}
	for i := range MaxWorkers {
		s.Stages, s.Hosts = append(s.Stages, 127*i), append(s.Hosts, MaxWorkers-1)
	}
	testutil.Check(t, (&proto.Record{Split: testutil.Must(s.Complete(nil))(t).String()}).Check())
	s.Stages, s.Hosts = append(s.Stages, 1<<16), nil
	testutil.WantError(t, testutil.ErrOf(s.Complete(nil)), proto.ErrInvalid, "512 workers")
}

func TestAHostKeepsAGroupInNoMorePartsThanAShelfHas(t *testing.T) {
	s, g := Split{Ranks: 64, Stages: []int{0, 1}}, Group{Layers: []int{0, 1}, Heads: 64}
	testutil.WantError(t, testutil.ErrOf(s.Complete([]Group{g})), proto.ErrInvalid, "128 parts")
	g.Heads = 32
	testutil.Must(s.Complete([]Group{g}))(t)
}
