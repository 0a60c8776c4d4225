package kvcache_test

import (
	"os"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

// neighbour returns another host, which lasts as long as the test.
func (s *site) neighbour() *site {
	other := &site{T: s.T, device: s.device, served: s.served, dir: s.TempDir()}
	s.Cleanup(other.stop)
	return other
}

func TestHostsShareADirectory(t *testing.T) {
	onHost(t, func(a *site) {
		b, keys := a.neighbour(), prompt("a", 6)
		identity := model()
		identity.Ranks = 2
		opts := kvcache.Options{SharedDir: a.dir, SharedCapacityBytes: 64 * MiB}
		a.open(opts)
		b.openDir(opts)
		a0, a1, b0, b1 := a.attach(identity, 0, 6), a.attach(identity, 1, 6), b.attach(identity, 0, 6), b.attach(identity, 1, 6)
		testutil.Equal(a, "tiers at first", b0.tiers(keys), "nnnnnn")

		a0.store(keys[:4])
		a1.store(keys[:3])
		a.flush()
		testutil.Equal(a, "tiers on the other host", spell(b0.lookup(keys, kvcache.LookupOptions{}).Tiers), "sss")
		b0.load(keys[:3], kvcache.Shared)
		b1.load(keys[:3], kvcache.Shared)
		b0.store(keys[3:])
		b1.store(keys[3:])
		b.flush()
		testutil.Equal(a, "files in its own directory", len(b.usage().Files), 12)
		testutil.Equal(a, "tiers on the first", a0.tiers(keys), "rrrsss")
		a1.load(keys[3:], kvcache.Shared)

		stats := b.stats().Shared
		testutil.Equal(a, "owners, hits and capacity", [3]int64{stats.Members, stats.Hits, stats.CapacityBytes}, [3]int64{2, 3, 64 * MiB})
		testutil.Equal(a, "the space is known", stats.UsedBytes >= 5*chunkBytes, true)
	})
}

func TestRAMHitsKeepSharedFilesYoung(t *testing.T) {
	onHost(t, func(s *site) {
		keys, long := prompt("a", 1), time.Now().Add(-time.Hour)
		s.open(kvcache.Options{SharedDir: s.dir, SharedCapacityBytes: 64 * MiB})
		e := s.attach(model(), 0, 1)
		e.store(keys)
		s.flush()
		testutil.Check(s, os.Chtimes(s.fileOf(keys[0]), long, long))
		testutil.Equal(s, "tiers", spell(e.lookup(keys, kvcache.LookupOptions{}).Tiers), "r")
		s.await("the file's time", func() bool { return time.Since(testutil.Must(os.Stat(s.fileOf(keys[0])))(s).ModTime()) < time.Minute })
	})
}
