package shared_test

import (
	"context"
	"encoding/hex"
	"errors"
	"log/slog"
	"os"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/shared"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

func TestDirectoryEmptiedByHand(t *testing.T) {
	dir := t.TempDir()
	h := start(t, shared.Options{Dir: dir, CapacityBytes: 2 * MiB, Beat: quickBeat})
	h.fill(t, 0, 100)
	testutil.Eventually(t, "its removal", func() bool { return os.RemoveAll(dir) == nil })
	want(t, !h.has(t, 99), "a chunk outlasted the directory")
	testutil.Eventually(t, "writes to work", func() bool { return h.write(t.Context(), part(100)) == nil })
	h.fill(t, 101, 140)
	want(t, h.has(t, 100), "chunks that have gone still count against the cap")
}

func TestSharedAndExclusiveDoNotMix(t *testing.T) {
	dir := t.TempDir()
	exclusive := drive.New(dir, drive.Options{FS: vfs.OS{}, Threads: 1, Log: slog.New(slog.DiscardHandler)})
	defer exclusive.Close()
	a, b := start(t, shared.Options{Dir: dir}), start(t, shared.Options{Dir: dir})
	a.fill(t, 0, 1)
	for _, h := range []host{a, b} {
		err := exclusive.Prepare(context.Background(), func() {})
		want(t, errors.Is(err, drive.ErrShared) && strings.Contains(err.Error(), exclusive.AccountsPath()), "got %v", err)
		testutil.Check(t, h.Close())
	}
	testutil.Check(t, exclusive.Prepare(context.Background(), func() {}))
	_, err := open(t.Context(), shared.Options{Dir: dir})
	want(t, errors.Is(err, drive.ErrInUse) && strings.Contains(err.Error(), dir), "got %v", err)
}

func TestAccountFormat(t *testing.T) {
	dir := t.TempDir()
	folder := drive.NewFolder(vfs.OS{}, dir)
	a, b := start(t, shared.Options{Dir: dir}), start(t, shared.Options{Dir: dir, CapacityBytes: 1 << 31})
	a.fill(t, 0, 2)
	testutil.Check(t, a.Close())
	var closed []string
	for _, id := range testutil.Must(folder.Accounts())(t) {
		if text := hex.EncodeToString(testutil.Must(os.ReadFile(folder.AccountPath(id)))(t)); text[24:26] == "01" {
			closed = append(closed, text[:32], text[48:112])
		}
	}
	got := strings.Join(closed, " ")
	want(t, got == "54454c50484f570a0100000001000000 0000004000000000000001000000000000000100000000000000000000000000", "got %q", got)

	// Junk passes for an owner that is being written, and then for a dead one.
	testutil.Check(t, os.WriteFile(folder.AccountPath(7), []byte("junk"), 0o600))
	testutil.Check(t, os.WriteFile(folder.AccountsPath()+"/.DS_Store", nil, 0o600))
	b.fill(t, 2, 3)
	testutil.Check(t, os.WriteFile(folder.AccountPath(7), []byte("TELPHOW\n\x02\x00\x00\x00"), 0o600))
	_, err := open(t.Context(), shared.Options{Dir: dir})
	want(t, errors.Is(err, format.ErrNewer), "got %v", err)
	testutil.Check(t, os.Remove(folder.AccountPath(7)))
}
