// Package nofork marks the descriptors that a forked child has to close, so that it keeps no port, connection, lock or memory of its parent's alive.
//
// Only a program that has loaded libtelpher can fork without exec. That library's handler in the child finds the marks.
package nofork

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// mark is set as the signal of asynchronous I/O, which these descriptors never ask for. So the kernel keeps it
// for as long as the file is open, and for its duplicates too. cmd/libtelpher/fork.c has the same.
const mark = unix.SIGCONT

// Mark marks a file, a socket or a listener. It does nothing to anything else, or to one that is closed.
func Mark(open any) {
	if conn, ok := open.(syscall.Conn); ok {
		if raw, err := conn.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { MarkDescriptor(int(fd)) })
		}
	}
}

// MarkDescriptor is Mark for one that a C library has opened.
func MarkDescriptor(fd int) { _, _ = unix.FcntlInt(uintptr(fd), unix.F_SETSIG, int(mark)) }
