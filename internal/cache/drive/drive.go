// Package drive keeps parts as checked files in one directory. It decides
// nothing: the owner says what to write and what to remove.
package drive

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// ErrInUse says that another owner has the directory.
var ErrInUse = tier.Outage(errors.New(
	"in use by another Telpher process; on one host, run `telpher serve` on it and connect to that; between hosts, give it to all as --shared-dir"))

// These follow the shards among the sizes that count as overhead.
const (
	rootSlot = format.Shards + iota
	dirSlot
	noteSlot
	holderSlot
	accountsSlot
	pinsSlot
	sizeSlots
)

// Options configure a Drive. Its zero value has one reading thread on the machine's file system.
type Options struct {
	FS        vfs.FS
	Scheduler sched.Scheduler
	// Threads is how many reads run at once.
	Threads  int
	DirectIO bool
	Keys     *seal.Keys
	Log      *slog.Logger
	// Beat is the time between the signs of life that stand in for a lock on a network file system.
	Beat time.Duration
	// Sharer, if set, says that other owners use the directory too, and returns this one's number.
	Sharer func() uint32
	// TTL is for a directory whose files' times do not tell their age. Where it applies, a part without an expiry is a miss.
	TTL tier.TTL
	// Note is left in the directory if it has a socket.
	Note Note
	// Ties may be nil.
	Ties *Ties
}

// A Drive reads and writes the parts in one directory. It is safe for concurrent use.
type Drive struct {
	Folder
	// plain is the file system without the calls that a shared directory adds to see past caches.
	plain     vfs.FS
	scheduler sched.Scheduler
	log       *slog.Logger
	direct    atomic.Bool
	readers   *readers
	probes    chan struct{}
	sharer    func() uint32
	note      Note
	ttl       tier.TTL

	tie         atomic.Pointer[place]
	ties        *Ties
	claimed     atomic.Pointer[claimed]
	holder      holder
	trusted     atomic.Pointer[trust]
	folderBytes [sizeSlots]atomic.Int64
	// expiring is set while the directory is known to have its mark.
	expiring atomic.Bool

	mu     sync.Mutex
	unlock func()
	closed bool
	// strays has the size of each file that could not be removed.
	strays     map[string]int64
	strayBytes atomic.Int64
	// records has the size of each that may have a file.
	records     map[proto.RecordName]int64
	recordBytes atomic.Int64
}

var _ tier.Local = (*Drive)(nil)

// New returns the drive for dir without touching it. Call Prepare before anything else.
func New(dir string, o Options) *Drive {
	plain, scheduler := cmp.Or[vfs.FS](o.FS, vfs.OS{}), cmp.Or[sched.Scheduler](o.Scheduler, sched.Real{})
	d := &Drive{
		Folder: NewFolder(plain, dir).WithKeys(o.Keys), plain: plain, scheduler: scheduler, log: cmp.Or(o.Log, slog.Default()), sharer: o.Sharer, note: o.Note, ttl: o.TTL,
		readers: &readers{scheduler: scheduler, threads: max(o.Threads, 1)}, probes: sched.Tokens(maxProbes), strays: map[string]int64{},
		records: map[proto.RecordName]int64{}, ties: o.Ties,
	}
	if o.Sharer != nil {
		d.system = Coherent{plain}
	}
	d.holder = holder{system: plain, scheduler: scheduler, path: d.HolderPath(), beat: cmp.Or(o.Beat, time.Second), token: scheduler.Uint64()}
	d.holder.mayMake = func() bool { return d.CheckClaim() == nil }
	d.direct.Store(o.DirectIO)
	d.trusted.Store(ownTrust())
	return d
}

// Prepare makes the folders, refuses those that other users can write to, claims them for this process, and checks
// that files can be made there. It may be called again, and makes nothing while the directory's file system is away.
func (d *Drive) Prepare(ctx context.Context, progress func()) (err error) {
	d.release()
	defer func() {
		d.mu.Lock()
		if d.closed {
			err = cmp.Or(err, proto.ErrClosed)
		}
		if d.mu.Unlock(); err != nil {
			d.release()
		}
	}()
	place, err := d.checkMounted()
	if err != nil {
		return err
	}
	if d.tie.Load() == nil {
		d.tieTo(place)
	}
	if err := d.makeFolder(d.dir); err != nil {
		return err
	}
	if err := d.CheckVersion(); err != nil {
		return err
	}
	if err := d.makePrivateFolders(progress); err != nil {
		return err
	}
	for shard := range format.Shards {
		err = cmp.Or(err, d.measureFolder(shard, d.shardPath(shard)))
	}
	if err := cmp.Or(err, d.measureFolder(rootSlot, d.root), d.measureFolder(dirSlot, d.dir)); err != nil {
		return err
	}
	if d.sharer == nil {
		_ = d.measureFolder(accountsSlot, d.AccountsPath()) // Only a directory that was shared once has it.
	}
	progress()
	if err := d.claim(ctx, place.Volume, progress); err != nil {
		return err
	}
	if err := d.CheckClaim(); err != nil {
		return err
	}
	if err := d.admitKeys(ctx, progress); err != nil {
		return err
	}
	d.tieTo(place)
	if err := d.readMark(); err != nil {
		return err
	}
	if err := d.leaveNote(); err != nil && !vfs.IsFull(err) {
		return err
	}
	trial := d.Path(proto.Part{Shelf: proto.Shelf{Ranks: 1}}) + d.tempSuffix()
	file, err := d.system.Open(trial, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL)
	if vfs.IsFull(err) {
		return nil // What is there can still be read, and evicted.
	} else if err != nil {
		return err
	}
	return errors.Join(file.Close(), unlessGone(d.system.Remove(trial)))
}

