package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// A fetch brings one part from a backend into the arena, for all the loads that want it.
type fetch struct {
	backend  *backend
	entry    *entry
	resident *resident
	origin   origin
	hash     uint64
	began    time.Time
}

// backendFor returns the next backend for a load to try, or nil: first those that have said they have its chunk.
func (o *Owner) backendFor(l *lease) (next *backend) {
	if l.client.guest {
		return nil
	}
	for _, b := range o.backends {
		if b.failure != nil || l.hasTried(b.kind) {
			continue
		}
		if _, seen := b.seen.last(o.index.hash(&l.shelf, &l.Part.Key)); seen {
			return b
		}
		next = cmp.Or(next, b)
	}
	return next
}

func (o *Owner) startFetch(b *backend, l *lease) outcome {
	if !o.mayRead(&b.lane, l.Bytes) {
		return needsBudget
	}
	extents, _ := o.allocate(l, nil)
	// The held start of a long prefix can fill the arena, and would be released only after this very load.
	for extents == nil && !o.roomWillCome() && o.evictHeld() {
		extents, _ = o.allocate(l, nil)
	}
	if extents == nil && o.roomWillCome() {
		return needsRoom
	} else if extents == nil {
		o.refuse(l, errArenaTaken)
		return leftQueue
	}
	e, r := o.attach(l, extents)
	if len(o.dirs) > 0 {
		// Now, because fetches end in any order, and a chunk that arrives before its parent would be an orphan.
		o.enrol(o.disk(), e, &l.shelf, &l.Parent)
	}
	r.fetched = true
	o.startReading(&b.lane, &b.meter, l, r)
	job := &fetch{b, e, r, l.origin(), o.index.hash(&l.shelf, &l.Part.Key), time.Now()}
	job.origin.client = nil // It stored nothing, so its Flush has nothing to report.
	o.spawn(func() { o.runFetch(job, l.Part) })
	return leftQueue
}

// roomWillCome reports whether anything under way will let go of a part in the arena.
func (o *Owner) roomWillCome() bool {
	return o.roomWillComeWithoutPeers() || slices.ContainsFunc(o.backends, func(b *backend) bool { return b.readings > 0 })
}

func (o *Owner) roomWillComeWithoutPeers() bool {
	return o.moving > 0 || o.guests.granted > 0 || o.backlog.pending > 0 ||
		slices.ContainsFunc(o.dirs, func(d *dir) bool { return d.readings > 0 }) ||
		slices.ContainsFunc(o.backends, func(b *backend) bool { return b.readings > 0 && b.kind != proto.Peer })
}

// evictHeld gives up a held chunk that a backend should have too, and reports whether there was one.
func (o *Owner) evictHeld() bool {
	if !slices.ContainsFunc(o.backends, (*backend).takesWrites) {
		return false
	}
	victim := o.victim(o.ram(), func(e *entry) bool {
		for r := e.residents; r != nil; r = r.next {
			if r.pins > 0 || r.owed != 0 {
				return false
			}
		}
		return true
	})
	if victim != nil {
		o.evictFromRAM(victim)
	}
	return victim != nil
}

// memory needs no mutex.
func (o *Owner) memory(r *resident, watch *watchdog) tier.Memory {
	watch.progress()
	return tier.Memory{Extents: r.extents, Buffers: o.arena.Slices(r.extents), Progress: watch.progress}
}

// runFetch does the I/O, without the mutex.
func (o *Owner) runFetch(job *fetch, part proto.Part) {
	b, r := job.backend, job.resident
	watch := o.watchLane(o.life, &b.lane, r.bytes, func(cause error) { o.finishFetch(job, cause) })
	err := b.Read(watch.ctx, part, r.bytes, o.memory(r, watch))

	o.mu.Lock()
	defer o.unlock()
	if watch.finish() {
		o.finishFetch(job, err)
	}
	o.unpin(r)
}

// finishFetch answers the loads that wait for a fetch, or sends them on to the next backend.
func (o *Owner) finishFetch(job *fetch, err error) {
	b, e, r := job.backend, job.entry, job.resident
	o.stopReading(&b.lane, &b.meter, r, err)
	if err != nil {
		cause := o.rejectFetch(job, err)
		o.judgeBackend(b, err)
		o.failRead(e, r, b.kind, cause)
		return
	}
	o.judgeBackend(b, nil)
	took := time.Since(job.began)
	b.stats.ReadBytes += r.bytes
	o.config.Observe(Stage(b.kind.String())+"_"+StageRead, took)
	o.clearPadding(r)
	if e.diskHandle != policy.None && !e.hasFile(r.rank) && o.anyWritable() && o.writer.affords(r.bytes) {
		o.queueWrite(o.writer, e, r, job.origin)
	}
	o.completeRead(e, r, b.kind, proto.Timing{IO: took})
}

// rejectFetch returns what a load is to hear if no other tier has its part: nil for a plain miss.
func (o *Owner) rejectFetch(job *fetch, cause error) error {
	b := job.backend
	promised := b.seen.forget(job.hash)
	switch {
	case errors.Is(cause, proto.ErrCorrupt):
		b.stats.CorruptParts++
		o.config.Log.Warn("a chunk could not be loaded", "tier", b.kind.String(), "error", cause)
	case !errors.Is(cause, proto.ErrNotFound):
		b.stats.FailedReads++
		// Only the text: a backend's deadline or outage must not pass for the job's or the server's.
		return fmt.Errorf("%w: reading from %s failed: %s", proto.ErrNotFound, b.name, cmp.Or(context.Cause(o.life), cause).Error())
	case promised:
		b.stats.MissingParts++
	default:
		return nil
	}
	return fmt.Errorf("%s: %w", b.name, cause)
}
