package shared_test

import (
	"errors"
	"os"
	"syscall"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/shared"
	"github.com/telpher-io/telpher/internal/cache/tier"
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

func TestOnlyAFileThatCannotBeLoadedIsReplaced(t *testing.T) {
	dir := t.TempDir()
	h, path := start(t, shared.Options{Dir: dir}), drive.NewFolder(vfs.OS{}, dir).Path(part(0))
	h.fill(t, 0, 1)
	usedBytes, shorter := h.usedBytes(), proto.Form{Codec: 1, Bytes: proto.PageBytes}
	writeShorter := func() proto.Form {
		memory := tier.Memory{Buffers: [][]byte{content(part(0))}, Progress: func() {}}
		testutil.Check(t, h.Write(t.Context(), format.Header{Part: part(0), Form: shorter, PlainBytes: partBytes}, memory))
		return testutil.Must(h.Read(t.Context(), part(0), partBytes, memory))(t)
	}
	testutil.Equal(t, "the form beside a sound file", writeShorter(), proto.Form{Bytes: partBytes})
	testutil.Equal(t, "bytes in use", h.usedBytes(), usedBytes)

	// It now has the length of the shorter one's file.
	testutil.Check(t, os.Truncate(path, format.FileBytes(shorter, partBytes)))
	testutil.Equal(t, "the form after a cut", writeShorter(), shorter)
}
