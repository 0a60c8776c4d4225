package soak

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

// A server that comes back in a version that refuses a client is, to that client, still down.
func TestLookupsMissWhileTheNewServerRefuses(t *testing.T) {
	s := servertest.Start(t, owner.Config{RAMBytes: 1 << 20})
	a := open(t.Context(), t, kvcache.Options{Server: s.Socket}, "host", small)
	s.Stop()
	listener := testutil.Must(net.ListenUnix("unix", &net.UnixAddr{Name: s.Socket}))(t)
	defer listener.Close()
	go func() {
		for conn, err := listener.AcceptUnix(); err == nil; conn, err = listener.AcceptUnix() {
			_ = socket.Greet(conn, socket.Frame{Message: &socket.Reply{Err: errors.New("upgrade")}}, nil)
			conn.Close()
		}
	}()
	eventually(t, func() error {
		_, err := a.cache.Stats(t.Context())
		return want(err != nil && strings.Contains(err.Error(), "upgrade"), "Stats ended with %v", err)
	})
	checkDown(t, a, keys(0, 1))

	_, err := kvcache.Open(t.Context(), kvcache.Options{Server: s.Socket, ServerMayBeDown: true})
	testutil.Check(t, want(err != nil && strings.Contains(err.Error(), "upgrade"), "Open ended with %v", err))
}

// heldWrites keeps files from appearing until the test ends.
type heldWrites struct {
	vfs.OS
	released <-chan struct{}
}

func (s heldWrites) Rename(string, string) error {
	<-s.released
	return context.Canceled
}

func TestFlushReportsWritesThatALostServerHad(t *testing.T) {
	config := owner.Config{RAMBytes: 1 << 20, Dirs: []string{t.TempDir()}, FS: heldWrites{released: t.Context().Done()}}
	s := servertest.Start(t, config)
	a := open(t.Context(), t, kvcache.Options{Server: s.Socket}, "host", small)
	testutil.Check(t, a.must(store, keys(0, 1)))
	s.Stop()
	config.FS = nil
	servertest.StartAt(t, s.Socket, config)
	a.await(t, idle)

	err := a.cache.Flush(t.Context())
	testutil.Check(t, want(errors.Is(err, kvcache.ErrUnavailable), "Flush ended with %v, though a chunk never got its file", err))
	testutil.Check(t, a.cache.Flush(t.Context()))
}

func TestCloseWithNothingStoredIgnoresALostServer(t *testing.T) {
	for range 50 {
		s := servertest.Start(t, owner.Config{RAMBytes: 1 << 20})
		cache := testutil.Must(kvcache.Open(t.Context(), kvcache.Options{Server: s.Socket}))(t)
		go s.Stop()
		testutil.Check(t, cache.Close(t.Context()))
	}
}
