package owner

import (
	"context"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// probeAll looks for keys in the directories that are being indexed, as a tier's Find does. It takes the mutex itself.
func (o *Owner) probeAll(ctx context.Context, q tier.Query) (found []bool) {
	for _, key := range q.Keys {
		whole := !slices.ContainsFunc(q.Shelves, func(s proto.Shelf) bool { return !o.probe(ctx, s, key) })
		if !whole && (!q.Each || ctx.Err() != nil) {
			break
		}
		found = append(found, whole)
	}
	return found
}

// probeForLoad serves a load again once the directories have been asked for its chunk.
func (o *Owner) probeForLoad(l *lease) {
	l.probed = true
	q := tier.Query{Shelves: []proto.Shelf{l.Part.Shelf}, Keys: []proto.Key{l.Part.Key}}
	o.spawn(func() {
		o.mu.Lock()
		defer o.unlock()
		o.search(o.life, q, []source{{lacks: -1}})
		if l.client.leases[l.Lease] == l {
			o.serve(l)
		}
	})
}

// probe adds a chunk's files to the index, and reports whether the chunk is whole now.
// It takes the mutex itself.
func (o *Owner) probe(ctx context.Context, of proto.Shelf, key proto.Key) bool {
	s := o.index.shelf(of)
	for _, d := range o.dirs {
		o.mu.Lock()
		term, wanted := d.term, d.state == scanning
		o.mu.Unlock()
		var files []drive.Stored
		for rank := uint8(0); wanted && rank < of.Ranks; rank++ {
			file, err := d.Probe(ctx, proto.Part{Shelf: of, Key: key, Rank: rank})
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
		whole := o.index.find(&s, &key).tier(of.AllRanks()) != proto.NoTier
		o.mu.Unlock()
		if whole {
			return true
		}
	}
	return false
}
