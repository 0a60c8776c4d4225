package vfs

import (
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A Mem is a host in memory: a tree of mounted Disks. Its paths are absolute.
type Mem struct {
	now func() time.Time

	mu sync.Mutex
	// mounts has the latest last. It covers any earlier one at or within its path.
	mounts    []mount
	lastMount uint64
}

type mount struct {
	// path is empty for the root.
	path string
	disk *Disk
	id   uint64
}

// NewMem returns a host with a disk at its root. now dates the files.
func NewMem(root *Disk, now func() time.Time) *Mem {
	return &Mem{now: now, mounts: []mount{{disk: root}}}
}

// Mount puts a disk over a folder.
func (m *Mem) Mount(dir string, disk *Disk) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.lastMount++
	m.mounts = append(m.mounts, mount{dir, disk, m.lastMount})
}

// Unmount takes a disk away as `umount --lazy` does: open files and locks stay.
func (m *Mem) Unmount(disk *Disk) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.mounts = slices.DeleteFunc(m.mounts, func(at mount) bool { return at.disk == disk })
}

// A spot is where a path leads. node is nil if nothing has that name, and folder for the top of a disk.
type spot struct {
	mount
	folder, node *node
	name         string
}

func (m *Mem) mountOf(path string) (at mount, rest string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, at = range slices.Backward(m.mounts) {
		if rest, within := strings.CutPrefix(path, at.path); within && (rest == "" || rest[0] == '/') {
			return at, rest
		}
	}
	return at, path
}

// visit calls do with the disk's mutex held.
func (m *Mem) visit(op Op, path string, do func(spot) error) error {
	at, rest := m.mountOf(path)
	at.disk.mu.Lock()
	defer at.disk.mu.Unlock()
	s, err := at.follow(rest)
	if err == nil {
		err = do(s)
	}
	return pathError(string(op), path, err)
}

// visitExisting is visit for a call that needs something to be there.
func (m *Mem) visitExisting(op Op, path string, do func(spot) error) error {
	return m.visit(op, path, func(s spot) error {
		if s.node == nil {
			return unix.ENOENT
		}
		return do(s)
	})
}

func (at mount) follow(path string) (spot, error) {
	s := spot{mount: at, node: at.disk.root}
	for name := range strings.SplitSeq(path, "/") {
		switch {
		case name == "" || name == ".":
		case s.node == nil:
			return s, unix.ENOENT
		case s.node.children == nil:
			return s, unix.ENOTDIR
		default:
			s.folder, s.node, s.name = s.node, s.node.children[name], name
		}
	}
	return s, nil
}

// Open implements FS.
func (m *Mem) Open(path string, flags int) (file File, err error) {
	err = m.visit(OpOpen, path, func(s spot) (err error) {
		switch {
		case s.node == nil && flags&unix.O_CREAT == 0:
			err = unix.ENOENT
		case s.node == nil:
			s.node = &node{modified: m.now()}
			err = s.disk.link(s.folder, s.name, s.node)
		case flags&unix.O_EXCL != 0:
			err = unix.EEXIST
		case s.node.children != nil && flags&unix.O_ACCMODE != unix.O_RDONLY:
			err = unix.EISDIR
		case flags&unix.O_TRUNC != 0:
			err = s.disk.resize(s.node, 0)
		}
		if err == nil {
			s.disk.open++
			file = &memFile{m, s.disk, s.node}
		}
		return err
	})
	return file, err
}

// Stat implements FS.
func (m *Mem) Stat(path string) (info Info, err error) {
	err = m.visitExisting(OpStat, path, func(s spot) error {
		info = s.disk.describe(s.node)
		info.Mount = s.id
		return nil
	})
	return info, err
}

// List implements FS.
func (m *Mem) List(dir string) (names []string, err error) {
	err = m.visitExisting(OpList, dir, func(s spot) error {
		if s.node.children == nil {
			return unix.ENOTDIR
		}
		names = s.node.names()
		return nil
	})
	return names, err
}

