package kvcache_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

func TestWrongChunksMoveNothing(t *testing.T) {
	everywhere(t, func(s *site) {
		s.open(kvcache.Options{})
		e, stored, fresh := s.attach(model(), 0, 2), prompt("a", 2), prompt("b", 2)
		e.store(stored)
		e.compute(nil)
		for words, spoil := range map[string]func(c *kvcache.Chunk){
			"block id 16":           func(c *kvcache.Chunk) { c.Blocks[3] = 16 },
			"block id -1":           func(c *kvcache.Chunk) { c.Blocks[0] = -1 },
			"group 1":               func(c *kvcache.Chunk) { c.Group = 1 },
			"key is zero":           func(c *kvcache.Chunk) { c.Key = kvcache.Key{} },
			"its own parent":        func(c *kvcache.Chunk) { c.Parent = c.Key },
			"0 blocks":              func(c *kvcache.Chunk) { c.Blocks = nil },
			"8 blocks from block 1": func(c *kvcache.Chunk) { c.FirstBlock = 1 },
			"from block -1":         func(c *kvcache.Chunk) { c.FirstBlock = -1 },
		} {
			stores, loads := e.chunks(fresh), e.chunks(stored)
			spoil(&stores[1])
			spoil(&loads[1])
			_, err := e.worker.Store(s.Context(), stores, kvcache.JobOptions{})
			testutil.WantError(s, err, kvcache.ErrInvalid, "chunk 1", words)
			_, err = e.worker.Load(s.Context(), loads, kvcache.JobOptions{})
			testutil.WantError(s, err, kvcache.ErrInvalid, "chunk 1", words)
		}
		_, err := e.worker.Store(s.Context(), []kvcache.Chunk{{Key: fresh[0], Blocks: []int{1, 2}}}, kvcache.JobOptions{})
		testutil.WantError(s, err, kvcache.ErrInvalid, "2 blocks", "needs all 8")
		_, err = e.worker.Load(s.Context(), []kvcache.Chunk{{Key: stored[0], Blocks: []int{5}}, {Key: stored[1], Blocks: []int{5}}}, kvcache.JobOptions{})
		testutil.WantError(s, err, kvcache.ErrInvalid, "block id 5 is loaded into twice")

		e.verify(nil)
		testutil.Equal(s, "stored by mistake", e.tiers(fresh), "nn")
		e.load(stored, kvcache.RAM)
	})
}

func TestWrongIdentitiesLayoutsAndLookups(t *testing.T) {
	everywhere(t, func(s *site) {
		s.openDir(kvcache.Options{RAMBytes: 4 * MiB, CapacityBytes: 2 * MiB})
		for words, spoil := range map[string]func(*kvcache.Identity){
			"no Model":                func(id *kvcache.Identity) { id.Model = "" },
			"65 ranks":                func(id *kvcache.Identity) { id.Ranks = 65 },
			"0 groups":                func(id *kvcache.Identity) { id.Groups = nil },
			"0 tensors":               func(id *kvcache.Identity) { id.Groups[0].PageBytes = nil },
			"pages of -4 bytes":       func(id *kvcache.Identity) { id.Groups[0].PageBytes[1] = -4 },
			"-2 blocks":               func(id *kvcache.Identity) { id.Groups[0].ChunkBlocks = -2 },
			"the limit is":            func(id *kvcache.Identity) { id.Groups[0].PageBytes[0] = 8 << 30 },
			"the capacity of 2.0 MiB": func(id *kvcache.Identity) { id.Ranks = 64 },
		} {
			identity := model()
			spoil(&identity)
			_, err := s.cache.Namespace(identity)
			testutil.WantError(s, err, kvcache.ErrInvalid, words)
		}

		e := s.attach(model(), 0, 1)
		other := testutil.Must(device.Open("host:1"))(s)
		defer other.Close()
		good := e.layout.Groups[0][0]
		with := func(t kvcache.Tensor) kvcache.Layout { return kvcache.Layout{Groups: [][]kvcache.Tensor{{good, t}}} }
		for words, layout := range map[string]kvcache.Layout{
			"rank 1":                {Rank: 1, Groups: e.layout.Groups},
			"0 groups":              {},
			"1 tensors":             {Groups: [][]kvcache.Tensor{{good}}},
			"tensor 1 has 0 bytes":  with(kvcache.Tensor{}),
			"a stride of 100":       with(kvcache.Tensor{Memory: good.Memory, Stride: 100}),
			"tensor 1 is on host:1": with(kvcache.Tensor{Memory: testutil.Must(other.Alloc(device.Local, MiB))(s)}),
		} {
			_, err := e.namespace.Attach(layout)
			testutil.WantError(s, err, kvcache.ErrInvalid, words)
		}

		for words, opts := range map[string]kvcache.LookupOptions{"group 3": {Groups: []int{3}}, "2h0m0s": {Hold: 2 * time.Hour}} {
			_, err := e.namespace.Lookup(s.Context(), nil, opts)
			testutil.WantError(s, err, kvcache.ErrInvalid, words)
		}
		_, err := e.namespace.Lookup(s.Context(), make([]kvcache.Key, 1<<18+1), kvcache.LookupOptions{})
		testutil.WantError(s, err, kvcache.ErrLimit, "262145 keys")

		s.open(kvcache.Options{RAMBytes: chunkBytes / 2})
		_, err = s.cache.Namespace(model())
		testutil.WantError(s, err, kvcache.ErrInvalid, "64 KiB", "the arena's 32 KiB")
	})
}

