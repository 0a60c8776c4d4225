package kvcache_test

import (
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

// served runs a test through a server, whose owner it can reach.
func served(t *testing.T, test func(*site)) {
	dev := testutil.Must(device.Open("host"))(t)
	t.Cleanup(func() { testutil.Check(t, dev.Close()) })
	runSite(t, dev, "server", test)
}

// forget starts to erase everything.
func (s *site) forget() <-chan error {
	what, done := kvcache.Erasure{All: true}, make(chan error, 1)
	go func() {
		_, err := s.cache.Forget(s.Context(), what)
		done <- err
	}()
	return done
}

func TestNoPendingWriteBringsAForgottenChunkBack(t *testing.T) {
	served(t, func(s *site) {
		s.stall = time.Hour
		s.openDir(kvcache.Options{Threads: 1})
		writing, release := s.faults.block(isWrite)
		defer release()
		e, keys := s.attach(model(), 0, 4), prompt("a", 4)
		e.store(keys)
		e.lookup(keys, kvcache.LookupOptions{Hold: time.Hour})
		s.await("the first write", func() bool { return writing.Load() > 0 })

		done := s.forget()
		s.await("the queued writes to go", func() bool { return s.stats().QueuedWrites == 1 })
		testutil.Equal(s, "answers while a write runs", len(done), 0)
		release()
		testutil.Check(s, <-done)
		s.flush()
		testutil.Equal(s, "the next lookup", e.tiers(keys), "nnnn")
		testutil.Equal(s, "files but the tombstone and its mark", len(s.usage().Files)-2, 0)
		testutil.Equal(s, "bytes in RAM", s.stats().RAMBytes, 0)
	})
}
