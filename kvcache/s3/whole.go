package s3

import (
	"context"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// isWhole asks for each part, since one listing costs as much as a dozen of those requests.
// The first goes alone, so that a miss takes one.
func (s *store) isWhole(ctx context.Context, shelves []proto.Shelf, key proto.Key) (bool, error) {
	var names []string
	for _, shelf := range shelves {
		for part := (proto.Part{Shelf: shelf, Key: key}); part.Rank < shelf.Ranks; part.Rank++ {
			names = append(names, s.object(part))
		}
	}
	var others errgroup.Group
	var lacking atomic.Bool
	for i, name := range names {
		if i == 0 {
			if has, err := s.client.Has(ctx, name); !has {
				return false, err
			}
			continue
		}
		others.Go(func() error {
			has, err := s.client.Has(ctx, name)
			if !has {
				lacking.Store(true)
			}
			return err
		})
	}
	err := others.Wait()
	return !lacking.Load(), err
}
