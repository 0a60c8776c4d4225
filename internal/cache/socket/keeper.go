package socket

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	keepInterval = time.Second
	// successorTicks is how long a path whose lock is gone too is left to a new server, which may be why it was cleared,
	// or to that server's restart.
	successorTicks = 10
)

// A keeper puts a listener's socket back after it has been removed, as a cleaner of temporary files does.
type keeper struct {
	*Listener
	log *slog.Logger
	// missing says that the socket was not at its path at the last tick, and displaced that another server was.
	missing, displaced bool
	// vacant counts the ticks since any server last had the path.
	vacant int
}

func (k *keeper) run(ctx context.Context) {
	ticker := time.NewTicker(keepInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			k.tick(ctx)
		case <-ctx.Done():
			return
		}
	}
}

func (k *keeper) tick(ctx context.Context) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.file == nil || k.paused {
		return
	}
	if isAt(k.path, k.file) {
		k.missing, k.vacant = false, 0
		_ = k.takeLock() // Its file may have been removed. Without it, a second server is refused all the same.
		return
	}
	if !k.missing {
		k.missing = true
		k.log.Warn("the socket is no longer at its path: no new client can connect there", "socket", k.path)
	}
	if hasName(k.file) {
		return // It was moved, and clients may be using its new name.
	}
	if k.lockedByAnother() || errors.Is(k.checkNobodyListens(ctx), errTaken) {
		if !k.displaced {
			k.log.Error("another server has taken the socket: this one serves only the clients that it has, so stop it", "socket", k.path)
		}
		k.displaced, k.vacant = true, 0
		k.unlock()
		return
	}
	k.displaced = false
	if k.vacant++; k.vacant <= successorTicks && !k.holdsLock() {
		return
	}
	if err := k.listenAgain(ctx); err == nil {
		k.missing, k.vacant = false, 0
		k.log.Info("listening again", "socket", k.path)
	} else if k.vacant == successorTicks+1 {
		k.log.Error("cannot listen again, and keeps trying", "socket", k.path, "error", err)
	}
}

// lockedByAnother tries the lock, since its file outlasts the server that made it.
func (l *Listener) lockedByAnother() bool {
	if l.holdsLock() {
		return false
	}
	lock, err := os.OpenFile(l.lockPath(), os.O_RDWR|unix.O_NOFOLLOW, 0)
	if err != nil {
		return false
	}
	defer release(lock)
	return errors.Is(unix.Flock(int(lock.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK)
}

func (l *Listener) listenAgain(ctx context.Context) error {
	if !l.holdsLock() {
		if err := l.restoreFolder(); err != nil {
			return err
		}
	}
	return l.claim(ctx)
}

func hasName(file *os.File) bool {
	info, err := file.Stat()
	return err == nil && info.Sys().(*syscall.Stat_t).Nlink > 0
}

// restoreFolder makes the socket's folder as it was. Its parent is not made: that may be a file system that is away.
func (l *Listener) restoreFolder() error {
	folder, was := filepath.Dir(l.path), l.folder.Sys().(*syscall.Stat_t)
	err := os.Mkdir(folder, 0o700)
	if err == nil {
		// Only root can give it away, and it works for the server's own user regardless.
		_ = os.Chown(folder, int(was.Uid), int(was.Gid))
		return os.Chmod(folder, l.folder.Mode())
	} else if !errors.Is(err, fs.ErrExist) {
		return err
	}
	return errors.Join(checkOwner(os.Lstat, folder, l.folderOrLink), checkOwner(os.Stat, folder, l.folder))
}

// checkOwner accepts a folder, or a link to one, that belongs to its first owner or to the server's user.
func checkOwner(stat func(string) (fs.FileInfo, error), folder string, was fs.FileInfo) error {
	info, err := stat(folder)
	if err != nil {
		return err
	}
	if uid := info.Sys().(*syscall.Stat_t).Uid; uid != was.Sys().(*syscall.Stat_t).Uid && int(uid) != os.Geteuid() {
		return fmt.Errorf("the folder now belongs to user %d", uid)
	}
	return nil
}
