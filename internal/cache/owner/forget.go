package owner

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// forgetPause is how long Forget leaves a scan, or a chunk's running I/O, before it looks again.
const forgetPause = 10 * time.Millisecond

// An occupant is a namespace with parts in the arena. Its label is kept since it may have no file to tell it.
type occupant struct {
	label string
	parts int
}

func (o *Owner) countParts(n proto.Namespace, label string, change int) {
	was := o.occupants[n]
	if was.parts+change == 0 {
		delete(o.occupants, n)
	} else {
		o.occupants[n] = occupant{cmp.Or(was.label, label), was.parts + change}
	}
}

// dirsNamed returns the directory with a token, or none for 0. It needs no mutex.
func (o *Owner) dirsNamed(token uint64) ([]*dir, error) {
	if i := slices.IndexFunc(o.dirs, func(d *dir) bool { return d.token == token }); i >= 0 {
		return o.dirs[i : i+1], nil
	} else if token != 0 {
		return nil, proto.Invalidf("it does not use that directory")
	}
	return nil, nil
}

// Identities returns those that have anything in the arena. directory is as in an Erasure. It takes the mutex itself.
func (o *Owner) Identities(directory uint64) (identities []proto.Identity, err error) {
	if _, err := o.dirsNamed(directory); err != nil {
		return nil, err
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	for namespace, occupant := range o.occupants {
		identities = append(identities, proto.Identity{Namespace: namespace, Label: occupant.label})
	}
	return identities, nil
}

// Forget takes chunks out of the arena and the directories, held or not, and returns how many were in the arena.
// Their queued writes and unfinished stores come to nothing, and loads that have their extents end as usual.
// It takes the mutex itself, for a batch of entries at a time, and fails if it makes no progress.
func (o *Owner) Forget(ctx context.Context, what proto.Erasure) (ramChunks int64, err error) {
	f := &forgetting{Owner: o, Erasure: what, emptied: o.dirs}
	if named, err := o.dirsNamed(what.Directory); err != nil {
		return 0, err
	} else if what.Everything {
		f.emptied = named
	}
	f.watchdog = o.watchLane(ctx, &lane{name: "removing chunks"}, 0, func(error) {})
	f.watchdog.progress()
	done := make(chan error, 1)
	o.spawn(func() { done <- f.run() })
	select {
	case err = <-done:
	case <-f.watchdog.ctx.Done():
		err = context.Cause(f.watchdog.ctx)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	f.watchdog.finish()
	return f.ramChunks, err
}

// A forgetting is one call of Forget.
type forgetting struct {
	*Owner
	proto.Erasure
	// emptied are the directories whose files go.
	emptied   []*dir
	watchdog  *watchdog
	ramChunks int64
}

// run is called without the mutex.
func (f *forgetting) run() error {
	var failure error
	terms, refs := f.awaitIndex()
	for len(refs) > 0 && f.watchdog.ctx.Err() == nil {
		var busy []uint32
		for batch := range slices.Chunk(refs, maxVictims) {
			left, err := f.sweep(batch)
			busy, failure = append(busy, left...), cmp.Or(failure, err)
		}
		if refs = busy; len(refs) > 0 {
			time.Sleep(forgetPause)
		}
	}
	// The files of a directory that is down, or was meanwhile, return with it.
	for _, term := range terms {
		if term.Err() != nil {
			failure = fmt.Errorf("files may remain: %w", context.Cause(term))
		}
	}
	return cmp.Or(failure, context.Cause(f.watchdog.ctx))
}

// awaitIndex returns, once no directory is being scanned, their terms and all entries' refs. It takes the mutex itself.
func (f *forgetting) awaitIndex() (terms []context.Context, refs []uint32) {
	f.mu.Lock()
	for f.anyScanning() && f.watchdog.ctx.Err() == nil {
		f.mu.Unlock()
		f.watchdog.progress() // The scan has a watchdog of its own.
		time.Sleep(forgetPause)
		f.mu.Lock()
	}
	for _, d := range f.emptied {
		terms = append(terms, d.term)
	}
	last := f.index.refs
	f.mu.Unlock()
	for ref := range last {
		refs = append(refs, ref+1)
	}
	return terms, refs
}

// sweep erases those of some entries that are to go, but returns the ones with I/O under way. It takes the mutex itself.
func (f *forgetting) sweep(refs []uint32) (busy []uint32, err error) {
	var removals []removal
	f.mu.Lock()
	for _, ref := range refs {
		e := f.index.at(ref)
		switch {
		case e.ref == 0 || f.watchdog.ctx.Err() != nil || !f.Everything && e.shelf.Value().Namespace != f.Namespace:
		case e.hasRunningIO():
			busy = append(busy, ref)
		default:
			if e.inRAM != 0 {
				f.ramChunks++
			}
			if e.onDisk != 0 && slices.Contains(f.emptied, f.dirs[e.dir]) {
				removals = append(removals, f.takeFiles(e))
			}
			f.dropResidents(e)
		}
	}
	f.unlock()
	if len(busy) < len(refs) {
		f.watchdog.progress()
	}
	return busy, f.removeFiles(removals, f.watchdog.progress, nil)
}

// hasRunningIO reports whether a file or a backend is being read, written or removed for the entry.
func (e *entry) hasRunningIO() bool {
	for r := e.residents; r != nil; r = r.next {
		running := func(w *write) bool { return w != nil && w.place.in == nil }
		if r.fetched && !r.filled || r.writes != nil && slices.ContainsFunc(r.writes[:], running) {
			return true
		}
	}
	return e.fileUsers > 0 || e.removals > 0
}

// dropResidents empties an entry that has no I/O under way. Extents under a lease stay out of use until it ends.
func (o *Owner) dropResidents(e *entry) {
	e.inRAM = 0
	e.holds++ // It stays in the index until the last is gone.
	for r := e.residents; r != nil; r = e.residents {
		for slot := range int(writerSlots) {
			if w := r.writeIn(slot); w != nil {
				o.finishWrite(w, errEvicted)
			}
		}
		r.pins++
		o.discard(e, r)
		o.unpin(r)
	}
	e.holds--
	o.settle(e)
}
