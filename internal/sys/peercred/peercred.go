// Package peercred tells who is at the other end of a Unix socket.
package peercred

import (
	"cmp"
	"syscall"

	"golang.org/x/sys/unix"
)

// Of returns that end's process and user. A process that cannot be seen from here is 0, and some sandboxes name the caller instead.
func Of(conn syscall.Conn) (peer *unix.Ucred, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	failure := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return peer, cmp.Or(failure, err)
}
