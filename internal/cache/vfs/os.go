package vfs

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/sys/nofork"
)

// OS is the machine's FS.
type OS struct{}

// Open skips os.File, whose poller costs four calls for each file.
func (OS) Open(path string, flags int) (File, error) {
	// O_NONBLOCK keeps a pipe under a chunk's name from hanging the call.
	fd, err := retry(func() (int, error) {
		return unix.Open(path, flags|unix.O_CLOEXEC|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0o600)
	})
	if err != nil {
		return nil, pathError("open", path, err)
	}
	return descriptor(fd), nil
}

// hasStatx is false under the system call filters of old container runtimes.
var hasStatx = sync.OnceValue(func() bool { return unix.Statx(unix.AT_FDCWD, "/", 0, unix.STATX_TYPE, new(unix.Statx_t)) == nil })

// Stat implements FS.
func (OS) Stat(path string) (Info, error) {
	if !hasStatx() {
		var stat unix.Stat_t
		err := call("stat", path, func() error { return unix.Lstat(path, &stat) })
		return describe(&stat), err
	}
	var s unix.Statx_t
	err := call("stat", path, func() error {
		return unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BASIC_STATS|unix.STATX_MNT_ID, &s)
	})
	return Info{
		Regular: s.Mode&unix.S_IFMT == unix.S_IFREG, Bytes: int64(s.Size), DiskBytes: int64(s.Blocks) * 512,
		Modified: time.Unix(s.Mtime.Sec, int64(s.Mtime.Nsec)),
		Volume:   Volume{unix.Mkdev(s.Dev_major, s.Dev_minor), s.Mnt_id}, Inode: s.Ino,
		Owner: s.Uid, Group: s.Gid, Mode: uint32(s.Mode) &^ unix.S_IFMT,
	}, err
}

func describe(s *unix.Stat_t) Info {
	return Info{
		Regular: s.Mode&unix.S_IFMT == unix.S_IFREG, Bytes: s.Size, DiskBytes: s.Blocks * 512,
		Modified: time.Unix(s.Mtim.Unix()),
		Volume:   Volume{FileSystem: s.Dev}, Inode: s.Ino,
		Owner: s.Uid, Group: s.Gid, Mode: s.Mode &^ unix.S_IFMT,
	}
}

func openFolder(dir string) (*os.File, error) {
	return os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
}

// List implements FS.
func (OS) List(dir string) ([]string, error) {
	folder, err := openFolder(dir)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	return folder.Readdirnames(-1)
}

// MakeDir implements FS.
func (OS) MakeDir(path string) error { return os.MkdirAll(path, 0o700) }

// Rename implements FS.
func (OS) Rename(from, to string) error {
	return call("rename", from, func() error { return unix.Rename(from, to) })
}

// Remove implements FS.
func (OS) Remove(path string) error {
	return call("remove", path, func() error { return unix.Unlink(path) })
}

// Touch passes no time, so that NFS takes the server's.
func (OS) Touch(path string) error {
	return call("touch", path, func() error { return unix.UtimesNanoAt(unix.AT_FDCWD, path, nil, unix.AT_SYMLINK_NOFOLLOW) })
}

// localKinds are the file systems that only one kernel can have mounted. ext2 to ext4 share a number.
var localKinds = []uint32{
	unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC, unix.BCACHEFS_SUPER_MAGIC, zfsMagic,
	unix.TMPFS_MAGIC, unix.RAMFS_MAGIC, unix.OVERLAYFS_SUPER_MAGIC,
}

const zfsMagic = 0x2fc12fc1

// Sync implements FS.
func (OS) Sync(path string) error {
	file, err := os.OpenFile(path, unix.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	// Some file systems have nothing to sync for a folder, and say so.
	if err := file.Sync(); !errors.Is(err, unix.EINVAL) && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}

// Space implements FS.
func (OS) Space(path string) (Space, error) {
	var s unix.Statfs_t
	err := call("statfs", path, func() error { return unix.Statfs(path, &s) })
	return Space{int64(s.Blocks) * s.Frsize, int64(s.Bavail) * s.Frsize, !slices.Contains(localKinds, uint32(s.Type))}, err
}

// Resolve implements FS.
func (OS) Resolve(path string) (string, error) { return filepath.EvalSymlinks(path) }

// LockDir fails with errors.ErrUnsupported on a file system without locks.
func (OS) LockDir(dir string, exclusive bool) (unlock func(), err error) {
	folder, err := openFolder(dir)
	if err != nil {
		return nil, err
	}
	nofork.Mark(folder)
	how := unix.LOCK_SH
	if exclusive {
		how = unix.LOCK_EX
	}
	if err := unix.Flock(int(folder.Fd()), how|unix.LOCK_NB); err != nil {
		if folder.Close(); !errors.Is(err, ErrLocked) {
			err = errors.Join(errors.ErrUnsupported, err)
		}
		return nil, pathError("lock", dir, err)
	}
	return func() {
		// Closing alone would leave the lock with a child that was forked meanwhile.
		_ = unix.Flock(int(folder.Fd()), unix.LOCK_UN)
		folder.Close()
	}, nil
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

func call(op, path string, do func() error) error {
	_, err := retry(func() (int, error) { return 0, do() })
	return pathError(op, path, err)
}

// retry repeats a call that a signal cut short, as network file systems allow.
func retry(do func() (int, error)) (int, error) {
	for {
		if n, err := do(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}
