// Package vfs is every way in which the cache touches files: on the machine (OS), in memory (Mem),
// or through something that delays, fails or garbles the calls (Faulty).
package vfs

import (
	"errors"
	"io"
	"io/fs"
	"time"

	"golang.org/x/sys/unix"
)

// An FS is a host's view of its file systems. Its errors wrap Linux's. It is safe for concurrent use.
type FS interface {
	// Open takes the flags of open(2). A file that it makes is private to its user.
	Open(path string, flags int) (File, error)
	// Stat does not follow a symbolic link.
	Stat(path string) (Info, error)
	// List returns the names in a folder, in any order.
	List(dir string) ([]string, error)
	// MakeDir makes a folder and its parents, where they are missing.
	MakeDir(path string) error
	// Rename replaces to in one step.
	Rename(from, to string) error
	// Remove deletes a file, never a folder.
	Remove(path string) error
	// Touch sets a file's time to the file system's present.
	Touch(path string) error
	// Sync makes a file's content, or the names in a folder, outlast a power cut.
	Sync(path string) error
	// Space describes the file system that holds path.
	Space(path string) (Space, error)
	// Resolve returns path without symbolic links.
	Resolve(path string) (string, error)
	// LockDir locks a folder against the other processes of this host, or fails at once with ErrLocked.
	LockDir(dir string, exclusive bool) (unlock func(), err error)
}

// ErrLocked says that another process has a lock.
var ErrLocked error = unix.EWOULDBLOCK

// A File is an open file. A read or write may be short.
type File interface {
	Read(b []byte, offset int64) (int, error)
	Write(b []byte, offset int64) (int, error)
	Allocate(size int64) error
	Info() (Info, error)
	Close() error
}

// Info is what Stat tells.
type Info struct {
	Regular bool
	// Bytes is the file's length, and DiskBytes the space allocated to it.
	Bytes, DiskBytes int64
	Modified         time.Time
	Volume
	Inode uint64
	// Mode has the permission, sticky and set-ID bits, as chmod takes them.
	Owner, Group, Mode uint32
}

// A Volume numbers a file system, and one mounting of it. Mount is 0 in a File's Info, and before Linux 5.8.
type Volume struct{ FileSystem, Mount uint64 }

// Space is the size of a file system and how much of it an ordinary user can still fill.
type Space struct {
	TotalBytes, FreeBytes int64
	// Networked says that other hosts may have it mounted too, out of a lock's reach.
	Networked bool
}

// IsFull reports whether err says that a file system or a quota is full.
func IsFull(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }

// IsGone reports whether err says that a file is not there. NFS calls one stale that another host has removed.
func IsGone(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESTALE) }

// IsShortage reports whether err is this process's lack of descriptors or memory, and no file's or drive's fault.
func IsShortage(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) || errors.Is(err, unix.ENOMEM)
}

// ReadFull returns less than len(b) only at the end of the file, or with an error.
func ReadFull(file File, b []byte, offset int64) (int, error) {
	done := 0
	for done < len(b) {
		n, err := file.Read(b[done:], offset+int64(done))
		if err != nil || n == 0 {
			return done, err
		}
		done += n
	}
	return done, nil
}

// WriteFull writes all of b, or returns an error.
func WriteFull(file File, b []byte, offset int64) error {
	for len(b) > 0 {
		n, err := file.Write(b, offset)
		if err != nil {
			return err
		}
		if n == 0 {
			return io.ErrShortWrite
		}
		b, offset = b[n:], offset+int64(n)
	}
	return nil
}

// ReadFile returns the start of a file, up to limit bytes.
func ReadFile(system FS, path string, limit int) ([]byte, error) {
	file, err := system.Open(path, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	b := make([]byte, limit)
	n, err := ReadFull(file, b, 0)
	return b[:n], pathError("read", path, errors.Join(err, file.Close()))
}

// WriteFile writes over the start of a file, which it opens with flags.
func WriteFile(system FS, path string, flags int, b []byte) error {
	file, err := system.Open(path, unix.O_WRONLY|flags)
	if err != nil {
		return err
	}
	return pathError("write", path, errors.Join(WriteFull(file, b, 0), file.Close()))
}

func pathError(op, path string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: path, Err: err}
}
