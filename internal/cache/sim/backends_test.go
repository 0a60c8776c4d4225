package sim

import (
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

// withBucket returns a site whose bucket has a prompt.
func (s scene) withBucket(config owner.Config, far prompt) site {
	a := s.site(config)
	a.uploads = true
	a.reopen().keep(far)
	return a.reopen()
}

func TestStalledBackendTurnsIntoMisses(t *testing.T) {
	play(t, func(s scene) {
		far, near := chunks(1, 2), chunks(2, 2)
		a, peer := s.withBucket(owner.Config{}, far), s.open(owner.Config{})
		peer.store(chunks(1, 1))
		a.peers = true
		a.reopen().store(near)
		testutil.Check(t, a.flush())
		_, release := a.block(calls("", bucketMount))

		var prefixes []int
		for range 3 {
			s.fork(a.client.process, func() {
				tiers, _ := a.client.lookup(far.query())
				prefixes = append(prefixes, len(tiers))
			})
		}
		s.sleep(time.Second / 10)
		testutil.Equal(t, "tiers meanwhile", a.tiers(near), "rr")
		testutil.Equal(t, "lookups that ended before that", len(prefixes), 0)
		s.sleep(time.Second / 2)
		testutil.Equal(t, "what the other tier had", fmt.Sprint(prefixes), "[1 1 1]")
		before := a.stats().S3
		testutil.Equal(t, "it is down after three failed lookups", before.Down && before.FailedLookups == 3, true)
		testutil.Equal(t, "tiers while it is down", a.tiers(far), "pn")
		testutil.Equal(t, "lookups put to it", a.stats().S3.Lookups, before.Lookups)

		release()
		a.soon(stall/3, "the tier to be back", func() bool { return !a.stats().S3.Down })
		testutil.Equal(t, "tiers afterwards", a.tiers(far), "ps")
	})
}

func TestLateBytesOfABackendLandNowhere(t *testing.T) {
	play(t, func(s scene) {
		far, near := chunks(1, 1), chunks(2, 15)
		a := s.withBucket(owner.Config{RAMBytes: 16 * chunkBytes}, far)
		_, release := a.block(func(c *vfs.Call) bool { return c.Op == vfs.OpRead && c.Offset > 0 })
		testutil.WantError(t, firstError(a.try(job{parts: far.parts()})), proto.ErrNotFound, "s3", "no answer")

		a.keep(near)
		testutil.Equal(t, "the arena with the stuck read", a.stats().RAMBytes, 16*chunkBytes)
		release()
		a.soon(time.Second, "its memory", func() bool { return a.stats().RAMBytes == 15*chunkBytes })
		a.load(near, proto.RAM)
	})
}

func TestWaitingStoresAllReachASlowBackend(t *testing.T) {
	play(t, func(s scene) {
		a := s.withBucket(owner.Config{RAMBytes: 4 * chunkBytes}, prompt{})
		a.latency = time.Second / 10
		a.keep(chunks(1, 40))
		testutil.Equal(t, "parts in the tier", len(chunkFiles(s.bucket)), 40)
		testutil.Equal(t, "bytes written", a.stats().S3.WrittenBytes, 40*chunkBytes)
	})
}

func TestRefusedWritesLeaveReadsAlone(t *testing.T) {
	play(t, func(s scene) {
		far, near := chunks(1, 2), chunks(2, 6)
		a := s.withBucket(owner.Config{}, far)
		a.fail(unix.EACCES, calls(vfs.OpWrite, bucketMount))
		a.store(near)
		testutil.WantError(t, a.flush(), unix.EACCES, "6 stored parts", "s3")
		testutil.Equal(t, "tiers", a.tiers(far), "ss")
		a.load(far, proto.S3)

		a.mend()
		s.sleep(stall / 4)
		a.lookup(near.query()) // A hit brings the writes back.
		testutil.Check(t, a.flush())
		testutil.Equal(t, "parts in the tier", len(chunkFiles(s.bucket)), 8)
		testutil.Equal(t, "bytes written", a.stats().S3.WrittenBytes, 6*chunkBytes)
	})
}
