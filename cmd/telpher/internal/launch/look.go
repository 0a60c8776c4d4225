package launch

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/sys/peercred"
)

// answerTime is how long a server that listens may take to say how it is.
const answerTime = 4 * time.Second

// A sighting is what is found at a socket.
type sighting struct {
	// pid is 0, and settings are empty, if nothing listens or that process cannot be seen from here.
	pid      int
	settings Settings
	// problem is nil if it has answered.
	problem error
	version string
	// idle says that no engine uses it, or is about to.
	idle bool
}

func (s *Server) look(ctx context.Context, path string) (found sighting) {
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	status, err := statusAt(ctx, path)
	if found.problem = err; err != nil && ctx.Err() != nil {
		found.problem = fmt.Errorf("the server at %s does not answer: %w", path, ctx.Err())
	}
	found.version, found.idle = status.Version, err == nil && status.Clients == 0 && !hasUsers(path)
	found.pid, found.settings = s.processAt(ctx, path)
	return found
}

func statusAt(ctx context.Context, path string) (proto.Status, error) {
	session, err := socket.Dial(ctx, path)
	if err != nil {
		return proto.Status{}, err
	}
	defer session.Close()
	return session.Status(ctx)
}

func (f sighting) isKnown() bool { return f.pid != 0 }

// isOfAnotherRelease relies on words that the refusals of all releases have.
func (f sighting) isOfAnotherRelease() bool {
	return f.problem != nil && strings.Contains(f.problem.Error(), "protocol version")
}

// isAbsent is false for a server that is stuck or full.
func (f sighting) isAbsent() bool {
	return errors.Is(f.problem, proto.ErrUnavailable) && !errors.Is(f.problem, proto.ErrLimit)
}

// processAt returns the server that listens at a socket, or 0. Since that may get a signal, it is never any other process.
func (s *Server) processAt(ctx context.Context, path string) (pid int, settings Settings) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err != nil {
		return 0, Settings{}
	}
	defer conn.Close()
	if peer, err := peercred.Of(conn.(*net.UnixConn)); err == nil {
		if settings, ok := s.startedFor(path, int(peer.Pid)); ok {
			return int(peer.Pid), settings
		}
	}
	// A sandbox's kernel may name the wrong process, or none.
	if all := s.allStartedFor(path); len(all) == 1 {
		if settings, ok := s.startedFor(path, all[0]); ok {
			return all[0], settings
		}
	}
	return 0, Settings{}
}

func (s *Server) startedFor(path string, pid int) (Settings, bool) {
	settings, ok := settingsOf(s.Settings.flags, pid)
	return settings, ok && resolve(settings.socket) == resolve(path)
}

// allStartedFor also finds the servers whose files have been removed.
func (s *Server) allStartedFor(path string) (pids []int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if _, ok := s.startedFor(path, pid); ok {
				pids = append(pids, pid)
			}
		}
	}
	return pids
}

// taken reports whether a server has the socket's lock, as it does from before it answers until it has let its directories go.
func (s *Server) taken() bool { return isLocked(s.Socket+".lock", syscall.LOCK_SH) }

// isRunning is false for a process that has ended, though nobody has collected it.
func isRunning(pid int) bool { return len(readList(fmt.Sprintf("/proc/%d/cmdline", pid))) > 0 }
