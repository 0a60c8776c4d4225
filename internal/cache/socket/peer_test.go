package socket_test

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/testutil"
)

// patience is how long anything may take before it counts as a hang.
const patience = 30 * time.Second

var (
	shelf = proto.Shelf{Ranks: 1}
	hello = socket.Frame{Message: &socket.Hello{Oldest: socket.Version, Newest: socket.Version}}
)

// A peer is a client that speaks the protocol frame by frame.
type peer struct {
	*net.UnixConn
	t       testing.TB
	frames  *socket.Reader
	epoch   uint64
	drained *os.File
}

func dial(t testing.TB, s *servertest.Server) *peer {
	t.Helper()
	conn := testutil.Must(net.DialUnix("unix", nil, &net.UnixAddr{Name: s.Socket}))(t)
	testutil.Check(t, conn.SetDeadline(time.Now().Add(patience)))
	drained := os.NewFile(uintptr(testutil.Must(unix.Eventfd(0, unix.EFD_CLOEXEC))(t)), "drained")
	t.Cleanup(func() { socket.CloseAll([]*os.File{drained}); conn.Close() })
	return &peer{UnixConn: conn, t: t, frames: socket.NewReader(conn, socket.MaxReplyBytes), drained: drained}
}

// greet sends a first frame in the name of a process, and returns the answer.
func (p *peer) greet(first socket.Frame, pid int) socket.Message {
	p.t.Helper()
	process := testutil.Must(unix.PidfdOpen(pid, 0))(p.t)
	defer unix.Close(process)
	testutil.Check(p.t, socket.Greet(p.UnixConn, first, []int{process, int(p.drained.Fd())}))
	answer, segments, err := socket.ReadGreeting(p.UnixConn)
	socket.CloseAll(segments)
	testutil.Check(p.t, err)
	p.epoch = answer.Epoch
	return answer.Message
}

func connectAs(t testing.TB, s *servertest.Server, pid int) *peer {
	t.Helper()
	p := dial(t, s)
	if answer := p.greet(hello, pid); p.epoch == 0 {
		t.Fatalf("the server answered Hello with %+v", answer)
	}
	return p
}

func connect(t testing.TB, s *servertest.Server) *peer {
	t.Helper()
	return connectAs(t, s, os.Getpid())
}

// standIn starts a process for a peer to speak for, and returns how to kill it.
func standIn(t *testing.T) (pid int, kill func()) {
	t.Helper()
	command := exec.CommandContext(t.Context(), "sleep", "600")
	testutil.Check(t, command.Start())
	kill = func() { _, _ = command.Process.Kill(), command.Wait() }
	t.Cleanup(kill)
	return command.Process.Pid, kill
}

func (p *peer) send(m socket.Message) {
	p.t.Helper()
	testutil.Must(p.Write(socket.Append(nil, socket.Frame{Epoch: p.epoch, Call: 1, Message: m})))(p.t)
}

func (p *peer) signalDrained() {
	p.t.Helper()
	testutil.Must(p.drained.Write([]byte{1, 0, 0, 0, 0, 0, 0, 1}))(p.t)
}

func receive[T socket.Message](p *peer) T {
	p.t.Helper()
	frame := testutil.Must(p.frames.Next())(p.t)
	m, ok := frame.Message.(T)
	if !ok {
		p.t.Fatalf("got %T %+[1]v, want %T", frame.Message, m)
	}
	return m
}

// begin asks for a lease, whose number is its key.
func (p *peer) begin(store bool, key byte, bytes int64) {
	p.t.Helper()
	p.send(&socket.Begin{Store: store, Wait: true, Requests: []proto.Request{
		{Lease: uint64(key), Part: proto.Part{Shelf: shelf, Key: proto.Key{key}}, Bytes: bytes},
	}})
}

func (p *peer) granted() *socket.Grant {
	p.t.Helper()
	grant := receive[*socket.Grant](p)
	if grant.Err != nil || grant.Extents == nil {
		p.t.Fatalf("got %+v, want a lease", grant)
	}
	return grant
}

func (p *peer) store(key byte, bytes int64) {
	p.t.Helper()
	p.begin(true, key, bytes)
	p.send(&socket.End{Endings: []proto.Ending{{Lease: p.granted().Lease, Moved: true}}})
	testutil.Check(p.t, receive[*socket.Reply](p).Err)
}

func lookup(key byte, hold uint64) *socket.Lookup {
	return &socket.Lookup{Shelves: []proto.Shelf{shelf}, Keys: []proto.Key{{key}}, Hold: hold, HoldFor: proto.MaxHold}
}

func (p *peer) finds(key byte, hold uint64) bool {
	p.t.Helper()
	p.send(lookup(key, hold))
	return len(receive[*socket.Answer](p).Tiers) == 1
}

// awaitHangUp skips frames until the server closes the connection.
func (p *peer) awaitHangUp() {
	p.t.Helper()
	for {
		if _, err := p.frames.Next(); errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, socket.ErrProtocol) {
			p.t.Fatalf("want the server to hang up, got %v", err)
		} else if err != nil {
			return
		}
	}
}

func await(t testing.TB, s *servertest.Server, condition func(proto.Stats) bool) {
	t.Helper()
	for began := time.Now(); !condition(s.Owner.Stats()); time.Sleep(time.Millisecond) {
		if time.Since(began) > patience {
			t.Fatalf("gave up waiting at %+v", s.Owner.Stats())
		}
	}
}
