package owner

import (
	"cmp"
	"context"
	"fmt"
	"math/bits"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/units"
)

// maxVictims bounds one round of eviction, and with it how long the mutex is held.
const maxVictims = 1 << 10

var errCapacityTaken = fmt.Errorf("%w: the directory's capacity is taken by chunks that are held or in use", proto.ErrDropped)

// A removal is an entry's files on their way out. They count against the cap until they are gone.
type removal struct {
	entry     *entry
	part      proto.Part
	ranks     uint64
	dir       *dir
	term      context.Context
	diskBytes int64
}

// diskBytes returns the most that the directories can be taking now.
func (o *Owner) diskBytes() int64 {
	var total int64
	for _, d := range o.dirs {
		total += max(d.usedBytes+d.OverheadBytes(), d.assumedBytes)
	}
	return total
}

// toEvict returns how much a write of bytes has to evict, if it would go excess beyond a limit. While the
// limit is broken already, each write frees its own room, and as much of the rest as nobody is removing yet.
func toEvict(excess, bytes int64, dirs ...*dir) int64 {
	unclaimed := excess
	for _, d := range dirs {
		unclaimed -= d.leavingBytes
	}
	return max(min(excess, bytes), unclaimed)
}

// makeRoom evicts until a write's bytes fit under the cap and above the floor,
// and counts them as used. It returns how many it counted. It takes the mutex itself.
func (o *Owner) makeRoom(watch *watchdog, w *write, bytes int64) (reserved int64, err error) {
	d, e := w.dir, w.entry
	for {
		watch.progress()
		space, err := d.readSpace()
		if err != nil {
			return 0, err
		}
		o.mu.Lock()
		for e.removals > 0 && w.term.Err() == nil {
			o.removed.Wait()
		}
		if err := context.Cause(watch.ctx); err != nil {
			o.mu.Unlock()
			return 0, err
		}
		removals, err := o.chooseVictims(d, space, bytes, e)
		// Far above a smaller cap, one round is a write's share: stores that wait for it would time out before the last.
		fits := err == nil && (len(removals) < maxVictims || !d.full && totalBytes(removals) >= bytes)
		if fits {
			// What the victims free is this write's, so it adds only the rest for now.
			reserved = max(0, bytes-totalBytes(removals))
			d.usedBytes += reserved
			d.reservedBytes += reserved
			d.admittedBytes += bytes
		}
		o.unlock()
		if fits {
			return bytes, o.replaceFiles(watch, w, removals, bytes-reserved)
		}
		if failure := o.removeFiles(removals, watch.progress, nil); err != nil || failure != nil {
			return 0, cmp.Or(err, failure)
		}
	}
}

// replaceFiles removes a write's victims and, in the same step, counts bytes of their space as the write's.
func (o *Owner) replaceFiles(watch *watchdog, w *write, removals []removal, bytes int64) error {
	return o.removeFiles(removals, watch.progress, func() {
		w.dir.usedBytes += bytes
		w.dir.reservedBytes += bytes
	})
}

// chooseVictims takes entries out of the disk tier until d has room for bytes more, or
// maxVictims is reached. newcomer, if not nil, is the entry that wants the room, and may be the victim.
func (o *Owner) chooseVictims(d *dir, space spaceReading, bytes int64, newcomer *entry) ([]removal, error) {
	overCap := toEvict(o.diskBytes()+bytes-o.config.CapacityBytes, bytes, o.dirs...)
	belowFloor := toEvict(o.floor(space)+d.admittedBytes-space.landedBytes+bytes-space.FreeBytes, bytes, d)
	d.full = belowFloor > 0
	var removals []removal
	for (overCap > 0 || belowFloor > 0) && len(removals) < maxVictims {
		onlyHere := overCap <= 0
		e := o.victim(o.disk(), func(e *entry) bool {
			if e == newcomer {
				// A newcomer cannot win room that is not there: that has to be reported.
				// Nor may it leave while the cap is broken without it, since its leaving ends the round.
				return e.holds == 0 && e.fileUsers == 1 && overCap <= bytes && (!onlyHere || d.usedBytes-d.reservedBytes-d.leavingBytes >= belowFloor)
			}
			return e.holds == 0 && e.fileUsers == 0 && (!onlyHere || e.onDisk != 0 && e.dir == d.number)
		})
		if e == nil && belowFloor > 0 {
			return removals, fmt.Errorf("%s has %s free, and %s is to stay free: %w",
				d.Dir(), units.Size(space.FreeBytes), units.Size(o.floor(space)), unix.ENOSPC)
		} else if e == nil {
			return removals, errCapacityTaken
		}
		o.stats.DiskEvictions++
		o.cancelWrites(e)
		if e.onDisk != 0 {
			files := o.takeFiles(e)
			removals = append(removals, files)
			if overCap -= files.diskBytes; files.dir == d {
				belowFloor -= files.diskBytes
			}
		}
		if o.settle(e); e == newcomer {
			return removals, errEvicted
		}
	}
	return removals, nil
}

