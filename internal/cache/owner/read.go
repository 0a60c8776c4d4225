package owner

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A read brings one part from its file into the arena, for all the loads that want it.
type read struct {
	dir      *dir
	term     context.Context
	entry    *entry
	resident *resident
}

// startLoad starts the read for a load whose part is only on disk.
func (o *Owner) startLoad(l *lease) outcome {
	d := o.dirs[o.index.find(&l.shelf, &l.Part.Key).dir]
	if !o.mayRead(&d.lane, l.Bytes) {
		return needsBudget
	}
	extents, _ := o.allocate(l, nil)
	if extents == nil {
		return needsRoom
	}
	e, r := o.attach(l, extents)
	e.fileUsers++
	o.startReading(&d.lane, &o.diskMeter, l, r)
	job := &read{d, d.term, e, r}
	o.spawn(func() { o.runRead(job, l.Part) })
	return leftQueue
}

// runRead does the I/O, without the mutex.
func (o *Owner) runRead(job *read, part proto.Part) {
	r := job.resident
	watch := o.watch(job.term, job.dir, r.bytes, func(cause error) { o.finishRead(job, proto.Timing{}, cause) })
	timing, err := job.dir.Read(watch.ctx, part, r.bytes, o.arena.Slices(r.extents), watch.progress)

	o.mu.Lock()
	defer o.unlock()
	if watch.finish() {
		o.finishRead(job, timing, err)
		if !errors.Is(err, proto.ErrCorrupt) && !errors.Is(err, proto.ErrNotFound) {
			o.judge(job.term, job.dir, err)
		}
	}
	o.unpin(r)
}

// finishRead answers the loads that wait for a read. A stuck read is finished before it returns.
func (o *Owner) finishRead(job *read, timing proto.Timing, err error) {
	e, r := job.entry, job.resident
	e.fileUsers--
	o.stopReading(&job.dir.lane, &o.diskMeter, r, err)
	if err != nil {
		o.rejectFile(job, err)
		o.failRead(e, r, proto.Disk, err)
		return
	}
	o.stats.ReadBytes += r.bytes
	o.config.Observe(StageRead, timing.IO)
	o.config.Observe(StageChecksum, timing.Checksum)
	o.completeRead(e, r, proto.Disk, timing)
}

// rejectFile gives up the files of a chunk that could not be read, so that the next lookup misses.
func (o *Owner) rejectFile(job *read, cause error) {
	switch {
	case errors.Is(cause, proto.ErrCorrupt):
		o.stats.CorruptParts++
	case errors.Is(cause, proto.ErrNotFound):
		o.stats.MissingParts++
	default:
		o.stats.FailedReads++
	}
	if job.term.Err() != nil {
		return
	}
	o.config.Log.Warn("a chunk could not be loaded", "error", cause)
	if job.entry.onDisk != 0 && !isShortage(cause) {
		files := o.takeFiles(job.entry)
		o.spawn(func() { _ = o.removeFiles([]removal{files}, func() {}, nil) })
	}
}

// isShortage reports whether an error is this process's fault, not a file's or a drive's.
func isShortage(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) || errors.Is(err, unix.ENOMEM)
}
