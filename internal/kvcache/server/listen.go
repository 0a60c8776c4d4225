package server

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/kvcache/chunk"
	"github.com/telpher-io/telpher/internal/kvcache/wire"
)

// A Listener is a socket that only this user, or a named group, can open.
type Listener struct {
	socket *net.UnixListener
	lock   *os.File
}

// Listen takes over path, where a dead server may have left its socket.
// group is a name or a number, and may be empty.
func Listen(ctx context.Context, path, group string) (l *Listener, err error) {
	if err := wire.CheckPath(path); err != nil {
		return nil, chunk.Invalidf("%v", err)
	}
	gid, err := groupID(group)
	if err != nil {
		return nil, err
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() != fs.ModeSocket {
		return nil, chunk.Invalidf("socket %s: something else is there already", path)
	}
	// Others may pass through the folder: the socket's own mode is what keeps them out.
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	lock, err := os.OpenFile(path+".lock", os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			lock.Close()
		}
	}()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return nil, fmt.Errorf("another server is running at %s: %w", path, err)
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	socket, err := listenPrivately(ctx, path)
	if err == nil && gid >= 0 {
		if err = errors.Join(os.Chown(path, -1, gid), os.Chmod(path, 0o660)); err != nil {
			socket.Close()
		}
	}
	if err != nil {
		return nil, err
	}
	return &Listener{socket, lock}, nil
}

// listenPrivately sets the mode before the socket has a name, so that it is never open to others.
func listenPrivately(ctx context.Context, path string) (*net.UnixListener, error) {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		return errors.Join(raw.Control(func(fd uintptr) { err = unix.Fchmod(int(fd), 0o600) }), err)
	}}
	listener, err := config.Listen(ctx, "unix", path)
	if err != nil {
		return nil, err
	}
	return listener.(*net.UnixListener), nil
}

func groupID(group string) (int, error) {
	if group == "" {
		return -1, nil
	}
	if gid, err := strconv.ParseUint(group, 10, 31); err == nil {
		return int(gid), nil
	}
	found, err := user.LookupGroup(group)
	if err != nil {
		return 0, chunk.Invalidf("%v", err)
	}
	return strconv.Atoi(found.Gid)
}

// Close removes the socket, and lets another server have its path.
func (l *Listener) Close() {
	l.socket.Close()
	// Closing alone would leave the lock with a child that was forked meanwhile.
	_ = unix.Flock(int(l.lock.Fd()), unix.LOCK_UN)
	l.lock.Close()
}
