package kvcache_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/kvcache"
)

// served runs a test through a server, whose owner it can reach.
func served(t *testing.T, test func(*site)) {
	dev := must(device.Open("host"))(t)
	t.Cleanup(func() { check(t, dev.Close()) })
	runSite(t, dev, "server", test)
}

// forget starts to erase the one identity in the arena.
func (s *site) forget() <-chan error {
	what, done := proto.Erasure{Namespace: must(s.server.Owner.Identities(0))(s)[0].Namespace}, make(chan error, 1)
	go func() {
		_, err := s.server.Owner.Forget(s.Context(), what)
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
		equal(s, "answers while a write runs", len(done), 0)
		release()
		check(s, <-done)
		s.flush()
		equal(s, "the next lookup", e.tiers(keys), "nnnn")
		equal(s, "files", len(s.usage().Files), 0)
		equal(s, "bytes in RAM", s.stats().RAMBytes, 0)
	})
}

func TestForgettingOutwaitsAScan(t *testing.T) {
	served(t, func(s *site) {
		s.stall = time.Hour
		s.openDir(kvcache.Options{})
		e, keys := s.attach(model(), 0, 2), prompt("a", 2)
		e.store(keys)
		_, list := s.faults.block(func(c call) bool { return c.op == "list" && c.path != s.dir })
		defer list()
		s.open(kvcache.Options{Dirs: []string{s.dir}})
		e.reattach()
		e.load(keys[:1], kvcache.Disk)
		done := s.forget()
		time.AfterFunc(50*time.Millisecond, list)
		check(s, <-done)
		equal(s, "files", len(s.usage().Files), 0)
	})
}

func TestForgettingFailsWhereAFileStays(t *testing.T) {
	served(t, func(s *site) {
		s.stall = time.Second
		s.openDir(kvcache.Options{})
		e, keys := s.attach(model(), 0, 1), prompt("a", 1)
		isRemoval := func(c call) bool { return c.op == "remove" && strings.HasSuffix(c.path, ".kv") }
		e.store(keys)
		s.flush()
		s.faults.set(func(c call) error {
			if isRemoval(c) {
				return unix.EACCES
			}
			return nil
		})
		wantError(s, <-s.forget(), unix.EACCES, keys[0].String())

		s.faults.clear()
		keys = prompt("b", 1)
		e.store(keys)
		s.flush()
		_, release := s.faults.block(isRemoval)
		defer release()
		wantError(s, <-s.forget(), context.DeadlineExceeded)
		equal(s, "the next lookup", e.tiers(keys), "n")
	})
}
