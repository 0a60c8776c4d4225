package ucx

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/sys/nofork"
	"github.com/telpher-io/telpher/transfer/ucx/internal/ucp"
)

// UCX does not say which sockets a worker has. This file finds them.

// newWorker returns a worker and its address. A forked child closes the sockets on which it listens.
func newWorker(context *ucp.Context) (*ucp.Worker, []byte, error) {
	before := listening()
	worker, err := context.NewWorker()
	if err != nil {
		return nil, nil, err
	}
	address, err := worker.Address()
	if err != nil {
		worker.Close()
		return nil, nil, err
	}
	for l := range listening() {
		// Another thread may have begun to listen meanwhile, but the address has only the worker's ports.
		if !before[l] && bytes.Contains(address, binary.BigEndian.AppendUint16(nil, uint16(l.port))) {
			nofork.MarkDescriptor(l.fd)
		}
	}
	return worker, address, nil
}

type listener struct{ fd, port int }

// listening returns the process's listening TCP sockets.
func listening() map[listener]bool {
	found := map[listener]bool{}
	entries, _ := os.ReadDir("/proc/self/fd") // Without it, a child cannot find marks either.
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		if listens, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN); listens != 1 {
			continue
		}
		switch address, _ := unix.Getsockname(fd); address := address.(type) {
		case *unix.SockaddrInet4:
			found[listener{fd, address.Port}] = true
		case *unix.SockaddrInet6:
			found[listener{fd, address.Port}] = true
		}
	}
	return found
}

// connections returns the TCP sockets that a worker's epoll descriptor watches, directly or through others. A forked child closes them.
func connections(epoll int) (sockets []int, err error) {
	watched, err := watchedBy(epoll)
	if err == nil && len(watched) == 0 {
		err = fmt.Errorf("this kernel does not list what epoll descriptor %d watches", epoll)
	}
	for i := 0; i < len(watched) && err == nil; i++ {
		if protocol, _ := unix.GetsockoptInt(watched[i], unix.SOL_SOCKET, unix.SO_PROTOCOL); protocol == unix.IPPROTO_TCP {
			nofork.MarkDescriptor(watched[i])
			sockets = append(sockets, watched[i])
			continue
		}
		var inner []int
		inner, err = watchedBy(watched[i])
		watched = append(watched, inner...)
	}
	return sockets, err
}

// watchedBy returns nothing for a descriptor that is not an epoll descriptor.
func watchedBy(fd int) (watched []int, err error) {
	info, err := os.ReadFile(fmt.Sprintf("/proc/self/fdinfo/%d", fd))
	for line := range strings.Lines(string(info)) {
		var inner int
		if n, _ := fmt.Sscanf(line, "tfd: %d", &inner); n == 1 {
			watched = append(watched, inner)
		}
	}
	return watched, err
}
