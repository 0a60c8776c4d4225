package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// forgetPause is how long Forget leaves a scan, or a chunk's running I/O, before it looks again.
const forgetPause = 10 * time.Millisecond

// An erasure is one call of Forget.
type erasure struct {
	proto.Erasure
	owner *Owner
	// emptied are the directories whose files go.
	emptied []*directory
	report  proto.Erased
	// sharers has the numbers of each tier's other hosts, and peers those of the ones that have erased as peers.
	sharers map[*openTier][]uint32
	peers   []uint32
	// end is never while it runs.
	end moment
	// plots, unless nil, narrow the selection to those of some tombstones.
	plots plots
	// cleared has the tiers that have been walked without a failure.
	cleared map[*openTier]bool
}

// Covers is the selection's, within the plots.
func (f *erasure) Covers(shelf proto.Shelf) bool {
	return f.Selection.Covers(shelf) && (f.plots == nil || f.plots.covers(shelf))
}

// named returns the directory with a token, or none for 0. It needs no mutex.
func (k *disk) named(token uint64) ([]*directory, error) {
	if i := slices.IndexFunc(k.dirs, func(d *directory) bool { return d.token == token }); i >= 0 {
		return k.dirs[i : i+1], nil
	} else if token != 0 {
		return nil, proto.Invalidf("it does not use that directory")
	}
	return nil, nil
}

// Forget takes chunks out of every tier that the erasure reaches, held and pinned or not. Their queued writes and
// unfinished stores come to nothing, and loads that have their extents end as usual. A tier that makes no progress is left.
func (o *Owner) Forget(ctx context.Context, what proto.Erasure) (proto.Erased, error) {
	return o.forget(ctx, what, nil)
}

// Forget implements proto.Session.
func (c *Client) Forget(ctx context.Context, what proto.Erasure) (proto.Erased, error) {
	return c.owner.Forget(ctx, what)
}

// forget takes the mutex itself. For a peer it calls linger, outside, before the bar ends.
func (o *Owner) forget(ctx context.Context, what proto.Erasure, linger func(proto.Erased)) (proto.Erased, error) {
	named, err := o.disk.named(what.Directory)
	if err = cmp.Or(err, what.Check()); err != nil {
		return proto.Erased{}, err
	}
	f := &erasure{Erasure: what, owner: o, emptied: o.disk.dirs, report: proto.Erased{Unreached: []string{}}}
	if what.Reach == proto.OneDirectory {
		f.emptied = named
	}
	o.mu.Lock()
	defer o.unlock()
	if o.frozen {
		return proto.Erased{}, fmt.Errorf("%w: the server is being replaced", proto.ErrUnavailable)
	}
	if err = context.Cause(o.life); err == nil {
		err = f.run(ctx, linger)
	}
	// A step that was given up may still add to the report.
	report := f.report
	report.Unreached = slices.Clone(report.Unreached)
	return report, cmp.Or(err, context.Cause(ctx), context.Cause(o.life))
}

func (f *erasure) run(ctx context.Context, linger func(proto.Erased)) error {
	o := f.owner
	if f.Selection = o.resolve(ctx, f.Selection, f.leave); f.Expired {
		f.inEachTier(ctx, func(t *openTier) bool { return t.dir == nil }, f.walk)
		return nil
	}
	if err := o.erasures.begin(f); err != nil {
		return err
	}
	made := f.makeTombstones(linger != nil)
	if f.Reach != proto.OneDirectory {
		o.tombstones.learn(made) // At once, for a directory that returns meanwhile.
	}
	if f.erase(ctx); linger == nil {
		f.conclude(ctx, made) // Counting needs no bar. A peer's lasts until the other hosts are done.
	} else {
		defer f.conclude(ctx, made)
	}
	if o.config.MissingMount != nil {
		f.inEachTier(ctx, func(t *openTier) bool { return t.dir != nil && t.state != down && f.reaches(t) }, f.checkMount)
	}
	if f.Tenant != nil && *f.Tenant != (proto.Tenant{}) {
		// The host that was asked counts for the tiers that all share.
		f.inEachTier(ctx, func(t *openTier) bool { return t.state != down && f.reaches(t) && (t.dir != nil || linger == nil) }, f.countFormat1)
	}
	if report := f.report; linger != nil && ctx.Err() == nil && o.life.Err() == nil {
		report.Unreached = slices.Clone(report.Unreached)
		o.outside(func() { linger(report) })
	}
	return nil
}

