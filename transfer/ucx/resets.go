package ucx

import (
	"cmp"
	"os"

	"golang.org/x/sys/unix"
)

// dropResets is a socket filter that passes every TCP segment but those with the RST flag.
var dropResets = []unix.SockFilter{
	{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: 13}, // the header's flags
	{Code: unix.BPF_JMP | unix.BPF_JSET | unix.BPF_K, K: 0x04, Jf: 1},
	{Code: unix.BPF_RET | unix.BPF_K, K: 0},
	{Code: unix.BPF_RET | unix.BPF_K, K: 1<<32 - 1},
}

// ignoreResets keeps sends on a worker's TCP sockets from failing when the peer dies.
//
// UCX aborts the process if it cannot send the answer to a get or a small put
// (ucp_request_try_send, as of 1.22). With resets dropped, the answer waits instead, until the
// control connection's end or the peer's next session has the worker destroyed.
func ignoreResets(epoll int) error {
	sockets, err := connections(epoll)
	for _, fd := range sockets {
		err = cmp.Or(err, filterSocket(fd))
	}
	return err
}

func filterSocket(fd int) error {
	program := &unix.SockFprog{Len: uint16(len(dropResets)), Filter: &dropResets[0]}
	return os.NewSyscallError("setsockopt", cmp.Or(
		unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, program),
		// Once closed, it would otherwise go on sending to the dead.
		unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}),
	))
}
