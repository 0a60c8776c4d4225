package owner

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
)

// forgetPause is how long Forget leaves a scan, or a chunk's running I/O, before it looks again.
const forgetPause = 10 * time.Millisecond

// named returns the directory with a token, or none for 0. It needs no mutex.
func (k *disk) named(token uint64) ([]*directory, error) {
	if i := slices.IndexFunc(k.dirs, func(d *directory) bool { return d.token == token }); i >= 0 {
		return k.dirs[i : i+1], nil
	} else if token != 0 {
		return nil, proto.Invalidf("it does not use that directory")
	}
	return nil, nil
}

// An erasure is one call of Forget.
type erasure struct {
	proto.Erasure
	owner *Owner
	// emptied are the directories whose files go.
	emptied   []*directory
	ramChunks int64
}

// Forget takes chunks out of the arena and the directories, held or not and with their records,
// and returns how many were in the arena.
// Their queued writes and unfinished stores come to nothing, and loads that have their extents end as usual.
// It goes through the index a batch at a time, and fails if it makes no progress.
func (o *Owner) Forget(ctx context.Context, what proto.Erasure) (ramChunks int64, err error) {
	f := &erasure{Erasure: what, owner: o, emptied: o.disk.dirs}
	if named, err := o.disk.named(what.Directory); err != nil {
		return 0, err
	} else if what.Everything {
		f.emptied = named
	}
	o.mu.Lock()
	defer o.unlock()
	if err := context.Cause(o.life); err != nil {
		return 0, err
	}
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	done := make(chan struct{})
	o.perform(nil, 0, func(cause error) { end(fmt.Errorf("removing chunks: %w", cause)) }, func(op *operation) {
		if failure := f.run(ctx, op); failure != nil {
			end(failure)
		} else {
			close(done)
		}
	})
	err = o.await(ctx, done)
	return f.ramChunks, err
}

func (f *erasure) covers(s proto.Shelf) bool { return f.Everything || s.Namespace.Stem() == f.Stem }

func (f *erasure) run(ctx context.Context, op *operation) (failure error) {
	o := f.owner
	over := func() error { return cmp.Or(context.Cause(ctx), context.Cause(op.ctx)) }
	pause := func() { o.outside(func() { _ = sched.Sleep(ctx, o.scheduler, forgetPause) }) } // over tells.
	for o.disk.scanning() && over() == nil {
		op.progress() // The scan has a watchdog of its own.
		pause()
	}
	terms := make([]context.Context, len(f.emptied))
	for i, d := range f.emptied {
		if terms[i] = d.term; d.state == down {
			failure = fmt.Errorf("files may remain: %w", d.failure)
		}
	}
	f.voidStores()
	refs := make([]uint32, o.index.refs)
	for i := range refs {
		refs[i] = uint32(i + 1)
	}
	for op.progress(); len(refs) > 0 && over() == nil; {
		var busy []uint32
		for batch := range slices.Chunk(refs, sweepBatch) {
			if over() == nil {
				left, err := f.sweep(op, batch)
				busy, failure = append(busy, left...), cmp.Or(failure, err)
			}
		}
		if refs = busy; len(refs) > 0 {
			pause()
		}
	}
	if over() == nil {
		failure = cmp.Or(failure, f.dropRecords(op, pause, over))
	}
	// The files of a directory that went down meanwhile return with it.
	for _, term := range terms {
		if term.Err() != nil {
			failure = fmt.Errorf("files may remain: %w", context.Cause(term))
		}
	}
	return cmp.Or(failure, over())
}

// dropRecords removes the files of the identities' records. Those that a client has open stay known, and return with its next chunks.
func (f *erasure) dropRecords(op *operation, pause func(), over func() error) (failure error) {
	known := &f.owner.identities
	if id := known.byStem[f.Stem]; id != nil && !f.Everything {
		for known.dropUnused(id) {
		}
	}
	covered := func(name proto.RecordName, _ *filing) bool { return f.covers(proto.Shelf{Namespace: name.Digest}) }
	for _, d := range f.emptied {
		busy := func() bool {
			for name, filing := range d.filed {
				if filing.busy && covered(name, filing) {
					return true
				}
			}
			return false
		}
		for busy() && over() == nil {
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
			if l.resident != nil && f.covers(l.Part.Shelf) {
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
	for _, ref := range refs {
		switch e := o.index.at(ref); {
		case e.ref == 0 || !f.covers(e.shelf.Value()):
		case e.hasRunningIO():
			busy = append(busy, ref)
		default:
			if e.inRAM != 0 {
				f.ramChunks++
			}
			if e.onDisk != 0 && slices.Contains(f.emptied, o.disk.dirs[e.dir]) {
				removals = append(removals, o.disk.takeFiles(e))
			}
			f.dropResidents(e)
		}
	}
	if len(busy) < len(refs) {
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

// dropResidents empties an entry that has no I/O under way. Extents under a lease stay out of use until it ends.
func (f *erasure) dropResidents(e *entry) {
	m := &f.owner.ram
	e.holds++ // It stays in the index until the last is gone.
	for r := e.residents; r != nil; r = e.residents {
		for r.writes != nil {
			r.writes.finish(errEvicted)
		}
		m.remove(e, r)
	}
	e.holds--
	f.owner.settle(e)
}
