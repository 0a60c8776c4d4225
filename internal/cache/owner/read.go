package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// A read brings one part from a tier into the arena, for all the loads that want it.
type read struct {
	tier     *openTier
	term     context.Context
	entry    *entry
	resident *resident
	// first is the load that started it, and may have been withdrawn since.
	first *lease
	// indexed says that the index has its file, which is kept from eviction meanwhile.
	indexed bool
}

// nextTier returns the one for a load to try, or nil: the index's, then those that have said they have its chunk, then the rest.
func (l *lease) nextTier(e *entry) (next *openTier) {
	o := l.owner
	if e.hasFile(l.Part.Rank) && !slices.Contains(l.tried, o.disk.dirs[e.dir].openTier) {
		return o.disk.dirs[e.dir].openTier
	}
	for _, t := range o.tiers.all {
		if !t.mustAsk(!l.party.guest) || slices.Contains(l.tried, t) {
			continue
		}
		if _, seen := t.seen.last(o.index.hash(&l.shelf, &l.Part.Key)); seen {
			return t
		}
		next = cmp.Or(next, t)
	}
	return next
}

// startRead starts the read for a load, refuses the load, or leaves it in its line.
func (t *openTier) startRead(l *lease) {
	o, known := t.owner, l.find()
	indexed := known.hasFile(l.Part.Rank) && o.disk.dirs[known.dir] == t.dir
	if l.bytes = l.Bytes; indexed {
		l.bytes = min(l.Bytes, format.MostDataBytes(known.diskBytes()))
	}
	if !o.leases.mayPin(l, true) || !t.reads.Admits(l.party, l.bytes) {
		return
	}
	if !o.ram.quotaAdmits(l, nil) {
		if !o.ram.quotaWillFree(l, true) {
			l.refuse(errRAMQuota)
		}
		return
	}
	for !o.ram.hasRoom(l, nil) {
		if o.roomWillCome(l.party) {
			o.leases.lack()
			return
		} else if !l.party.isClient() || !o.holds.sacrifice() {
			l.refuse(errArenaTaken)
			return
		}
	}
	r := newResident(l, o.ram.allocate(l, nil), fill{source: t})
	e := o.ram.attach(l, r)
	job := &read{tier: t, term: t.term, entry: e, resident: r, first: l, indexed: indexed}
	if job.indexed {
		e.fileUsers++
	}
	t.reads.Take(l.party, l.bytes)
	t.level.meter.start(o.scheduler.Now())
	l.charge(&l.party.awaited)
	r.fill.waiters.Push(l, &l.place)
	o.perform(t, r.size(), func(cause error) { job.finish(proto.Form{}, proto.Timing{}, cause) }, job.run)
}

// roomWillCome reports whether anything under way will let go of a part in the arena. Guests wait only
// for what this host does by itself: a read from a peer may be waiting for the very same thing there.
func (o *Owner) roomWillCome(p *party) bool {
	reading := func(t *openTier) bool { return t.reads.Used().Parts > 0 && (t.dir != nil || !p.guest) }
	return o.backlog.pending > 0 || slices.ContainsFunc(o.tiers.all, reading) || o.leases.willEnd(p)
}

func (job *read) run(op *operation) {
	t, l, r := job.tier, job.first, job.resident
	var form proto.Form
	var timing proto.Timing
	var err error
	t.owner.outside(func() {
		began := t.owner.scheduler.Now()
		if t.dir != nil {
			form, err = t.Read(op.ctx, l.Part, l.Bytes, op.memory(r, l.party, &timing))
			return
		}
		op.progress() // Unlike a directory, a backend need not say when the read has its turn.
		form, err = t.Read(op.ctx, l.Part, l.Bytes, op.memory(r, l.party, nil))
		timing.IO = t.owner.scheduler.Now().Sub(began)
	})
	if op.finish() {
		t.judge(op.term, err)
		job.finish(form, timing, err)
	}
	t.owner.ram.unpin(job.entry, r)
}

