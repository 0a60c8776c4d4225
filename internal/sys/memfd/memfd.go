// Package memfd makes and maps memory that processes share by descriptor.
package memfd

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/sys/nofork"
)

// Create returns size bytes whose size is sealed, since one process could otherwise shrink them and crash the others.
// The pages are taken from the system on first use.
func Create(name string, size int64) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), name)
	nofork.Mark(file)
	// The mode keeps another user who is given a read-only descriptor from reopening it to write.
	if err = errors.Join(file.Truncate(size), file.Chmod(0o400)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// Map maps the first size bytes of a memfd, unless they could vanish. A forked child inherits neither the mapping nor the descriptor.
func Map(file *os.File, size int64, writable bool) ([]byte, error) {
	nofork.Mark(file)
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	seals, err := unix.FcntlInt(file.Fd(), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 || info.Size() < size {
		return nil, fmt.Errorf("the descriptor is not of a sealed memfd of %d bytes", size)
	}
	protection := unix.PROT_READ
	if writable {
		protection |= unix.PROT_WRITE
	}
	b, err := unix.Mmap(int(file.Fd()), 0, int(size), protection, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("mmap: %w", err)
	}
	_ = unix.Madvise(b, unix.MADV_HUGEPAGE) // only a hint
	_ = unix.Madvise(b, unix.MADV_DONTFORK) // fails only for a range that is not mapped
	return b, nil
}
