package owner

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// errEvicted ends a write whose chunk is not to be kept. Nobody is told.
var errEvicted = errors.New("evicted before it was written")

// A write takes one part from the arena to its file, or to a backend.
type write struct {
	origin
	writer   *writer
	entry    *entry
	resident *resident
	place    place[*write]
	number   uint64
	queued   time.Time
	// dir and term are set when it starts in a directory.
	dir  *dir
	term context.Context
	// redirected is set once it has been given a second directory.
	redirected bool
}

func (w *write) header(part proto.Part) format.Header {
	return format.Header{Part: part, Parent: w.parent, Label: w.label, DataBytes: w.resident.bytes}
}

// An origin is what a write knows of the store or the lookup that caused it.
type origin struct {
	client *Client
	job    uint64
	parent proto.Key
	label  string
}

// rewrite queues writes for the parts of an entry that are in the arena and that a tier lacks.
func (o *Owner) rewrite(e *entry, s *shelf, from origin) {
	o.retryUploads(e, from)
	if !o.anyWritable() {
		return
	}
	for r := e.residents; r != nil; r = r.next {
		if r.filled && r.writeIn(fileSlot) == nil && !e.hasFile(r.rank) && o.writer.affords(r.bytes) {
			o.enrol(o.disk(), e, s, &from.parent)
			o.queueWrite(o.writer, e, r, from)
		}
	}
}

// startWrites starts queued writes, in order, as far as threads and budgets allow.
func (o *Owner) startWrites() {
	if o.writer.pending == 0 {
		return
	}
	for !o.anyWritable() && o.writer.next() != nil {
		w := o.writer.next()
		o.finishWrite(w, o.dirs[0].failure)
		o.settle(w.entry)
	}
	for o.unscanned == 0 {
		o.writer.promote()
		w := o.writer.protected.head()
		if w == nil || !o.startWrite(w) {
			return
		}
	}
}

// startWrite reports whether w has left its queue.
func (o *Owner) startWrite(w *write) bool {
	e, r := w.entry, w.resident
	// Files being written cannot be evicted, so they must not take the whole capacity.
	if o.writer.runningBytes > 0 && o.writer.runningBytes+r.bytes > o.config.CapacityBytes/4 {
		return false
	}
	var skipped error
	d := o.dirFor(e)
	switch {
	case e.hasFile(r.rank):
		skipped = errEvicted // The scan has found it.
	case d == nil:
		return false
	case d.state == down:
		skipped = d.failure
	case !o.writer.spend(r.bytes):
		skipped = errBudgetSpent
	}
	if skipped != nil {
		o.finishWrite(w, skipped)
		o.settle(e)
		return true
	}
	w.place.leave()
	w.dir, w.term, e.dir = d, d.term, d.number
	r.pins++
	e.fileUsers++
	d.writings++
	o.writer.runningBytes += r.bytes
	part := e.part(r.rank)
	o.spawn(func() { o.runWrite(w, part) })
	return true
}

// runWrite makes room for a file and writes it, without the mutex.
func (o *Owner) runWrite(w *write, part proto.Part) {
	d, e, r := w.dir, w.entry, w.resident
	started := time.Now()
	watch := o.watch(w.term, d, r.bytes, func(cause error) { o.stopWriting(w, cause) })
	fileBytes := format.DiskBytes(format.FileBytes(r.bytes))
	reserved, err := o.makeRoom(watch, w, fileBytes+drive.GrowthBytes)
	var timing proto.Timing
	if err == nil {
		timing, err = d.Write(watch.ctx, w.header(part), o.arena.Slices(r.extents), watch.progress)
		o.logWrite(w, started, timing, err)
	}

	o.mu.Lock()
	defer o.unlock()
	inTime := watch.finish()
	if err == nil && (!inTime || w.term.Err() != nil) {
		// It came too late for the index, and no cap would count it.
		o.mu.Unlock()
		_ = d.Remove(part, fileBytes)
		o.mu.Lock()
		err = context.Cause(watch.ctx)
	}
	d.usedBytes -= reserved
	d.reservedBytes -= reserved
	d.landedBytes.Add(reserved)
	if err == nil {
		o.recordFile(d, e, r.rank, fileBytes)
		o.stats.WrittenBytes += r.bytes
	}
	switch {
	case !inTime:
		r.setWrite(fileSlot, nil)
	case drive.IsFull(err) && o.redirect(w):
	default:
		o.stopWriting(w, err)
		if !errors.Is(err, errEvicted) && !errors.Is(err, proto.ErrDropped) {
			o.judge(w.term, d, err)
		}
		r.setWrite(fileSlot, nil)
	}
	e.fileUsers--
	o.unpin(r)
	o.settle(e)
}

// stopWriting frees a running write's thread and budget. A stuck write keeps its
// resident pinned and its place in r.writes, so that nothing else writes that file.
func (o *Owner) stopWriting(w *write, err error) {
	w.dir.writings--
	o.writer.runningBytes -= w.resident.bytes
	o.finishWrite(w, err)
	w.resident.setWrite(fileSlot, w)
}

// recordFile enters a file in the index. Its entry must be known to the disk policy.
func (o *Owner) recordFile(d *dir, e *entry, rank uint8, diskBytes int64) {
	e.dir = d.number
	e.onDisk |= 1 << rank
	e.diskPages += uint32(diskBytes / proto.PageBytes)
	d.usedBytes += diskBytes
}

// cancelWrites ends the queued writes of an entry that the directory has evicted.
func (o *Owner) cancelWrites(e *entry) {
	for r := e.residents; r != nil; r = r.next {
		if w := r.writeIn(fileSlot); w != nil && w.dir == nil {
			o.finishWrite(w, errEvicted)
		}
	}
}

// logWrite does not need the mutex.
func (o *Owner) logWrite(w *write, started time.Time, timing proto.Timing, err error) {
	if err != nil {
		return
	}
	o.config.Observe(StageWriteQueue, started.Sub(w.queued))
	o.config.Observe(StageWrite, timing.IO)
	o.config.Observe(StageChecksum, timing.Checksum)
	if o.config.Log.Enabled(o.life, slog.LevelDebug) {
		o.config.Log.Debug("write", "job", w.job, "key", fmt.Sprintf("%.8x", w.entry.key[:]), "bytes", w.resident.bytes,
			"queued", started.Sub(w.queued), "checksum", timing.Checksum, "io", timing.IO)
	}
}