// finish answers the loads that wait for a read, or sends them on to the next tier. A stuck read is finished before it returns.
func (job *read) finish(form proto.Form, timing proto.Timing, err error) {
	t, e, r, first := job.tier, job.entry, job.resident, job.first
	o := t.owner
	t.reads.Give(first.party, r.bytes)
	if job.indexed {
		e.fileUsers--
	} else if t.state == scanning && job.term.Err() == nil && (err == nil || errors.Is(err, proto.ErrCorrupt)) {
		fileBytes := format.FileBytes(cmp.Or(form, r.form()), r.plainBytes)
		job.indexed = t.dir.adopt(&first.shelf, tier.Stored{Part: first.Part, Bytes: fileBytes, Modified: o.scheduler.Now().UnixNano()})
	}
	if err != nil {
		t.level.meter.stop(o.scheduler.Now(), 0)
		job.fail(err)
		return
	}
	t.level.meter.stop(o.scheduler.Now(), r.plainBytes)
	t.level.stats.ReadBytes += form.Bytes
	t.level.stats.ReadPlainBytes += r.plainBytes
	t.level.observe(StageRead, timing)
	o.ram.forecast.learn(first, form)
	form.Expiry = shortest(form.Expiry, o.expiries.after(o.tenants.of(e).TTL))
	waiters := o.ram.publish(e, r, form)
	if t.dir == nil && o.disk.knows(e) && o.disk.writer.wants(e, r) {
		o.disk.writer.queue(e, r, first.origin(), false)
	}
	o.settle(e)
	o.leases.wake(waiters, func(l *lease) {
		if l.batch.Store || l.client.abandoned || o.expiries.overdue(e) {
			l.route()
		} else {
			l.hit(e, r, proto.Grant{Tier: t.level.label, Read: timing})
		}
	})
}

func (job *read) fail(err error) {
	t, e, r := job.tier, job.entry, job.resident
	cause := job.blame(err)
	defer t.owner.departures.because(proto.WasDamaged)()
	if errors.Is(err, format.ErrExpired) {
		t.owner.expiries.met = true
		t.owner.departures.cause = proto.WasExpired
	}
	// The files of a chunk that could not be read go, so that the next lookup misses.
	if job.indexed && job.term.Err() == nil && e.onDisk != 0 && !vfs.IsShortage(err) {
		t.owner.disk.dropFiles(e)
	}
	for l := range r.fill.waiters.All {
		l.charge(nil)
		if l.tried = append(l.tried, t); l.failure == nil || errors.Is(cause, proto.ErrCorrupt) {
			l.failure = cause
		}
	}
	t.owner.ram.discard(e, r)
}

// blame counts a failure, and returns what a load is to hear if no other tier has its part: nil for a plain miss.
func (job *read) blame(cause error) error {
	t, o := job.tier, job.tier.owner
	promised := t.seen.forget(o.index.hash(&job.first.shelf, &job.first.Part.Key)) || job.indexed
	switch stats := &t.level.stats; {
	case errors.Is(cause, proto.ErrCorrupt):
		stats.CorruptParts++
	case !errors.Is(cause, proto.ErrNotFound):
		if stats.FailedReads++; t.dir == nil {
			// Only the text: a backend's deadline or outage must not pass for the job's or the server's.
			return fmt.Errorf("%w: reading from %s failed: %s", proto.ErrNotFound, t.name, cmp.Or(context.Cause(o.life), cause).Error())
		}
	case promised:
		stats.MissingParts++
	default:
		return nil
	}
	if t.dir != nil && job.term.Err() != nil {
		return context.Cause(job.term)
	} else if t.dir != nil || errors.Is(cause, proto.ErrCorrupt) {
		o.config.Log.Warn("a chunk could not be loaded", "tier", t.level.label.String(), "error", cause)
	}
	return fmt.Errorf("%s: %w", t.name, cause)
}