// MakeDir implements FS.
func (m *Mem) MakeDir(path string) error {
	if _, err := m.Stat(filepath.Dir(path)); err != nil {
		if err := m.MakeDir(filepath.Dir(path)); err != nil {
			return err
		}
	}
	return m.visit(OpMakeDir, path, func(s spot) error {
		if s.node == nil {
			return s.disk.link(s.folder, s.name, &node{children: map[string]*node{}, modified: m.now()})
		} else if s.node.children == nil {
			return unix.ENOTDIR
		}
		return nil
	})
}

// Rename implements FS, for files.
func (m *Mem) Rename(from, to string) error {
	at, rest := m.mountOf(to)
	return m.visitExisting(OpRename, from, func(source spot) error {
		if at != source.mount {
			return unix.EXDEV
		}
		target, err := at.follow(rest)
		switch {
		case err != nil || target.node == source.node:
			return err
		case source.node.children != nil || target.node != nil && target.node.children != nil:
			return unix.EISDIR
		case target.node != nil:
			at.disk.unlink(target.folder, target.name)
		}
		at.disk.changes++
		delete(source.folder.children, source.name)
		target.folder.children[target.name] = source.node
		return nil
	})
}

// Remove implements FS.
func (m *Mem) Remove(path string) error {
	return m.visitExisting(OpRemove, path, func(s spot) error {
		if s.node.children != nil {
			return unix.EISDIR
		}
		s.disk.unlink(s.folder, s.name)
		return nil
	})
}

// Touch implements FS.
func (m *Mem) Touch(path string) error {
	return m.visitExisting(OpTouch, path, func(s spot) error {
		s.disk.changes++
		s.node.modified = m.now()
		return nil
	})
}

// Sync implements FS.
func (m *Mem) Sync(path string) error {
	return m.visitExisting(OpSync, path, func(s spot) error {
		s.node.unsynced = false
		return nil
	})
}

// Space implements FS.
func (m *Mem) Space(path string) (space Space, err error) {
	err = m.visitExisting(OpSpace, path, func(s spot) error {
		space = Space{s.disk.totalBytes, max(0, s.disk.totalBytes-s.disk.usedBytes), s.disk.networked}
		return nil
	})
	return space, err
}

// Resolve implements FS.
func (m *Mem) Resolve(path string) (string, error) {
	return filepath.Clean(path), m.visitExisting(OpResolve, path, func(spot) error { return nil })
}

// LockDir implements FS.
func (m *Mem) LockDir(dir string, exclusive bool) (unlock func(), err error) {
	err = m.visitExisting(OpLock, dir, func(s spot) error {
		var reach *Mem
		if s.disk.networked {
			reach = m
		}
		change := 1
		if exclusive {
			change = -1
		}
		if held := s.node.locks[reach]; held < 0 || held > 0 && exclusive {
			return ErrLocked
		} else if s.node.locks == nil {
			s.node.locks = map[*Mem]int{}
		}
		s.node.locks[reach] += change
		s.disk.open++
		unlock = sync.OnceFunc(func() {
			s.disk.mu.Lock()
			defer s.disk.mu.Unlock()
			s.node.locks[reach] -= change
			s.disk.open--
		})
		return nil
	})
	return unlock, err
}

// RemoveAll deletes a folder and all that is in it, as only someone other than the cache would.
func (m *Mem) RemoveAll(dir string) error {
	return m.visitExisting(OpRemove, dir, func(s spot) error {
		var remove func(folder *node, name string)
		remove = func(folder *node, name string) {
			for _, child := range folder.children[name].names() {
				remove(folder.children[name], child)
			}
			s.disk.unlink(folder, name)
		}
		if s.folder == nil {
			return unix.EBUSY
		}
		remove(s.folder, s.name)
		return nil
	})
}
