package owner

import (
	"fmt"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

var (
	errUndecodable  = fmt.Errorf("%w: a client could not decode it", proto.ErrCorrupt)
	errStillDamaged = fmt.Errorf("%w: a damaged copy of it is still being written", proto.ErrDropped)
)

// condemn drops the part that a load could not decode.
func (l *lease) condemn() {
	o, e, r := l.owner, l.entry, l.resident
	if r.is(detached) || r.is(damaged) {
		return
	}
	o.stats.CorruptParts++
	if o.mayWarn(&o.ram.warned) {
		o.config.Log.Warn("a chunk could not be decoded, and is dropped", "key", e.key.String(), "codec", r.codec)
	}
	defer o.departures.because(proto.WasDamaged)()
	r.mark(damaged, true)
	e.inRAM &^= 1 << r.rank
	o.purge(e, r)
}

// purge removes what there is of a damaged part, which is pinned. A running write cannot be stopped, so each calls it again.
func (o *Owner) purge(e *entry, r *resident) {
	for w := r.writes; w != nil; w = w.next {
		if w.tier == nil {
			w.finish(errEvicted)
		}
	}
	if e.hasFile(r.rank) {
		o.disk.dropFiles(e)
	}
	part, hash := e.part(r.rank), o.index.hashOf(e)
	for _, t := range o.tiers.all {
		t.seen.forget(hash)
		if discarder, ok := t.Tier.(tier.Discarder); ok && t.state == up {
			o.perform(t, 0, func(error) {}, func(op *operation) {
				_ = op.call(func() error { discarder.Discard(op.ctx, part); return nil })
			})
		}
	}
	if r.writes == nil {
		o.ram.discard(e, r)
	}
}

// dropFiles takes the files of a damaged chunk out of the index, and starts their removal. The caller has to settle the entry.
func (k *disk) dropFiles(e *entry) {
	k.startRemoval([]removal{k.takeFiles(e)})
}

// startRemoval is for files that have been taken from one directory.
func (k *disk) startRemoval(files []removal) {
	k.owner.perform(files[0].dir.openTier, 0, func(error) {}, func(op *operation) { _ = k.remove(op, files) }) // It is judged there.
}
