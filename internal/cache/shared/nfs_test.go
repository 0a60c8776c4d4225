package shared_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/shared"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

// An nfsClient is one host's view of the file system, with the worst caches that close-to-open consistency allows: a name stays
// missing until its folder is opened, and a file looks the same until it is opened. Reading a file that has been removed fails.
type nfsClient struct {
	vfs.OS
	calls atomic.Int64
	// beforeRead, if set, is called once, before a read of data.
	beforeRead atomic.Pointer[func()]

	mu         sync.Mutex
	missing    map[string]map[string]bool
	attributes map[string]vfs.Info
}

func newNFSClient() *nfsClient {
	return &nfsClient{missing: map[string]map[string]bool{}, attributes: map[string]vfs.Info{}}
}

// resolve runs a call that names a file, unless that is known to be missing. The mutex is held.
func (c *nfsClient) resolve(path string, call func() error) error {
	dir := filepath.Dir(path)
	if c.missing[dir][path] {
		return fs.ErrNotExist
	}
	err := call()
	if errors.Is(err, fs.ErrNotExist) {
		if c.missing[dir] == nil {
			c.missing[dir] = map[string]bool{}
		}
		c.missing[dir][path] = true
	}
	return err
}

func (c *nfsClient) lock() (unlock func()) {
	c.calls.Add(1)
	c.mu.Lock()
	return c.mu.Unlock
}

// changed is for what this host does itself.
func (c *nfsClient) changed(path string) {
	defer c.lock()()
	delete(c.missing[filepath.Dir(path)], path)
	delete(c.attributes, path)
	delete(c.missing, path)
}

func (c *nfsClient) Open(path string, flags int) (file vfs.File, err error) {
	if flags&syscall.O_CREAT != 0 {
		c.changed(path)
	}
	defer c.lock()()
	delete(c.attributes, path)
	delete(c.missing, path)
	err = c.resolve(path, func() error {
		file, err = c.OS.Open(path, flags)
		return err
	})
	if err == nil && strings.HasSuffix(path, ".kv") {
		opened, _ := os.Stat(path)
		file = nfsFile{file, c, path, opened}
	}
	return file, err
}

func (c *nfsClient) Stat(path string) (info vfs.Info, err error) {
	defer c.lock()()
	info, cached := c.attributes[path]
	if cached {
		return info, nil
	}
	err = c.resolve(path, func() error {
		if info, err = c.OS.Stat(path); err == nil {
			c.attributes[path] = info
		}
		return err
	})
	return info, err
}

func (c *nfsClient) List(dir string) ([]string, error) {
	names, err := c.OS.List(dir)
	c.changed(dir)
	return names, err
}

func (c *nfsClient) MakeDir(path string) error {
	defer c.changed(path)
	return c.OS.MakeDir(path)
}

func (c *nfsClient) Rename(from, to string) error {
	defer c.changed(to)
	return c.OS.Rename(from, to)
}

func (c *nfsClient) Remove(path string) error {
	defer c.changed(path)
	return c.OS.Remove(path)
}

type nfsFile struct {
	vfs.File
	client *nfsClient
	path   string
	opened fs.FileInfo
}

func (f nfsFile) Read(b []byte, offset int64) (int, error) {
	if offset > 0 {
		if hook := f.client.beforeRead.Swap(nil); hook != nil {
			(*hook)()
		}
	}
	if now, err := os.Stat(f.path); err != nil || !os.SameFile(now, f.opened) {
		return 0, syscall.ESTALE
	}
	return f.File.Read(b, offset)
}

func TestCachesOfNFSHideNothing(t *testing.T) {
	dir := t.TempDir()
	a, b := start(t, shared.Options{Dir: dir, FS: newNFSClient()}), start(t, shared.Options{Dir: dir, FS: newNFSClient()})
	want(t, !a.has(t, 1) && !a.has(t, 2), "an empty directory has a chunk")
	b.fill(t, 1, 2)
	want(t, a.has(t, 1), "an earlier miss hides a chunk from a lookup")
	b.fill(t, 2, 3)
	testutil.Check(t, a.read(t.Context(), part(2)))
	testutil.Check(t, os.Remove(drive.NewFolder(vfs.OS{}, dir).Path(part(1))))
	want(t, !a.has(t, 1), "a chunk that has gone is still found")
}

func TestStaleHandles(t *testing.T) {
	dir, client := t.TempDir(), newNFSClient()
	a, b := start(t, shared.Options{Dir: dir, FS: client}), start(t, shared.Options{Dir: dir})
	b.fill(t, 1, 2)
	remove := func() { _ = os.Remove(drive.NewFolder(vfs.OS{}, dir).Path(part(1))) }
	replace := func() {
		remove()
		_ = b.write(t.Context(), part(1)) // The read below tells.
	}
	client.beforeRead.Store(&replace)
	testutil.Check(t, a.read(t.Context(), part(1)))
	want(t, client.beforeRead.Load() == nil, "the file was not replaced")
	client.beforeRead.Store(&remove)
	err := a.read(t.Context(), part(1))
	want(t, errors.Is(err, proto.ErrNotFound), "a file removed during its read gave %v", err)
}