// A spaceReading is a file system's figures, which are sure to show only the writes that had ended before it was taken.
type spaceReading struct {
	drive.Space
	landedBytes int64
}

// readSpace needs no mutex.
func (d *dir) readSpace() (reading spaceReading, err error) {
	reading.landedBytes = d.landedBytes.Load()
	reading.Space, err = d.Space()
	return reading, err
}

// floor returns how much of a file system is to stay free.
func (o *Owner) floor(space spaceReading) int64 {
	if o.config.MinFreeBytes == 0 {
		return min(1<<30, space.TotalBytes/20)
	}
	return max(o.config.MinFreeBytes, 0)
}

// takeFiles takes an entry's files out of the index. The caller has to settle the entry, and remove them.
func (o *Owner) takeFiles(e *entry) removal {
	d := o.dirs[e.dir]
	files := removal{e, e.part(0), e.onDisk, d, d.term, int64(e.diskPages) * proto.PageBytes}
	e.onDisk, e.diskPages = 0, 0
	if d.state == scanning {
		d.taken[files.part] = true
	}
	e.removals++
	d.leavingBytes += files.diskBytes
	return files
}

func totalBytes(removals []removal) (total int64) {
	for _, files := range removals {
		total += files.diskBytes
	}
	return total
}

// removeFiles takes the mutex itself, once the files are gone, and calls then, if not nil, while it has it.
func (o *Owner) removeFiles(removals []removal, progress func(), then func()) (failure error) {
	if len(removals) == 0 {
		return nil
	}
	errs := make([]error, len(removals))
	for i, files := range removals {
		eachBytes := proto.RoundUp(files.diskBytes / int64(bits.OnesCount64(files.ranks)))
		for ranks := files.ranks; ranks != 0 && files.term.Err() == nil; ranks &= ranks - 1 {
			progress()
			files.part.Rank = uint8(bits.TrailingZeros64(ranks))
			errs[i] = cmp.Or(errs[i], files.dir.Remove(files.part, eachBytes))
		}
	}
	o.mu.Lock()
	defer o.unlock()
	for i, files := range removals {
		if files.term.Err() == nil {
			files.dir.usedBytes -= files.diskBytes
		}
		// Where the term has ended, the files may still be there.
		failure = cmp.Or(failure, errs[i], context.Cause(files.term))
		files.entry.removals--
		files.dir.leavingBytes -= files.diskBytes
		o.settle(files.entry)
	}
	if then != nil {
		then()
	}
	o.removed.Broadcast()
	return failure
}

// adopt enters a file that a scan or a probe has found. It returns false for a file to
// be removed: a second copy, whose chunk is in another directory, or one that was on its way out.
func (o *Owner) adopt(d *dir, s *shelf, file drive.Stored) bool {
	if d.taken[proto.Part{Shelf: s.Shelf, Key: file.Part.Key}] {
		return false
	}
	e := o.index.obtain(s, &file.Part.Key)
	switch {
	case (e.onDisk != 0 || e.fileUsers > 0) && e.dir != d.number:
		return false
	case e.hasFile(file.Part.Rank):
		return true
	case e.removals > 0:
		// A removal from an earlier term gives up, and would leave the file outside the cap.
		return false
	}
	if e.diskHandle == policy.None {
		// Its parent is in its header, which is not read. The first lookup tells the policy.
		o.enrol(o.disk(), e, s, new(proto.Key))
	}
	o.recordFile(d, e, file.Part.Rank, format.DiskBytes(min(file.Bytes, 2*proto.MaxPartBytes)))
	o.settle(e)
	return true
}
