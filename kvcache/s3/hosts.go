package s3

import (
	"context"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"path"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/minio/minio-go/v7"

	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/s3client"
)

const (
	hostsFolder = "hosts/"
	// A host writes its object again at each beat, or after a failure sooner. One that is older than hostLapse is a dead host's.
	hostBeat, hostRetry, hostLapse = time.Minute, 2500 * time.Millisecond, 3 * time.Minute
)

var _ interface {
	tier.Sharer
	tier.Member
} = (*store)(nil)

// A presence is an empty object that shows an owner to the bucket's other hosts, so that their erasures cannot pass it over.
type presence struct {
	number           uint32
	renewing         sync.WaitGroup
	written, staying atomic.Bool
}

func (s *store) hostObject() string {
	return fmt.Sprintf("%s%s%08x", s.client.Prefix, hostsFolder, s.presence.number)
}

// join waits for the first write only if the server has just answered.
func (s *store) join(ctx context.Context, answers bool) {
	s.presence.number = 1 + rand.Uint32N(math.MaxUint32)
	pause := hostRetry
	if answers {
		pause = s.renew(ctx)
	}
	s.presence.renewing.Go(func() {
		for {
			select {
			case <-time.After(pause):
				pause = s.renew(s.life)
			case <-s.life.Done():
				return
			}
		}
	})
}

// renew returns when the next is due.
func (s *store) renew(ctx context.Context) time.Duration {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	if err := s.writePresence(ctx); err != nil && !s3client.IsMistake(err) {
		return hostRetry
	}
	return hostBeat
}

func (s *store) writePresence(ctx context.Context) error {
	err := s.putEmpty(ctx, s.hostObject())
	if err == nil {
		s.presence.written.Store(true)
	}
	return err
}

// withdraw follows the end of life.
func (s *store) withdraw() {
	if s.presence.renewing.Wait(); s.presence.written.Swap(false) {
		ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
		defer cancel()
		_ = s.client.RemoveObject(ctx, s.client.Bucket, s.hostObject(), minio.RemoveObjectOptions{}) // Failing that, it lapses.
	}
	s.client.Close()
}

// Stay implements tier.Member.
func (s *store) Stay() (withdraw func()) {
	s.presence.staying.Store(true)
	return s.withdraw
}

// Number implements tier.Sharer.
func (s *store) Number() uint32 { return s.presence.number }

// Others implements tier.Sharer. Only the server's clock counts, which it reads from this host's own object.
func (s *store) Others(ctx context.Context, progress func()) ([]uint32, error) {
	if err := s.writePresence(ctx); err != nil {
		return nil, s.client.Explain(ctx, "looking for other hosts", err)
	}
	written := map[uint32]time.Time{}
	for object, err := range s.list(ctx, minio.ListObjectsOptions{Prefix: s.client.Prefix + hostsFolder, MaxKeys: s.pageKeys}) {
		if progress(); err != nil {
			return nil, s.client.Explain(ctx, "looking for other hosts", err)
		} else if number, err := strconv.ParseUint(path.Base(object.Key), 16, 32); err == nil {
			written[uint32(number)] = object.LastModified
		}
	}
	now := written[s.presence.number]
	maps.DeleteFunc(written, func(number uint32, at time.Time) bool { return number == s.presence.number || now.Sub(at) > hostLapse })
	return slices.Collect(maps.Keys(written)), nil
}
