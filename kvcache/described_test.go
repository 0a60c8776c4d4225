package kvcache_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/rowtest"
	"github.com/telpher-io/telpher/kvcache"
)

func anyRequest(random *rand.Rand, name string) request {
	return request{keys: prompt(name, 3), lastRows: random.IntN(2) * random.IntN(24), firstBlock: random.IntN(2) * random.IntN(24), byLayer: random.IntN(2) == 0}
}

func TestASplitLoadsWhatItStoredIntoAnyLayout(t *testing.T) {
	everywhere(t, func(s *site) {
		s.open(kvcache.Options{})
		random := rand.New(rand.NewPCG(5, 6))
		for round := range 4 {
			from, to, r := anyShape(random), anyShape(random), anyRequest(random, fmt.Sprint(round))
			to.ranks, to.stages, to.secondHost = from.ranks, from.stages, from.secondHost
			s.deploy(hybrid(), from).store(r)
			if err := s.deploy(hybrid(), to).serve(r); err != nil {
				s.Fatalf("from %+v to %+v: %v", from, to, err)
			}
		}
	})
}

func TestALookupAnswersForItsOwnHostsWorkers(t *testing.T) {
	onHost(t, func(s *site) {
		s.open(kvcache.Options{})
		two := plainShape(2, 3)
		two.secondHost = 3
		d, r := s.deploy(hybrid(), two), request{keys: prompt("a", 2)}
		for i, want := range []string{"0 0", "0 0", "2 0", "2 2"} {
			d.store(r, d.workers[i])
			testutil.Equal(s, "the hosts' hits", fmt.Sprint(d.hits(0, r.keys), d.hits(1, r.keys)), want)
		}
	})
}

func TestReplicasOfAHeadAreStoredOnce(t *testing.T) {
	onHost(t, func(s *site) {
		s.open(kvcache.Options{NoCompression: true})
		d := s.deploy(hybrid(), plainShape(8))
		d.store(request{keys: prompt("a", 1)})
		testutil.Equal(s, "the stored bytes", s.stats().StoredBytes, 4*8*48*64+4*2*24*70)
	})
}

func TestTheDigestHasWhatDecidesTheValues(t *testing.T) {
	onHost(t, func(s *site) {
		s.open(kvcache.Options{})
		digest := func(change func(*kvcache.Identity)) string {
			id := hybrid()
			change(&id)
			return testutil.Must(s.cache.Namespace(id))(s).String()
		}
		seen := map[string]bool{digest(func(*kvcache.Identity) {}): true}
		testutil.Equal(s, "another split is the same identity", seen[digest(func(id *kvcache.Identity) {
			id.Label, id.Ranks, id.Stages, id.Hosts, id.Host = "other", 2, []int{0, 2}, []int{0, 0, 1, 1}, 1
		})], true)
		for i, change := range []func(*kvcache.Identity){
			func(id *kvcache.Identity) { id.Weights = "other" },
			func(id *kvcache.Identity) { id.Extra = map[string]string{"rope": "1"} },
			func(id *kvcache.Identity) { id.Groups[0].Layers[3] = 5 },
			func(id *kvcache.Identity) { id.Groups[1].Heads = 1 },
			func(id *kvcache.Identity) { id.Groups[1].RowBytes = 72 },
			func(id *kvcache.Identity) { id.Groups[1].ChunkRows = 48 },
		} {
			if other := digest(change); seen[other] {
				s.Errorf("change %d leaves the digest", i)
			} else {
				seen[other] = true
			}
		}
	})
}

// docs/reference/formats.md has these two names.
func TestTheNamesOfTheManualsExample(t *testing.T) {
	onHost(t, func(s *site) {
		s.openDir(kvcache.Options{})
		d, keys := s.deploy(kvcache.Identity{Model: "m", Groups: []kvcache.Group{{Layers: []int{0, 1}, Heads: 2, RowBytes: 512, ChunkRows: 256}}}, plainShape(2)), prompt("a", 1)
		d.store(request{keys: keys})
		s.flush()
		testutil.Equal(s, "the digest", d.hosts[0].String(), "cf6b0f9b8f5e5f3c2c8d62e593cb2ef7")
		testutil.WantWords(s, s.fileOf(keys[0]), "/cf6b0f9b8f5e5f3c584a4d4c0ff74032-")
	})
}

