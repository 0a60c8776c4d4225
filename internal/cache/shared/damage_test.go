package shared_test

import (
	"errors"
	"os"
	"syscall"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/shared"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

// A badBlock fails the reads of one file's data, for as long as that very file is there.
type badBlock struct {
	vfs.OS
	file os.FileInfo
}

func (b *badBlock) Open(path string, flags int) (vfs.File, error) {
	file, err := b.OS.Open(path, flags)
	if info, _ := os.Stat(path); err == nil && os.SameFile(info, b.file) {
		return unreadable{file}, nil
	}
	return file, err
}

type unreadable struct{ vfs.File }

func (u unreadable) Read(b []byte, offset int64) (int, error) {
	if offset > 0 {
		return 0, syscall.EIO
	}
	return u.File.Read(b, offset)
}

func TestAnUnreadableFileIsWrittenAfresh(t *testing.T) {
	dir := t.TempDir()
	start(t, shared.Options{Dir: dir}).fill(t, 0, 1)
	// It stays open, so that no new file gets its inode.
	bad := testutil.Must(os.Open(drive.NewFolder(vfs.OS{}, dir).Path(part(0))))(t)
	defer bad.Close()
	h := start(t, shared.Options{Dir: dir, FS: &badBlock{file: testutil.Must(bad.Stat())(t)}})
	err := h.read(t.Context(), part(0))
	want(t, errors.Is(err, syscall.EIO), "the read ended with %v", err)
	h.fill(t, 0, 1)
	testutil.Check(t, h.read(t.Context(), part(0)))
}
