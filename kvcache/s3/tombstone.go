package s3

import (
	"context"
	"path"

	"github.com/minio/minio-go/v7"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

const tombstonesFolder = "tombstones/"

var _ tier.Graveyard = (*store)(nil)

func (s *store) tombstoneObject(t proto.Tombstone) string {
	return s.client.Prefix + tombstonesFolder + format.TombstoneName(t)
}

// Tombstones implements tier.Graveyard.
func (s *store) Tombstones(ctx context.Context) (found []proto.Tombstone, err error) {
	err = s.client.List(ctx, s.client.Prefix+tombstonesFolder, s.pageKeys, func(name string, _ int64) {
		if t, ok := format.ParseTombstoneName(path.Base(name)); ok {
			found = append(found, t)
		}
	})
	if err != nil {
		return nil, s.client.Explain(ctx, "listing tombstones", err)
	}
	return found, nil
}

// Bury implements tier.Graveyard.
func (s *store) Bury(ctx context.Context, added, removed []proto.Tombstone, progress func()) error {
	for _, t := range added {
		progress()
		if err := s.putEmpty(ctx, s.tombstoneObject(t)); err != nil {
			return s.client.Explain(ctx, "writing a tombstone", err)
		}
	}
	for _, t := range removed {
		progress()
		_ = s.client.RemoveObject(ctx, s.client.Bucket, s.tombstoneObject(t), minio.RemoveObjectOptions{}) // Failing that, the next erasure does.
	}
	return nil
}