func TestDescriptionsThatDoNotFitAreRefused(t *testing.T) {
	onHost(t, func(s *site) {
		s.open(kvcache.Options{})
		for cause, change := range map[string]func(*kvcache.Identity){
			"one is described and one opaque": func(id *kvcache.Identity) { id.Groups[1] = model().Groups[0] },
			"cannot have PageBytes":           func(id *kvcache.Identity) { id.Groups[0].Replicated = true },
			"4 layers of 0 heads":             func(id *kvcache.Identity) { id.Groups[0].Heads = 0 },
			"want ascending numbers":          func(id *kvcache.Identity) { id.Groups[0].Layers[0] = 3 },
			"rows of 0 bytes":                 func(id *kvcache.Identity) { id.Groups[0].RowBytes = 0 },
			"-1 rows in a chunk":              func(id *kvcache.Identity) { id.Groups[0].ChunkRows = -1 },
			"the limit is":                    func(id *kvcache.Identity) { id.Groups[0].RowBytes = 1 << 30 },
			"more than the arena's":           func(id *kvcache.Identity) { id.Groups[0].RowBytes = 1 << 20 },
			"8 heads for 3 ranks":             func(id *kvcache.Identity) { id.Ranks = 3 },
			"rising numbers from 0":           func(id *kvcache.Identity) { id.Stages = []int{0, 2, 2} },
			"hosts for 1 workers":             func(id *kvcache.Identity) { id.Ranks, id.Hosts = 2, []int{0} },
			"want numbers from 0 to 1":        func(id *kvcache.Identity) { id.Ranks, id.Hosts = 2, []int{0, 2} },
			"host 1 has no worker":            func(id *kvcache.Identity) { id.Host = 1 },
			"are for described groups":        func(id *kvcache.Identity) { id.Groups, id.Stages = model().Groups, []int{0, 1} },
		} {
			id := hybrid()
			change(&id)
			testutil.WantError(s, testutil.ErrOf(s.cache.Namespace(id)), kvcache.ErrInvalid, cause)
		}

		first := plainShape(2, 3)
		first.secondHost = 2
		d := s.deploy(hybrid(), first)
		testutil.WantError(s, testutil.ErrOf(d.hosts[0].Lookup(s.Context(), nil, kvcache.LookupOptions{Groups: []int{1}})), kvcache.ErrInvalid, "host 0 has no layer")
		for cause, change := range map[string]func(*kvcache.Layout, *kvcache.Tensor){
			"stage 2":                    func(l *kvcache.Layout, _ *kvcache.Tensor) { l.Stage = 2 },
			"1 in the identity's stage":  func(l *kvcache.Layout, _ *kvcache.Tensor) { l.Stage = 1 },
			"does not divide a chunk's":  func(_ *kvcache.Layout, t *kvcache.Tensor) { t.BlockRows = 5 },
			"and the group's first of 8": func(_ *kvcache.Layout, t *kvcache.Tensor) { t.BlockRows = 4 },
			"and 63 for":                 func(_ *kvcache.Layout, t *kvcache.Tensor) { t.RowStride = 63 },
			", 64 and":                   func(_ *kvcache.Layout, t *kvcache.Tensor) { t.HeadStride = 64 },
			"strides of 512,":            func(_ *kvcache.Layout, t *kvcache.Tensor) { t.Stride = 512 },
			"strides of -1,":             func(_ *kvcache.Layout, t *kvcache.Tensor) { t.Stride = -1 },
			"4611686018427387904":        func(_ *kvcache.Layout, t *kvcache.Tensor) { t.RowStride = 1 << 62 },
			"has 0 bytes":                func(_ *kvcache.Layout, t *kvcache.Tensor) { t.Memory = device.Memory{} },
		} {
			layout := d.workers[0].layout
			layout.Groups = [][]kvcache.Tensor{append([]kvcache.Tensor(nil), layout.Groups[0]...), nil}
			change(&layout, &layout.Groups[0][1])
			testutil.WantError(s, testutil.ErrOf(d.hosts[0].Attach(layout)), kvcache.ErrInvalid, cause)
		}
		for cause, c := range map[string]kvcache.Chunk{
			"this worker has no tensors": {Group: 1, Blocks: []int{0, 1, 2}},
			"49 rows":                    {Rows: 49, Blocks: []int{0, 1, 2, 3, 4, 5, 6}},
			"a store needs all 2":        {Rows: 9, Blocks: []int{0, 1, 2}},
		} {
			c.Key = prompt("a", 1)[0]
			testutil.WantError(s, testutil.ErrOf(d.workers[0].Store(s.Context(), []kvcache.Chunk{c}, kvcache.JobOptions{})), kvcache.ErrInvalid, cause)
		}
	})
}

func TestATensorIsDenseHeadAfterHeadByDefault(t *testing.T) {
	onHost(t, func(s *site) {
		s.open(kvcache.Options{})
		d, r := s.deploy(hybrid(), plainShape(1)), request{keys: prompt("a", 2)}
		d.store(r)
		w := d.workers[0]
		for g := range w.places {
			w.places[g].Arrange(rowtest.HeadMajor, func() int64 { return 0 })
			for i := range w.layout.Groups[g] {
				w.layout.Groups[g][i] = kvcache.Tensor{Memory: testutil.Must(w.memory[g].Slice(w.places[g].Tensor(i)))(s), BlockRows: d.blockRows}
			}
		}
		d.reattach()
		testutil.Check(s, d.serve(r))
	})
}

func TestOpaqueChunksMayBeShortAndGroupsLeftOut(t *testing.T) {
	everywhere(t, func(s *site) {
		s.openDir(kvcache.Options{})
		id, keys := model(), prompt("a", 1)
		id.Groups = append(id.Groups, id.Groups[0])
		e := s.attachKV(id, 1)
		e.layout.Groups[0] = nil
		e.reattach()
		short := []kvcache.Chunk{{Key: keys[0], Group: 1, Blocks: []int{5, 0, 2}, Rows: 3}}
		e.compute(short)
		testutil.Must(testutil.Must(e.worker.Store(s.Context(), short, kvcache.JobOptions{Wait: true}))(s).Wait(s.Context()))(s)
		testutil.Equal(s, "the stored bytes", s.stats().StoredBytes, 3*chunkBytes/8)
		s.openDir(kvcache.Options{})
		e.reattach()
		testutil.Equal(s, "the groups' tiers", e.tiers(keys, 0)+e.tiers(keys, 1), "nd")
		short[0].FirstBlock, short[0].Blocks = 1, []int{7, 1}
		testutil.Must(e.tryLoad(short))(s)
		short[0].Rows = 4
		testutil.WantError(s, testutil.ErrOf(e.tryLoad(short)), kvcache.ErrInvalid, "bytes for this part")
		short[0].Group = 0
		testutil.WantError(s, testutil.ErrOf(e.worker.Load(s.Context(), short, kvcache.JobOptions{})), kvcache.ErrInvalid, "no tensors")
	})
}
