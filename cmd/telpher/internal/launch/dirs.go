package launch

import (
	"context"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// withFreeDirs leaves out the directories that other servers keep. running has those of the one at the socket, if there is one.
func (s *Server) withFreeDirs(ctx context.Context, wanted Settings, running *Settings) Settings {
	deadline := time.Now().Add(s.ShutdownTimeout + answerTime)
	if running != nil {
		deadline = time.Now() // Whoever started that one has waited.
	}
	return wanted.withDirs(slices.DeleteFunc(slices.Clone(wanted.typed[dirVariable]), func(dir string) bool {
		if running != nil && running.has(dir) || s.free(ctx, dir, deadline) {
			return false
		}
		return s.goesWithout(dir)
	}))
}

// withUnownedDirs leaves out those of other hosts too, which only a server's failure tells from those that a crash has left.
func (s *Server) withUnownedDirs(wanted Settings) Settings {
	return wanted.withDirs(slices.DeleteFunc(slices.Clone(wanted.typed[dirVariable]), func(dir string) bool {
		return drive.NewFolder(vfs.OS{}, dir).HasOwner() && s.goesWithout(dir)
	}))
}

func (s Settings) has(dir string) bool {
	return slices.Contains(resolved(s.typed[dirVariable]), resolve(dir))
}

// free stops a server that engines have left on a directory, and outwaits one that is stopping. It reports whether that has worked.
func (s *Server) free(ctx context.Context, dir string, deadline time.Time) bool {
	for folder, stopped := drive.NewFolder(vfs.OS{}, dir), false; folder.IsLocked(); {
		if note, err := folder.ReadNote(); err == nil && !stopped {
			switch holder := s.look(ctx, note.Socket); {
			case holder.idle && holder.isKnown() && holder.settings.has(dir) && isAtHome(note.Socket) && !s.Restarts:
				s.Log.Info(fmt.Sprintf("Telpher stops the server at %s, which has %s and no engine", note.Socket, dir))
				stopped, deadline = syscall.Kill(holder.pid, syscall.SIGTERM) == nil, time.Now().Add(s.ShutdownTimeout+answerTime)
			case !holder.isAbsent():
				return false
			}
		}
		if time.Now().After(deadline) || sched.Sleep(ctx, sched.Real{}, pollPause) != nil {
			return false
		}
	}
	return true
}

// goesWithout warns, unless the user is to be refused, which the server then does.
func (s *Server) goesWithout(dir string) bool {
	note, err := drive.NewFolder(vfs.OS{}, dir).ReadNote()
	if s.Output == "" && !isAtHome(note.Socket) {
		return false
	}
	holder := "another process"
	if err == nil {
		holder = "the server at " + note.Socket
	}
	s.Log.Warn(fmt.Sprintf("Telpher goes without the directory %s, since %s has it: give each its own, or all engines the same directories and bucket, or that server", dir, holder))
	return true
}
