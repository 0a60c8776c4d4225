// Package drive keeps parts as checked files in one directory. It decides
// nothing: the owner says what to write and what to remove.
package drive

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// ErrInUse says that another owner has the directory.
var ErrInUse = errors.New("in use by another Telpher process; on one host, run `telpher serve` on it and connect to that; between hosts, give it to all as --shared-dir")

// These follow the shards among the sizes that count as overhead.
const (
	rootSlot = format.Shards + iota
	dirSlot
	noteSlot
	sizeSlots
)

// Options configure a Drive. All but Sharer and Note are required.
type Options struct {
	System System
	// Threads is how many reads run at once.
	Threads  int
	DirectIO bool
	Log      *slog.Logger
	// Sharer, if set, says that other owners use the directory too, and returns this one's number.
	Sharer func() uint32
	// Note is left in the directory if it has a socket.
	Note Note
}

// A Drive reads and writes the parts in one directory. It is safe for concurrent use.
//
// Its slow methods take a progress function, which they call whenever a step
// starts, so that the caller can tell a slow drive from a stuck one.
type Drive struct {
	Folder
	log     *slog.Logger
	direct  atomic.Bool
	readers *readers
	sharer  func() uint32
	note    Note

	trusted     atomic.Pointer[trust]
	fileSystem  atomic.Uint64
	folderBytes [sizeSlots]atomic.Int64

	mu     sync.Mutex
	lock   *os.File
	closed bool
	// strays has the size of each file that could not be removed.
	strays     map[string]int64
	strayBytes atomic.Int64
}

// New returns the drive for dir without touching it. Call Prepare before anything else.
func New(dir string, o Options) *Drive {
	d := &Drive{Folder: NewFolder(o.System, dir), log: o.Log, sharer: o.Sharer, note: o.Note, readers: &readers{threads: o.Threads}, strays: map[string]int64{}}
	d.direct.Store(o.DirectIO)
	d.trusted.Store(ownTrust())
	return d
}

// Prepare makes the folders, refuses those that other users can write to, claims them for this
// process, and checks that files can be made there. It may be called again after a failure.
func (d *Drive) Prepare() error {
	if err := d.system.MakeDir(d.dir); err != nil {
		return err
	}
	if err := d.CheckVersion(); err != nil {
		return err
	}
	if err := d.makePrivateFolders(); err != nil {
		return err
	}
	for shard := range format.Shards {
		d.measureFolder(shard, d.shardPath(shard))
	}
	d.fileSystem.Store(d.measureFolder(rootSlot, d.root).FileSystem)
	d.measureFolder(dirSlot, d.dir)
	if err := d.claim(); err != nil {
		return err
	}
	if err := d.leaveNote(); err != nil && !IsFull(err) {
		return err
	}
	trial := d.Path(proto.Part{Shelf: proto.Shelf{Ranks: 1}}) + d.tempSuffix()
	file, err := d.system.Open(trial, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL)
	if IsFull(err) {
		return nil // What is there can still be read, and evicted.
	} else if err != nil {
		return err
	}
	return errors.Join(file.Close(), unlessGone(d.system.Remove(trial)))
}

func (d *Drive) tempSuffix() string {
	if d.sharer == nil {
		return format.TempSuffix(0)
	}
	return format.TempSuffix(d.sharer())
}

// claim locks the folder: two owners would each fill it to the cap. Sharers lock out only those that do not share.
func (d *Drive) claim() error {
	d.unlock(false)
	how := unix.LOCK_EX
	if d.sharer != nil {
		how = unix.LOCK_SH
	} else if err := d.CheckUnshared(); err != nil {
		return err
	}
	lock, err := os.Open(d.root)
	if err != nil {
		return err
	}
	if err := unix.Flock(int(lock.Fd()), how|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		lock.Close()
		return ErrInUse
	} else if err != nil && d.sharer == nil {
		d.log.Warn("cannot lock the directory, so make sure that no other Telpher process uses it", "dir", d.dir, "error", err)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return errors.Join(proto.ErrClosed, lock.Close())
	}
	d.lock = lock
	return nil
}

