package socket

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A Listener is a socket that only this user, or a named group, can open.
//
// Anyone may remove its files meanwhile, and another server may then take their names.
// So it knows both files by their inodes, which cannot be reused while they are open.
type Listener struct {
	path string
	// group is -1 if there is none.
	group int
	// folder is the socket's, as it was at the start. folderOrLink is the same, unless its path is a symbolic link.
	folder, folderOrLink fs.FileInfo

	clients atomic.Int32

	mu     sync.Mutex
	lock   *os.File
	socket *net.UnixListener
	// file is the one that socket is bound to, and nil once that is closed.
	file *os.File
	// paused is set while new clients are left waiting for a successor.
	paused bool
}

var errTaken = errors.New("another server is running")

// Listen takes over path, where a dead server may have left its socket.
// group is a name or a number, and may be empty.
func Listen(ctx context.Context, path, group string) (*Listener, error) {
	l, err := newListener(path, group)
	if err != nil {
		return nil, err
	}
	if err := l.claim(ctx); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

// newListener returns one that has no socket yet.
func newListener(path, group string) (*Listener, error) {
	if err := CheckPath(path); err != nil {
		return nil, proto.Invalidf("%v", err)
	}
	gid, err := groupID(group)
	if err != nil {
		return nil, err
	}
	if err := makePassable(filepath.Dir(path)); err != nil {
		return nil, err
	}
	l := &Listener{path: path, group: gid}
	if l.folder, err = os.Stat(filepath.Dir(path)); err == nil {
		l.folderOrLink, err = os.Lstat(filepath.Dir(path))
	}
	return l, err
}

// claim takes the lock, and puts a new socket at the path.
func (l *Listener) claim(ctx context.Context) error {
	if info, err := os.Lstat(l.path); err == nil && info.Mode().Type() != fs.ModeSocket {
		return proto.Invalidf("socket %s: something else is there already", l.path)
	}
	if err := l.takeLock(); err != nil {
		return err
	}
	if err := l.checkNobodyListens(ctx); err != nil {
		return err
	}
	if err := os.Remove(l.path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	socket, err := listenPrivately(ctx, l.path)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(l.path, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err == nil && l.group >= 0 {
		err = errors.Join(os.Chown(l.path, -1, l.group), os.Chmod(l.path, 0o660))
	}
	if err != nil {
		file.Close()
		socket.Close()
		return err
	}
	socket.SetUnlinkOnClose(false)
	if l.socket != nil {
		l.socket.Close()
		l.file.Close()
	}
	l.socket, l.file = socket, file
	return nil
}

// checkNobodyListens finds a server whose lock file was removed, which shows in no other way.
func (l *Listener) checkNobodyListens(ctx context.Context) error {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", l.path)
	switch {
	case err == nil:
		conn.Close()
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ECONNREFUSED):
		return nil
	case !errors.Is(err, unix.EAGAIN): // That one is a live server's full backlog.
		return fmt.Errorf("cannot tell whether a server is running: %w", err)
	}
	return fmt.Errorf("%w at %s", errTaken, l.path)
}

func (l *Listener) lockPath() string { return l.path + ".lock" }

func (l *Listener) takeLock() error {
	if l.holdsLock() {
		return nil
	}
	lock, err := os.OpenFile(l.lockPath(), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return err
	}
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		lock.Close()
		return fmt.Errorf("%w at %s: %w", errTaken, l.path, err)
	}
	l.unlock()
	l.lock = lock
	return nil
}

// holdsLock reports whether the lock is still the one that another server would try.
func (l *Listener) holdsLock() bool { return isAt(l.lockPath(), l.lock) }

func (l *Listener) unlock() {
	if l.lock != nil {
		release(l.lock)
		l.lock = nil
	}
}

func release(lock *os.File) {
	// Closing alone would leave the lock with a child that was forked meanwhile.
	_ = unix.Flock(int(lock.Fd()), unix.LOCK_UN)
	lock.Close()
}

func isAt(path string, file *os.File) bool {
	there, pathErr := os.Lstat(path)
	open, fileErr := file.Stat() // A nil file gives an error.
	return pathErr == nil && fileErr == nil && os.SameFile(there, open)
}

// Reachable returns nil if a client that dials the path comes to this server.
func (l *Listener) Reachable() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !isAt(l.path, l.file) {
		return fmt.Errorf("no new client can reach this server: its socket is no longer at %s", l.path)
	}
	return nil
}

// accept waits for a client, also while the socket is replaced. It returns net.ErrClosed after withdraw.
func (l *Listener) accept() (*net.UnixConn, error) {
	for {
		socket := l.current()
		if conn, err := socket.AcceptUnix(); !errors.Is(err, net.ErrClosed) || socket == l.current() {
			return conn, err
		}
	}
}

func (l *Listener) current() *net.UnixListener {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.socket
}

// withdraw closes the socket, and removes its file unless another has taken that name.
func (l *Listener) withdraw() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.file == nil {
		return
	}
	if isAt(l.path, l.file) {
		_ = os.Remove(l.path) // The next server removes what is left.
	}
	l.socket.Close()
	l.file.Close()
	l.file = nil
}

// Close removes the socket, and lets another server have its path.
func (l *Listener) Close() {
	l.withdraw()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.unlock()
}
