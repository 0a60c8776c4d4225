package socket

import (
	"context"
	"errors"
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
	path, _ := filepath.Abs(l.path)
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
