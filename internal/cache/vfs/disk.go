package vfs

import (
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const blockBytes = 4096

var (
	lastDisk    atomic.Uint64
	user, group = uint32(os.Geteuid()), uint32(os.Getegid())
)

// A Disk is a file system in memory, which any number of Mems may mount. It has no symbolic links.
type Disk struct {
	id        uint64
	networked bool

	mu                    sync.Mutex
	root                  *node
	totalBytes, usedBytes int64
	inodes, changes       uint64
	open                  int
}

// A node is a file or, if it has children, a folder.
type node struct {
	children map[string]*node
	data     []byte
	inode    uint64
	modified time.Time
	// A node that is unlinked lives on for those who have it open, and takes no space.
	unlinked bool
	// unsynced is set while a power cut could tear it.
	unsynced bool
	// locks has the number of shared locks, or -1, for each host. Its key is nil unless the disk is networked.
	locks map[*Mem]int
}

// NewDisk returns an empty one. On one that is networked, a lock reaches only its own host, as on NFS.
func NewDisk(totalBytes int64, networked bool) *Disk {
	return &Disk{id: lastDisk.Add(1), networked: networked, totalBytes: totalBytes, root: &node{children: map[string]*node{}}}
}

// DiskUsage is what a Disk holds and has been through.
type DiskUsage struct {
	// Bytes is what `du` would report, without the top folder.
	Bytes int64
	// Changes counts the calls that have made, changed or removed anything.
	Changes uint64
	// Open counts the open files and the locks.
	Open int
}

// Usage takes constant time.
func (d *Disk) Usage() DiskUsage {
	d.mu.Lock()
	defer d.mu.Unlock()
	return DiskUsage{d.usedBytes, d.changes, d.open}
}

// Resize sets the disk's size, as another user who fills or empties it would.
func (d *Disk) Resize(totalBytes int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.totalBytes = totalBytes
}

// Files returns the path of each file from the disk's top, in order.
func (d *Disk) Files() (paths []string) {
	d.walk(func(path string, _, _ *node) { paths = append(paths, path) })
	return paths
}

// Sync puts all files beyond the reach of a power cut.
func (d *Disk) Sync() { d.walk(func(_ string, _, file *node) { file.unsynced = false }) }

// CutPower loses, cuts short or blanks a block of most files written since the last Sync, and returns how many.
func (d *Disk) CutPower(random *rand.Rand) (torn int) {
	d.walk(func(path string, folder, file *node) {
		if !file.unsynced || len(file.data) == 0 || random.IntN(4) == 0 {
			return
		}
		torn++
		switch at := random.IntN(len(file.data)) / blockBytes * blockBytes; random.IntN(3) {
		case 0:
			d.unlink(folder, path[strings.LastIndexByte(path, '/')+1:])
		case 1:
			_ = d.resize(file, int64(at)) // Only growing can fail.
		default:
			clear(file.data[at:min(at+blockBytes, len(file.data))])
		}
	})
	d.Sync()
	return torn
}

func (d *Disk) walk(visit func(path string, folder, file *node)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	var descend func(path string, folder *node)
	descend = func(path string, folder *node) {
		for _, name := range folder.names() {
			if child := folder.children[name]; child.children != nil {
				descend(path+"/"+name, child)
			} else {
				visit(path+"/"+name, folder, child)
			}
		}
	}
	descend("", d.root)
}

// What follows is called with the mutex held.

func (n *node) names() []string { return slices.Sorted(maps.Keys(n.children)) }

func inBlocks(bytes int64) int64 { return (bytes + blockBytes - 1) / blockBytes * blockBytes }

func (n *node) diskBytes() int64 {
	if n.children != nil {
		return blockBytes
	}
	return inBlocks(int64(len(n.data)))
}

func (d *Disk) describe(n *node) Info {
	return Info{
		Regular: n.children == nil, Bytes: int64(len(n.data)), DiskBytes: n.diskBytes(), Modified: n.modified,
		Volume: Volume{FileSystem: d.id}, Inode: n.inode, Owner: user, Group: group, Mode: 0o700,
	}
}

func (d *Disk) link(folder *node, name string, n *node) error {
	if d.usedBytes+n.diskBytes() > d.totalBytes {
		return unix.ENOSPC
	}
	d.inodes++
	d.changes++
	d.usedBytes += n.diskBytes()
	n.inode, folder.children[name] = d.inodes, n
	return nil
}

func (d *Disk) unlink(folder *node, name string) {
	n := folder.children[name]
	delete(folder.children, name)
	d.changes++
	d.usedBytes -= n.diskBytes()
	n.unlinked = true
}

func (d *Disk) resize(file *node, size int64) error {
	if growth := inBlocks(size) - file.diskBytes(); !file.unlinked {
		if growth > 0 && d.usedBytes+growth > d.totalBytes {
			return unix.ENOSPC
		}
		d.usedBytes += growth
	}
	d.changes++
	kept := min(size, int64(len(file.data)))
	file.data = append(file.data[:kept], make([]byte, size-kept)...)
	return nil
}

type memFile struct {
	host *Mem
	disk *Disk
	node *node
}

func (f *memFile) Read(b []byte, offset int64) (int, error) {
	f.disk.mu.Lock()
	defer f.disk.mu.Unlock()
	if f.node.unlinked && f.disk.networked {
		return 0, unix.ESTALE
	}
	return copy(b, f.node.data[min(offset, int64(len(f.node.data))):]), nil
}

func (f *memFile) Write(b []byte, offset int64) (int, error) {
	f.disk.mu.Lock()
	defer f.disk.mu.Unlock()
	if err := f.disk.resize(f.node, max(offset+int64(len(b)), int64(len(f.node.data)))); err != nil {
		return 0, err
	}
	f.node.modified, f.node.unsynced = f.host.now(), true
	return copy(f.node.data[offset:], b), nil
}

func (f *memFile) Allocate(size int64) error {
	f.disk.mu.Lock()
	defer f.disk.mu.Unlock()
	return f.disk.resize(f.node, max(size, int64(len(f.node.data))))
}

func (f *memFile) Info() (Info, error) {
	f.disk.mu.Lock()
	defer f.disk.mu.Unlock()
	return f.disk.describe(f.node), nil
}

func (f *memFile) Close() error {
	f.disk.mu.Lock()
	defer f.disk.mu.Unlock()
	f.disk.open--
	return nil
}
