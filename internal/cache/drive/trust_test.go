package drive

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

// A mount shows what is under top as a file system of its own, after show has had its say.
type mount struct {
	vfs.OS
	top  string
	show func(info *vfs.Info, isTop bool)
}

func (m mount) shown(path string, info vfs.Info) vfs.Info {
	if path = filepath.Clean(path); strings.HasPrefix(path, m.top) {
		info.FileSystem++
		m.show(&info, path == m.top)
	}
	return info
}

func (m mount) Stat(path string) (vfs.Info, error) {
	info, err := m.OS.Stat(path)
	return m.shown(path, info), err
}

func (m mount) Open(path string, flags int) (vfs.File, error) {
	file, err := m.OS.Open(path, flags)
	return mountedFile{file, m, path}, err
}

type mountedFile struct {
	vfs.File
	mount mount
	path  string
}

func (f mountedFile) Info() (vfs.Info, error) {
	info, err := f.File.Info()
	return f.mount.shown(f.path, info), err
}

func writeAndRead(t *testing.T, dir string, system vfs.FS) error {
	d := New(dir, Options{FS: system, Threads: 1, Log: slog.New(slog.DiscardHandler)})
	defer d.Close()
	if err := d.Prepare(context.Background(), func() {}); err != nil {
		return err
	}
	header := format.Header{Part: proto.Part{Shelf: proto.Shelf{Ranks: 1}, Key: proto.Key{1}}, Form: proto.Form{Bytes: proto.PageBytes}, PlainBytes: proto.PageBytes}
	data := [][]byte{make([]byte, proto.PageBytes)}
	testutil.Check(t, d.Write(t.Context(), header, memory(data)))
	_, err := d.Read(t.Context(), header.Part, header.PlainBytes, memory(data))
	return err
}

func TestVolumesAsTheyAreMounted(t *testing.T) {
	const stranger, fsGroup = 54321, 54322
	groups := testutil.Must(os.Getgroups())(t)
	testutil.Need(t, "root", syscall.Setgroups([]int{fsGroup}))
	defer func() { testutil.Check(t, syscall.Setgroups(groups)) }()
	top := func(owner, mode uint32) func(*vfs.Info, bool) {
		return func(info *vfs.Info, isTop bool) {
			if isTop {
				info.Owner, info.Mode = owner, mode
			}
		}
	}
	openTo := func(group uint32) func(*vfs.Info, bool) {
		return func(info *vfs.Info, _ bool) { info.Group, info.Mode = group, info.Mode|0o2060 }
	}
	for name, c := range map[string]struct {
		show                   func(*vfs.Info, bool)
		topRefused, subRefused bool
	}{
		"emptyDir":                    {top(0, 0o777), false, false},
		"a host's folder, for Docker": {top(stranger, 0o755), false, false},
		"another user's, and open":    {top(stranger, 0o777), true, false},
		"fsGroup":                     {openTo(fsGroup), false, false},
		"another pod's fsGroup":       {openTo(stranger), true, true},
		"root_squash":                 {func(info *vfs.Info, _ bool) { info.Owner = 65534 }, false, false},
		"a share that keeps no modes": {func(info *vfs.Info, _ bool) { info.Mode = 0o777 }, true, true},
	} {
		m := mount{top: t.TempDir(), show: c.show}
		for dir, refused := range map[string]bool{m.top: c.topRefused, m.top + "/a/b": c.subRefused} {
			if err := writeAndRead(t, dir, m); errors.Is(err, proto.ErrInvalid) != refused || (err != nil) != refused {
				t.Errorf("%s, at %s: %v", name, dir, err)
			}
		}
	}
}

func TestNewFoldersArePrivateUnderAnyUmask(t *testing.T) {
	dir := t.TempDir()
	defer syscall.Umask(syscall.Umask(0))
	testutil.Check(t, writeAndRead(t, dir+"/a/b", vfs.OS{}))
	if mode := testutil.Must(os.Stat(dir + "/a"))(t).Mode().Perm(); mode != 0o700 {
		t.Errorf("a parent that was made has mode %o", mode)
	}
}
