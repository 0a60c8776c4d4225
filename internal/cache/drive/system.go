package drive

import (
	"errors"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A System is every way in which a Drive touches files. Tests wrap OS to inject faults.
type System interface {
	Open(path string, flags int) (File, error)
	// Stat does not follow a symbolic link.
	Stat(path string) (Info, error)
	List(dir string) ([]string, error)
	MakeDir(path string) error
	Rename(from, to string) error
	Remove(path string) error
	// Touch sets a file's time to the file system's present.
	Touch(path string) error
	Space(path string) (Space, error)
}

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
	// FileSystem numbers the file system that it is on.
	FileSystem uint64
	// Mode has the permission, sticky and set-ID bits, as chmod takes them.
	Owner, Group, Mode uint32
}

// Space is the size of a file system and how much of it an ordinary user can still fill.
type Space struct{ TotalBytes, FreeBytes int64 }

// OS is the real System. Its files and folders are private to their user.
type OS struct{}

// Open opens or creates a file. It skips os.File, whose poller costs four calls for each file.
func (OS) Open(path string, flags int) (File, error) {
	// O_NONBLOCK keeps a pipe under a chunk's name from hanging the call.
	fd, err := retry(func() (int, error) {
		return unix.Open(path, flags|unix.O_CLOEXEC|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0o600)
	})
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return descriptor(fd), nil
}

// Stat describes a file or folder.
func (OS) Stat(path string) (Info, error) {
	var stat unix.Stat_t
	if _, err := retry(func() (int, error) { return 0, unix.Lstat(path, &stat) }); err != nil {
		return Info{}, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	return describe(&stat), nil
}

func describe(stat *unix.Stat_t) Info {
	return Info{
		Regular:    stat.Mode&unix.S_IFMT == unix.S_IFREG,
		Bytes:      stat.Size,
		DiskBytes:  stat.Blocks * 512,
		Modified:   time.Unix(stat.Mtim.Unix()),
		FileSystem: stat.Dev,
		Owner:      stat.Uid,
		Group:      stat.Gid,
		Mode:       stat.Mode &^ unix.S_IFMT,
	}
}

// List returns the names in a folder, in no order.
func (OS) List(dir string) ([]string, error) {
	folder, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	return folder.Readdirnames(-1)
}

// MakeDir makes a folder and its parents, where they are missing.
func (OS) MakeDir(path string) error { return os.MkdirAll(path, 0o700) }

// Rename replaces to in one step.
func (OS) Rename(from, to string) error {
	if _, err := retry(func() (int, error) { return 0, unix.Rename(from, to) }); err != nil {
		return &fs.PathError{Op: "rename", Path: from, Err: err}
	}
	return nil
}

// Remove deletes a file, never a folder.
func (OS) Remove(path string) error {
	if _, err := retry(func() (int, error) { return 0, unix.Unlink(path) }); err != nil {
		return &fs.PathError{Op: "remove", Path: path, Err: err}
	}
	return nil
}

// Touch passes no time, so that NFS takes the server's.
func (OS) Touch(path string) error {
	if _, err := retry(func() (int, error) { return 0, unix.UtimesNanoAt(unix.AT_FDCWD, path, nil, unix.AT_SYMLINK_NOFOLLOW) }); err != nil {
		return &fs.PathError{Op: "touch", Path: path, Err: err}
	}
	return nil
}

// Space describes the file system that holds path.
func (OS) Space(path string) (Space, error) {
	var stat unix.Statfs_t
	if _, err := retry(func() (int, error) { return 0, unix.Statfs(path, &stat) }); err != nil {
		return Space{}, &fs.PathError{Op: "statfs", Path: path, Err: err}
	}
	return Space{TotalBytes: int64(stat.Blocks) * stat.Frsize, FreeBytes: int64(stat.Bavail) * stat.Frsize}, nil
}

type descriptor int

func (d descriptor) Read(b []byte, offset int64) (int, error) {
	return retry(func() (int, error) { return unix.Pread(int(d), b, offset) })
}

func (d descriptor) Write(b []byte, offset int64) (int, error) {
	return retry(func() (int, error) { return unix.Pwrite(int(d), b, offset) })
}

func (d descriptor) Allocate(size int64) error { return unix.Fallocate(int(d), 0, 0, size) }

func (d descriptor) Info() (Info, error) {
	var stat unix.Stat_t
	_, err := retry(func() (int, error) { return 0, unix.Fstat(int(d), &stat) })
	return describe(&stat), err
}

func (d descriptor) Close() error { return unix.Close(int(d)) }

// retry repeats a call that a signal cut short, as network file systems allow.
func retry(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}
