package launch

import (
	"context"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/telpher-io/telpher/internal/cache/sched"
)

const (
	// A server that keeps failing is started again after a pause that doubles from the first of these to the second.
	leastPause, longestPause = 100 * time.Millisecond, 30 * time.Second
	// searchPause is the time between two searches for a server's process that cannot be seen.
	searchPause = 250 * time.Millisecond
	// partingTime is how long the processes of an engine that has ended may take to disconnect.
	partingTime = 5 * time.Second
)

// Keep starts a server whenever the socket has none, until ctx ends. That is as the last one was, which may have taken over from this one's.
func (s *Server) Keep(ctx context.Context) {
	s.Restarts = true
	for pause := leastPause; ; {
		began := time.Now()
		if s.follow(ctx) != nil {
			return
		}
		if pause = min(2*pause, longestPause); time.Since(began) > pause {
			pause = leastPause
		}
		if sched.Sleep(ctx, sched.Real{}, pause) != nil {
			return
		} else if err := s.Start(ctx); err != nil && ctx.Err() == nil {
			s.Log.Error("Telpher cannot start its server", "socket", s.Socket, "error", err)
		}
	}
}

// follow returns once the socket has no server. It notes how each was started, while that can still be read.
func (s *Server) follow(ctx context.Context) error {
	for {
		pid, settings := s.processAt(ctx, s.Socket)
		if pid == 0 {
			if !s.taken() {
				return ctx.Err()
			} else if err := sched.Sleep(ctx, sched.Real{}, searchPause); err != nil {
				return err
			}
			continue
		}
		if s.Settings = settings; pid != s.PID {
			s.PID = pid
			s.Log.Info("Telpher now looks after another server", "pid", pid, "socket", s.Socket)
		}
		for isRunning(pid) {
			if err := sched.Sleep(ctx, sched.Real{}, leastPause); err != nil {
				return err
			}
		}
	}
}

// Leave ends this process's use of the server, which goes on.
func (s *Server) Leave() { s.use.Close() }

// Stop ends the server if it is this one's, and waits while that writes what is pending. A signal to end cuts that short.
// One that other engines use goes on, and ends after the last of them.
func (s *Server) Stop(signals <-chan os.Signal) {
	if s.Leave(); s.child == nil {
		return
	} else if s.child.Pid == s.PID && s.isWanted() {
		_ = s.child.tie.CloseWrite() // Fails only if the server has ended.
		select {
		case <-s.child.loose:
		case <-time.After(answerTime):
		}
		s.Log.Info(fmt.Sprintf("Telpher's server at %s (process %d) goes on while others use it, and logs to %s", s.Socket, s.PID, LogPath(s.Socket)))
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

// isWanted reports whether other engines use this one's server.
func (s *Server) isWanted() bool {
	for began := time.Now(); !s.child.hasEnded(); time.Sleep(pollPause) {
		if hasUsers(s.Socket) {
			return true
		} else if found := s.look(context.Background(), s.Socket); found.problem != nil || found.idle {
			return false
		} else if time.Since(began) > partingTime {
			return true
		}
	}
	return false
}
