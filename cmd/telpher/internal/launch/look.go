package launch

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/socket"
)

// answerTime is how long a server that listens may take to say how it is.
const answerTime = 4 * time.Second

// A sighting is what is found at a socket.
type sighting struct {
	// pid is 0 if nothing listens, or that process cannot be seen from here. known says that settings are its.
	pid      int
	settings Settings
	known    bool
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
	found.version, found.idle = status.Version, err == nil && status.Clients == 0 && !isLocked(beside(path, ".users"), syscall.LOCK_EX)
	found.pid = listenerAt(path)
	found.settings, found.known = settingsOf(s.Settings.flags, found.pid)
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

// isOfAnotherRelease relies on words that the refusals of all releases have.
func (f sighting) isOfAnotherRelease() bool {
	return f.problem != nil && strings.Contains(f.problem.Error(), "protocol version")
}

// isAbsent is false for a server that is stuck or full.
func (f sighting) isAbsent() bool {
	return errors.Is(f.problem, proto.ErrUnavailable) && !errors.Is(f.problem, proto.ErrLimit)
}

func listenerAt(path string) (pid int) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return 0
	}
	defer unix.Close(fd)
	if unix.Connect(fd, &unix.SockaddrUnix{Name: path}) != nil {
		return 0
	}
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0
	}
	return int(peer.Pid)
}

// taken reports whether a server has the socket's lock, as it does from before it answers until it has let its directories go.
func (s *Server) taken() bool { return isLocked(s.Socket+".lock", syscall.LOCK_SH) }

// strays returns the servers that were started for the socket, which finds those whose files have been removed.
func (s *Server) strays() (pids []int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return slices.DeleteFunc(pids, func(pid int) bool {
		settings, ok := settingsOf(s.Settings.flags, pid)
		return !ok || settings.socket != s.Socket
	})
}

// isRunning is false for a process that has ended, though nobody has collected it.
func isRunning(pid int) bool { return len(readList(fmt.Sprintf("/proc/%d/cmdline", pid))) > 0 }
