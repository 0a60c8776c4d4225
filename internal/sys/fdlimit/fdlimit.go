// Package fdlimit keeps about a quarter of a process's descriptors from uses that it can do without.
package fdlimit

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// samples is how many evenly spaced descriptors stand for all. Counting them would take as long as there are many.
const samples = 32

// Spare returns nil unless descriptors are running out.
func Spare() error { return SpareAfter(0) }

// SpareAfter returns what Spare would after opening so many more, without opening any.
func SpareAfter(more int) error {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // fails only on a bad pointer
	for i, free := uint64(samples), 0; i > 0; i-- {
		if fd := i*limit.Cur/samples - 1; isFree(fd) {
			if free++; free > samples/4 && staysFree(fd, more) {
				return nil
			}
		}
	}
	return fmt.Errorf("the process has used most of its %d open files: raise that limit (ulimit -n)", limit.Cur)
}

// staysFree reports whether so many more descriptors fit below fd, where they would go first.
func staysFree(fd uint64, more int) bool {
	for ; more > 0 && fd > 0; fd-- {
		if isFree(fd - 1) {
			more--
		}
	}
	return more == 0
}

func isFree(fd uint64) bool {
	_, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
	return err != nil
}
