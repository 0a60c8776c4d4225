package kvcache_test

import (
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

func TestBytesComeBackFromEachTier(t *testing.T) {
	shapes := map[string][]kvcache.Group{
		"one group":      model().Groups,
		"pages of 4,100": {{PageBytes: []int64{4100, 4100, 4100}, ChunkBlocks: 16}},
		"unequal groups": {{PageBytes: []int64{1, 513, 32 * KiB}, ChunkBlocks: 3}, {PageBytes: []int64{700_001}, ChunkBlocks: 2}},
	}
	for name, groups := range shapes {
		for _, direct := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s, direct %v", name, direct), func(t *testing.T) {
				everywhere(t, func(s *site) {
					s.openDir(kvcache.Options{DirectIO: direct})
					e, keys := s.attach(kvcache.Identity{Model: name, Groups: groups}, 0, 4), prompt("a", 3)
					testutil.Equal(s, "before", e.tiers(keys), "nnn")
					e.store(keys)
					testutil.Equal(s, "stored", e.tiers(keys), "rrr")
					e.load(keys, kvcache.RAM)

					s.openDir(kvcache.Options{DirectIO: direct})
					e.reattach()
					testutil.Equal(s, "reopened", e.tiers(keys), "ddd")
					e.load(keys, kvcache.Disk)
					e.load(keys, kvcache.RAM)
				})
			})
		}
	}
}

func TestFileSystemThatRefusesDirectIO(t *testing.T) {
	everywhere(t, func(s *site) {
		var refused atomic.Int64
		s.faults.set(func(c call) error {
			if c.flags&unix.O_DIRECT == 0 {
				return nil
			}
			refused.Add(1)
			return unix.EINVAL
		})
		s.openDir(kvcache.Options{DirectIO: true})
		e, keys := s.attach(model(), 0, 4), prompt("a", 4)
		e.store(keys)
		s.openDir(kvcache.Options{DirectIO: true})
		e.reattach()
		e.load(keys, kvcache.Disk)
		if refused.Load() < 2 {
			s.Errorf("direct I/O was tried %d times, want once for writing and once for reading", refused.Load())
		}
	})
}

func TestFileIsHardlyLargerThanItsChunk(t *testing.T) {
	everywhere(t, func(s *site) {
		s.openDir(kvcache.Options{})
		keys := prompt("a", 1)
		s.attach(model(), 0, 1).store(keys)
		s.flush()
		info := testutil.Must(os.Stat(s.fileOf(keys[0])))(s)
		testutil.Equal(s, "size", info.Size(), chunkBytes+4*KiB)
		testutil.Equal(s, "mode", info.Mode(), 0o600)
	})
}

func TestPaddingCarriesNoOtherChunk(t *testing.T) {
	everywhere(t, func(s *site) {
		s.openDir(kvcache.Options{RAMBytes: chunkBytes})
		s.attach(model(), 0, 1).store(prompt("secret", 1))
		keys := prompt("short", 1)
		s.attach(kvcache.Identity{Model: "short", Groups: []kvcache.Group{{PageBytes: []int64{10}, ChunkBlocks: 1}}}, 0, 1).store(keys)
		s.flush()
		testutil.Equal(s, "padding", strings.Trim(string(testutil.Must(os.ReadFile(s.fileOf(keys[0])))(s)[4*KiB+10:]), "\x00"), "")
	})
}

func TestPartOfAChunk(t *testing.T) {
	everywhere(t, func(s *site) {
		identity := kvcache.Identity{Model: "m", Groups: []kvcache.Group{{PageBytes: []int64{4100, 96, 8 * KiB}, ChunkBlocks: 16}}}
		s.openDir(kvcache.Options{})
		e, keys := s.attach(identity, 0, 3), prompt("a", 3)
		e.store(keys)
		s.openDir(kvcache.Options{})
		e.reattach()
		for range 2 { // From the files, and then from the arena.
			_, err := e.tryLoad([]kvcache.Chunk{
				{Key: keys[0], Blocks: []int{40, 2, 17}},
				{Key: keys[1], FirstBlock: 13, Blocks: []int{5, 47, 0}},
				{Key: keys[2], FirstBlock: 7, Blocks: []int{9}},
			})
			testutil.Check(s, err)
		}
	})
}

func TestAHitNeedsEveryRankAndGroup(t *testing.T) {
	everywhere(t, func(s *site) {
		identity := model()
		identity.Ranks = 2
		identity.Groups = append(identity.Groups, kvcache.Group{PageBytes: []int64{576}, ChunkBlocks: 4, Replicated: true})
		s.openDir(kvcache.Options{})
		first, second, keys := s.attach(identity, 0, 2), s.attach(identity, 1, 2), prompt("a", 2)

		second.store(keys)
		testutil.Equal(s, "both groups", first.tiers(keys), "nn")
		testutil.Equal(s, "the replicated group", first.tiers(keys, 1), "rr")
		first.store(keys[:1])
		testutil.Equal(s, "both groups", first.tiers(keys), "rn")
		first.store(keys)
		s.flush()
		testutil.Equal(s, "files", len(s.usage().Files), 2*(2+1))

		s.openDir(kvcache.Options{})
		first.reattach()
		second.reattach()
		first.load(keys, kvcache.Disk)
		testutil.Equal(s, "with one rank in RAM", first.tiers(keys), "dd")
		second.load(keys, kvcache.NoTier)
		testutil.Equal(s, "with both ranks in RAM", first.tiers(keys), "rr")
	})
}

