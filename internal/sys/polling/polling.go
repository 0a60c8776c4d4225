// Package polling is what the process's loops share that poll for a transfer instead of sleeping.
package polling

import (
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

var (
	waiters atomic.Int32
	// Sequels counts the requests that start a goroutine once their bytes have moved.
	Sequels atomic.Int32
	// Waiters may take a quarter of the cores.
	maxWaiters = int32(runtime.GOMAXPROCS(0) / 4)
)

// Begin reports whether the caller may poll for a request's end. If so, it has to call End.
func Begin() bool {
	if waiters.Add(1) > maxWaiters {
		End()
		return false
	}
	return true
}

// End undoes Begin.
func End() { waiters.Add(-1) }

// Anyone reports whether a request's end is being polled for, and none has a sequel.
// Whoever ends one then has probably woken nobody, and need not make way.
func Anyone() bool { return waiters.Load() > 0 && Sequels.Load() == 0 }

// YieldCore belongs in every poll: on a busy machine, the thread that it waits for may be waiting for this core.
func YieldCore() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// yieldPeriod is several times what a yield takes, which delays whatever happens meanwhile.
const yieldPeriod = 3 * time.Microsecond

// For polls until over, which gets the time so far, says true, and reports whether that was within limit. It yields the core now and then.
func For(limit time.Duration, over func(spun time.Duration) bool) bool {
	var yielded time.Duration
	for began, spun := time.Now(), time.Duration(0); spun < limit; spun = time.Since(began) {
		if over(spun) {
			return true
		}
		if spun > yielded+yieldPeriod {
			YieldCore()
			yielded = time.Since(began)
		}
	}
	return false
}
