package drive

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// These name the one folder that Telpher adds to a directory. The version is that of the names in it, not of the files.
const (
	versionPrefix = "telpher-v"
	namesVersion  = 1
)

// A Folder is where parts lie within a directory. It only looks, so it is safe beside an owner.
type Folder struct {
	system vfs.FS
	dir    string
	root   string
	// trust, if set, says whose files may be read.
	trust *trust
	keys  *seal.Keys
}

// NewFolder returns the folder within dir, which need not exist.
func NewFolder(system vfs.FS, dir string) Folder {
	return Folder{system: system, dir: dir, root: filepath.Join(dir, versionPrefix+strconv.Itoa(namesVersion))}
}

// Dir returns the directory as it was given.
func (f Folder) Dir() string { return f.dir }

// Path returns where a part's file lies.
func (f Folder) Path(p proto.Part) string {
	return f.shardPath(format.Shard(p.Key)) + "/" + format.Name(p)
}

func (f Folder) shardPath(shard int) string {
	return f.root + "/" + strconv.FormatInt(int64(shard), 16)
}

// CheckVersion refuses a directory that a later release has written to.
func (f Folder) CheckVersion() error {
	names, err := f.system.List(f.dir)
	for _, name := range names {
		number, ours := strings.CutPrefix(name, versionPrefix)
		if version, _ := strconv.Atoi(number); ours && version > namesVersion {
			return fmt.Errorf("%s: %w: version %d, where this release reads up to %d",
				filepath.Join(f.dir, name), format.ErrNewer, version, namesVersion)
		}
	}
	return err
}

// Stat returns a part's file, or an error that wraps fs.ErrNotExist.
func (f Folder) Stat(p proto.Part) (tier.Stored, error) {
	info, err := f.system.Stat(f.Path(p))
	if err == nil && !info.Regular || vfs.IsGone(err) {
		err = fs.ErrNotExist
	}
	return tier.Stored{Part: p, Bytes: info.Bytes, Modified: info.Modified.UnixNano()}, err
}

// A Listing is what a folder holds. Files under other names are not Telpher's, and are left out.
type Listing struct {
	Files   []tier.Stored
	Records []tier.StoredRecord
	// Temporary has the paths of unfinished files.
	Temporary []string
}

// List lists the records, and then walks all shards at once. It calls progress, from several goroutines, for each name it sees.
func (f Folder) List(ctx context.Context, s sched.Scheduler, progress func()) (Listing, error) {
	all, err := f.listTop(ctx, nil)
	if err != nil {
		return Listing{}, err
	}
	var shards [format.Shards]Listing
	err = sched.Each(s, len(shards), len(shards), func(shard int) error { return f.listShard(ctx, shard, &shards[shard], progress) })
	if err != nil {
		return Listing{}, err
	}
	count := 0
	for _, shard := range shards {
		count += len(shard.Files)
	}
	all.Files = make([]tier.Stored, 0, count)
	for _, shard := range shards {
		all.Files = append(all.Files, shard.Files...)
		all.Temporary = append(all.Temporary, shard.Temporary...)
	}
	return all, nil
}

func (f Folder) listShard(ctx context.Context, shard int, into *Listing, progress func()) error {
	names, err := f.system.List(f.shardPath(shard))
	if err != nil {
		return unlessGone(err)
	}
	into.Files = make([]tier.Stored, 0, len(names))
	for _, name := range names {
		if err := context.Cause(ctx); err != nil {
			return err
		}
		progress()
		part, ok := format.ParseName(name)
		if !ok || format.Shard(part.Key) != shard {
			if format.IsTemp(name) {
				into.Temporary = append(into.Temporary, f.shardPath(shard)+"/"+name)
			}
			continue
		}
		file, err := f.Stat(part)
		if err == nil {
			into.Files = append(into.Files, file)
		} else if unlessGone(err) != nil {
			return err
		}
	}
	return nil
}

// ByChunk sorts files as CompareChunks does, and cuts them into the runs that belong to one chunk, by rank.
func ByChunk(files []tier.Stored) (chunks [][]tier.Stored) {
	slices.SortFunc(files, func(a, b tier.Stored) int {
		return cmp.Or(CompareChunks(&a.Part, &b.Part), cmp.Compare(a.Part.Rank, b.Part.Rank))
	})
	for len(files) > 0 {
		n := 1
		for n < len(files) && CompareChunks(&files[0].Part, &files[n].Part) == 0 {
			n++
		}
		chunks, files = append(chunks, files[:n]), files[n:]
	}
	return chunks
}

// CompareChunks orders parts by namespace first, and takes no notice of their ranks.
func CompareChunks(a, b *proto.Part) int {
	if a.Shelf.Namespace != b.Shelf.Namespace {
		return slices.Compare(a.Shelf.Namespace[:], b.Shelf.Namespace[:])
	}
	return cmp.Or(slices.Compare(a.Key[:], b.Key[:]), cmp.Compare(a.Shelf.Group, b.Shelf.Group), cmp.Compare(a.Shelf.Ranks, b.Shelf.Ranks),
		slices.Compare(a.Shelf.Tenant[:], b.Shelf.Tenant[:]))
}

func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
