package policy

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// treePath is a request in a tree where chunk n follows chunk n/4. Small numbers are the popular ones.
func treePath(r *rand.Rand) (request []uint32) {
	for ref := 1 + r.Uint32N(1<<(4+r.IntN(16))); ref > 0; ref /= 4 {
		request = append(request, ref)
	}
	slices.Reverse(request)
	return request
}

func (c *cache) lookUp(request []uint32) {
	if missing := slices.IndexFunc(request, func(ref uint32) bool { return c.handles[ref] == None }); missing >= 0 {
		request = request[:missing]
	}
	c.touch(request...)
}

func TestAncestorsOutliveTheirDescendants(t *testing.T) {
	c, r := newCache(t, "adaptive"), rand.New(rand.NewPCG(1, 1))
	for range 10_000 {
		request := treePath(r)
		c.lookUp(request[r.IntN(2)%len(request):]) // some runs leave out the root
		c.store(request...)
		held := request[len(request)-1]
		for len(c.handles) > 300 {
			ref, _ := c.evict(func(ref uint32) bool { return ref != held })
			for child := ref * 4; child < ref*4+4; child++ {
				if c.handles[child] != None {
					t.Fatalf("evicted %d and kept its child %d", ref, child)
				}
			}
		}
	}
}

// known counts resident and remembered chunks as the census should have them.
func known(a *adaptive) (counts [ages + 1][classes]int32) {
	for h := range Handle(a.nodes.values.len) {
		if n := a.nodes.at(h); n.resident {
			counts[a.census.age(n.stamp)][n.profile.class()]++
		}
	}
	for i := range a.history.buckets.len {
		for _, g := range a.history.buckets.at(i) {
			if g.tag != 0 {
				counts[a.census.age(g.stamp(a.census.now))][g.profile().class()]++
			}
		}
	}
	return counts
}

func TestHistoryIsBoundedAndTheCensusExact(t *testing.T) {
	c, r := newCache(t, "adaptive"), rand.New(rand.NewPCG(2, 2))
	a := c.Policy.(*adaptive)
	a.census.now = 1<<stampBits - 5000 // the ghosts' stamps wrap on the way
	for i := range uint32(12_000) {
		request := treePath(r)
		for j := range uint32(10) {
			request = append(request, 1<<24+i*10+j)
		}
		c.lookUp(request)
		c.store(request...)
		for len(c.handles) > 500 {
			c.evict(always)
		}
	}
	if a.history.buckets.len != minBuckets || a.history.ghosts < minBuckets*ways*9/10 {
		t.Errorf("%d ghosts in %d buckets, want %d nearly full", a.history.ghosts, a.history.buckets.len, minBuckets)
	}
	want := known(a)
	for age := range ages {
		if got := a.census.cohort(age).byClass; got != want[age] {
			t.Fatalf("the census has %v at age %d, want %v", got, age, want[age])
		}
	}
}

func TestGhostsAreDroppedBeforeTheirStampsWrap(t *testing.T) {
	var h history
	h.buckets.push([ways]ghost{})
	for tag := range uint32(100) {
		h.put(&node{tag: tag + 1, stamp: 7}, 7, 0)
	}
	for now := int64(maxGhostAge - maxBuckets); now < 1<<stampBits && h.ghosts > 0; now++ {
		h.sweep(now, func(g ghost) {
			if g.stamp(now) != 7 || now < maxGhostAge {
				t.Fatalf("at %d, dropped a ghost of %d", now, g.stamp(now))
			}
		})
	}
	if h.ghosts != 0 {
		t.Errorf("%d ghosts are left", h.ghosts)
	}
}

func TestRepeatedLookupsAreOneUse(t *testing.T) {
	c := newCache(t, "adaptive")
	a := c.Policy.(*adaptive)
	c.store(1, 2, 3)
	c.store(4)
	c.touch(1)
	before := a.census.now
	c.touch(2)
	c.touch(3)
	if a.census.now != before {
		t.Error("a lookup made a chunk at a time counts as several requests")
	}
	c.touch(1, 2, 3)
	if got := a.nodes.at(c.handles[3]).profile; got != reusedOnce {
		t.Errorf("profile %d, want %d", got, reusedOnce)
	}
}
