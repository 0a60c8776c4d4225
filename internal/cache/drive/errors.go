package drive

import (
	"context"
	"errors"
	"io/fs"
	"slices"

	"golang.org/x/sys/unix"
)

// IsFull reports whether err says that a file system or a quota is full.
func IsFull(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }

// IsGone reports whether err says that a file is not there. NFS calls one stale that another host has removed.
func IsGone(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESTALE) }

// IsFault reports whether err is a broken drive's or mount's, and not a user's mistake.
func IsFault(err error) bool {
	faults := []error{unix.EIO, unix.EROFS, unix.ENXIO, unix.ENODEV, unix.ESTALE, unix.ENOTCONN, unix.EUCLEAN, context.DeadlineExceeded}
	return slices.ContainsFunc(faults, func(fault error) bool { return errors.Is(err, fault) })
}
