// Package store inspects and prunes a cache's directory. It holds no lock and makes
// no file but a key's mark, so an owner may be using the directory: any file can vanish at any time.
package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// threads is how many files are worked on at once.
const threads = 16

// Progress is told that a stage of total steps begins, or of an unknown number if total is
// negative. It returns what to call, from any goroutine, after each.
type Progress func(stage string, total int) (step func())

// A Store is what a directory held when it was opened.
type Store struct {
	folder   drive.Folder
	progress Progress
	entries  []entry
	// records has each identity's, the newest first.
	records map[proto.Stem][]tier.StoredRecord
	// temporary counts unfinished files, and accounts the owners of a shared directory.
	temporary, accounts int
	// overheadBytes are taken by Telpher's folders, records, accounts, note and unfinished files, and foreignBytes by everything else.
	overheadBytes, foreignBytes int64
}

// An entry is the files of one chunk in one group, by rank. Some ranks may be missing.
type entry struct {
	files []tier.Stored
	// parent is set by readHeaders.
	parent proto.Key
}

func (e *entry) shelf() proto.Shelf { return e.files[0].Part.Shelf }
func (e *entry) stem() proto.Stem   { return e.shelf().Namespace.Stem() }
func (e *entry) key() proto.Key     { return e.files[0].Part.Key }
func (e *entry) whole() bool        { return len(e.files) == int(e.shelf().Ranks) }

func (e *entry) diskBytes() (total int64) {
	for _, file := range e.files {
		total += format.DiskBytes(file.Bytes)
	}
	return total
}

// written returns the time of the newest file, in Unix nanoseconds.
func (e *entry) written() int64 {
	return slices.MaxFunc(e.files, func(a, b tier.Stored) int { return cmp.Compare(a.Modified, b.Modified) }).Modified
}

// Open lists a directory. It refuses one that a later release has written to.
func Open(ctx context.Context, dir string, progress Progress) (*Store, error) {
	if info, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("directory %q does not exist", dir)
	} else if err != nil {
		return nil, err
	} else if !info.IsDir() {
		return nil, fmt.Errorf("%q is not a directory", dir)
	}
	s := &Store{folder: drive.NewFolder(vfs.OS{}, dir), progress: progress}
	if err := s.folder.CheckVersion(); err != nil {
		return nil, err
	}
	accounts, err := s.folder.Accounts()
	if err != nil && !vfs.IsGone(err) {
		return nil, err
	}
	s.accounts = len(accounts)
	if err := s.measureRest(ctx, accounts); err != nil {
		return nil, err
	}
	listing, err := s.folder.List(ctx, sched.Real{}, progress("listing", -1))
	if err != nil {
		return nil, err
	}
	s.temporary = len(listing.Temporary)
	s.records = map[proto.Stem][]tier.StoredRecord{}
	tier.NewestFirst(listing.Records)
	for _, r := range listing.Records {
		s.records[r.Name.Digest.Stem()] = append(s.records[r.Name.Digest.Stem()], r)
		s.overheadBytes += format.DiskBytes(r.Bytes)
	}
	for _, files := range drive.ByChunk(listing.Files) {
		s.entries = append(s.entries, entry{files: files})
	}
	return s, nil
}

// UseKeys lets Verify authenticate and decode what is encrypted.
func (s *Store) UseKeys(keys *seal.Keys) { s.folder = s.folder.WithKeys(keys) }

func (s *Store) recordStems() []proto.Stem {
	return slices.SortedFunc(maps.Keys(s.records), func(a, b proto.Stem) int { return slices.Compare(a[:], b[:]) })
}

// measureRest adds up, as du does, all but the files of parts and records.
func (s *Store) measureRest(ctx context.Context, accounts []uint32) error {
	root := filepath.Dir(filepath.Dir(s.folder.Path(proto.Part{})))
	// The slash follows a link that the user named. WalkDir follows no other.
	top := s.folder.Dir() + "/"
	return filepath.WalkDir(top, func(path string, found fs.DirEntry, err error) error {
		parent := filepath.Dir(path)
		folder := path == root || path == s.folder.AccountsPath() || parent == root && len(filepath.Base(path)) == 1
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil:
			return nil // Such as lost+found. The listing reports a folder of Telpher's that cannot be read.
		case folder && found.Type() == fs.ModeSymlink:
			return fmt.Errorf("%q is a symbolic link, and this command follows none", path)
		}
		part, named := format.ParseName(found.Name())
		_, record := format.ParseRecordName(found.Name())
		if found.Type().IsRegular() && (named && path == s.folder.Path(part) || record && parent == root) {
			return nil
		}
		info, _ := vfs.OS{}.Stat(path) // What has gone takes no space.
		account := parent == s.folder.AccountsPath() && slices.ContainsFunc(accounts, func(id uint32) bool { return path == s.folder.AccountPath(id) })
		unfinished := filepath.Dir(parent) == root && format.IsTemp(found.Name()) || parent == root && format.IsRecordTemp(found.Name())
		if path == top || folder || account || unfinished || slices.Contains([]string{s.folder.NotePath(), s.folder.HolderPath(), s.folder.PinsPath(), s.folder.MarkPath()}, path) {
			s.overheadBytes += info.DiskBytes
		} else {
			s.foreignBytes += info.DiskBytes
		}
		return nil
	})
}

// each visits entries on several threads, each of which has a buffer of its own.
func (s *Store) each(ctx context.Context, stage string, entries []entry, visit func(e *entry, buffer *[]byte) error) error {
	step := s.progress(stage, len(entries))
	var next atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	for range threads {
		group.Go(func() error {
			var buffer []byte
			for i := int(next.Add(1) - 1); i < len(entries); i = int(next.Add(1) - 1) {
				if err := context.Cause(ctx); err != nil {
					return err
				}
				if err := visit(&entries[i], &buffer); err != nil {
					return err
				}
				step()
			}
			return nil
		})
	}
	return group.Wait()
}

// readHeaders finds each entry's parent, and refuses a file of a newer format.
func (s *Store) readHeaders(ctx context.Context, entries []entry) error {
	return s.visitHeaders(ctx, entries, func(*entry, *format.Header) {})
}

// visitHeaders is readHeaders, and shows visit each header that can be read. Different entries are visited at once.
func (s *Store) visitHeaders(ctx context.Context, entries []entry, visit func(*entry, *format.Header)) error {
	return s.each(ctx, "reading headers", entries, func(e *entry, _ *[]byte) error {
		for _, file := range e.files {
			switch header, err := s.folder.Header(file.Part); {
			case err == nil:
				e.parent = header.Parent
				visit(e, header)
			case errors.Is(err, format.ErrNewer), !isDamage(err) && !vfs.IsGone(err):
				return err
			}
		}
		return nil
	})
}
