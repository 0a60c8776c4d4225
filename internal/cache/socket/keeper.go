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
)

const (
	keepInterval = time.Second
	// successorTicks is how long a path whose lock is gone too is left to a new server, which may be why it was cleared.
	successorTicks = 10
)

// A keeper puts a listener's socket back after it has been removed, as a cleaner of temporary files does.
type keeper struct {
	*Listener
	log *slog.Logger
	// missing counts the ticks since the socket was last seen.
	missing int
	// yielded says that another server has had the path, which is then left to it and its restarts for good.
	yielded bool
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
	if k.yielded || k.file == nil {
		return
	}
	if isAt(k.path, k.file) {
		k.missing = 0
		_ = k.takeLock() // Its file may have been removed. Without it, a second server is refused all the same.
		return
	}
	if k.missing++; k.missing == 1 {
		k.log.Warn("the socket is no longer at its path: no new client can connect there", "socket", k.path)
	}
	if hasName(k.file) {
		return // It was moved, and clients may be using its new name.
	}
	var err error
	if !k.holdsLock() {
		if _, err = os.Lstat(k.lockPath()); err == nil {
			err = errTaken
		} else if k.missing <= successorTicks {
			return
		} else {
			err = k.restoreFolder()
		}
	}
	if err == nil {
		err = k.claim(ctx)
	}
	switch {
	case err == nil:
		k.missing = 0
		k.log.Info("listening again", "socket", k.path)
	case errors.Is(err, errTaken):
		k.yielded = true
		k.unlock()
		k.log.Error("another server has taken the socket: this one serves only the clients that it has, so stop it", "socket", k.path)
	case k.missing == successorTicks+1:
		k.log.Error("cannot listen again, and keeps trying", "socket", k.path, "error", err)
	}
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
	info, err := os.Stat(folder)
	if err != nil {
		return err
	}
	if uid := info.Sys().(*syscall.Stat_t).Uid; uid != was.Uid && int(uid) != os.Geteuid() {
		return fmt.Errorf("the folder now belongs to user %d", uid)
	}
	return nil
}
