package launch

import (
	"context"
	"io"
	"log/slog"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/sched"
)

// idleTime is how long a server that is left over has to be unused before it ends. Clients reconnect sooner than that.
const idleTime = 2 * time.Second

// A Life says how long a server that this package starts is to last. It is empty for any other.
type Life string

const (
	// A tied server lasts as long as its starter, and is then left over for as long as other engines use it.
	tied      Life = "tied"
	outliving Life = "outliving"
)

// A Starter is the process that has started this server, as the socket on standard input shows it.
// The server sends a byte once it serves, and the socket's end tells it that the starter has gone, however that came about.
type Starter struct {
	socket string
	log    *slog.Logger
	gone   chan struct{}
	// mark has the lock by which isLeftOver knows this server.
	mark *os.File
}

// TellStarter says that the server at a socket serves.
func TellStarter(life Life, socket string, log *slog.Logger) *Starter {
	s := &Starter{socket: socket, log: log, gone: make(chan struct{})}
	if life == "" {
		return s
	}
	conn, _ := net.FileConn(os.Stdin)
	tie, ok := conn.(*net.UnixConn)
	if !ok {
		return s // Somebody has copied the command line.
	}
	_, _ = tie.Write([]byte{1}) // Fails if the starter has gone, which the reading shows too.
	go func() {
		defer tie.Close()
		if life == tied {
			_, _ = io.Copy(io.Discard, tie)
			s.takeOutputAway()
			close(s.gone)
		}
		_ = tie.CloseWrite()
	}()
	return s
}

// takeOutputAway lets whoever reads the starter's output come to its end.
func (s *Starter) takeOutputAway() {
	file, err := openLog(LogPath(s.socket))
	if err == nil {
		_ = syscall.Flock(int(file.Fd()), syscall.LOCK_SH) // Failing that, a run that names this socket is refused.
	} else if file, err = os.OpenFile(os.DevNull, os.O_WRONLY, 0); err != nil {
		return
	}
	s.mark = file
	_, _ = unix.Dup2(int(file.Fd()), unix.Stdout), unix.Dup2(int(file.Fd()), unix.Stderr)
}

// WhileWanted returns a context that also ends once the server is left over, and no engine uses it or is about to.
func (s *Starter) WhileWanted(ctx context.Context, clients func() int64) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		select {
		case <-s.gone:
		case <-ctx.Done():
		}
		// The turns are counted, since time also passes while the whole host stands still.
		for idle := time.Duration(0); sched.Sleep(ctx, sched.Real{}, leastPause) == nil; {
			if idle += leastPause; clients() > 0 || hasUsers(s.socket) {
				idle = 0
			} else if idle >= idleTime {
				s.log.Info("the last engine has left")
				return
			}
		}
	}()
	return ctx, cancel
}

// isLeftOver reports whether the server at a socket has outlived the run that it was tied to.
func isLeftOver(socket string) bool { return isLocked(LogPath(socket), syscall.LOCK_EX) }

// LogPath is where a server logs that has outlived its starter.
func LogPath(socket string) string { return beside(socket, ".log") }

func openLog(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_APPEND|syscall.O_NOFOLLOW, 0o600)
}
