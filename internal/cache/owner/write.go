package owner

import (
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/telpher-io/telpher/internal/cache/fair"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// warningInterval spaces out the log lines of what may happen to every chunk.
const warningInterval = 10 * time.Second

var (
	// errEvicted ends a write whose chunk is not to be kept. Nobody is told.
	errEvicted     = errors.New("evicted before it was written")
	errBudgetSpent = fmt.Errorf("%w: the write budget is spent", proto.ErrDropped)
)

// A write takes one part from the arena to a tier.
type write struct {
	origin
	writer   *writer
	entry    *entry
	resident *resident
	next     *write
	place    fair.Place[*write]
	number   uint64
	queued   time.Time
	// tier is set while it runs.
	tier      *openTier
	protected bool
	// redirected is set once it has been given a second tier.
	redirected bool
}

// An origin is what a write knows of the store, load or lookup that caused it.
type origin struct {
	client *Client
	// stored says that the client's Flush is to report the write.
	stored bool
	job    uint64
	parent proto.Key
	label  string
}

// start reports whether the write has left its queue.
func (w *write) start() bool {
	o, e, r, local := w.writer.owner, w.entry, w.resident, w.writer.local()
	// Files being written cannot be evicted, so they must not take the whole capacity.
	if running := w.writer.runningBytes; local && (o.disk.unmeasured > 0 || running > 0 && running+r.bytes > o.config.CapacityBytes/4 || !o.tenants.of(e).mayWrite(w)) {
		return false
	}
	switch t := w.writer.place(e); {
	case local && e.hasFile(r.rank):
		w.skip(errEvicted) // A scan has found it.
	case t == nil:
		return false
	case t.state == down:
		w.skip(t.failure)
	case !w.redirected && !w.writer.spend(r.bytes):
		w.skip(errBudgetSpent)
	default:
		w.place.Leave()
		w.tier = t
		t.writings++
		w.writer.runningBytes += r.bytes
		if o.ram.pin(e, r); local {
			e.dir = t.dir.number
			e.fileUsers++
			o.tenants.of(e).writingBytes += w.diskBytes()
		}
		o.perform(t, r.size(), w.giveUp, w.run)
	}
	return true
}

// skip ends a write that has not run. That frees room and budget, which a lease may be waiting for.
func (w *write) skip(cause error) {
	w.finish(cause)
	w.writer.owner.settle(w.entry)
	w.writer.owner.again = true
}

func (w *write) run(op *operation) {
	o, t, e, r := op.owner, w.tier, w.entry, w.resident
	header := format.Header{Part: e.part(r.rank), Parent: w.parent, Label: w.label, Form: o.formOf(e, r), PlainBytes: r.plainBytes}
	var timing proto.Timing
	send := func() error {
		began := o.scheduler.Now()
		err := op.call(func() error { return t.Write(op.ctx, header, op.memory(r, w.client.party, &timing)) })
		if t.dir == nil {
			timing = proto.Timing{IO: o.scheduler.Now().Sub(began)}
		}
		if !op.stuck {
			t.judgeWrite(op.term, err)
		}
		return err
	}
	started := o.scheduler.Now()
	var err error
	if t.dir != nil {
		err = t.dir.enter(op, w, send)
	} else if err = send(); err != nil {
		err = fmt.Errorf("%s: %w", t.name, err)
	}
	// The file of a damaged part has to leave the index before the mutex is next given up.
	if err == nil && !r.is(damaged) {
		t.fileRecords(op, header.Part.Shelf.Namespace.Stem())
	}
	switch inTime := op.finish(); {
	case !inTime:
		w.unlink()
	case vfs.IsFull(err) && !w.redirected && e.onDisk == 0 && t.dir != nil && t.level.leastFullness() < refusing:
		w.stop()
		w.tier, w.redirected = nil, true
		w.writer.protected.Push(w, &w.place)
	default:
		w.stop()
		if w.finish(err); err == nil {
			w.record(started, timing)
		}
	}
	if t.dir != nil {
		e.fileUsers--
	}
	if r.is(damaged) {
		o.purge(e, r)
	}
	o.ram.unpin(e, r)
}

// giveUp frees a stuck write's thread and budget. It keeps its pin, and its place
// among the resident's writes, so that nothing else writes that part meanwhile.
func (w *write) giveUp(cause error) {
	w.stop()
	w.close(fmt.Errorf("%s: %w", w.tier.name, cause))
}

func (w *write) stop() {
	w.tier.writings--
	if w.writer.runningBytes -= w.resident.bytes; w.tier.dir != nil {
		w.writer.owner.tenants.of(w.entry).writingBytes -= w.diskBytes()
	}
}

func (w *write) finish(err error) {
	w.unlink()
	w.close(err)
}

func (w *write) unlink() {
	link := &w.resident.writes
	for *link != w {
		link = &(*link).next
	}
	*link = w.next
}

// close takes the write out of the books, and reports err to the client that stored the part.
func (w *write) close(err error) {
	by, r := w.writer, w.resident
	w.place.Leave()
	by.stats.UnwrittenBytes -= r.bytes
	by.owner.backlog.remove(w.number)
	by.owner.tenants.of(w.entry).writes--
	if w.protected {
		w.protected = false
		by.unwritten.Give(w.client.party, r.size())
		by.owner.ram.review(w.entry)
	}
	if r.owed &^= by.bit; err == nil || errors.Is(err, errEvicted) {
		return
	} else if !by.local() {
		r.owed |= by.bit
	}
	if errors.Is(err, proto.ErrDropped) {
		by.stats.DroppedWrites++
	} else {
		by.stats.FailedWrites++
	}
	if c := w.client; w.stored {
		if c.unwritten++; c.unwritten == 1 {
			c.unwrittenPlace, c.unwrittenCause = by.name, err
		}
	}
	if by.owner.mayWarn(&by.warned) {
		by.owner.config.Log.Warn("a chunk did not reach "+by.name, "error", err, "dropped_so_far", by.stats.DroppedWrites, "failed_so_far", by.stats.FailedWrites)
	}
}

func (o *Owner) mayWarn(last *time.Time) bool {
	now := o.scheduler.Now()
	if now.Sub(*last) <= warningInterval || o.life.Err() != nil {
		return false
	}
	*last = now
	return true
}

func (w *write) record(started time.Time, timing proto.Timing) {
	by, o := w.writer, w.writer.owner
	by.stats.WrittenBytes += w.resident.bytes
	by.stats.WrittenPlainBytes += w.resident.plainBytes
	if by.observe(StageWrite, timing); !by.local() {
		return
	}
	o.config.Observe(StageWriteQueue, started.Sub(w.queued))
	if o.config.Log.Enabled(o.life, slog.LevelDebug) {
		o.config.Log.Debug("write", "job", w.job, "key", fmt.Sprintf("%.8x", w.entry.key[:]), "bytes", w.resident.bytes,
			"queued", started.Sub(w.queued), "checksum", timing.Checksum, "io", timing.IO)
	}
}
