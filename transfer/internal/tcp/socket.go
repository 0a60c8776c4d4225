package tcp

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/sys/fdlimit"
	"github.com/telpher-io/telpher/transfer/internal/memory"
)

const maxVectors = 1024 // the kernel's limit

// errStalled says that the socket was not ready in time. TLS survives this error on a read.
var errStalled = os.ErrDeadlineExceeded

// These stand for deadlines.
var (
	forever = time.Time{}
	atOnce  = time.Unix(1, 0)
)

func passed(deadline time.Time) bool { return !deadline.IsZero() && !time.Now().Before(deadline) }

// A socket is a TCP connection, outside Go's poller if readers may nap. In there, every arrival would wake
// a thread whether or not anyone waits, and streams that are ready together would start one after another.
type socket struct {
	file   io.Closer
	raw    syscall.RawConn
	tuning *tuning
	// polled is the connection if it has stayed in the poller, where it needs only one descriptor.
	polled *net.TCPConn
}

// takeOver returns conn's socket, and may close conn.
func takeOver(conn *net.TCPConn, t *tuning) (*socket, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	if t.nappers > 0 && fdlimit.Spare() == nil {
		if s, err := leavePoller(raw, t); err == nil {
			conn.Close()
			return s, nil
		}
	}
	return &socket{file: conn, raw: raw, tuning: t, polled: conn}, nil
}

func leavePoller(raw syscall.RawConn, t *tuning) (*socket, error) {
	fd, err := duplicate(raw)
	if err != nil {
		return nil, err
	}
	// NewFile gives the poller only descriptors that do not block.
	err = unix.SetNonblock(fd, false)
	file := os.NewFile(uintptr(fd), "stream")
	if err = errors.Join(err, unix.SetNonblock(fd, true)); err == nil {
		raw, err = file.SyscallConn()
	}
	if err != nil {
		file.Close()
		return nil, err
	}
	return &socket{file: file, raw: raw, tuning: t}, nil
}

func duplicate(raw syscall.RawConn) (fd int, err error) {
	if raw.Control(func(original uintptr) { fd, err = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 0) }) != nil {
		return 0, net.ErrClosed
	}
	return fd, os.NewSyscallError("duplicate a socket", err)
}

// close wakes whoever waits for the socket.
func (s *socket) close() {
	// These fail only if the socket has ended already.
	_ = s.raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_RDWR) })
	s.file.Close()
}

// A half is one direction of a socket, with one user at a time.
type half struct {
	*socket
	event int16

	// The call in progress is kept here, so that it allocates nothing.
	call    func(fd uintptr)
	vectors []unix.Iovec
	n       uintptr
	errno   unix.Errno
}

func (s *socket) half(event int16) *half {
	h := &half{socket: s, event: event}
	if h.call = h.readv; event == unix.POLLOUT {
		h.call = h.writev
	}
	return h
}

func (h *half) readv(fd uintptr) {
	h.n, _, h.errno = unix.Syscall(unix.SYS_READV, fd, uintptr(unsafe.Pointer(&h.vectors[0])), uintptr(len(h.vectors)))
	afterRead(fd)
}

func (h *half) writev(fd uintptr) {
	beforeWrite(fd)
	h.n, _, h.errno = unix.Syscall(unix.SYS_WRITEV, fd, uintptr(unsafe.Pointer(&h.vectors[0])), uintptr(len(h.vectors)))
}

// try reads or writes at least one byte, or returns errStalled.
func (h *half) try(vectors [][]byte) (int, error) {
	h.vectors = h.vectors[:0]
	for _, v := range vectors[:min(len(vectors), maxVectors)] {
		h.vectors = append(h.vectors, unix.Iovec{Base: unsafe.SliceData(v), Len: uint64(len(v))})
	}
	defer clear(h.vectors)
	switch {
	case h.raw.Control(h.call) != nil:
		return 0, net.ErrClosed
	case h.errno == unix.EAGAIN:
		return 0, errStalled
	case h.errno == unix.EFAULT:
		return 0, fmt.Errorf("%w, in a system call", memory.ErrFault)
	case h.errno != 0:
		return 0, h.errno
	case h.n == 0:
		return 0, io.EOF
	}
	return int(h.n), nil
}

// move is try with a deadline.
func (h *half) move(vectors [][]byte, deadline time.Time) (int, error) {
	for {
		n, err := h.try(vectors)
		if !errors.Is(err, errStalled) || passed(deadline) {
			return n, err
		}
		if !h.nap() {
			if err := h.park(deadline); err != nil {
				return 0, err
			}
		}
	}
}

// napping counts the process's threads that wait in nap.
var napping atomic.Int32

// nap waits briefly in the kernel, which then wakes this very thread. It reports whether the socket is worth a try.
func (h *half) nap() (ready bool) {
	defer napping.Add(-1)
	if napping.Add(1)+spinning.Load() > h.tuning.nappers {
		return false
	}
	return h.raw.Control(func(fd uintptr) { ready = h.ready(fd, h.tuning.nap) }) != nil || ready
}

func (h *half) ready(fd uintptr, within time.Duration) bool {
	n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: h.event}}, int(within.Milliseconds()))
	return n != 0 // After an error, trying is what tells.
}

// park waits without a thread, in Go's poller. A socket that has left that lends it a duplicate.
func (h *half) park(deadline time.Time) error {
	if h.polled != nil {
		setDeadline := h.polled.SetReadDeadline
		if h.event == unix.POLLOUT {
			setDeadline = h.polled.SetWriteDeadline
		}
		_ = setDeadline(deadline) // It fails only on a closed socket, as the next try will.
		return h.await(h.raw)
	}
	fd, err := duplicate(h.raw)
	if err != nil {
		// A stream outlasts a shortage of descriptors, at the price of a thread.
		if h.raw.Control(func(fd uintptr) { h.ready(fd, h.tuning.patience) }) != nil {
			return net.ErrClosed
		}
		return nil
	}
	file := os.NewFile(uintptr(fd), "stream")
	defer file.Close()
	raw, err := file.SyscallConn()
	if err = errors.Join(err, file.SetDeadline(deadline)); err != nil {
		return err
	}
	return h.await(raw)
}

func (h *half) await(raw syscall.RawConn) error {
	wait := raw.Read
	if h.event == unix.POLLOUT {
		wait = raw.Write
	}
	if err := wait(func(fd uintptr) bool { return h.ready(fd, 0) }); errors.Is(err, errStalled) {
		return errStalled
	}
	if h.tuning.spinners > 0 {
		// This thread may be the one that watched the poller. Yielding starts another before it gets busy.
		runtime.Gosched()
	}
	return nil
}

// advance drops the first n bytes of vectors.
func advance(vectors [][]byte, n int) [][]byte {
	for len(vectors) > 0 && n >= len(vectors[0]) {
		n, vectors = n-len(vectors[0]), vectors[1:]
	}
	if n > 0 {
		vectors[0] = vectors[0][n:]
	}
	return vectors
}
