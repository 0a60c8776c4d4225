package socket

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/sys/nofork"
)

// Dial opens a session and maps the server's arena. If a later attempt may
// succeed, the error wraps proto.ErrUnavailable.
func Dial(ctx context.Context, path string) (proto.Session, error) {
	if err := CheckPath(path); err != nil {
		return nil, proto.Invalidf("%v", err)
	}
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("%w; the server's --group names who else may connect", err)
	} else if err != nil {
		return nil, fmt.Errorf("%w: %w", proto.ErrUnavailable, err)
	}
	nofork.Mark(conn)
	s := &Session{
		path: path, conn: conn.(*net.UnixConn), done: make(chan struct{}),
		calls: map[uint64]chan<- Message{}, deliveries: map[uint64]func(proto.Grant){},
	}
	// Closing is what interrupts the handshake. If it comes too late for that, the session reports itself lost.
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := s.handshake(); err != nil {
		conn.Close()
		if s.drained != nil {
			s.drained.Close()
		}
		return nil, fmt.Errorf("server at %s: %w", path, err)
	}
	s.running.Go(s.receive)
	s.running.Go(s.watch)
	return s, nil
}

func (s *Session) handshake() error {
	// The server reuses this process's extents only once it has exited or has drained, which these two tell it.
	self, err := unix.PidfdOpen(os.Getpid(), 0)
	if err != nil {
		return fmt.Errorf("pidfd_open, which needs Linux 5.3 and a seccomp profile that allows it: %w", err)
	}
	defer unix.Close(self)
	drained, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("eventfd", err)
	}
	s.drained = os.NewFile(uintptr(drained), "drained")

	// A server that turns this client away may close before Hello arrives. Its reason can still be read.
	_ = Greet(s.conn, Frame{Message: &Hello{Oldest: Version, Newest: Version}}, []int{self, drained})
	greeting, segments, err := ReadGreeting(s.conn)
	switch m := greeting.Message.(type) {
	case *Welcome:
		s.epoch, s.caps, s.outbox = greeting.Epoch, m.Caps, NewOutbox(s.conn, greeting.Epoch)
		s.arena, err = arena.Open(m.Geometry, segments)
		return err
	case *Reply:
		err = m.Err
	default:
		if err != nil && !errors.Is(err, ErrProtocol) {
			err = fmt.Errorf("%w: no answer: %w", proto.ErrUnavailable, err)
		}
	}
	CloseAll(segments)
	if err == nil {
		err = fmt.Errorf("%w: an unexpected greeting", ErrProtocol)
	}
	return err
}
