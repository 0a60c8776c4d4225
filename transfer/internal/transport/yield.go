package transport

import "golang.org/x/sys/unix"

// YieldCore belongs in every poll: on a busy machine, the thread that it waits for may be waiting for this core.
func YieldCore() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