// makeFolder makes a folder that is missing, unless that is because its file system has left meanwhile.
func (d *Drive) makeFolder(path string) error {
	if info, err := d.plain.Stat(path + "/."); err == nil && !info.Regular {
		return nil
	}
	if _, err := d.checkMounted(); err != nil {
		return err
	}
	return d.system.MakeDir(path)
}

func (d *Drive) tempSuffix() string {
	var writer uint32
	if d.sharer != nil {
		writer = d.sharer()
	}
	return format.TempSuffix(writer, uint32(d.scheduler.Uint64()))
}

// Close lets another owner have the directory.
func (d *Drive) Close() error {
	d.mu.Lock()
	d.closed = true
	d.mu.Unlock()
	// What cannot be removed here, the next owner deals with.
	if d.claimed.Load() != nil && d.CheckClaim() == nil {
		if d.note.Socket != "" {
			_ = d.system.Remove(d.NotePath())
		}
		d.holder.leave()
	}
	d.release()
	return nil
}

// Scan implements tier.Local.
func (d *Drive) Scan(ctx context.Context, progress func()) ([]tier.Stored, error) {
	listing, err := d.List(ctx, d.scheduler, progress)
	if err == nil {
		err = d.CheckClaim() // A shard that has left with its file system lists as empty.
	}
	if err != nil {
		return nil, err
	}
	for _, path := range listing.Temporary {
		progress()
		if err := d.remove(path, 0); err != nil {
			return nil, err
		}
	}
	if err := d.readExpiries(ctx, listing.Files, progress); err != nil {
		return nil, err
	}
	// What could not be removed counts as overhead already, and is Tend's.
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.DeleteFunc(listing.Files, func(file tier.Stored) bool {
		return len(d.strays) > 0 && d.strays[d.Path(file.Part)] > 0
	}), nil
}

// Space implements tier.Local.
func (d *Drive) Space() (vfs.Space, error) {
	space, err := d.system.Space(d.dir)
	if vfs.IsGone(err) {
		err = cmp.Or(d.CheckClaim(), err)
	}
	return space, err
}

// FileSystem implements tier.Local, as Prepare found it.
func (d *Drive) FileSystem() uint64 { return d.tie.Load().FileSystem }

// OverheadBytes returns the space taken by folders, records, and files that could not be removed.
func (d *Drive) OverheadBytes() int64 {
	total := d.strayBytes.Load() + d.recordBytes.Load()
	for i := range d.folderBytes {
		total += d.folderBytes[i].Load()
	}
	return total
}

func (d *Drive) measureFolder(i int, path string) error {
	info, err := d.plain.Stat(path)
	// Writers measure side by side, and a stale figure must not replace a larger one.
	for old := d.folderBytes[i].Load(); err == nil && old < info.DiskBytes; old = d.folderBytes[i].Load() {
		d.folderBytes[i].CompareAndSwap(old, info.DiskBytes)
	}
	return err
}

// Remove deletes a part's file. If it cannot, diskBytes count as overhead until Tend succeeds.
func (d *Drive) Remove(p proto.Part, diskBytes int64) error { return d.remove(d.Path(p), diskBytes) }

func (d *Drive) remove(path string, diskBytes int64) error {
	err := d.CheckClaim()
	if err == nil {
		if err = d.system.Remove(path); errors.Is(err, fs.ErrNotExist) {
			err = d.CheckClaim() // The file may have left with its file system, and come back with it.
		}
	}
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

// Tend implements tier.Local.
func (d *Drive) Tend(progress func()) (failure error) {
	if d.sharer == nil {
		// A lock does not reach across hosts, so another may have begun to share the directory.
		if err := cmp.Or(d.CheckClaim(), d.checkUnshared()); err != nil {
			return err
		}
	}
	d.mu.Lock()
	strays := maps.Clone(d.strays)
	d.mu.Unlock()
	for _, path := range slices.Sorted(maps.Keys(strays)) {
		progress()
		failure = cmp.Or(d.remove(path, strays[path]), failure)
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
