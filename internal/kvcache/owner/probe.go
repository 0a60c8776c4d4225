package owner

import (
	"context"
	"time"

	"github.com/telpher-io/telpher/internal/kvcache/chunk"
	"github.com/telpher-io/telpher/internal/kvcache/drive"
	"github.com/telpher-io/telpher/internal/kvcache/session"
)

// probeTime bounds how long a lookup or a load waits for a directory that is not indexed yet.
const probeTime = 500 * time.Millisecond

// probeMisses looks in the directories that are being indexed for the keys that a
// lookup missed. It gives the mutex up meanwhile, and reports whether it did.
func (o *Owner) probeMisses(ctx context.Context, q *session.Query, tiers []session.Tier) bool {
	var missed []chunk.Key
	for k, key := range q.Keys {
		if k >= len(tiers) || tiers[k] == session.NoTier {
			missed = append(missed, key)
		}
	}
	if len(missed) == 0 {
		return false
	}
	shelves, each := q.Shelves, q.Each
	finished, cancel := o.startProbe(ctx, func(ctx context.Context) {
		for _, key := range missed {
			for _, s := range shelves {
				if !o.probe(ctx, s, key) && (!each || ctx.Err() != nil) {
					return
				}
			}
		}
	})
	defer cancel()
	o.mu.Unlock()
	<-finished
	o.mu.Lock()
	return true
}

// probeForLoad serves a load again once the directories have been asked for its chunk.
func (o *Owner) probeForLoad(l *lease) {
	l.probed = true
	finished, cancel := o.startProbe(o.life, func(ctx context.Context) { o.probe(ctx, l.Part.Shelf, l.Part.Key) })
	o.spawn(func() {
		defer cancel()
		<-finished
		o.mu.Lock()
		defer o.unlock()
		if l.client.leases[l.Lease] == l {
			o.serve(l)
		}
	})
}

// startProbe runs work in the background. The channel closes when that is done or has taken too long.
func (o *Owner) startProbe(ctx context.Context, work func(context.Context)) (<-chan struct{}, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(ctx, probeTime)
	o.spawn(func() {
		defer cancel()
		work(ctx)
	})
	return ctx.Done(), cancel
}

// probe adds a chunk's files to the index, and reports whether the chunk is whole now.
// It takes the mutex itself.
func (o *Owner) probe(ctx context.Context, of chunk.Shelf, key chunk.Key) bool {
	s := o.index.shelf(of)
	for _, d := range o.dirs {
		o.mu.Lock()
		term, wanted := d.term, d.state == scanning
		o.mu.Unlock()
		var files []drive.Stored
		for rank := uint8(0); wanted && rank < of.Ranks; rank++ {
			file, err := d.Probe(ctx, chunk.Part{Shelf: of, Key: key, Rank: rank})
			if wanted = err == nil; wanted {
				files = append(files, file)
			}
		}
		o.mu.Lock()
		if term.Err() == nil && d.state == scanning {
			for _, file := range files {
				o.adopt(d, &s, file)
			}
		}
		whole := o.index.find(&s, &key).tier(of.AllRanks()) != session.NoTier
		o.mu.Unlock()
		if whole {
			return true
		}
	}
	return false
}