func (d *Drive) unlock(forGood bool) {
	d.mu.Lock()
	lock := d.lock
	d.lock, d.closed = nil, d.closed || forGood
	d.mu.Unlock()
	if lock != nil {
		// Closing alone would leave the lock with a child that was forked meanwhile.
		_ = unix.Flock(int(lock.Fd()), unix.LOCK_UN)
		lock.Close()
	}
}

// Close lets another owner have the directory.
func (d *Drive) Close() { d.unlock(true) }

// Scan lists the stored parts, and removes what an earlier owner left unfinished.
func (d *Drive) Scan(ctx context.Context, progress func()) ([]Stored, error) {
	listing, err := d.List(ctx, progress)
	if err != nil {
		return nil, err
	}
	for _, path := range listing.Temporary {
		progress()
		if err := unlessGone(d.system.Remove(path)); err != nil {
			return nil, err
		}
		d.setStray(path, 0)
	}
	// What could not be removed counts as overhead already, and is Sweep's.
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.DeleteFunc(listing.Files, func(file Stored) bool {
		return len(d.strays) > 0 && d.strays[d.Path(file.Part)] > 0
	}), nil
}

// Probe is Find within the limit on reading threads.
func (d *Drive) Probe(ctx context.Context, p proto.Part) (file Stored, err error) {
	ended := d.readers.run(ctx, func(int) int {
		file, err = d.Find(p)
		return 0
	})
	return file, cmp.Or(ended, err)
}

// Space describes the file system.
func (d *Drive) Space() (Space, error) { return d.system.Space(d.dir) }

// FileSystem returns a number that directories on one file system share, as Prepare found it.
func (d *Drive) FileSystem() uint64 { return d.fileSystem.Load() }

// OverheadBytes returns the space taken by folders and by files that could not be removed.
func (d *Drive) OverheadBytes() int64 {
	total := d.strayBytes.Load()
	for i := range d.folderBytes {
		total += d.folderBytes[i].Load()
	}
	return total
}

func (d *Drive) measureFolder(i int, path string) Info {
	info, err := d.system.Stat(path)
	// Writers measure side by side, and a stale figure must not replace a larger one.
	for old := d.folderBytes[i].Load(); err == nil && old < info.DiskBytes; old = d.folderBytes[i].Load() {
		d.folderBytes[i].CompareAndSwap(old, info.DiskBytes)
	}
	return info
}

// Remove deletes a part's file. If it cannot, diskBytes count as overhead until Sweep succeeds.
func (d *Drive) Remove(p proto.Part, diskBytes int64) error { return d.remove(d.Path(p), diskBytes) }

func (d *Drive) remove(path string, diskBytes int64) error {
	err := unlessGone(d.system.Remove(path))
	if err == nil {
		diskBytes = 0
	} else if info, err := d.system.Stat(path); err == nil {
		diskBytes = max(diskBytes, info.DiskBytes) // The caller may know only an average.
	}
	d.setStray(path, diskBytes)
	return err
}

func (d *Drive) setStray(path string, diskBytes int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.strayBytes.Add(diskBytes - d.strays[path])
	if diskBytes == 0 {
		delete(d.strays, path)
	} else {
		d.strays[path] = diskBytes
	}
}

// Sweep tries again to remove the files that could not be removed before.
func (d *Drive) Sweep(progress func()) error {
	d.mu.Lock()
	strays := maps.Clone(d.strays)
	d.mu.Unlock()
	var failure error
	for path, diskBytes := range strays {
		progress()
		if err := d.remove(path, diskBytes); err != nil {
			failure = err
		}
	}
	return failure
}

// withFlags runs a read or a write with the flags for opening its file, and
// runs it again buffered if the file system turns out to refuse direct I/O.
func (d *Drive) withFlags(run func(flags int) error) error {
	if !d.direct.Load() {
		return run(0)
	}
	if err := run(unix.O_DIRECT); !errors.Is(err, unix.EINVAL) {
		return err
	}
	if d.direct.Swap(false) {
		d.log.Warn("the file system refuses direct I/O, so files go through the page cache", "dir", d.dir)
	}
	return run(0)
}

func pathError(op, path string, err error) error { return fmt.Errorf("%s %s: %w", op, path, err) }
