package cl

import (
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// action and alternateStack are the kernel's struct sigaction and stack_t.
type (
	action         [4]uintptr
	alternateStack [3]uintptr
)

const signalSetBytes = 8

var guarded struct {
	sync.Mutex
	calls   int
	actions [unix.SIGSYS + 1]action // as they were before the first of the calls
}

// keepSignals undoes, at restore, what a driver does to signal handling
// meanwhile. LLVM, which is inside most drivers, takes SIGSEGV, SIGINT, SIGTERM
// and more when it starts or first compiles, and replaces the thread's signal
// stack. SIGFPE stays the driver's: Go tests its divisors, and PoCL needs it to
// survive a kernel that divides by zero.
func keepSignals() (restore func()) {
	runtime.LockOSThread()
	var stack alternateStack
	_, _, _ = unix.RawSyscall(unix.SYS_SIGALTSTACK, 0, uintptr(unsafe.Pointer(&stack)), 0)
	guarded.Lock()
	defer guarded.Unlock()
	if guarded.calls++; guarded.calls == 1 {
		for signal := range guarded.actions {
			sigaction(signal, nil, &guarded.actions[signal])
		}
	}
	return func() {
		defer runtime.UnlockOSThread()
		_, _, _ = unix.RawSyscall(unix.SYS_SIGALTSTACK, uintptr(unsafe.Pointer(&stack)), 0, 0)
		guarded.Lock()
		defer guarded.Unlock()
		guarded.calls--
		for signal := range guarded.actions {
			if signal != int(unix.SIGFPE) {
				sigaction(signal, &guarded.actions[signal], nil)
			}
		}
	}
}

// sigaction fails only for the numbers that cannot have a handler.
func sigaction(signal int, set, old *action) {
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal),
		uintptr(unsafe.Pointer(set)), uintptr(unsafe.Pointer(old)), signalSetBytes, 0, 0)
}
