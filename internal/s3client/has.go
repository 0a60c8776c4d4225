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

// Has reports whether an object exists.
func (c *Client) Has(ctx context.Context, name string) (has bool, err error) {
	err = c.Ask(ctx, func(ctx context.Context) error {
		_, err := c.StatObject(ctx, c.Bucket, name, minio.StatObjectOptions{})
		if has = err == nil; minio.ToErrorResponse(err).Code == minio.NoSuchKey {
			return nil
		}
		return err
	})
	return has, err
}

// Ask makes a request of a lookup, which returns nil for any answer. All share one window, which follows what the server takes.
func (c *Client) Ask(ctx context.Context, request func(context.Context) error) (err error) {
	for range Attempts {
		if err := c.heads.enter(ctx); err != nil {
			return err
		}
		if err = c.askOnce(ctx, request); !errors.Is(err, ErrThrottled) {
			break
		}
	}
	return err
}

func (c *Client) askOnce(ctx context.Context, request func(context.Context) error) error {
	// Cancelling spares the library's back-off, which would outlast a lookup.
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	err := request(context.WithValue(ctx, onThrottle{}, cancel))
	switch {
	case err == nil:
		c.heads.leave(answered)
		return nil
	case errors.Is(context.Cause(ctx), ErrThrottled):
		c.heads.leave(refused)
		return ErrThrottled
	}
	c.heads.leave(abandoned)
	return err
}

// isBusy reports whether err comes of a server that works, but has asked for fewer requests.
func (c *Client) isBusy(err error) bool {
	if errors.Is(err, ErrThrottled) || errors.Is(err, context.DeadlineExceeded) {
		return c.heads.strained()
	}
	response := minio.ToErrorResponse(err)
	return response.Code == "SlowDown" || response.StatusCode == http.StatusTooManyRequests
}
