package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/time/rate"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// A directory is the books on a Local tier, usually a drive. When it goes down, its
// chunks leave the index; when it works again, it is scanned as on opening.
type directory struct {
	*openTier
	files  tier.Local
	number uint8
	// token names it in an Erasure.
	token uint64
	// taken has the chunks whose files have left the index during this scan, which may still list them.
	taken map[proto.Part]bool
	// measured is set once the first scan has ended, well or badly, and recordsScanned once this scan has read the records.
	measured, recordsScanned bool

	// usedBytes counts indexed files, files being removed, and reservedBytes for running writes.
	usedBytes, reservedBytes int64
	// leavingBytes is the space of the files that are being removed.
	leavingBytes int64
	// admittedBytes adds up the room that writes were ever given, and landedBytes that of those which have ended.
	admittedBytes, landedBytes int64
	// assumedBytes stands in for usedBytes against the cap, while the files are not all indexed.
	assumedBytes int64
	// atFloor is set while new files would cut into the floor of free space.
	atFloor bool
	pins    pinFile
}

// open prepares the directories, and returns what keeps each from working. They stay down until start.
func (k *disk) open(ctx context.Context) (failures []error, err error) {
	o := k.owner
	if len(o.config.Dirs) == 0 {
		return nil, nil
	}
	v := o.tiers.addLevel(proto.Disk, "the directory", false)
	k.writer, k.unmeasured = o.tiers.writers[0], len(o.config.Dirs)
	if daily := o.config.WriteBytesPerDay; daily > 0 {
		k.writer.wear = rate.NewLimiter(rate.Limit(float64(daily)/(24*60*60)), int(max(daily/24, 1)))
	}
	for i, path := range o.config.Dirs {
		d := &directory{number: uint8(i), token: o.scheduler.Uint64() | 1}
		d.files = o.config.newDrive(path, d.token)
		d.openTier = o.tiers.add(v, "directory "+path, d.files)
		// It stays down, and no tick looks at it, until all have been prepared.
		d.dir, d.state, d.tending = d, down, 1
		k.dirs = append(k.dirs, d)
	}
	return k.prepare(ctx)
}

// start starts the scans, once the erasures that any tier knows of have been carried out.
func (k *disk) start(ctx context.Context, failures []error) error {
	o := k.owner
	o.tombstones.hearAll(ctx, func(t *openTier) bool { return t.dir == nil || failures[t.dir.number] == nil })
	for i, d := range k.dirs {
		if failures[i] == nil && len(o.tombstones.known) > 0 {
			failures[i] = o.attempt(ctx, d.openTier, d.catchUp)
		}
		d.tending--
		if d.state, d.assumedBytes = up, o.config.CapacityBytes/int64(len(k.dirs)); failures[i] != nil {
			d.takeDown(failures[i])
		} else {
			d.startScan()
		}
	}
	return context.Cause(ctx)
}

// prepare sets the default capacity too. A broken drive among good ones must not keep the cache from starting. A mistake must.
func (k *disk) prepare(ctx context.Context) (failures []error, err error) {
	o := k.owner
	failures, spaces := make([]error, len(k.dirs)), make([]vfs.Space, len(k.dirs))
	waiting, done := len(k.dirs), make(chan struct{})
	for i, d := range k.dirs {
		report := func(err error) {
			failures[i] = err
			if waiting--; waiting == 0 {
				close(done)
			}
		}
		d.tend(report, func(op *operation) {
			err := op.call(func() error { return d.files.Prepare(op.ctx, op.progress) })
			if err == nil {
				err = op.call(func() (err error) { spaces[i], err = d.files.Space(); return err })
			}
			if op.finish() {
				report(err)
			}
		})
	}
	if err := o.await(ctx, done); err != nil {
		return nil, err
	}
	var halves int64
	counted := map[uint64]bool{}
	for i, d := range k.dirs {
		// A directory that is in use is still the failed successor's, which may have the arena too.
		survived := o.config.Resuming && !errors.Is(failures[i], drive.ErrInUse) || errors.Is(failures[i], drive.ErrAway)
		if failure := failures[i]; failure != nil && !tier.IsFault(failure) && !survived {
			return nil, fmt.Errorf("%s: %w", d.name, failure)
		} else if failure != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", d.name, failure))
		} else if !counted[d.files.FileSystem()] {
			counted[d.files.FileSystem()] = true
			halves += spaces[i].TotalBytes / 2
		}
	}
	if len(counted) == 0 && !o.config.Resuming {
		return nil, err
	}
	o.config.CapacityBytes = cmp.Or(o.config.CapacityBytes, max(halves, minCapacityBytes))
	return failures, nil
}

func (d *directory) startScan() {
	d.state, d.taken, d.recordsScanned = scanning, map[proto.Part]bool{}, false
	d.tend(d.takeDown, d.scan)
}

