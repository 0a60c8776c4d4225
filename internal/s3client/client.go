// Package s3client sets up minio-go for one folder of a bucket, and words its errors.
// The S3 tier and the baseline of its benchmark both use it.
package s3client

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/telpher-io/telpher/internal/cache/tier"
)

const (
	// Attempts is how often a request is tried.
	Attempts = 3
	// RangeBytes is how much one request reads.
	RangeBytes = 8 << 20
	// Connections is how many ranges are read at once by default.
	Connections = 32
)

// Config is documented as the Options of kvcache/s3.
type Config struct {
	URL, Endpoint, Region                      string
	AccessKeyID, SecretAccessKey, SessionToken string
}

// A Client prints as its location.
type Client struct {
	minio.Core
	location
	chain     *chain
	transport *transport
	heads     throttle
}

// New sends no request.
func New(config Config) (*Client, error) {
	where, err := locate(config, os.Getenv)
	if err != nil {
		return nil, err
	}
	secure := where.endpoint.Scheme == "https"
	c := &Client{location: where, heads: throttle{window: firstWindow}, chain: &chain{sources: func() []source { return sources(config, os.Getenv) }}}
	if c.transport, err = newTransport(secure); err != nil {
		return nil, err
	}
	c.Client, err = minio.New(where.endpoint.Host, &minio.Options{
		Creds: credentials.New(c.chain), Secure: secure, Region: where.region, Transport: c.transport, MaxRetries: Attempts,
	})
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c, err)
	}
	// The library would send all of Amazon's traffic to dual-stack names, which VPC endpoints may not serve.
	c.SetS3EnableDualstack(strings.Contains(where.endpoint.Host, ".dualstack.") || strings.EqualFold(os.Getenv("AWS_USE_DUALSTACK_ENDPOINT"), "true"))
	return c, nil
}

// Close drops the connections that are idle, or become so.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// List calls visit for each object under prefix, asking for pageKeys at a time, or the most if that is 0.
func (c *Client) List(ctx context.Context, prefix string, pageKeys int, visit func(name string, bytes int64)) error {
	for object := range c.ListObjectsIter(ctx, c.Bucket, minio.ListObjectsOptions{Prefix: prefix, Recursive: true, MaxKeys: pageKeys, FetchOwner: new(false)}) {
		if object.Err != nil {
			return object.Err
		}
		visit(object.Key, object.Size)
	}
	// The library ends a cancelled listing as if it were complete.
	return ctx.Err()
}

// IsMistake reports whether err shows a fault in the settings, which waiting will not mend.
func IsMistake(err error) bool {
	status := minio.ToErrorResponse(err).StatusCode
	refused := status >= http.StatusMultipleChoices && status <= http.StatusMethodNotAllowed
	return refused || errors.Is(err, errNoCredentials) || errors.Is(err, http.ErrSchemeMismatch) || strings.Contains(err.Error(), "x509: ")
}

// Explain says what failed where, and why, in words that are safe to log.
// It wraps nothing but the error of ctx, if that has ended. The failure of a server that asks for fewer requests is marked as tier.Busy.
func (c *Client) Explain(ctx context.Context, action string, err error) error {
	if c.isBusy(err) {
		return tier.Busy(c.describe(ctx, action, err))
	}
	return c.describe(ctx, action, err)
}

func (c *Client) describe(ctx context.Context, action string, err error) error {
	if ctx.Err() != nil {
		reason := "no answer"
		if failure, _ := c.transport.failure.Load().(string); failure != "" {
			reason = c.chain.scrub(failure)
		}
		return fmt.Errorf("%s: %s: %s: %w", c, action, reason, contextError(ctx))
	}
	reason := err.Error()
	if response := minio.ToErrorResponse(err); response.Code != "" {
		reason = response.Code + ": " + reason
		if strings.HasPrefix(strings.TrimSpace(response.Message), "<") || len(response.Message) > 500 {
			// This is a proxy's page, which may echo a token cut short where scrub would miss it.
			reason = response.Code
		}
		if response.Region != "" && response.Region != c.region {
			reason += fmt.Sprintf(" (the bucket is in %s, and the region is set to %q)", response.Region, c.region)
		}
	}
	return fmt.Errorf("%s: %s: %s", c, action, c.chain.scrub(reason))
}

func contextError(ctx context.Context) error {
	if cause := context.Cause(ctx); !errors.Is(cause, ctx.Err()) {
		return fmt.Errorf("%w: %w", ctx.Err(), cause)
	}
	return context.Cause(ctx)
}
