package tier

import (
	"context"
	"errors"
	"io/fs"
	"slices"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// maxProbes is how many keys a directory looks for at once, over all lookups.
const maxProbes = 32

// Directory returns a prepared drive as a Tier. It keeps no cap.
func Directory(d *drive.Drive) Tier { return directory{d, semaphore.NewWeighted(maxProbes)} }

type directory struct {
	drive  *drive.Drive
	probes *semaphore.Weighted
}

// Find looks at a growing number of keys at once, so that a miss costs about as much as the hits before it.
func (d directory) Find(ctx context.Context, q Query) (found []bool, err error) {
	for width := 1; len(found) < len(q.Keys); width = min(4*width, maxProbes) {
		keys := q.Keys[len(found):min(len(found)+width, len(q.Keys))]
		hits := make([]bool, len(keys))
		var probes errgroup.Group
		for i, key := range keys {
			probes.Go(func() (err error) {
				hits[i], err = d.probe(ctx, q.Shelves, key)
				return err
			})
		}
		err = probes.Wait()
		if miss := slices.Index(hits, false); miss >= 0 && (err != nil || !q.Each) {
			return append(found, hits[:miss]...), err
		}
		found = append(found, hits...)
	}
	return found, nil
}

func (d directory) probe(ctx context.Context, shelves []proto.Shelf, key proto.Key) (bool, error) {
	if err := d.probes.Acquire(ctx, 1); err != nil {
		return false, err
	}
	defer d.probes.Release(1)
	for _, shelf := range shelves {
		for rank := range shelf.Ranks {
			if err := ctx.Err(); err != nil {
				return false, err
			}
			if _, err := d.drive.Find(proto.Part{Shelf: shelf, Key: key, Rank: rank}); errors.Is(err, fs.ErrNotExist) {
				return false, nil
			} else if err != nil {
				return false, err
			}
		}
	}
	return true, nil
}

func (d directory) Read(ctx context.Context, part proto.Part, dataBytes int64, into Memory) error {
	_, err := d.drive.Read(ctx, part, dataBytes, into.Buffers, into.Progress)
	return err
}

func (d directory) Write(ctx context.Context, header format.Header, from Memory) error {
	_, err := d.drive.Write(ctx, header, from.Buffers, from.Progress)
	return err
}

func (d directory) Close() error {
	d.drive.Close()
	return nil
}