// scan indexes the files, the oldest first.
func (d *directory) scan(op *operation) {
	if err := cmp.Or(d.scanRecords(op), d.scanPins(op)); err != nil {
		d.takeDown(err)
		return
	}
	var files []tier.Stored
	err := op.call(func() (err error) {
		files, err = d.files.Scan(op.ctx, op.progress)
		op.progress()
		slices.SortFunc(files, func(a, b tier.Stored) int { return cmp.Compare(a.Modified, b.Modified) })
		return err
	})
	var s shelf
	for batch := range slices.Chunk(files, sweepBatch/2) {
		var copies []tier.Stored
		for i := 0; i < len(batch) && op.term.Err() == nil; i++ {
			if s.Shelf != batch[i].Part.Shelf {
				s = d.owner.index.shelf(batch[i].Part.Shelf)
			}
			if !d.adopt(&s, batch[i]) {
				copies = append(copies, batch[i])
			}
		}
		_ = op.call(func() error {
			for _, file := range copies {
				op.progress()
				_ = d.files.Remove(file.Part, format.DiskBytes(file.Bytes)) // Tend tries again.
			}
			return nil
		})
	}
	if err = cmp.Or(err, context.Cause(op.term)); err != nil {
		d.takeDown(err)
		return
	}
	d.state, d.assumedBytes, d.taken, d.seen = up, 0, nil, sightings{}
	d.markMeasured()
	d.owner.identities.reviewAll()
	d.owner.config.Log.Info(d.name+" is indexed", "files", len(files), "bytes", d.usedBytes)
}

// adopt enters a file that a scan or a read has found. It returns false for a file to
// be removed: a second copy, whose chunk is in another directory, or one that was on its way out.
func (d *directory) adopt(s *shelf, file tier.Stored) bool {
	o := d.owner
	if d.taken[proto.Part{Shelf: s.Shelf, Key: file.Part.Key}] {
		return false
	}
	e := o.obtain(s, &file.Part.Key)
	switch {
	case (e.onDisk != 0 || e.fileUsers > 0) && e.dir != d.number:
		return false
	case e.hasFile(file.Part.Rank):
		o.expiries.limitByFile(e, file)
		return true
	case e.removals > 0:
		// A removal from an earlier term gives up, and would leave the file outside the cap.
		return false
	}
	// Its parent is in its header, which is not read. The first lookup tells the policy.
	o.disk.enrol(e, s, new(proto.Key))
	diskBytes := format.DiskBytes(min(file.Bytes, 2*proto.MaxPartBytes))
	d.record(e, file.Part.Rank, diskBytes)
	o.holds.noteGrowth(e, diskBytes)
	o.expiries.limitByFile(e, file)
	if a := o.tenants.of(e); a.DiskBytes > 0 && a.diskBytes+a.writingBytes > a.DiskBytes {
		o.tenants.overfull.Push(a, &a.place)
	}
	o.settle(e)
	return true
}

// record enters a file in the index. The caller has to settle the entry.
func (d *directory) record(e *entry, rank uint8, diskBytes int64) {
	assert(d.owner.disk.knows(e), "every file can be evicted")
	d.owner.identities.count(e, "", holdings{files: 1, diskBytes: diskBytes})
	e.dir = d.number
	e.onDisk |= 1 << rank
	e.diskPages += uint32(diskBytes / proto.PageBytes)
	d.usedBytes += diskBytes
}

func (d *directory) markMeasured() {
	if k := &d.owner.disk; !d.measured {
		d.measured = true
		if k.unmeasured--; k.unmeasured == 0 {
			k.measured.Raise()
		}
	}
}

// unindex turns the chunks of a directory that has gone down into misses.
func (d *directory) unindex() {
	o := d.owner
	defer o.departures.because(proto.TierDown)()
	d.assumedBytes = max(d.assumedBytes, d.usedBytes+d.files.OverheadBytes())
	// A running write can still make its file after the next scan, so it counts until it returns.
	d.usedBytes = d.reservedBytes
	for e := range o.index.all {
		if e.onDisk != 0 && e.dir == d.number {
			o.holds.noteGrowth(e, e.ramBytes())
			o.disk.clearFiles(e)
			o.settle(e)
		}
	}
	d.markMeasured()
	o.identities.reviewAll()
}

// trim restores the cap and the floor, which a smaller setting or another program may have broken.
func (d *directory) trim(op *operation) {
	k := &d.owner.disk
	err := op.call(func() error { return d.files.Tend(op.progress) })
	if err == nil {
		err = d.pruneRecords(op)
	}
	if err != nil {
		d.judge(op.term, err)
		return
	}
	d.mendRecords(op)
	d.savePins()
	k.owner.pins.fileAll()
	k.trimQuotas(op)
	for {
		space, err := d.readSpace(op)
		if err != nil || op.ctx.Err() != nil || k.unmeasured > 0 || d.writings > 0 {
			return
		}
		removals, _ := d.chooseVictims(space, 0, nil) // Evicting less than is asked is all that can be done.
		if k.remove(op, removals) != nil || len(removals) < sweepBatch {
			return
		}
	}
}
