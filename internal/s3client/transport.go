package s3client

import (
	"context"
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"os"
	"sync"
	"sync/atomic"

	"github.com/minio/minio-go/v7"
)

const idleConnections = 512

type transport struct {
	*http.Transport
	// failure is why the latest request failed, if it did. The library
	// forgets that when a deadline passes while it waits to try again.
	failure atomic.Value
}

func newTransport(secure bool) (*transport, error) {
	base, err := minio.DefaultTransport(secure)
	if err != nil {
		return nil, err
	}
	base.MaxIdleConns, base.MaxIdleConnsPerHost = idleConnections, idleConnections
	if path := os.Getenv("AWS_CA_BUNDLE"); path != "" && secure {
		bundle, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("AWS_CA_BUNDLE: %w", err)
		}
		base.TLSClientConfig.RootCAs = x509.NewCertPool()
		if !base.TLSClientConfig.RootCAs.AppendCertsFromPEM(bundle) {
			return nil, fmt.Errorf("AWS_CA_BUNDLE: %s holds no certificate in PEM form", path)
		}
	}
	return &transport{Transport: base}, nil
}

func (t *transport) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Body != nil {
		// After an early answer, net/http reads on in the body, which the library rewinds for its next try.
		body := &requestBody{ReadCloser: request.Body}
		defer body.cut()
		request = request.WithContext(request.Context())
		request.Body = body
	}
	response, err := t.Transport.RoundTrip(request)
	switch {
	case request.Context().Err() != nil:
	case err != nil:
		t.failure.Store(err.Error())
	case response.StatusCode >= http.StatusTooManyRequests:
		t.failure.Store("status " + response.Status)
	default:
		t.failure.Store("")
	}
	if stop, ok := request.Context().Value(onThrottle{}).(context.CancelCauseFunc); ok && err == nil && isThrottling(response.StatusCode) {
		stop(ErrThrottled)
	}
	return response, err
}

type requestBody struct {
	io.ReadCloser
	mu    sync.Mutex
	isCut bool
}

func (b *requestBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.isCut {
		return 0, io.EOF
	}
	return b.ReadCloser.Read(p)
}

func (b *requestBody) cut() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.isCut = true
}
