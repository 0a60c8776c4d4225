package drive

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// WithKeys returns the folder for a reader that has these keys.
func (f Folder) WithKeys(keys *seal.Keys) Folder {
	f.keys = keys
	return f
}

// KeyMarkPath returns the place of the empty file which says that the folder may have parts under a key.
func (f Folder) KeyMarkPath(id format.KeyID) string { return f.root + "/" + format.KeyMarkName(id) }

// keyedPath is that of an empty file which comes before any mark, so that an owner without keys lists nothing when it opens.
func (f Folder) keyedPath() string { return f.root + "/keyed" }

// KeyMarks returns the keys that have a mark.
func (f Folder) KeyMarks() (ids []format.KeyID, err error) {
	names, err := f.system.List(f.root)
	for _, name := range names {
		if id, ok := format.ParseKeyMarkName(name); ok {
			ids = append(ids, id)
		}
	}
	return ids, unlessGone(err)
}

// MarkKey records that parts may get the current key from now on.
func (f Folder) MarkKey() error {
	marks, err := f.KeyMarks()
	if err != nil || len(marks) == 0 && !f.keys.Encrypts() {
		return err
	}
	wanted := []format.KeyID{f.keys.Current()}
	if len(marks) == 0 {
		if err = vfs.WriteFile(f.system, f.keyedPath(), unix.O_CREAT, nil); err != nil {
			return err
		} else if f.keys.Check(format.KeyID{}) == nil {
			wanted = []format.KeyID{{}, f.keys.Current()} // A folder without marks has unencrypted parts.
		}
	}
	for _, id := range wanted {
		if !slices.Contains(marks, id) {
			err = cmp.Or(err, vfs.WriteFile(f.system, f.KeyMarkPath(id), unix.O_CREAT, nil))
		}
	}
	return err
}

// CheckKeys returns an error that wraps a *seal.KeyError if a part needs a key that the folder lacks. Otherwise it returns the marks
// of such keys, which are of no more use. It reads headers only if there is such a mark, or when encryption is first turned on.
func (f Folder) CheckKeys(ctx context.Context, s sched.Scheduler, progress func()) (unused []format.KeyID, err error) {
	marks, err := f.KeyMarks()
	unused = slices.DeleteFunc(slices.Clone(marks), func(id format.KeyID) bool { return f.keys.Check(id) == nil })
	if err != nil || len(unused) == 0 && (len(marks) > 0 || f.keys.Check(format.KeyID{}) == nil) {
		return nil, err
	}
	listing, err := f.List(ctx, s, progress)
	if err != nil {
		return nil, err
	}
	return unused, sched.Each(s, len(listing.Files), maxProbes, func(i int) error {
		progress()
		header, err := f.Header(listing.Files[i].Part)
		if err == nil {
			err = f.keys.Check(header.Envelope.KeyID)
		} else if errors.Is(err, proto.ErrCorrupt) || errors.Is(err, unix.EIO) || vfs.IsGone(err) {
			err = nil
		}
		return cmp.Or(err, context.Cause(ctx))
	})
}

// admitKeys refuses the directory while it has parts that cannot be read, since using it would evict them.
func (d *Drive) admitKeys(ctx context.Context, progress func()) error {
	if _, err := d.system.Stat(d.keyedPath()); d.keys == nil && vfs.IsGone(err) {
		return nil
	}
	unused, err := d.guarded().CheckKeys(ctx, d.scheduler, progress)
	if seal.NeedsKey(err) {
		// Only the text: it is the key that is wrong, and no chunk.
		return tier.Outage(proto.Invalidf("it has chunks that are %v. Mend the key file, or give them up with `telpher store rekey --remove` or `trim --capacity 0`", err))
	} else if err != nil {
		return err
	}
	if err := cmp.Or(d.CheckClaim(), d.MarkKey()); err != nil {
		return err
	}
	for _, id := range unused {
		_ = d.system.Remove(d.KeyMarkPath(id)) // Failing that, the next start reads the headers again.
	}
	return nil
}

// Rekey puts a part under the current key, which has to be one that encrypts, and returns the key that it had. It calls mark before
// it changes anything. The error wraps a *seal.KeyError for a part that needs another key, or is not encrypted.
//
// It overwrites only the first page, and in place, so it needs no room and cannot bring back a file that has been removed meanwhile.
func (f Folder) Rekey(p proto.Part, mark func() error) (was format.KeyID, err error) {
	file, header, err := f.open(p, unix.O_RDWR)
	if err != nil {
		return was, err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	if was = header.Envelope.KeyID; !header.Encrypted {
		return was, &seal.KeyError{}
	}
	cipher, err := f.keys.Open(header)
	if err != nil || was == f.keys.Current() {
		return was, err
	}
	if err := mark(); err != nil {
		return was, err
	}
	f.keys.Finish(cipher)
	return was, vfs.WriteFull(file, header.Encode()[:proto.PageBytes], 0)
}
