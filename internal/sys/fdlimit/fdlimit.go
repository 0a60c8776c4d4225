// Package fdlimit keeps about a quarter of a process's descriptors from uses that it can do without.
package fdlimit

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// samples is how many evenly spaced descriptors stand for all. Counting them would take as long as there are many.
const samples = 32

// Spare returns nil unless descriptors are running out.
func Spare() error {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // fails only on a bad pointer
	for i, free := uint64(samples), 0; i > 0; i-- {
		if _, err := unix.FcntlInt(uintptr(i*limit.Cur/samples-1), unix.F_GETFD, 0); err != nil {
			if free++; free > samples/4 {
				return nil
			}
		}
	}
	return fmt.Errorf("the process has used most of its %d open files: raise that limit (ulimit -n)", limit.Cur)
}