func TestFailedOpenNamesTheCauseAndKeepsNothing(t *testing.T) {
	base := t.TempDir()
	good, file, newer, taken := filepath.Join(base, "good"), filepath.Join(base, "file"), filepath.Join(base, "newer"), filepath.Join(base, "taken")
	testutil.Check(t, os.WriteFile(file, nil, 0o600))
	testutil.Check(t, os.MkdirAll(filepath.Join(newer, "telpher-v2"), 0o700))
	first := testutil.Must(kvcache.Open(t.Context(), kvcache.Options{RAMBytes: MiB, Dirs: []string{taken}}))(t)
	defer first.Close(t.Context())

	held := func() (descriptors, arenas int) {
		return len(testutil.Must(os.ReadDir("/proc/self/fd"))(t)), strings.Count(string(testutil.Must(os.ReadFile("/proc/self/maps"))(t)), "telpher-arena")
	}
	descriptors, arenas := held()
	for words, opts := range map[string]kvcache.Options{
		file + ": not a directory": {Dirs: []string{good, file}},
		"version 2":                {Dirs: []string{good, newer}},
		"in use by another":        {Dirs: []string{good, taken}},
		"named twice":              {Dirs: []string{good, good + "/"}},
		`"" is not the path`:       {Dirs: []string{""}},
		"no directory":             {CapacityBytes: MiB},
		"a capacity of 4.0 KiB":    {Dirs: []string{good}, CapacityBytes: 4 * KiB},
		"-1 B of RAM":              {RAMBytes: -1},
		"RAM tier: 1.0 PiB":        {RAMBytes: 1 << 50},
		"fifo":                     {Policy: "fifo"},
		"-3 threads":               {Threads: -3},
		"a Timeout of -1s":         {Timeout: -time.Second},
		"leave them out":           {Server: file, RAMBytes: MiB},
		unix.ENOENT.Error():        {Server: good + ".socket"},
	} {
		if _, err := kvcache.Open(t.Context(), opts); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("got error %v, want one that says %q", err, words)
		}
	}
	t.Setenv("TELPHER_LOG", "loud")
	_, err := kvcache.Open(t.Context(), kvcache.Options{})
	testutil.WantError(t, err, kvcache.ErrInvalid, "TELPHER_LOG", "loud")
	t.Setenv("TELPHER_LOG", "")

	testutil.Check(t, testutil.Must(kvcache.Open(t.Context(), kvcache.Options{RAMBytes: MiB, Dirs: []string{good}}))(t).Close(t.Context()))
	descriptorsAfter, arenasAfter := held()
	testutil.Equal(t, "descriptors", descriptorsAfter, descriptors)
	testutil.Equal(t, "arenas", arenasAfter, arenas)
}

func TestClosingWhatFailedToOpen(t *testing.T) {
	cache, err := kvcache.Open(t.Context(), kvcache.Options{Policy: "none"})
	testutil.WantError(t, err, kvcache.ErrInvalid)
	testutil.Check(t, cache.Close(t.Context()))
	testutil.Check(t, (*kvcache.Worker)(nil).Close())
	(*kvcache.Subscription)(nil).Close()
}
