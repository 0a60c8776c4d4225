package policy

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// A cache drives a Policy by chunk number, as an owner would.
type cache struct {
	Policy
	handles map[uint32]Handle
	aside   []uint32
}

func newCache(t testing.TB, name string) *cache {
	p, err := New(name)
	if err != nil {
		t.Fatal(err)
	}
	return &cache{Policy: p, handles: map[uint32]Handle{}}
}

func eachPolicy(t *testing.T, test func(t *testing.T, name string)) {
	for _, name := range Names() {
		t.Run(name, func(t *testing.T) { test(t, name) })
	}
}

func idOf(ref uint32) uint64 { return (uint64(ref) + 1) * 0x9e3779b97f4a7c15 }

func always(uint32) bool { return true }

// store adds the chunks of a request that are missing.
func (c *cache) store(request ...uint32) {
	parent := None
	for i, ref := range request {
		if c.handles[ref] == None {
			c.handles[ref] = c.Add(Chunk{Ref: ref, ID: idOf(ref), Parent: parent, Orphan: i > 0 && parent == None})
		}
		parent = c.handles[ref]
	}
}

func (c *cache) run(refs []uint32) []Handle {
	run := make([]Handle, len(refs))
	for i, ref := range refs {
		run[i] = c.handles[ref]
	}
	return run
}

func (c *cache) touch(refs ...uint32) { c.Touch(c.run(refs)) }

func (c *cache) remove(ref uint32) {
	c.Remove(c.handles[ref])
	c.aside = slices.DeleteFunc(c.aside, func(other uint32) bool { return other == ref })
	delete(c.handles, ref)
}

// evict restores what it has refused, as an owner does once that may go.
func (c *cache) evict(mayGo func(uint32) bool) (uint32, bool) {
	defer c.restore()
	return c.evictAndSetAside(mayGo)
}

func (c *cache) restore() {
	for _, ref := range slices.Backward(c.aside) {
		c.Restore(c.handles[ref])
	}
	c.aside = nil
}

func (c *cache) evictAndSetAside(mayGo func(uint32) bool) (uint32, bool) {
	ref, ok := c.Evict(func(ref uint32) bool {
		if !mayGo(ref) {
			c.aside = append(c.aside, ref)
		}
		return mayGo(ref)
	})
	if ok {
		delete(c.handles, ref)
	}
	return ref, ok
}

func (c *cache) drain(mayGo func(uint32) bool) (order []uint32) {
	for ref, ok := c.evict(mayGo); ok; ref, ok = c.evict(mayGo) {
		order = append(order, ref)
	}
	return order
}

func TestNew(t *testing.T) {
	if _, ok := newCache(t, "").Policy.(*adaptive); !ok || Names()[0] != "adaptive" {
		t.Error("the default is not adaptive")
	}
	if _, err := New("fifo"); err == nil || !strings.Contains(err.Error(), `"fifo": choose one of adaptive, lru`) {
		t.Errorf("got %v", err)
	}
}

// With no evidence yet, every policy is LRU.
func TestEvictionOrder(t *testing.T) {
	cases := map[string]struct {
		use  func(*cache)
		want []uint32
	}{
		"tails first": {func(c *cache) { c.store(1, 2, 3); c.store(4, 5) }, []uint32{3, 2, 1, 5, 4}},
		"a touched head stays": {
			func(c *cache) { c.store(1, 2, 3); c.store(4); c.touch(1, 2); c.store(1, 2, 5) }, []uint32{3, 4, 5, 2, 1}},
		"orphans first": {func(c *cache) {
			c.store(1, 2)
			c.handles[3] = c.Add(Chunk{Ref: 3, ID: idOf(3), Orphan: true})
			c.store(3, 4)
		}, []uint32{4, 3, 2, 1}},
		"an orphan's parent returns": {func(c *cache) {
			c.store(9)
			c.handles[2] = c.Add(Chunk{Ref: 2, ID: idOf(2), Orphan: true})
			c.store(2, 3)
			c.store(1)
			c.touch(1, 2, 3)
		}, []uint32{9, 3, 2, 1}},
		"parents learned after a restart": {
			func(c *cache) { c.store(1); c.store(2); c.store(3); c.store(4); c.touch(1, 2, 3) }, []uint32{4, 3, 2, 1}},
		"an inner chunk is removed": {func(c *cache) { c.store(1, 2, 3); c.store(4); c.remove(2); c.store(5); c.touch(1) }, []uint32{3, 4, 5, 1}},
		"a chunk is named twice":    {func(c *cache) { c.store(1, 2); c.store(3); c.touch(1, 1, 2, 1) }, []uint32{3, 2, 1}},
		"handles that name nothing": {func(c *cache) {
			c.store(1)
			c.store(2)
			c.Touch([]Handle{None, -1, 1 << 30})
			c.Touch(nil)
			c.Remove(None)
			c.Remove(1 << 30)
		}, []uint32{1, 2}},
	}
	eachPolicy(t, func(t *testing.T, name string) {
		for title, test := range cases {
			c := newCache(t, name)
			test.use(c)
			if got := c.drain(always); !slices.Equal(got, test.want) {
				t.Errorf("%s: evicted %v, want %v", title, got, test.want)
			}
		}
	})
}

