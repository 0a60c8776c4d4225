package launch

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/telpher-io/telpher/internal/cache/sched"
)

// Home is the folder of the servers that this user's engines start. It is not in TMPDIR: engines that were launched differently still have to meet.
func Home() string { return fmt.Sprintf("/tmp/telpher-%d", os.Getuid()) }

func isAtHome(socket string) bool { return filepath.Dir(socket) == Home() }

// beside returns the path of another file of a server.
func beside(socket, suffix string) string { return strings.TrimSuffix(socket, ".sock") + suffix }

func isOwn(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.IsDir() && int(info.Sys().(*syscall.Stat_t).Uid) == os.Getuid()
}

// Sockets lists those at home. It keeps another user from standing in for this one's server.
func Sockets() []string {
	if !isOwn(Home()) {
		return nil
	}
	found, _ := filepath.Glob(Home() + "/*.sock") // Fails only for a bad pattern.
	return found
}

func makeHome() error {
	if err := os.Mkdir(Home(), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	} else if info, err := os.Lstat(Home()); err != nil || !isOwn(Home()) || info.Mode()&0o077 != 0 {
		return fmt.Errorf("%s is not this user's private directory: remove it, or name a socket", Home())
	}
	return nil
}

// DefaultSocket is named after the directories and the bucket, just as the connectors name theirs, since a directory has one server.
// Without directories, only engines that have all settings in common meet.
func (s Settings) DefaultSocket() string {
	given, places := s.given(), resolved(s.typed[dirVariable])
	if len(places) == 0 {
		places = []string{fmt.Sprint(given)}
	} else if bucket := given["TELPHER_S3"]; bucket != "" {
		places = append(places, bucket)
	}
	return fmt.Sprintf("%s/%.8x.sock", Home(), sha256.Sum256([]byte(strings.Join(places, "\x00"))))
}

// resolved follows links, and sorts as Python sorts paths.
func resolved(dirs []string) (paths []string) {
	for _, dir := range dirs {
		paths = append(paths, resolve(filepath.Clean(dir)))
	}
	slices.SortFunc(paths, func(a, b string) int { return slices.Compare(strings.Split(a, "/"), strings.Split(b, "/")) })
	return paths
}

func resolve(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	} else if path == filepath.Dir(path) {
		return path
	}
	return filepath.Join(resolve(filepath.Dir(path)), filepath.Base(path))
}

// KeepPID keeps this process's number in a file beside a socket at home, for as long as it has that socket. Call stop at its end.
func KeepPID(ctx context.Context, socket string, reachable func() error) (stop func()) {
	if !isAtHome(socket) {
		return func() {}
	}
	writePID(socket, os.Getpid())
	ctx, cancel := context.WithCancel(ctx)
	path, ended := beside(socket, ".pid"), make(chan struct{})
	go func() {
		defer close(ended)
		for sched.Sleep(ctx, sched.Real{}, time.Second) == nil {
			if _, err := os.Stat(path); err != nil && reachable() == nil {
				writePID(socket, os.Getpid())
			}
		}
	}()
	return func() {
		cancel()
		<-ended
		// If there is a socket still, the file is a successor's.
		if _, err := os.Lstat(socket); err != nil {
			_ = os.Remove(path) // Failing that, the next server replaces it.
		}
	}
}

// writePID leaves errors alone: the file is only a convenience.
func writePID(socket string, pid int) {
	draft := beside(socket, fmt.Sprintf(".pid.%d", os.Getpid()))
	if os.WriteFile(draft, fmt.Appendln(nil, pid), 0o600) != nil || os.Rename(draft, beside(socket, ".pid")) != nil {
		_ = os.Remove(draft)
	}
}

// awaitLock returns a file that holds a lock until it is closed, or nil if there can be no such file or another's lock stays in the way.
func awaitLock(ctx context.Context, path string, how int) *os.File {
	file, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil
	}
	for began := time.Now(); ; {
		if err := syscall.Flock(int(file.Fd()), how|syscall.LOCK_NB); err == nil {
			return file
		} else if !errors.Is(err, syscall.EWOULDBLOCK) || time.Since(began) > startTime || sched.Sleep(ctx, sched.Real{}, pollPause) != nil {
			file.Close()
			return nil
		}
	}
}

// hasUsers reports whether engines share the server at a socket, connected or not.
func hasUsers(socket string) bool { return isLocked(beside(socket, ".users"), syscall.LOCK_EX) }

// isLocked reports whether another's lock is in the way of one of this kind.
func isLocked(path string, how int) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	return errors.Is(syscall.Flock(int(file.Fd()), how|syscall.LOCK_NB), syscall.EWOULDBLOCK)
}
