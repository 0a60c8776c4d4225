package drive

import (
	"context"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// maxProbes is how many keys a directory looks for at once, over all lookups.
const maxProbes = 32

// Find looks at a growing number of keys at once, so that a miss costs about as much as the hits before it.
func (d *Drive) Find(ctx context.Context, q tier.Query) (found []bool, err error) {
	for width := 1; len(found) < len(q.Keys); width = min(4*width, maxProbes) {
		keys := q.Keys[len(found):min(len(found)+width, len(q.Keys))]
		hits := make([]bool, len(keys))
		err = sched.Each(d.scheduler, len(keys), width, func(i int) (err error) {
			hits[i], err = d.probe(ctx, q.Shelves, keys[i], q.Expiring || d.expiring.Load())
			return err
		})
		miss := slices.Index(hits, false)
		if miss >= 0 && err == nil {
			err = d.checkMiss()
		}
		if miss >= 0 && (err != nil || !q.Each) {
			return append(found, hits[:miss]...), err
		}
		found = append(found, hits...)
	}
	return found, nil
}

func (d *Drive) probe(ctx context.Context, shelves []proto.Shelf, key proto.Key, expiring bool) (bool, error) {
	if err := d.scheduler.Await(ctx, d.probes); err != nil {
		return false, err
	}
	defer func() { d.probes <- struct{}{} }()
	for _, shelf := range shelves {
		for rank := range shelf.Ranks {
			if err := context.Cause(ctx); err != nil {
				return false, err
			}
			part := proto.Part{Shelf: shelf, Key: key, Rank: rank}
			if _, err := d.Stat(part); err != nil || expiring && d.hasExpired(part) {
				return false, unlessGone(err)
			}
		}
	}
	return true, nil
}
