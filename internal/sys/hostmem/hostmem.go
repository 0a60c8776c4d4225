// Package hostmem refuses memory that Linux would grant, and then kill the process for using.
package hostmem

import (
	"fmt"
	"sync"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/units"
)

var process = ledger{read: readLimit}

// Limit returns how much memory this process may use.
func Limit() int64 {
	bytes, _ := readLimit()
	return bytes
}

// Check fails if size bytes, with those that are taken, are more than 90% of the limit.
// It knows nothing of the process's other memory, or of other processes.
func Check(size int64) error { return process.admit(size, 0) }

// Take is Check, and counts the bytes as taken until Give. It is for memory that the system cannot reclaim.
func Take(size int64) error { return process.admit(size, size) }

// Give undoes Take.
func Give(size int64) { process.give(size) }

type ledger struct {
	read func() (bytes int64, source string)

	mu           sync.Mutex
	limit, taken int64
}

func (l *ledger) admit(size, keep int64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	fits := func() bool { return size <= l.limit/10*9-l.taken }
	if !fits() {
		// Reading takes several files, so it is done only at first, and in case the limit has been raised.
		var source string
		if l.limit, source = l.read(); !fits() {
			what := units.Size(size)
			if l.taken > 0 {
				what += ", with the " + units.Size(l.taken) + " of this process's arenas and regions,"
			}
			return fmt.Errorf("%s is more than 90%% of %s, %s", what, source, units.Size(l.limit))
		}
	}
	l.taken += keep
	return nil
}

func (l *ledger) give(size int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.taken -= size
}

func readLimit() (bytes int64, source string) {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // Fails only for a bad pointer.
	machine := info.Totalram * uint64(info.Unit)
	if limit, err := memlimit.FromCgroup(); err == nil && limit < machine {
		return int64(limit), "the cgroup's memory limit"
	}
	return int64(machine), "the machine's memory"
}
