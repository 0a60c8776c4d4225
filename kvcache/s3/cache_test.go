package s3

import (
	"bytes"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/internal/testutil/s3test"
	"github.com/telpher-io/telpher/internal/testutil/shapetest"
	"github.com/telpher-io/telpher/kvcache"
)

// A prompt is twice the arena.
const (
	chunkBytes   = MiB + 4100
	promptChunks = 16
)

// A host is a cache in front of the site's bucket, with one block for each chunk of the prompt.
type host struct {
	*site
	cache     *kvcache.Cache
	namespace *kvcache.Namespace
	worker    *kvcache.Worker
	blocks    []byte
	chunks    []kvcache.Chunk
}

func (s *site) newHost(dirs []string) *host {
	h := &host{site: s}
	dev := devicetest.Open(s.T, "host")
	tensor := testutil.Must(dev.Alloc(device.Local, promptChunks*chunkBytes))(s)
	h.cache = testutil.Must(kvcache.Open(s.Context(), kvcache.Options{
		RAMBytes: promptChunks / 2 * chunkBytes, Dirs: dirs, Backends: []kvcache.Backend{New(s.opts)}, Logger: slog.New(slog.DiscardHandler),
	}))(s)
	s.Cleanup(func() {
		_ = h.cache.Close(s.Context()) // Every store has been flushed.
		testutil.Check(s, tensor.Free())
	})
	h.namespace = testutil.Must(h.cache.Namespace(kvcache.Identity{Model: "m", Groups: []kvcache.Group{{PageBytes: []int64{chunkBytes}, ChunkBlocks: 1}}}))(s)
	h.worker = testutil.Must(h.namespace.Attach(kvcache.Layout{Groups: [][]kvcache.Tensor{{{Memory: tensor}}}}))(s)
	h.blocks = tensor.Bytes()
	for i := range promptChunks {
		h.chunks = append(h.chunks, kvcache.Chunk{Key: kvcache.Key{byte(1 + i)}, Parent: kvcache.Key{byte(i)}, Blocks: []int{i}})
	}
	return h
}

func (h *host) compute(chunks []kvcache.Chunk) error {
	copy(h.blocks, random(1, len(h.blocks)))
	testutil.Must(testutil.Must(h.worker.Store(h.Context(), chunks, kvcache.JobOptions{Wait: true}))(h).Wait(h.Context()))(h)
	return h.cache.Flush(h.Context())
}

// awaitHits asks again, since a busy machine may make a lookup miss its deadline.
func (h *host) awaitHits(want int, from kvcache.Tier) {
	h.Helper()
	var keys []kvcache.Key
	for _, c := range h.chunks {
		keys = append(keys, c.Key)
	}
	for began := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		match := testutil.Must(h.namespace.Lookup(h.Context(), keys, kvcache.LookupOptions{}))(h)
		if match.Prefix == want && (want == 0 || slices.Max(match.Tiers) == from) {
			return
		}
		if time.Since(began) > 30*time.Second {
			h.Fatalf("hits in %v, want %d with %v the slowest", match.Tiers, want, from)
		}
	}
}

// load checks the bytes of each chunk that arrives.
func (h *host) load() ([]kvcache.Result, error) {
	clear(h.blocks)
	results, err := testutil.Must(h.worker.Load(h.Context(), h.chunks, kvcache.JobOptions{}))(h).Wait(h.Context())
	want := random(1, len(h.blocks))
	for i, result := range results {
		if result.Err == nil && !bytes.Equal(h.blocks[i*chunkBytes:][:chunkBytes], want[i*chunkBytes:][:chunkBytes]) {
			h.Errorf("chunk %d has wrong bytes", i)
		}
	}
	return results, err
}

func (h *host) stats() kvcache.TierStats { return testutil.Must(h.cache.Stats(h.Context()))(h).S3 }

func withAndWithoutDirectory(t *testing.T, test func(s *site, dirs func() []string)) {
	t.Run("bucket alone", func(t *testing.T) { test(newSite(t), func() []string { return nil }) })
	t.Run("behind a directory", func(t *testing.T) { test(newSite(t), func() []string { return []string{t.TempDir()} }) })
}

func TestAnotherHostHits(t *testing.T) {
	withAndWithoutDirectory(t, func(s *site, dirs func() []string) {
		first, second := s.newHost(dirs()), s.newHost(dirs())
		second.awaitHits(0, kvcache.NoTier)
		testutil.Check(s, first.compute(first.chunks))
		second.awaitHits(promptChunks, kvcache.S3)
		for i, result := range testutil.Must(second.load())(s) {
			if result.Tier != kvcache.S3 {
				s.Errorf("chunk %d came from %v", i, result.Tier)
			}
		}
		if stats := second.stats(); stats.ReadBytes != promptChunks*chunkBytes || stats.WrittenBytes != 0 {
			s.Errorf("the second host only read the prompt, but has %+v", stats)
		}
	})
}

func TestOtherShapesLoadSharesFromTheBucket(t *testing.T) {
	s := newSite(t)
	open := func() *kvcache.Cache { return s.newHost(nil).cache }
	shapetest.Run(t, [2]*kvcache.Cache{open(), open()}, open, kvcache.S3)
}

func TestDamageIsMendedByTheNextStore(t *testing.T) {
	withAndWithoutDirectory(t, func(s *site, dirs func() []string) {
		first, second := s.newHost(dirs()), s.newHost(dirs())
		testutil.Check(s, first.compute(first.chunks))
		var names []string
		for object := range s.folder.Client.ListObjectsIter(s.Context(), s3test.Bucket, minio.ListObjectsOptions{Prefix: s.folder.Prefix, Recursive: true}) {
			if strings.HasSuffix(object.Key, ".kv") {
				names = append(names, object.Key)
			}
		}
		slices.Sort(names)
		s.damage(names[5])

		second.awaitHits(promptChunks, kvcache.S3)
		results, _ := second.load()
		wantError(s, results[5].Err, kvcache.ErrCorrupt, "checksum")
		s.newHost(dirs()).awaitHits(5, kvcache.S3)

		testutil.Check(s, second.compute(second.chunks[5:6]))
		third := s.newHost(dirs())
		third.awaitHits(promptChunks, kvcache.S3)
		testutil.Must(third.load())(s)
	})
}

func TestOutageGivesMissesAndPasses(t *testing.T) {
	s := newSite(t)
	first, second := s.newHost([]string{t.TempDir()}), s.newHost(nil)
	testutil.Check(t, first.compute(first.chunks))
	restore := s.proxy.Inject(hang)
	for range 3 {
		second.awaitHits(0, kvcache.NoTier)
	}
	_, err := second.load()
	wantError(t, err, kvcache.ErrNotFound)
	if stats := second.stats(); !stats.Down || stats.FailedLookups == 0 {
		t.Errorf("the outage does not show in %+v", stats)
	}
	first.awaitHits(promptChunks, kvcache.Disk)
	testutil.Must(first.load())(t)

	restore()
	second.awaitHits(promptChunks, kvcache.S3)
	testutil.Must(second.load())(t)
}
