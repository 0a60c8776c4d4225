// Package s3 is a tier of a [kvcache.Cache] in an S3 bucket, which any number of hosts may share.
//
// The cache never evicts an object: give the bucket a lifecycle rule.
package s3

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"iter"
	"log/slog"
	"path"
	"sync"
	"sync/atomic"
	"time"

	"github.com/minio/minio-go/v7"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/s3client"
	"github.com/telpher-io/telpher/kvcache"
)

const (
	maxConnections = 256
	probeTimeout   = 5 * time.Second
	tenantsFolder  = "tenants/"
)

// Options name a bucket and the way to it. Only URL is required.
type Options struct {
	// URL is s3://bucket or s3://bucket/prefix.
	URL string
	// Endpoint is the server, such as https://s3.example.com or http://127.0.0.1:8333.
	// The default is AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL, or else Amazon's.
	Endpoint string
	// Region defaults to AWS_REGION, AWS_DEFAULT_REGION, or else what the server says.
	Region string
	// AccessKeyID, SecretAccessKey and SessionToken replace the usual search: the
	// AWS_* variables, the profile in ~/.aws, then the role of the pod, container or instance.
	AccessKeyID, SecretAccessKey, SessionToken string
	// Connections is how many ranges of 8 MiB are read at once, up to 256. The default is 32.
	Connections int
}

// sizes are fixed but for tests.
type sizes struct {
	rangeBytes int64
	// uploadBytes is the size of the parts of an object that takes more than one request.
	uploadBytes uint64
	pageKeys    int
}

// New returns the tier, for the Backends of [kvcache.Options].
//
// [kvcache.Open] then fails if an option is malformed, or if the server refuses the bucket or the
// credentials, or if its chunks need another key. If the server cannot be reached in 5 seconds, it logs why and goes on without it for now.
func New(opts Options) kvcache.Backend {
	return newBackend(opts, sizes{rangeBytes: s3client.RangeBytes, uploadBytes: 64 << 20, pageKeys: 1000})
}

func newBackend(opts Options, sizes sizes) tier.Backend {
	return tier.NewBackend(tier.Plugin{Kind: proto.S3, Open: func(ctx context.Context, env tier.Env) (tier.Tier, error) {
		return open(ctx, opts, sizes, env)
	}})
}

// A store is the open tier.
type store struct {
	sizes
	client *s3client.Client
	log    *slog.Logger
	ranges *turnstile
	// questions has a token for each key that is asked for. Those may outlast their Find, but not life.
	questions chan struct{}
	life      context.Context
	end       context.CancelFunc
	undeleted sync.Once
	keys      *seal.Keys
	keysFit   atomic.Bool
	ttl       tier.TTL
	presence  presence
}

func open(ctx context.Context, opts Options, sizes sizes, env tier.Env) (tier.Tier, error) {
	if opts.Connections < 0 || opts.Connections > maxConnections {
		return nil, proto.Invalidf("%d connections to S3: want 1 to %d", opts.Connections, maxConnections)
	}
	client, err := s3client.New(s3client.Config{
		URL: opts.URL, Endpoint: opts.Endpoint, Region: opts.Region,
		AccessKeyID: opts.AccessKeyID, SecretAccessKey: opts.SecretAccessKey, SessionToken: opts.SessionToken,
	})
	if err != nil {
		return nil, proto.Invalidf("%v", err)
	}
	s := &store{
		sizes: sizes, client: client, log: env.Log, keys: env.Keys, ttl: env.TTL,
		ranges: newTurnstile(cmp.Or(opts.Connections, s3client.Connections)), questions: make(chan struct{}, maxQuestions),
	}
	s.life, s.end = context.WithCancel(context.Background())
	answers, err := s.probe(ctx)
	if err != nil && env.Resuming && ctx.Err() == nil {
		s.log.Warn("S3 refuses, and gives misses until that is mended", "error", err)
	} else if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	// Without an owner, as in a check of the bucket, there is nothing to erase here.
	if env.Host != nil {
		s.join(ctx, answers)
	}
	return s, nil
}

// probe lists the folder of no chunk, which tries the bucket and the credentials, and then tries the keys.
func (s *store) probe(ctx context.Context) (answers bool, err error) {
	bounded, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	if err = s.client.List(bounded, s.folder(proto.Shelf{}, proto.Key{}), 1, func(string, int64) {}); err == nil {
		// Whatever else keeps the keys from being tried, the first write tries them again.
		if err := s.Prepare(bounded, nil); tier.IsOutage(err) {
			return true, err
		}
		return true, nil
	}
	explained := s.client.Explain(bounded, "listing", err)
	if s3client.IsMistake(err) || ctx.Err() != nil {
		return false, explained
	}
	s.log.Warn("S3 cannot be reached, and gives misses until it can", "error", explained)
	return false, nil
}

func (s *store) Close() error {
	if s.end(); !s.presence.staying.Load() {
		s.withdraw()
	}
	return nil
}

func (s *store) putEmpty(ctx context.Context, name string) error {
	_, err := s.client.Client.PutObject(ctx, s.client.Bucket, name, bytes.NewReader(nil), 0, minio.PutObjectOptions{DisableContentSha256: true})
	return err
}

// folder holds all parts of one chunk, so that one listing finds them on any kind of server.
func (s *store) folder(shelf proto.Shelf, key proto.Key) string {
	return s.tenantFolder(shelf.Tenant) + shelf.Namespace.String() + "/" + key.String() + "/"
}

// tenantFolder holds all of one tenant's chunks, so that erasing them lists no others.
func (s *store) tenantFolder(tenant proto.Tenant) string {
	if tenant == (proto.Tenant{}) {
		return s.client.Prefix
	}
	return s.client.Prefix + tenantsFolder + tenant.String() + "/"
}

func (s *store) object(part proto.Part) string {
	return s.folder(part.Shelf, part.Key) + format.Name(part)
}

// partOf is the inverse of object.
func (s *store) partOf(name string) (proto.Part, bool) {
	part, ok := format.ParseName(path.Base(name))
	return part, ok && s.object(part) == name
}

// list ends with an error if it is cancelled, where the library ends as if it were complete.
func (s *store) list(ctx context.Context, options minio.ListObjectsOptions) iter.Seq2[minio.ObjectInfo, error] {
	options.FetchOwner = new(false)
	return func(yield func(minio.ObjectInfo, error) bool) {
		for object := range s.client.ListObjectsIter(ctx, s.client.Bucket, options) {
			if !yield(object, object.Err) || object.Err != nil {
				return
			}
		}
		if err := ctx.Err(); err != nil {
			yield(minio.ObjectInfo{}, err)
		}
	}
}

func isMissing(err error) bool { return minio.ToErrorResponse(err).Code == minio.NoSuchKey }
