package owner

import (
	"cmp"
	"context"
	"fmt"
	"math/bits"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/units"
)

var errCapacityTaken = fmt.Errorf("%w: the directory's capacity is taken by chunks that are held or in use", proto.ErrDropped)

// disk is the directories together: their one cap, and their one order of eviction.
type disk struct {
	owner *Owner
	ranking
	dirs []*directory
	// writer is nil without directories.
	writer *writer
	// unmeasured counts the directories whose size is not known yet. Nothing is written until it is 0.
	unmeasured        int
	measured, removed sched.Signal
}

// review keeps an entry in the policy while it has files, or may be about to.
func (k *disk) review(e *entry) {
	if k.knows(e) {
		present := e.onDisk != 0 || e.anyResident(func(r *resident) bool { return r.fill != nil || r.writeBy(k.writer) != nil })
		k.update(e, present, k.keeps(e))
	}
}

func (k *disk) scanning() bool {
	return slices.ContainsFunc(k.dirs, func(d *directory) bool { return d.state == scanning })
}

// bytes returns the most that the directories can be taking now.
func (k *disk) bytes() (total int64) {
	for _, d := range k.dirs {
		total += max(d.usedBytes+d.files.OverheadBytes(), d.assumedBytes)
	}
	return total
}

// enter makes room for a write's file, has send write it, and enters it in the index.
func (d *directory) enter(op *operation, w *write, send func() error) error {
	part, fileBytes := w.entry.part(w.resident.rank), w.diskBytes()
	if err := d.owner.disk.keepQuota(op, d.owner.tenants.of(w.entry), w); err != nil {
		return err
	}
	reserved, err := d.makeRoom(op, w, fileBytes+tier.GrowthBytes)
	if err == nil {
		if err = send(); err == nil && op.ctx.Err() != nil {
			// It came too late for the index, and no cap would count it.
			_ = op.call(func() error { return d.files.Remove(part, fileBytes) }) // Tend tries again.
			err = context.Cause(op.ctx)
		}
	} else if vfs.IsFull(err) {
		d.judgeWrite(op.term, err)
	}
	d.reserve(-reserved)
	if d.landedBytes += reserved; err == nil {
		d.record(w.entry, part.Rank, fileBytes)
	}
	return err
}

func (d *directory) reserve(bytes int64) {
	d.usedBytes += bytes
	d.reservedBytes += bytes
}

// makeRoom evicts until a write's bytes fit under the cap and above the floor, and returns how many it has reserved. w is nil for a record.
func (d *directory) makeRoom(op *operation, w *write, bytes int64) (reserved int64, err error) {
	k := &d.owner.disk
	for {
		space, err := d.readSpace(op)
		for err == nil && w != nil && w.entry.removals > 0 {
			err = d.owner.await(op.ctx, k.removed.Next())
		}
		if err = cmp.Or(err, context.Cause(op.ctx)); err != nil {
			return 0, err
		}
		removals, err := d.chooseVictims(space, bytes, w)
		var freed int64
		for _, files := range removals {
			freed += files.diskBytes
		}
		// Far above a smaller cap, one round is a write's share: stores that wait for it would time out before the last.
		if err == nil && (len(removals) < sweepBatch || !d.atFloor && freed >= bytes) {
			// What the victims free is this write's, so it adds only the rest until they are gone.
			d.admittedBytes += bytes
			d.reserve(bytes - min(freed, bytes))
			err = k.remove(op, removals)
			d.reserve(min(freed, bytes))
			// If d has gone down meanwhile, the size that it is assumed to have lacks what the victims freed.
			return bytes, cmp.Or(err, context.Cause(op.ctx))
		}
		if err = cmp.Or(err, k.remove(op, removals)); err != nil {
			return 0, err
		}
	}
}

// A spaceReading is a file system's figures, which are sure to show only the writes that had ended before it was taken.
type spaceReading struct {
	vfs.Space
	landedBytes, floorBytes int64
}

func (d *directory) readSpace(op *operation) (reading spaceReading, err error) {
	reading.landedBytes = d.landedBytes
	if err = op.call(func() (err error) { reading.Space, err = d.files.Space(); return err }); err != nil {
		d.judge(op.term, err)
	}
	reading.floorBytes = max(0, cmp.Or(d.owner.config.MinFreeBytes, min(1<<30, reading.TotalBytes/20)))
	return reading, err
}

// toEvict returns how much a write of bytes has to evict, if it would go excess beyond a limit. While the
// limit is broken already, each write frees its own room, and as much of the rest as nobody is removing yet.
func toEvict(excess, bytes int64, dirs ...*directory) int64 {
	unclaimed := excess
	for _, d := range dirs {
		unclaimed -= d.leavingBytes
	}
	return max(min(excess, bytes), unclaimed)
}