func TestHeldTailsComeBeforeTheirAncestorsOnceReleased(t *testing.T) {
	eachPolicy(t, func(t *testing.T, name string) {
		c := newCache(t, name)
		c.store(1, 2, 3, 4)
		if ref, _ := c.evict(func(ref uint32) bool { return ref < 4 }); ref != 3 {
			t.Errorf("evicted %d, want the deepest chunk that may go", ref)
		}
		if got := c.drain(always); len(got) != 3 || slices.Index(got, 2) > slices.Index(got, 1) {
			t.Errorf("evicted %v", got)
		}
	})
}

func TestAnyNumberOfRefusalsIsSteppedOver(t *testing.T) {
	eachPolicy(t, func(t *testing.T, name string) {
		const chunks = 3 << 13
		c := newCache(t, name)
		for ref := range uint32(chunks) {
			c.store(ref)
		}
		for _, want := range []uint32{chunks - 1, chunks / 2} {
			if got := c.drain(func(ref uint32) bool { return ref == want }); !slices.Equal(got, []uint32{want}) {
				t.Errorf("evicted %v, want %d", got, want)
			}
		}
	})
}

// Random runs make cycles of parents, among other things.
func TestAnyCallsLeaveEveryChunkEvictable(t *testing.T) {
	eachPolicy(t, func(t *testing.T, name string) {
		rapid.Check(t, func(r *rapid.T) {
			c := newCache(t, name)
			ref := rapid.Uint32Range(0, 24)
			refs := rapid.SliceOfN(ref, 0, 8)
			r.Repeat(map[string]func(*rapid.T){
				"store":   func(r *rapid.T) { c.store(refs.Draw(r, "request")...) },
				"touch":   func(r *rapid.T) { c.touch(refs.Draw(r, "run")...) },
				"demote":  func(r *rapid.T) { c.Demote(c.run(refs.Draw(r, "run"))) },
				"remove":  func(r *rapid.T) { c.remove(ref.Draw(r, "ref")) },
				"restore": func(*rapid.T) { c.restore() },
				"evict": func(r *rapid.T) {
					held := rapid.Uint32().Draw(r, "held")
					mayGo := func(ref uint32) bool { return held>>ref&1 == 0 }
					resident := slices.DeleteFunc(slices.Collect(maps.Keys(c.handles)), func(ref uint32) bool { return slices.Contains(c.aside, ref) })
					got, ok := c.evictAndSetAside(mayGo)
					if ok != slices.ContainsFunc(resident, mayGo) || ok && (!mayGo(got) || !slices.Contains(resident, got)) {
						r.Fatalf("evicted %d, %v of %v", got, ok, resident)
					}
				},
			})
			c.restore()
			want := slices.Sorted(maps.Keys(c.handles))
			if got := slices.Sorted(slices.Values(c.drain(always))); !slices.Equal(got, want) {
				r.Fatalf("evicted %v, want %v", got, want)
			}
			if a, ok := c.Policy.(*adaptive); ok && a.nodes.free.len != a.nodes.values.len-1 {
				r.Fatalf("%d of %d nodes are free", a.nodes.free.len, a.nodes.values.len-1)
			}
		})
	})
}

func TestHeldChunksAreAskedAboutOnce(t *testing.T) {
	const held, evictions = 2000, 1000
	eachPolicy(t, func(t *testing.T, name string) {
		c := newCache(t, name)
		for ref := range uint32(held + evictions) {
			c.store(ref)
		}
		asked := 0
		for range evictions {
			ref, _ := c.Evict(func(ref uint32) bool { asked++; return ref >= held })
			delete(c.handles, ref)
		}
		if len(c.handles) != held || asked != held+evictions {
			t.Errorf("asked %d times, and %d chunks are left", asked, len(c.handles))
		}
	})
}