// conclude leaves the tombstones, and ends the bar. Only the host that was asked tells the others.
func (f *erasure) conclude(ctx context.Context, made []proto.Tombstone) {
	if f.owner.erasures.finish(f); f.Reach != proto.OneDirectory {
		f.mark(ctx, made)
	}
	if f.Reach == proto.Everywhere {
		f.inEachTier(ctx, func(t *openTier) bool { return t.dir == nil && t.state != down }, func(op *operation, t *openTier) error {
			if err := t.bury(op, made); err != nil {
				return fmt.Errorf("hosts that are away will not learn of this: %w", err)
			}
			return nil
		})
	}
}

func (f *erasure) erase(ctx context.Context) {
	o := f.owner
	f.voidStores()
	if err := o.attempt(ctx, nil, f.eraseIndexed); err != nil {
		f.report.Leavef("this host's RAM and directories: %v", err)
		f.expireRest()
	}
	if o.pins.remove(func(p pinName) bool { return f.Covers(p.shelf.Value()) }).Chunks > 0 {
		_ = o.disk.awaitPins(ctx) // A pin that is left brings no chunk back, and the next tick tries again.
	}
	// In a directory that finds the files which the index has lost, or could not remove.
	f.cleared, f.sharers = map[*openTier]bool{}, map[*openTier][]uint32{}
	f.inEachTier(ctx, f.reaches, func(op *operation, t *openTier) error {
		// Another host may write behind the walk, and be gone by its end.
		unseen := f.noteSharers(op, t)
		err := f.walk(op, t)
		f.cleared[t] = err == nil
		return cmp.Or(err, unseen)
	})
	if f.Reach == proto.Everywhere {
		f.spread(ctx)
	}
}

// checkMount is for a drive that was away at the start, whose place looks like any folder. No tombstone would reach it.
func (f *erasure) checkMount(op *operation, t *openTier) error {
	return op.call(func() error {
		if point := f.owner.config.MissingMount(f.owner.config.Dirs[t.dir.number]); point != "" {
			return fmt.Errorf("/etc/fstab has a file system at %s, which is not mounted", point)
		}
		return nil
	})
}

func (f *erasure) reaches(t *openTier) bool {
	return slices.Contains(f.emptied, t.dir) || t.dir == nil && f.Reach != proto.OneDirectory
}

func (f *erasure) leave(t *openTier, cause error) {
	if f.reaches(t) {
		f.report.Leavef("%s: %v", t.name, cause)
	}
}

// inEachTier takes one step in each that can be walked and is wanted, and reports those where it fails.
func (f *erasure) inEachTier(ctx context.Context, wanted func(*openTier) bool, step func(*operation, *openTier) error) {
	for _, t := range f.owner.tiers.all {
		if _, walks := t.Tier.(tier.Walker); !wanted(t) || t.level.ofHosts {
			continue
		} else if !walks {
			f.leave(t, errors.ErrUnsupported)
		} else if t.state == down {
			f.leave(t, t.failure)
		} else if err := f.owner.attempt(ctx, t, func(op *operation) error { return step(op, t) }); err != nil {
			f.leave(t, err)
		}
	}
}

// eraseIndexed goes through the index a batch at a time.
func (f *erasure) eraseIndexed(op *operation) (failure error) {
	o := f.owner
	pause := func() { o.outside(func() { _ = sched.Sleep(op.ctx, o.scheduler, forgetPause) }) } // op.ctx tells.
	for o.disk.scanning() && op.ctx.Err() == nil {
		op.progress() // The scan has a watchdog of its own.
		pause()
	}
	var terms []context.Context
	for _, d := range f.emptied {
		if d.state != down {
			terms = append(terms, d.term)
		}
	}
	// One that is down now may be indexed behind the sweep.
	if len(terms) < len(f.emptied) {
		failure = errors.New("a directory is down, and files may remain")
	}
	refs := make([]uint32, o.index.refs)
	for i := range refs {
		refs[i] = uint32(i + 1)
	}
	for op.progress(); len(refs) > 0 && op.ctx.Err() == nil; {
		var busy []uint32
		for batch := range slices.Chunk(refs, sweepBatch) {
			if op.ctx.Err() == nil {
				left, err := f.sweep(op, batch)
				busy, failure = append(busy, left...), cmp.Or(failure, err)
			}
		}
		if refs = busy; len(refs) > 0 {
			pause()
		}
	}
	if op.ctx.Err() == nil && f.Tenant == nil {
		failure = cmp.Or(failure, f.dropRecords(op, pause))
	}
	// The files of a directory that went down meanwhile return with it.
	for _, term := range terms {
		if term.Err() != nil {
			failure = fmt.Errorf("files may remain: %w", context.Cause(term))
		}
	}
	return cmp.Or(failure, context.Cause(op.ctx))
}

