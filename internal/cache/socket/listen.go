package socket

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

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A Listener is a socket that only this user, or a named group, can open.
type Listener struct {
	socket *net.UnixListener
	lock   *os.File
	// group is -1 if there is none.
	group int
}

// Listen takes over path, where a dead server may have left its socket.
// group is a name or a number, and may be empty.
func Listen(ctx context.Context, path, group string) (l *Listener, err error) {
	if err := CheckPath(path); err != nil {
		return nil, proto.Invalidf("%v", err)
	}
	gid, err := groupID(group)
	if err != nil {
		return nil, err
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() != fs.ModeSocket {
		return nil, proto.Invalidf("socket %s: something else is there already", path)
	}
	if err := makePassable(filepath.Dir(path)); err != nil {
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
	return &Listener{socket, lock, gid}, nil
}

// makePassable makes the folders that are missing, whatever the umask. Others
// may pass through them: the socket's own mode is what keeps them out.
func makePassable(folder string) error {
	if _, err := os.Lstat(folder); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := makePassable(filepath.Dir(folder)); err != nil {
		return err
	}
	if err := os.Mkdir(folder, 0o755); errors.Is(err, fs.ErrExist) {
		return nil // Another server has just made it.
	} else if err != nil {
		return err
	}
	return os.Chmod(folder, 0o755)
}

// ClosedFolder returns a folder whose mode keeps the group from the socket, or "".
// That need not be a mistake: an ACL or a container's mount may let the group in.
func (l *Listener) ClosedFolder() string {
	path, _ := filepath.Abs(l.socket.Addr().String())
	for folder := filepath.Dir(path); l.group >= 0 && len(folder) > 1; folder = filepath.Dir(folder) {
		var stat unix.Stat_t
		if unix.Stat(folder, &stat) != nil {
			continue
		}
		needed := uint32(unix.S_IXOTH)
		if int(stat.Gid) == l.group {
			needed = unix.S_IXGRP
		}
		if stat.Mode&needed == 0 {
			return folder
		}
	}
	return ""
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
		return 0, proto.Invalidf("%v", err)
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
