package socket

import (
	"cmp"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/sys/peercred"
)

// A replacement takes these steps, on a connection of its own. The successor says Replace, and gets a Bequest. Then each sends
// values of package gob in turn: the successor true; the old server its owner.Estate; the successor why it cannot
// start, or ""; and the old server true, with which it gives up for good. Until then nobody writes to the arena.

const (
	// listenerFiles is how many descriptors come before the arena's in a Bequest: the listening socket, and its lock.
	listenerFiles = 2
	// replaceTimeout is how long either server waits for the other. A new one may have to outwait a drive, a bucket and etcd.
	replaceTimeout = 30 * time.Second
)

// ErrNoServer says that there is none to replace.
var ErrNoServer = errors.New("no server is running")

// Replace is a successor's greeting, in place of Hello. Like Bequest, it is the same in every version from 2 on.
type Replace struct{}

func (*Replace) code(c *codec) uint8 {
	codeMagic(c)
	return 26
}

// Bequest answers Replace. It comes with the descriptors.
type Bequest struct{ Geometry arena.Geometry }

func (m *Bequest) code(c *codec) uint8 {
	codeGeometry(c, &m.Geometry)
	return 27
}

// A Successor is a server that waits to take over.
type Successor struct {
	conn     *net.UnixConn
	listener *Listener
}

// ServeUntilReplaced is Serve, but also ends for a successor, which it returns. The owner is then frozen, and new clients wait.
func ServeUntilReplaced(ctx context.Context, l *Listener, o *owner.Owner, log *slog.Logger) *Successor {
	s := &server{listener: l, owner: o, log: log, successor: make(chan *Successor, 1)}
	l.pause(false)
	if s.run(ctx); len(s.successor) == 0 {
		return nil
	}
	return <-s.successor
}

// giveWay takes the connection over, unless it returns an error.
func (s *server) giveWay(ctx context.Context, conn *net.UnixConn) error {
	peer, err := peercred.Of(conn)
	if err != nil {
		return err
	} else if int(peer.Uid) != os.Geteuid() {
		return fmt.Errorf("only a server of user %d can replace this one", os.Geteuid())
	} else if err := s.listener.holdAll(); err != nil {
		return err
	}
	select {
	case s.successor <- &Successor{conn, s.listener}:
	default:
		return errors.New("it cannot be replaced, or another is replacing it already")
	}
	s.log.Info("a new server is taking over", "pid", peer.Pid)
	s.listener.pause(true)
	s.owner.Freeze(ctx)
	s.stop()
	return nil
}

func (l *Listener) holdAll() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !isAt(l.path, l.file) {
		return fmt.Errorf("its socket is no longer at %s", l.path)
	}
	return l.takeLock()
}

// pause has accept fail, and leaves new clients in the socket's queue.
func (l *Listener) pause(paused bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var deadline time.Time
	if l.paused = paused; paused {
		deadline = time.Now()
	}
	_ = l.socket.SetDeadline(deadline) // Fails only on a closed socket, as accept then does.
}

// letGo closes a listener's files, and leaves their names and the lock to the other server that has them open.
func (l *Listener) letGo() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.socket != nil {
		l.socket.Close()
	}
	l.file.Close()
	l.lock.Close()
	l.file, l.lock = nil, nil
}

// Bequeath hands the socket and the arena over. If it returns an error, both are still this server's, and the legacy is still true.
func (s *Successor) Bequeath(ctx context.Context, legacy *owner.Legacy) error {
	defer s.conn.Close()
	defer context.AfterFunc(ctx, func() { s.conn.Close() })()
	_ = s.conn.SetDeadline(time.Now().Add(replaceTimeout)) // Fails only on a closed connection, as the rest then does.
	l := s.listener
	raw, err := l.current().SyscallConn()
	if err != nil {
		return err
	}
	failure := raw.Control(func(socket uintptr) {
		files := append([]int{int(socket), int(l.lock.Fd())}, legacy.Arena.Descriptors()...)
		err = Greet(s.conn, Frame{Message: &Bequest{legacy.Arena.Geometry}}, files)
	})
	in, out := gob.NewDecoder(s.conn), gob.NewEncoder(s.conn)
	var refusal string
	for _, step := range []func() error{
		func() error { return cmp.Or(failure, err) },
		func() error { return in.Decode(new(bool)) },
		func() error { return out.Encode(&legacy.Estate) },
		func() error { return in.Decode(&refusal) },
	} {
		if err := step(); err != nil {
			return fmt.Errorf("it has exited, or does not answer: %w", err)
		}
	}
	if refusal != "" {
		return errors.New(refusal)
	} else if err := out.Encode(true); err != nil {
		return fmt.Errorf("it has exited: %w", err)
	}
	l.letGo()
	return nil
}

