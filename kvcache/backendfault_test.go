package kvcache_test

import (
	"context"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

func TestLoadTriesTheNextTier(t *testing.T) {
	onHost(t, func(s *site) {
		keys := prompt("a", 4)
		peer, s3 := s.filled(model(), keys), s.filled(model(), keys)
		s.openDir(kvcache.Options{})
		e := s.attach(model(), 0, 4)
		e.store(keys[:1])
		s.openDir(kvcache.Options{Backends: []kvcache.Backend{peer.as(kvcache.Peer), s3.as(kvcache.S3)}})
		e.reattach()
		testutil.Check(s, os.Truncate(s.fileOf(keys[0]), 5000))
		e.load(keys[:1], kvcache.Peer)

		peer.set(failing("read", kvcache.ErrCorrupt))
		e.load(keys[1:2], kvcache.S3)
		s3.drop(keys[2])
		_, err := e.tryLoad(e.chunks(keys[2:3]))
		testutil.WantError(s, err, kvcache.ErrCorrupt, "peer")

		peer.drop(keys[3])
		peer.clear()
		s3.set(failing("read", syscall.ECONNRESET))
		_, err = e.tryLoad(e.chunks(keys[3:]))
		testutil.WantError(s, err, kvcache.ErrNotFound, "s3", "connection reset")
		s.flush()
		stats := s.stats()
		testutil.Equal(s, "failures", [4]int64{stats.CorruptParts, stats.Peer.CorruptParts, stats.S3.FailedReads, stats.S3.MissingParts}, [4]int64{1, 2, 1, 0})
		testutil.Equal(s, "files, the damaged one afresh", len(s.usage().Files), 2)
	})
}

func TestSlowBackendCostsTheDirectoryNothing(t *testing.T) {
	onHost(t, func(s *site) {
		s3, keys := new(fakeTier), prompt("a", 40)
		_, release := s3.block(calls("write"))
		defer release()
		s.openDir(kvcache.Options{RAMBytes: 8 * chunkBytes, Backends: []kvcache.Backend{s3.as(kvcache.S3)}})
		e := s.attach(model(), 0, 1)
		for i := range keys {
			_, err := e.tryStore(keys[i:i+1], kvcache.JobOptions{})
			testutil.Check(s, err)
			s.await("its file", func() bool { return s.stats().WrittenBytes == int64(i+1)*chunkBytes })
		}
		brief, cancel := context.WithTimeout(s.Context(), 50*time.Millisecond)
		defer cancel()
		testutil.WantError(s, s.cache.Flush(brief), context.DeadlineExceeded)
		release()
		testutil.WantError(s, s.cache.Flush(s.Context()), kvcache.ErrDropped, "32 stored parts", "the s3 tier is too slow")
		testutil.Equal(s, "parts in the tier, and dropped", [2]int64{int64(s3.count()), s.stats().S3.DroppedWrites}, [2]int64{8, 32})
	})
}

// On a busy host, even a request that has been cancelled returns late.
func TestAThrottledBucketStaysUpThoughItsAnswersAreLate(t *testing.T) {
	served(t, func(s *site) {
		s3 := new(fakeTier)
		s.stall = time.Hour
		s.open(kvcache.Options{Backends: []kvcache.Backend{s3.as(kvcache.S3)}})
		e := s.attach(model(), 0, 1)
		s3.set(func(call) error {
			time.Sleep(600 * time.Millisecond)
			return tier.Busy(context.DeadlineExceeded)
		})
		for range 3 {
			e.tiers(prompt("a", 1))
		}
		s.await("the failures", func() bool { return s.stats().S3.FailedLookups == 3 })
		testutil.Equal(s, "it is down", s.stats().S3.Down, false)
	})
}
