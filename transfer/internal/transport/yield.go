package transport

import (
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Pollers counts the process's goroutines that poll for a request's end, and so need no waking.
var Pollers atomic.Int32

// YieldCore belongs in every poll: on a busy machine, the thread that it waits for may be waiting for this core.
func YieldCore() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
