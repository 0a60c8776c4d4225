package socket_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

const epoch = 5

// A script is the server's end of a session, which the test plays.
type script struct {
	*net.UnixConn
	t      *testing.T
	frames *socket.Reader
}

func dialScript(t *testing.T) (proto.Session, *script) {
	t.Helper()
	path := servertest.SocketPath(t)
	listener := testutil.Must(net.ListenUnix("unix", &net.UnixAddr{Name: path}))(t)
	defer listener.Close()
	memory := testutil.Must(arena.Create(proto.PageBytes))(t)
	defer memory.Release()
	accepted := make(chan *net.UnixConn, 1)
	go func() {
		if conn, err := listener.AcceptUnix(); err == nil {
			_, files, _ := socket.ReadGreeting(conn)
			socket.CloseAll(files)
			// If this fails, so does Dial.
			_ = socket.Greet(conn, socket.Frame{Epoch: epoch, Message: &socket.Welcome{Version: socket.Version, Geometry: memory.Geometry}}, memory.Descriptors())
			accepted <- conn
		}
	}()
	s := testutil.Must(socket.Dial(t.Context(), path))(t)
	t.Cleanup(s.Close)
	conn := <-accepted
	t.Cleanup(func() { conn.Close() })
	return s, &script{conn, t, socket.NewReader(conn, socket.MaxRequestBytes)}
}

// nextCall skips pings, and returns the number of the next call.
func (s *script) nextCall() uint64 {
	for {
		if frame := testutil.Must(s.frames.Next())(s.t); frame.Call != 0 {
			return frame.Call
		}
	}
}

func (s *script) send(f socket.Frame) { testutil.Must(s.Write(socket.Append(nil, f)))(s.t) }

func flushInBackground(s proto.Session) <-chan error {
	result := make(chan error, 1)
	go func() { result <- s.Flush(context.Background()) }()
	return result
}

func TestFlushReportsWhatAnAbandonedOneWasTold(t *testing.T) {
	s, server := dialScript(t)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if err := s.Flush(ended); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	result := flushInBackground(s)
	abandoned, second := server.nextCall(), server.nextCall()
	server.send(socket.Frame{Epoch: epoch, Call: second, Message: &socket.Reply{}})
	server.send(socket.Frame{Epoch: epoch, Call: abandoned, Message: &socket.Reply{Err: proto.ErrDropped}})
	if err := <-result; !errors.Is(err, proto.ErrDropped) {
		t.Fatalf("got %v, want the first flush's failure", err)
	}
}

func TestFlushTellsItsDeadlineFromAWrites(t *testing.T) {
	s, server := dialScript(t)
	expired, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	// From the second round on, an answer and the deadline are ready together.
	for range 20 {
		_ = s.Flush(expired)
		server.send(socket.Frame{Epoch: epoch, Call: server.nextCall(), Message: &socket.Reply{Err: context.DeadlineExceeded}})
		time.Sleep(time.Millisecond)
	}
	result := flushInBackground(s)
	server.send(socket.Frame{Epoch: epoch, Call: server.nextCall(), Message: &socket.Reply{}})
	if err := <-result; !errors.Is(err, context.DeadlineExceeded) || isLost(s) {
		t.Fatalf("got %v, want the writes' failure from a live session", err)
	}
}

// The server goes on with a flush whose caller has left, and lets only so many calls of one client wait.
func TestPollingWithFlushFillsNoQueue(t *testing.T) {
	stuck, resume := context.WithCancel(t.Context())
	defer resume()
	slowDisk := vfs.Faulty{FS: vfs.OS{}, Intercept: func(c *vfs.Call) error {
		if c.Op == vfs.OpWrite && strings.Contains(c.Path, ".kv") {
			<-stuck.Done()
		}
		return c.Do()
	}}
	server := servertest.Start(t, owner.Config{RAMBytes: ramBytes, Dirs: []string{t.TempDir()}, MinFreeBytes: -1, FS: slowDisk, Stall: time.Hour})
	connect(t, server).store(1, 1)
	s := testutil.Must(socket.Dial(t.Context(), server.Socket))(t)
	defer s.Close()
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for range 2000 {
		testutil.WantError(t, s.Flush(ended), context.Canceled)
	}
	testutil.Must(s.Status(t.Context()))(t)
	resume()
	testutil.Check(t, s.Flush(t.Context()))
	testutil.Equal(t, "bytes that wait to be written", server.Owner.Stats().UnwrittenBytes, 0)
}

func isLost(s proto.Session) bool {
	select {
	case <-s.Done():
		return true
	default:
		return false
	}
}

func TestEveryFlushFailsWithTheServer(t *testing.T) {
	s, server := dialScript(t)
	var results []<-chan error
	for range 50 {
		results = append(results, flushInBackground(s))
		server.nextCall()
	}
	server.Close()
	for _, result := range results {
		if err := <-result; !errors.Is(err, proto.ErrUnavailable) {
			t.Fatalf("got %v", err)
		}
	}
}

func TestBadAnswersEndTheSession(t *testing.T) {
	for problem, answer := range map[string]socket.Frame{
		"another epoch":     {Epoch: epoch + 1, Message: &socket.Reply{}},
		"outside the arena": {Epoch: epoch, Message: &socket.Grant{Extents: []arena.Extent{{Offset: 1, Size: proto.PageBytes}}}},
		"*socket.Answer":    {Epoch: epoch, Message: &socket.Answer{}},
	} {
		s, server := dialScript(t)
		result := flushInBackground(s)
		answer.Call = server.nextCall()
		server.send(answer)
		if err := <-result; !errors.Is(err, proto.ErrUnavailable) || !strings.Contains(err.Error(), problem) {
			t.Errorf("got %v, want %q", err, problem)
		}
		<-s.Done()
	}
}

func TestCancelledEndDoesNotWaitForAFrozenServer(t *testing.T) {
	s, _ := dialScript(t)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if err := s.End(ended, []proto.Ending{{Lease: 1, Moved: true}}); !errors.Is(err, context.Canceled) || isLost(s) {
		t.Fatalf("got %v, want the cancellation from a live session", err)
	}
}
