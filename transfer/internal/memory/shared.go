package memory

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/sys/hostmem"
	"github.com/telpher-io/telpher/internal/sys/memfd"
)

// newShared maps a sealed memfd. Its pages are taken from the system on first use.
func newShared(size int64) (_ Backing, err error) {
	if err := hostmem.Take(size); err != nil {
		return Backing{}, fmt.Errorf("%w: %w", device.ErrOutOfMemory, err)
	}
	defer func() {
		if err != nil {
			hostmem.Give(size)
		}
	}()
	file, err := memfd.Create("telpher-region", size)
	if errors.Is(err, unix.EMFILE) {
		return Backing{}, fmt.Errorf("%w, and each region takes one: raise that limit (ulimit -n)", err)
	} else if err != nil {
		return Backing{}, fmt.Errorf("allocate %d bytes of shared memory: %w", size, err)
	}
	bytes, err := memfd.Map(file, size, true)
	if err != nil {
		return Backing{}, errors.Join(fmt.Errorf("map %d bytes of shared memory: %w", size, err), file.Close())
	}
	return Backing{Shared: file, Bytes: bytes}, nil
}

// unshare unmaps and closes the memfd.
func (b *Backing) unshare() error {
	defer hostmem.Give(int64(len(b.Bytes)))
	return errors.Join(unix.Munmap(b.Bytes), b.Shared.Close())
}
