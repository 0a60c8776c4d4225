package s3client

import (
	"context"
	"errors"
	"net/http"

	"github.com/minio/minio-go/v7"
)

// ErrThrottled says that the server has asked for fewer requests.
var ErrThrottled = errors.New("the server asks for fewer requests, with the status 503 or 429")

// onThrottle is the key of a context's function, which the transport calls when a request is refused for that reason.
type onThrottle struct{}

// An answer to a HEAD has no body, so only its status can say SlowDown.
func isThrottling(status int) bool {
	return status == http.StatusServiceUnavailable || status == http.StatusTooManyRequests
}

// Has reports whether an object exists. All calls share one window of requests, which follows what the server takes.
func (c *Client) Has(ctx context.Context, name string) (has bool, err error) {
	for range Attempts {
		if err := c.heads.enter(ctx); err != nil {
			return false, err
		}
		if has, err = c.head(ctx, name); !errors.Is(err, ErrThrottled) {
			break
		}
	}
	return has, err
}

func (c *Client) head(ctx context.Context, name string) (bool, error) {
	// Cancelling spares the library's back-off, which would outlast a lookup.
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	_, err := c.StatObject(context.WithValue(ctx, onThrottle{}, cancel), c.Bucket, name, minio.StatObjectOptions{})
	switch {
	case err == nil || minio.ToErrorResponse(err).Code == minio.NoSuchKey:
		c.heads.leave(answered)
		return err == nil, nil
	case errors.Is(context.Cause(ctx), ErrThrottled):
		c.heads.leave(refused)
		return false, ErrThrottled
	}
	c.heads.leave(abandoned)
	return false, err
}

// IsBusy reports whether err comes of a server that works, but has asked for fewer requests.
func (c *Client) IsBusy(err error) bool {
	if errors.Is(err, ErrThrottled) || errors.Is(err, context.DeadlineExceeded) {
		return c.heads.strained()
	}
	response := minio.ToErrorResponse(err)
	return response.Code == "SlowDown" || response.StatusCode == http.StatusTooManyRequests
}
