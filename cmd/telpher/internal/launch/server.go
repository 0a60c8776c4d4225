package launch

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/socket"
)

const (
	pollPause = 20 * time.Millisecond
	// A server that keeps failing is started again after a pause that doubles from the first of these to the second.
	leastPause, longestPause = 500 * time.Millisecond, 30 * time.Second
	// stopMargin is what a server may take beyond its time for writing.
	stopMargin = 15 * time.Second
)

// A Server keeps a `telpher serve` running at a socket.
type Server struct {
	Socket string
	// Args are those of the command.
	Args []string
	// Shareable says that a server which is there already has the same settings.
	Shareable       bool
	ShutdownTimeout time.Duration
	Log             *slog.Logger

	// child is nil while the server is another's.
	child *process
}

// A Failure is a server's end before it has answered. It has told the cause itself.
type Failure struct{ Status int }

func (f Failure) Error() string { return fmt.Sprintf("the server ended with status %d", f.Status) }

func (s *Server) answers(ctx context.Context) bool {
	session, err := socket.Dial(ctx, s.Socket)
	if err == nil {
		session.Close()
	}
	return err == nil
}

// taken reports whether a server has the socket's lock, as it does from before it answers until it has let its directories go.
func (s *Server) taken() bool {
	lock, err := os.Open(s.Socket + ".lock")
	if err != nil {
		return false
	}
	defer lock.Close()
	return errors.Is(syscall.Flock(int(lock.Fd()), syscall.LOCK_SH|syscall.LOCK_NB), syscall.EWOULDBLOCK)
}

// Start returns once a server answers. It outwaits one that is stopping. Call Stop afterwards, whatever it returns.
func (s *Server) Start(ctx context.Context) error {
	for began, lost := time.Now(), 0; ; {
		switch answers := s.answers(ctx); {
		case answers && s.child == nil && !s.Shareable:
			return fmt.Errorf("a server is running at %s already: to use it, give --server in place of --socket and its other flags", s.Socket)
		case answers && s.child == nil:
			s.Log.Info("Telpher shares the server of another `telpher run`", "socket", s.Socket)
			return nil
		case answers:
			return nil
		case s.child != nil && s.child.hasEnded():
			status := s.child.status
			// Another that started at the same moment may have won.
			if s.child, lost = nil, lost+1; !s.taken() || lost > 2 {
				return Failure{status}
			}
		case s.child != nil:
		case !s.taken():
			if err := s.spawn(); err != nil {
				return err
			}
		case time.Since(began) > s.ShutdownTimeout+stopMargin:
			return fmt.Errorf("the server at %s neither answers nor ends", s.Socket)
		}
		if err := sched.Sleep(ctx, sched.Real{}, pollPause); err != nil {
			return err
		}
	}
}

func (s *Server) spawn() error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	command := exec.Command(program, s.Args...)
	command.Stdout, command.Stderr = os.Stderr, os.Stderr
	child, err := start(command)
	if err == nil {
		s.child = child
	}
	return err
}

// Keep starts a server whenever the socket has none, until ctx ends. So it leaves one alone that has taken over from its own.
func (s *Server) Keep(ctx context.Context) {
	for pause, began := leastPause, time.Now(); sched.Sleep(ctx, sched.Real{}, pause) == nil; {
		if s.child == nil && !s.taken() {
			s.Log.Warn("Telpher starts a server, since there is none any more", "socket", s.Socket)
			if err := s.spawn(); err != nil {
				s.Log.Error("Telpher cannot start its server", "error", err)
				pause = longestPause
			}
			began = time.Now()
		}
		if s.child == nil {
			continue
		} else if (sched.Real{}).Await(ctx, s.child.ended) != nil {
			return
		}
		s.Log.Warn("Telpher's server has ended", "status", s.child.status)
		if pause = min(2*pause, longestPause); time.Since(began) > pause || s.taken() {
			pause = leastPause
		}
		s.child = nil
	}
}

// Stop ends the server if it is this one's, and waits while that writes what is pending. A signal to end cuts that short.
func (s *Server) Stop(signals <-chan os.Signal) {
	if s.child == nil {
		return
	}
	// A signal fails only if the process has ended.
	_ = s.child.Signal(syscall.SIGTERM)
	for limit := time.After(s.ShutdownTimeout + stopMargin); ; {
		select {
		case <-s.child.ended:
			return
		case signal := <-signals:
			if signal != syscall.SIGINT && signal != syscall.SIGTERM {
				continue
			}
		case <-limit:
		}
		_ = s.child.Kill()
		return
	}
}