// expireRest is for a sweep that has given up. What it has left is a miss from now on, and goes when its I/O ends.
func (f *erasure) expireRest() {
	o := f.owner
	for ref := uint32(1); ref <= o.index.refs && o.life.Err() == nil; ref++ {
		if e := o.index.at(ref); e.ref != 0 && (e.residents != nil || f.takesFiles(e)) && f.Covers(e.shelf.Value()) {
			o.expiries.limit(e, longAgo)
		}
		if ref%sweepBatch == 0 {
			o.outside(func() {})
		}
	}
}

func (f *erasure) takesFiles(e *entry) bool {
	return e.onDisk != 0 && slices.Contains(f.emptied, f.owner.disk.dirs[e.dir])
}

// dropRecords removes the files of the identities' records. Those that a client has open stay known, and return with its next chunks.
func (f *erasure) dropRecords(op *operation, pause func()) (failure error) {
	known := &f.owner.identities
	for _, stem := range f.Stems {
		for id, more := known.byStem[stem], true; id != nil && more; {
			more = known.dropUnused(id)
		}
	}
	covered := func(name proto.RecordName, _ *filing) bool {
		return f.Selection.Covers(proto.Shelf{Namespace: name.Digest}) && (f.plots == nil || f.plots.coversAllOf(name.Digest.Stem()))
	}
	for _, d := range f.emptied {
		busy := func() bool {
			for name, filing := range d.filed {
				if filing.busy && covered(name, filing) {
					return true
				}
			}
			return false
		}
		for busy() && op.ctx.Err() == nil {
			pause()
		}
		if d.state == up {
			_, err := d.listRecords(op, nil)
			failure = cmp.Or(failure, err, d.removeRecords(op, covered))
		}
	}
	return failure
}

// voidStores reaches those too that go on aside, in no entry.
func (f *erasure) voidStores() {
	var stores []*lease
	for c := range f.owner.clients.all.All {
		for l := range c.leaseOrder.All {
			if l.resident != nil && f.Covers(l.Part.Shelf) {
				stores = append(stores, l)
			}
		}
	}
	for _, l := range stores {
		l.void()
	}
}

// sweep erases those of some entries that are to go, but returns the ones with I/O under way.
func (f *erasure) sweep(op *operation, refs []uint32) (busy []uint32, err error) {
	o := f.owner
	var removals []removal
	restore := o.departures.because(proto.WasForgotten)
	for _, ref := range refs {
		switch e := o.index.at(ref); {
		case e.ref == 0 || !f.Covers(e.shelf.Value()):
		case e.hasRunningIO():
			busy = append(busy, ref)
		default:
			withFiles := f.takesFiles(e)
			f.report.Chunks, f.report.RAMChunks = f.report.Chunks+int64(count(e.inRAM != 0 || withFiles)), f.report.RAMChunks+int64(count(e.inRAM != 0))
			if f.report.Bytes += e.ramBytes(); withFiles {
				f.report.Bytes += e.diskBytes()
				removals = append(removals, o.disk.takeFiles(e))
			}
			o.ram.empty(e)
		}
	}
	if restore(); len(busy) < len(refs) {
		op.progress()
	}
	o.outside(func() {})
	return busy, o.disk.remove(op, removals)
}

// hasRunningIO reports whether a tier is being read or written for the entry, or its files removed.
func (e *entry) hasRunningIO() bool {
	return e.fileUsers > 0 || e.removals > 0 || e.anyWrite(func(w *write) bool { return w.tier != nil }) ||
		e.anyResident(func(r *resident) bool { return r.fill != nil && r.fill.source != nil })
}