// A Takeover is a replacement as the new server sees it. It ends with Commit or with Abort.
type Takeover struct {
	Listener *Listener
	// Legacy's arena is the caller's to release.
	Legacy *owner.Legacy

	conn *net.UnixConn
	in   *gob.Decoder
	out  *gob.Encoder
}

// TakeOver has the server at a path stop, and hand over its socket and its arena. It returns ErrNoServer if nothing listens there.
func TakeOver(ctx context.Context, path, group string) (*Takeover, error) {
	l, err := newListener(path, group)
	if err != nil {
		return nil, err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ECONNREFUSED) {
		return nil, ErrNoServer
	} else if err != nil {
		return nil, err
	}
	t := &Takeover{Listener: l, conn: conn.(*net.UnixConn), in: gob.NewDecoder(conn), out: gob.NewEncoder(conn)}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(replaceTimeout)) // Fails only on a closed connection, as the rest then does.
	if err := t.receive(); err != nil {
		if t.Abort(err); t.Legacy != nil {
			t.Legacy.Arena.Release()
		}
		return nil, fmt.Errorf("the server at %s has not been replaced: %w", path, err)
	}
	return t, nil
}

func (t *Takeover) receive() error {
	_ = Greet(t.conn, Frame{Message: &Replace{}}, nil) // A server that refuses may close first. Its reason can still be read.
	greeting, files, err := ReadGreeting(t.conn)
	bequest, accepted := greeting.Message.(*Bequest)
	if !accepted || len(files) < listenerFiles {
		CloseAll(files)
		if reply, refused := greeting.Message.(*Reply); refused && reply.Err != nil {
			if strings.Contains(reply.Err.Error(), "unknown message") {
				return errors.New("it is of the first release, and has to be stopped instead")
			}
			return fmt.Errorf("it answers: %w", reply.Err)
		}
		return fmt.Errorf("%w: no answer: %w", proto.ErrUnavailable, cmp.Or(err, io.ErrUnexpectedEOF))
	}
	defer files[0].Close()
	l := t.Listener
	l.lock = files[1]
	memory, err := arena.Open(bequest.Geometry, files[listenerFiles:])
	if err != nil {
		return err
	}
	t.Legacy = &owner.Legacy{Arena: memory}
	socket, err := net.FileListener(files[0])
	if err != nil {
		return err
	}
	l.socket = socket.(*net.UnixListener)
	if l.file, err = os.OpenFile(l.path, unix.O_PATH|unix.O_NOFOLLOW, 0); err != nil {
		return err
	} else if err := t.out.Encode(true); err != nil {
		return err
	}
	return t.in.Decode(&t.Legacy.Estate)
}

// Abort has the old server go on. The caller has closed whatever that needs again.
func (t *Takeover) Abort(cause error) {
	_ = t.out.Encode(cause.Error()) // Failing that, the closing tells it.
	t.Listener.letGo()
	t.conn.Close()
}

// Commit asks the old server to give up. If that fails, it has gone on or died, and the caller has to call Abort.
func (t *Takeover) Commit() error {
	l, mode := t.Listener, os.FileMode(0o600)
	if l.group >= 0 {
		if err := os.Chown(l.path, -1, l.group); err != nil {
			return err
		}
		mode = 0o660
	}
	if err := t.askToGiveWay(); err != nil {
		return fmt.Errorf("the old server has not given way: %w", err)
	}
	t.conn.Close()
	// From now on, the kernel names this process to those who connect.
	if raw, err := l.socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.Listen(int(fd), math.MaxInt32) }) // Failing that, it serves all the same.
	}
	_ = os.Chmod(l.path, mode) // It fails only if the socket has been removed, and the keeper then makes a new one.
	return nil
}

// askToGiveWay fails only if the old server can no longer say yes, so that the two never both exit.
func (t *Takeover) askToGiveWay() error {
	if err := t.out.Encode(""); err != nil {
		return err
	}
	err := t.in.Decode(new(bool))
	// Once this end is shut, a later yes fails to be sent, and an earlier one is read at once.
	if errors.Is(err, os.ErrDeadlineExceeded) && cmp.Or(t.conn.CloseRead(), t.conn.SetDeadline(time.Time{}), t.in.Decode(new(bool))) == nil {
		return nil
	}
	return err
}
