package socket

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// A drainWatch learns when none of a client's copies can touch the arena any more: its
// process has exited, or has signalled. The socket proves nothing either way, since it
// can close under a running copy, and a forked child can keep it open after the client's death.
type drainWatch struct {
	poller *os.File
	// ended closes when the client has drained, or the watch is closed.
	ended   chan struct{}
	drained bool
}

// watchDrain calls onDrained once either file is readable. The files have to stay open until close.
func watchDrain(files []*os.File, onDrained func()) (*drainWatch, error) {
	// An epoll descriptor of our own can wait in Go's poller, and so takes no thread.
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	_ = unix.SetNonblock(fd, true) // Fails only for a bad descriptor.
	w := &drainWatch{poller: os.NewFile(uintptr(fd), "drain watch"), ended: make(chan struct{})}
	for _, file := range files {
		if err := unix.EpollCtl(fd, unix.EPOLL_CTL_ADD, int(file.Fd()), &unix.EpollEvent{Events: unix.EPOLLIN}); err != nil {
			w.poller.Close()
			return nil, fmt.Errorf("%w: a descriptor of Hello cannot be watched: %w", ErrProtocol, err)
		}
	}
	raw, _ := w.poller.SyscallConn() // Fails only for a nil file.
	go func() {
		defer close(w.ended)
		w.drained = raw.Read(func(fd uintptr) bool {
			ready, _ := unix.EpollWait(int(fd), make([]unix.EpollEvent, 1), 0)
			return ready > 0
		}) == nil
		if w.drained {
			onDrained()
		}
	}()
	return w, nil
}

// wait reports whether the client has drained, once it has or the watch is closed.
func (w *drainWatch) wait() bool {
	<-w.ended
	return w.drained
}

func (w *drainWatch) close() {
	w.poller.Close()
	<-w.ended
}
