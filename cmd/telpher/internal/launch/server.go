package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"syscall"
	"time"

	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/release"
)

const (
	pollPause = 20 * time.Millisecond
	// stopMargin is what a server may take beyond its time for writing.
	stopMargin = 15 * time.Second
	// returnTime is how long a server may take to put its socket back, once all its files have been removed.
	returnTime = 14 * time.Second
	// startTime is how long an engine waits for a server that is starting.
	startTime = time.Minute
)

// A Server sees to it that a `telpher serve` runs at a socket.
type Server struct {
	Socket   string
	Settings Settings
	// Shareable says that the socket is for any engine with these directories, so that a server which is there may be used or replaced.
	Shareable bool
	// Stricter returns the limits for a server that two engines share.
	Stricter func(newer, older Limits) Limits
	// Restarts says that the engine is running, and wants nothing changed in a server that is.
	Restarts bool
	// Output is a file for the log of a server that outlives this process. Without one, it shares this one's output, and is tied to it.
	Output          string
	ShutdownTimeout time.Duration
	Log             *slog.Logger
	// PID is that of the server which has answered, or 0.
	PID int

	// child is nil while the server is another's.
	child *child
	// use tells others that the server is not idle, though the engine has yet to connect.
	use *os.File
}

// An obstacle is no fault of the settings, so the engine starts, and connects when it can.
type obstacle struct{ error }

// Start returns once a server answers, or something that it has warned of is in the way. Call Stop afterwards, whatever it returns.
func (s *Server) Start(ctx context.Context) error {
	if s.Shareable {
		if err := makeHome(); err != nil {
			return err
		}
		// Engines that start together take turns, but none waits for ever.
		defer awaitLock(ctx, beside(s.Socket, ".start"), syscall.LOCK_EX).Close()
	}
	s.PID = 0
	err := s.start(ctx)
	if s.Shareable {
		s.use.Close()
		s.use = awaitLock(ctx, beside(s.Socket, ".users"), syscall.LOCK_SH)
	}
	if errors.As(err, new(obstacle)) {
		s.Log.Warn(fmt.Sprintf("Telpher caches nothing for now: %v", err))
		return nil
	}
	return err
}

func (s *Server) start(ctx context.Context) error {
	stopped := map[int]bool{}
	stop := func(pid int, why string) {
		if !stopped[pid] {
			s.Log.Warn(fmt.Sprintf("Telpher stops the server of %s (process %d), which %s", s.Socket, pid, why))
			_ = syscall.Kill(pid, syscall.SIGTERM) // Fails only if it has ended.
		}
		stopped[pid] = true
	}
	for began, lost := time.Now(), 0; ; {
		switch found := s.look(ctx, s.Socket); {
		case !found.isAbsent() && !s.Shareable && !s.Restarts && !isLeftOver(s.Socket):
			return fmt.Errorf("a server is running at %s already: to use it, give --server in place of --socket and its other flags", s.Socket)
		case found.problem == nil:
			return s.join(ctx, found)
		case found.isOfAnotherRelease() && found.isKnown() && !s.Restarts:
			stop(found.pid, "is of another release")
		case !found.isAbsent():
			return cmp.Or[error](s.checkSafeguards(found, found.problem), obstacle{found.problem})
		case s.taken():
		case s.Shareable && len(s.allStartedFor(s.Socket)) > 0:
			if time.Since(began) > returnTime {
				for _, pid := range s.allStartedFor(s.Socket) {
					stop(pid, "has lost its socket")
				}
			}
		default:
			// Another that started at the same moment may have won.
			if err := s.startAfresh(ctx); !errors.As(err, new(Failure)) || !s.taken() || lost == 2 {
				return err
			}
			lost++
		}
		if time.Since(began) > s.ShutdownTimeout+stopMargin {
			return obstacle{fmt.Errorf("the server at %s neither answers nor ends", s.Socket)}
		} else if err := sched.Sleep(ctx, sched.Real{}, pollPause); err != nil {
			return err
		}
	}
}

// checkSafeguards is for a server that cannot be replaced, and that the engine would use all the same.
func (s *Server) checkSafeguards(found sighting, cause error) error {
	if names := s.Settings.unguarded(found.settings); len(names) > 0 && !s.Restarts {
		return fmt.Errorf("the server at %s cannot be given this engine's %s, so stop it, or name it as the engine's server: %w", s.Socket, asFlags(names), cause)
	}
	return nil
}

func (s *Server) startAfresh(ctx context.Context) error {
	wanted := s.withFreeDirs(ctx, s.Settings, nil)
	err := s.spawn(ctx, wanted)
	if errors.As(err, new(Failure)) && !s.taken() {
		if fewer := s.withUnownedDirs(wanted); len(fewer.changes(wanted)) > 0 {
			err = s.spawn(ctx, fewer)
		}
	}
	if err == nil && s.Restarts {
		s.Log.Warn(fmt.Sprintf("Telpher's server at %s had ended, so another has been started (process %d)", s.Socket, s.PID))
	} else if err == nil {
		s.Log.Info(fmt.Sprintf("Telpher has started a server at %s (process %d)", s.Socket, s.PID))
	}
	return err
}

// join gives a running server this engine's settings. One that other engines use also keeps those that this engine does not name.
func (s *Server) join(ctx context.Context, found sighting) error {
	if s.PID = found.pid; found.isKnown() && s.Shareable {
		writePID(s.Socket, found.pid)
	}
	var changes []string
	wanted := s.Settings
	if found.isKnown() && !s.Restarts {
		if !found.idle {
			wanted = wanted.over(found.settings, s.Stricter)
		}
		wanted = s.withFreeDirs(ctx, wanted, &found.settings)
		if changes = wanted.changes(found.settings); found.idle && found.version != release.Version {
			changes = append(changes, "release")
		} else if len(changes) == 0 && !s.Shareable {
			changes = append(changes, "owner") // One that is left over would end before the engine has connected.
		}
	}
	if len(changes) == 0 {
		if !found.isKnown() && !s.Restarts {
			if err := s.checkSafeguards(found, errors.New("its process cannot be seen from here")); err != nil {
				return err
			}
			s.Log.Warn("Telpher cannot see the process of the server at " + s.Socket + ", whose own settings hold")
		}
		s.Log.Info(fmt.Sprintf("Telpher is using the server at %s (process %d)", s.Socket, s.PID))
		return nil
	}
	changed := asFlags(changes)
	err := s.spawn(ctx, wanted, "--replace")
	if err == nil {
		s.Log.Info(fmt.Sprintf("Telpher has replaced the server at %s (process %d now), for a change of: %s", s.Socket, s.PID, changed))
	} else if errors.As(err, new(Failure)) && len(wanted.unguarded(found.settings)) == 0 {
		s.Log.Warn(fmt.Sprintf("Telpher is using the server at %s as it is, since one with a change of %s has failed: %v", s.Socket, changed, err))
		return nil
	}
	return err
}