func TestPrefixAndKeyByKey(t *testing.T) {
	everywhere(t, func(s *site) {
		s.open(kvcache.Options{})
		e, keys := s.attach(model(), 0, 40), prompt("a", 70)
		e.store(keys[:35])
		e.store(keys[36:])
		prefix, each := e.lookup(keys, kvcache.LookupOptions{}), e.lookup(keys, kvcache.LookupOptions{Each: true})
		testutil.Equal(s, "prefix", fmt.Sprint(prefix.Prefix, len(prefix.Tiers)), "35 35")
		testutil.Equal(s, "each", fmt.Sprint(each.Prefix, len(each.Tiers), each.Tiers[34], each.Tiers[35], each.Tiers[36]), "35 70 ram none ram")
		testutil.Equal(s, "no keys", e.lookup(nil, kvcache.LookupOptions{}).Prefix, 0)
		testutil.Equal(s, "hits", s.stats().RAMHits, 35+69)

		results, err := e.tryLoad(e.chunks(keys[34:37]))
		testutil.WantError(s, err, kvcache.ErrNotFound, keys[35].String())
		testutil.Equal(s, "its neighbours", fmt.Sprint(results[0], results[2]), "{<nil> ram} {<nil> ram}")
	})
}

func TestAnotherIdentityMisses(t *testing.T) {
	changes := map[string]func(*kvcache.Identity){
		"model":        func(id *kvcache.Identity) { id.Model = "other" },
		"weights":      func(id *kvcache.Identity) { id.Weights = "v2" },
		"data type":    func(id *kvcache.Identity) { id.DataType = "float16" },
		"ranks":        func(id *kvcache.Identity) { id.Ranks = 2; id.Groups[0].Replicated = true },
		"RoPE":         func(id *kvcache.Identity) { id.Extra = map[string]string{"rope_theta": "1e6"} },
		"pages":        func(id *kvcache.Identity) { id.Groups[0].PageBytes = []int64{8 * KiB} },
		"chunk length": func(id *kvcache.Identity) { id.Groups[0].ChunkBlocks = 4 },
		"field bounds": func(id *kvcache.Identity) { id.Model, id.Weights = "mode", "l" },
	}
	everywhere(t, func(s *site) {
		s.openDir(kvcache.Options{})
		e, keys := s.attach(model(), 0, 2), prompt("a", 2)
		e.store(keys)
		s.openDir(kvcache.Options{})
		for name, change := range changes {
			identity := model()
			change(&identity)
			e.namespace = testutil.Must(s.cache.Namespace(identity))(s)
			testutil.Equal(s, name, e.tiers(keys), "nn")
		}
		e.reattach()
		testutil.Equal(s, "the same identity", e.tiers(keys), "dd")
	})
}

// The digest names stored files. If this fails, users' caches have been lost.
func TestDigestNeverChanges(t *testing.T) {
	cache := testutil.Must(kvcache.Open(t.Context(), kvcache.Options{RAMBytes: MiB}))(t)
	defer cache.Close(t.Context())
	identity := model()
	identity.Weights, identity.Ranks, identity.Extra = "w", 2, map[string]string{"b": "2", "a": "1"}
	testutil.Equal(t, "digest", testutil.Must(cache.Namespace(identity))(t).String(), "4534d07e4c5ced9f86cd992054ba5536")
}

func TestPrefixManyTimesTheArena(t *testing.T) {
	everywhere(t, func(s *site) {
		s.openDir(kvcache.Options{RAMBytes: 4 * chunkBytes})
		e, keys := s.attach(model(), 0, 60), prompt("a", 60)
		e.store(keys)
		match := e.lookup(keys, kvcache.LookupOptions{Hold: time.Hour})
		defer match.Release()
		testutil.Equal(s, "prefix", match.Prefix, 60)
		e.load(keys, kvcache.NoTier)
		testutil.Equal(s, "rates are known", match.Rate(kvcache.Disk) == 0 && e.lookup(keys, kvcache.LookupOptions{}).Rate(kvcache.Disk) > 0, true)
		testutil.Equal(s, "rate of RAM is known", e.lookup(keys, kvcache.LookupOptions{}).Rate(kvcache.RAM) > 0, true)
	})
}

func TestMixedSizesShareTheArena(t *testing.T) {
	everywhere(t, func(s *site) {
		s.open(kvcache.Options{RAMBytes: 16 * chunkBytes})
		small := s.attach(model(), 0, 1)
		var kept []kvcache.Key
		for i := range 16 {
			keys := prompt(fmt.Sprint(i), 1)
			if small.store(keys); i%2 == 0 {
				kept = append(kept, keys...)
			}
		}
		// Every other place is held, so the large chunk has to take the eight between them.
		defer small.lookup(kept, kvcache.LookupOptions{Hold: time.Hour, Each: true}).Release()
		large := s.attach(kvcache.Identity{Model: "large", Groups: []kvcache.Group{{PageBytes: []int64{50_000, 81_000}, ChunkBlocks: 4}}}, 0, 1)
		keys := prompt("large", 1)
		large.store(keys)
		large.load(keys, kvcache.RAM)
		_, err := large.tryLoad([]kvcache.Chunk{{Key: keys[0], FirstBlock: 1, Blocks: []int{3, 0}}})
		testutil.Check(s, err)
		small.load(kept[3:4], kvcache.RAM)
	})
}
