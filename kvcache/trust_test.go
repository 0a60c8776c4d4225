package kvcache_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

const stranger = 54321

func needRoot(t *testing.T) {
	if os.Geteuid() != 0 {
		testutil.Need(t, "root", errors.New("only root can give a file away"))
	}
}

func TestFoldersThatOthersCanWriteToAreRefused(t *testing.T) {
	needRoot(t)
	for name, c := range map[string]struct {
		folder       string
		owner, group int
		mode         fs.FileMode
		shared       bool
		// cause is empty where the directory is to be taken.
		cause string
	}{
		"another user's and open":   {".", stranger, stranger, 0o777, false, "belongs to user 54321"},
		"another user's":            {".", stranger, stranger, 0o755, false, "belongs to user 54321"},
		"another user's and sticky": {".", stranger, stranger, fs.ModeSticky | 0o777, false, "belongs to user 54321"},
		"open":                      {".", 0, 0, 0o777, false, "every user can write"},
		"open to a group":           {".", 0, stranger, fs.ModeSetgid | 0o775, false, "group 54321 can write"},
		"another user's root":       {"telpher-v1", stranger, 0, 0o700, false, "belongs to user 54321"},
		"sticky root":               {"telpher-v1", 0, 0, fs.ModeSticky | 0o777, false, "every user can write"},
		"open shard":                {"telpher-v1/f", 0, 0, 0o707, false, "every user can write"},
		"shared, another user's":    {"telpher-v1", stranger, 0, 0o777, true, "belongs to user 54321"},
		"shared, open accounts":     {"telpher-v1/owners", 0, 0, 0o777, true, "every user can write"},
		"readable":                  {".", 0, stranger, 0o755, false, ""},
		"as /tmp is":                {".", 0, 0, fs.ModeSticky | 0o777, false, ""},
		"the user's own group":      {"telpher-v1", 0, 0, 0o775, false, ""},
		"shared on purpose":         {".", stranger, stranger, 0o777, true, ""},
	} {
		t.Run(name, func(t *testing.T) {
			dir, link := t.TempDir(), filepath.Join(t.TempDir(), "link")
			folder := filepath.Join(dir, c.folder)
			testutil.Check(t, errors.Join(os.MkdirAll(folder, 0o700), os.Chown(folder, c.owner, c.group), os.Chmod(folder, c.mode), os.Symlink(dir, link)))
			for _, path := range []string{dir, link} {
				opts := kvcache.Options{RAMBytes: MiB, Dirs: []string{path}}
				if c.shared {
					opts = kvcache.Options{RAMBytes: MiB, SharedDir: path, SharedCapacityBytes: MiB}
				}
				cache, err := kvcache.Open(t.Context(), opts)
				testutil.Check(t, cache.Close(t.Context()))
				if c.cause == "" {
					testutil.Check(t, err)
					continue
				}
				testutil.WantError(t, err, kvcache.ErrInvalid, filepath.Join(path, c.folder), c.cause)
				testutil.Equal(t, "files left in the refused folder", len(testutil.Must(os.ReadDir(folder))(t)), 0)
			}
		})
	}
}

// Whoever can write to a parent can put other folders in place of those that were checked.
func TestAFileThatAnotherUserCouldHaveWrittenIsNotServed(t *testing.T) {
	needRoot(t)
	onHost(t, func(s *site) {
		for _, opts := range []kvcache.Options{{Dirs: []string{s.dir}}, {SharedDir: s.dir, SharedCapacityBytes: 8 * MiB}} {
			s.open(opts)
			e, given, opened := s.attach(model(), 0, 2), prompt("a", 1), prompt("b", 1)
			e.store(given)
			e.store(opened)
			s.open(opts)
			e.reattach()
			testutil.Check(s, errors.Join(os.Chown(s.fileOf(given[0]), stranger, stranger), os.Chmod(s.fileOf(opened[0]), 0o666)))
			_, err := e.tryLoad(e.chunks(given))
			testutil.WantError(s, err, kvcache.ErrCorrupt, "belongs to user 54321")
			_, err = e.tryLoad(e.chunks(opened))
			testutil.WantError(s, err, kvcache.ErrCorrupt, "every user can write")
			s.await("the removal", func() bool { return len(testutil.Must(filepath.Glob(s.dir+"/*/*/*.kv"))(s)) == 0 })
		}
	})
}
