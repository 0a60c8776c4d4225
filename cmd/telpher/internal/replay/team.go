package replay

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/cmd/telpher/internal/trace"
	"github.com/telpher-io/telpher/kvcache"
)

// closeTimeout is how long an interrupted replay goes on writing what it has stored.
const closeTimeout = 5 * time.Second

// A team is a player for each cache.
type team []*player

func (t team) play(ctx context.Context, requests []trace.Request, progress func()) (err error) {
	for i, request := range requests {
		if err := cmp.Or(context.Cause(ctx), t[i%len(t)].play(ctx, request.Chunks)); err != nil {
			return fmt.Errorf("request %d of %d: %w", i+1, len(requests), err)
		}
		if progress != nil {
			progress()
		}
	}
	for _, p := range t {
		err = cmp.Or(err, unlessDropped(p.cache.Flush(ctx)))
	}
	return err
}

// stats returns the first cache's figures, with the others' added to those that a report shows.
func (t team) stats(ctx context.Context) (total kvcache.Stats, err error) {
	for i, p := range t {
		s, err := p.cache.Stats(ctx)
		if err != nil {
			return total, err
		} else if i == 0 {
			total = s
			continue
		}
		total.RAMCapacityBytes += s.RAMCapacityBytes
		total.DiskCapacityBytes += s.DiskCapacityBytes
		total.StoredBytes += s.StoredBytes
		total.StoredEncodedBytes += s.StoredEncodedBytes
		total.LoadedBytes += s.LoadedBytes
		total.LoadedEncodedBytes += s.LoadedEncodedBytes
		total.RAMEvictions += s.RAMEvictions
		total.DiskEvictions += s.DiskEvictions
		total.Shared.Evictions += s.Shared.Evictions
		total.DroppedWrites += s.DroppedWrites + s.Shared.DroppedWrites + s.S3.DroppedWrites
	}
	return total, nil
}

func (t team) close(ctx context.Context) (err error) {
	deadline, cancel := context.WithTimeout(context.WithoutCancel(ctx), closeTimeout)
	defer cancel()
	for _, p := range t {
		err = cmp.Or(err, unlessDropped(p.cache.Close(deadline)))
	}
	return err
}
