// Package servertest runs a server inside a test's own process.
package servertest

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/socket"
)

// A Server is an owner behind a socket.
type Server struct {
	Socket string
	Owner  *owner.Owner
	// Stop disconnects the clients and closes the owner, without waiting for pending writes. The end of the test calls it too.
	Stop func()
}

// SocketPath returns a fresh path. One under t.TempDir could be too long for a socket.
func SocketPath(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "telpher") //nolint:usetesting // See above.
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	return filepath.Join(dir, "socket")
}

// Start starts a server on a fresh socket.
func Start(t testing.TB, config owner.Config) *Server {
	t.Helper()
	return StartAt(t, SocketPath(t), config)
}

// StartAt starts a server on the given socket.
func StartAt(t testing.TB, path string, config owner.Config) *Server {
	t.Helper()
	ctx, cancel := context.WithCancel(context.WithoutCancel(t.Context()))
	t.Cleanup(cancel)
	listener, err := socket.Listen(ctx, path, "")
	if err != nil {
		t.Fatal(err)
	}
	o, err := owner.Open(ctx, config)
	if err != nil {
		listener.Close()
		t.Fatal(err)
	}
	var serving sync.WaitGroup
	serving.Go(func() { socket.Serve(ctx, listener, o, slog.New(slog.DiscardHandler)) })
	s := &Server{Socket: path, Owner: o, Stop: sync.OnceFunc(func() {
		cancel()
		serving.Wait()
		_ = o.Close(ctx) // It reports only the writes that are given up here.
		listener.Close()
	})}
	t.Cleanup(s.Stop)
	return s
}
