package kvcache_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

type writerFunc func([]byte)

func (f writerFunc) Write(b []byte) (int, error) {
	f(b)
	return len(b), nil
}

// A server and its engine are often stopped together. The log holds the cache at the moment when it has just noticed.
func TestCloseReportsUnflushedStoresOfAServerThatHasJustGone(t *testing.T) {
	served(t, func(s *site) {
		noticed := make(chan struct{})
		gate, release := context.WithCancel(context.Background())
		defer release()
		s.openDir(kvcache.Options{Logger: slog.New(slog.NewTextHandler(writerFunc(func(line []byte) {
			if bytes.Contains(line, []byte("lost the server")) {
				close(noticed)
				<-gate.Done()
			}
		}), nil))})
		s.attach(model(), 0, 1).store(prompt("a", 1))
		s.server.Stop()
		<-noticed

		closed := make(chan error, 1)
		go func() { closed <- s.cache.Close(s.Context()) }()
		testutil.Eventually(s.T, "the cache to refuse calls", func() bool {
			return errors.Is(testutil.ErrOf(s.cache.Stats(s.Context())), kvcache.ErrClosed)
		})
		release()
		testutil.WantError(s, <-closed, kvcache.ErrUnavailable, "may not have reached")
	})
}
