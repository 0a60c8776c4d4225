package mapped

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

func TestSidesThatShareMemoryAreFound(t *testing.T) {
	random, all := rand.New(rand.NewPCG(1, 2)), make([]byte, 120)
	for range 1000 {
		var sides [2][]*memory.Area
		owners := make([]int, len(all))
		for i := range 2 + random.IntN(5) {
			start, size := random.IntN(100), 1+random.IntN(20)
			sides[i%2] = append(sides[i%2], newArea(memory.Host, memory.Backing{Bytes: all[start:][:size]}, int64(size)))
			for at := range size {
				owners[start+at] |= 1 << (i % 2)
			}
		}
		testutil.Equal(t, "shared", shareMemory(sides[0], sides[1]), slices.Contains(owners, 3))
	}
}

func TestOnlyPagesApartOnOneGPUGoByIndex(t *testing.T) {
	a := newAgent(t)
	local, first := a.area("cuda/local", 64), func(yield func(uint32, int64) bool) { yield(0, 0) }
	for remote, want := range map[*memory.Area]bool{a.area("cuda/local", 64): true, local: false, a.area("cuda/pinned", 64): false} {
		pages := &transport.Pages{Locals: []*memory.Area{local}, Remotes: []transport.Remote{a.borrow(remote)}, Local: first, Remote: first, Bytes: 8}
		plan := testutil.Must(a.link().(transport.Indexer).PlanPages(pages))(t)
		if testutil.Equal(t, "a plan by index", plan != nil, want); want {
			plan.Close()
		}
	}
}