// chooseVictims takes entries out of the directories until d has room for bytes more, or a batch is
// full. w, if not nil, is the write that wants the room, and its own entry may be the victim.
func (d *directory) chooseVictims(space spaceReading, bytes int64, w *write) (removals []removal, err error) {
	o, k := d.owner, &d.owner.disk
	overCap := toEvict(k.bytes()+bytes-o.config.CapacityBytes, bytes, k.dirs...)
	belowFloor := toEvict(space.floorBytes+d.admittedBytes-space.landedBytes+bytes-space.FreeBytes, bytes, d)
	if d.atFloor = belowFloor > 0; overCap <= 0 && belowFloor <= 0 {
		return nil, nil
	}
	var newcomer *entry
	var asker *party
	if w != nil {
		newcomer, asker = w.entry, w.client.party
		newcomer.fileUsers-- // This write is no reason for it to stay.
		defer func() { newcomer.fileUsers++ }()
		k.review(newcomer)
	}
	wanted := func(e *entry) bool {
		if e != newcomer {
			return overCap > 0 || e.onDisk != 0 && e.dir == d.number
		}
		// A newcomer cannot win room that is not there: that has to be reported.
		// Nor may it leave while the cap is broken without it, since its leaving ends the round.
		return overCap <= bytes && (overCap > 0 || d.usedBytes-d.reservedBytes-d.leavingBytes >= belowFloor)
	}
	o.holds.curb(onDisk, o.config.CapacityBytes, asker, false)
	for (overCap > 0 || belowFloor > 0) && len(removals) < sweepBatch {
		e := k.victim(wanted)
		if e == nil {
			o.holds.curb(onDisk, o.config.CapacityBytes, asker, true)
			e = k.victim(wanted)
		}
		if e == nil && belowFloor > 0 {
			return removals, fmt.Errorf("%s has %s free, and %s is to stay free: %w",
				d.name, units.Size(space.FreeBytes), units.Size(space.floorBytes), unix.ENOSPC)
		} else if e == nil {
			return removals, errCapacityTaken
		}
		if overCap -= e.diskBytes(); e.dir == d.number {
			belowFloor -= e.diskBytes()
		}
		if removals = k.evict(e, removals); e == newcomer {
			return removals, errEvicted
		}
	}
	return removals, nil
}

// evict ends the queued writes of a victim, and adds its files to those to remove.
func (k *disk) evict(e *entry, removals []removal) []removal {
	k.writer.stats.Evictions++
	for r := e.residents; r != nil; r = r.next {
		if w := r.writeBy(k.writer); w != nil && w.tier == nil {
			w.finish(errEvicted)
		}
	}
	if e.onDisk != 0 {
		removals = append(removals, k.takeFiles(e))
	}
	k.owner.settle(e)
	return removals
}

// A removal is an entry's files on their way out. They count against the cap until they are gone.
type removal struct {
	entry     *entry
	part      proto.Part
	ranks     uint64
	dir       *directory
	term      context.Context
	diskBytes int64
	failure   error
}

// takeFiles takes an entry's files out of the index. The caller has to settle the entry, and remove them.
func (k *disk) takeFiles(e *entry) removal {
	d := k.dirs[e.dir]
	files := removal{entry: e, part: e.part(0), ranks: e.onDisk, dir: d, term: d.term, diskBytes: e.diskBytes()}
	k.clearFiles(e)
	if d.state == scanning {
		d.taken[files.part] = true
	}
	e.removals++
	d.leavingBytes += files.diskBytes
	k.owner.holds.noteGrowth(e, e.ramBytes())
	return files
}

func (k *disk) clearFiles(e *entry) {
	k.owner.identities.count(e, "", holdings{files: -int64(bits.OnesCount64(e.onDisk)), diskBytes: -e.diskBytes()})
	e.onDisk, e.diskPages = 0, 0
}

// unlink needs no mutex.
func (files *removal) unlink(progress func()) {
	eachBytes := proto.RoundUp(files.diskBytes / int64(bits.OnesCount64(files.ranks)))
	for ranks := files.ranks; ranks != 0 && files.term.Err() == nil; ranks &= ranks - 1 {
		progress()
		files.part.Rank = uint8(bits.TrailingZeros64(ranks))
		files.failure = cmp.Or(files.failure, files.dir.files.Remove(files.part, eachBytes))
	}
}

// remove deletes files that have been taken, and holds each failure against the directory that it was in.
func (k *disk) remove(op *operation, removals []removal) (failure error) {
	if len(removals) == 0 {
		return nil
	}
	k.owner.outside(func() {
		for i := range removals {
			removals[i].unlink(op.progress)
		}
	})
	for _, files := range removals {
		if files.term.Err() == nil {
			files.dir.usedBytes -= files.diskBytes
		}
		// Where the term has ended, the files may still be there.
		failure = cmp.Or(failure, files.failure, context.Cause(files.term))
		files.entry.removals--
		files.dir.leavingBytes -= files.diskBytes
		k.owner.settle(files.entry)
		if files.failure != nil {
			files.dir.judge(files.term, files.failure)
		}
	}
	k.removed.Raise()
	return failure
}
