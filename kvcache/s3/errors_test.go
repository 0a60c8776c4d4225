package s3

import (
	"context"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/s3test"
)

func TestMistakesFailTheOpening(t *testing.T) {
	s := newSite(t)
	const pair = s3test.AccessKeyID + ":" + s3test.SecretAccessKey
	for _, c := range []struct {
		change func(*Options)
		words  []string
	}{
		{func(o *Options) { o.URL = "s3://no-such-bucket/x" }, []string{"NoSuchBucket", "s3://no-such-bucket/x at " + s.proxy.URL}},
		{func(o *Options) { o.AccessKeyID += "2" }, []string{"InvalidAccessKeyId"}},
		{func(o *Options) { o.SecretAccessKey += "2" }, []string{"SignatureDoesNotMatch"}},
		{func(o *Options) { o.SecretAccessKey = "" }, []string{"no credentials"}},
		{func(o *Options) { o.Endpoint = strings.Replace(o.Endpoint, "http", "https", 1) }, []string{"HTTP response to HTTPS client"}},
		{func(o *Options) { o.URL = "s3://" + pair + "@bucket/x" }, []string{"URL", "AWS_SECRET_ACCESS_KEY"}},
		{func(o *Options) { o.Endpoint = strings.Replace(o.Endpoint, "//", "//"+pair+"@", 1) }, []string{"endpoint", "AWS_SECRET_ACCESS_KEY"}},
		{func(o *Options) { o.Connections = 257 }, []string{"257 connections"}},
	} {
		opts := s.opts
		c.change(&opts)
		var log strings.Builder
		_, err := s.open(opts, &log)
		wantError(t, err, nil, c.words...)
		wantWords(t, log.String())
	}
}

func TestServersThatFail(t *testing.T) {
	echo := func(status int, format string) func(*site) {
		return func(s *site) {
			s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
				w.WriteHeader(status)
				fmt.Fprintf(w, format, r.Header.Get("Authorization"))
			})
		}
	}
	for name, c := range map[string]struct {
		fail  func(*site)
		cause string
	}{
		"dead":        {func(s *site) { s.proxy.Close() }, "connection refused"},
		"hanging":     {func(s *site) { s.proxy.Inject(hang) }, "no answer"},
		"busy":        {func(s *site) { s.proxy.Inject(unavailable) }, "503"},
		"echo":        {echo(http.StatusNotImplemented, "cannot serve %s"), "501"},
		"echo in XML": {echo(http.StatusNotImplemented, "<Error><Code>NotImplemented</Code><Message>%s</Message></Error>"), "Implemented"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t)
			c.fail(s)
			s.opts.Region = "us-east-1" // Or the question for it would fail first, and without retries.
			var log strings.Builder
			store := testutil.Must(s.open(s.opts, &log))(t)
			wantWords(t, log.String(), "cannot be reached", c.cause, s.proxy.URL)

			page := memory(make([]byte, proto.PageBytes))
			for _, call := range []func(context.Context) error{
				func(ctx context.Context) error { _, err := store.Find(ctx, query(3)); return err },
				func(ctx context.Context) error { _, err := store.Read(ctx, partOf(1), 1, page); return err },
				func(ctx context.Context) error {
					return store.Write(ctx, format.Header{Part: partOf(1), Form: proto.Form{Bytes: 1}, PlainBytes: 1}, page)
				},
			} {
				ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
				wantError(t, call(ctx), nil, c.cause, s.proxy.URL)
				cancel()
			}
		})
	}
}

func TestServerThatIgnoresRanges(t *testing.T) {
	s, data := newSite(t), random(1, 2*MiB)
	testutil.Check(t, s.write(partOf(1), data))
	restore := s.proxy.Inject(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		file := fileOf(partOf(1), data, pieceBytes)
		w.Header().Set("Last-Modified", time.Now().UTC().Format(http.TimeFormat))
		w.Header().Set("Content-Length", fmt.Sprint(len(file)))
		_, _ = w.Write(file)
	})
	wantError(t, s.read(partOf(1), data), nil, "the server sent the range")
	restore()
	testutil.Check(t, s.read(partOf(1), data))
}

func TestBucketThatRefusesDeletes(t *testing.T) {
	s, data := newSite(t), random(1, MiB)
	var log strings.Builder
	s.store = testutil.Must(s.open(s.opts, &log))(t)
	s.upload(s.store.object(partOf(1)), []byte("junk"))
	s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.Method == http.MethodDelete {
			w.WriteHeader(http.StatusForbidden)
		} else {
			server.ServeHTTP(w, r)
		}
	})
	wantError(t, s.read(partOf(1), data), proto.ErrCorrupt)
	wantWords(t, log.String(), "damaged objects stay", "AccessDenied")
	testutil.Check(t, s.write(partOf(1), data))
	testutil.Check(t, s.read(partOf(1), data))
}

func TestTLSAndSettingsFromTheEnvironment(t *testing.T) {
	s, data := newSite(t), random(1, 6*MiB)
	secure := s3test.NewProxy(t, s.folder)
	secure.StartTLS()
	s.folder.Endpoint = secure.URL
	for _, variable := range s.folder.Env() {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value+"\n")
	}
	_, err := s.open(Options{URL: s.folder.URL}, io.Discard)
	wantError(t, err, nil, "unknown authority")

	bundle := filepath.Join(t.TempDir(), "bundle.pem")
	t.Setenv("AWS_CA_BUNDLE", bundle)
	testutil.Check(t, os.WriteFile(bundle, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw}), 0o600))
	s.store = testutil.Must(s.open(Options{URL: s.folder.URL}, io.Discard))(t)
	testutil.Check(t, s.write(partOf(1), data))
	testutil.Check(t, s.read(partOf(1), data))
}

// TestMemoryIsFreeOnceWriteFails leaves its check to the race detector too.
func TestMemoryIsFreeOnceWriteFails(t *testing.T) {
	s, data := newSite(t), random(1, 24*MiB)
	s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.URL.Query().Get("partNumber") == "2" {
			w.WriteHeader(http.StatusForbidden)
		} else {
			server.ServeHTTP(w, r)
		}
	})
	var returned atomic.Bool
	from := memory(data)
	from.Progress = func() {
		if time.Sleep(time.Millisecond); returned.Load() {
			t.Error("the memory was read after Write had returned")
		}
	}
	wantError(t, s.store.Write(t.Context(), format.Header{Part: partOf(1), Form: proto.Form{Bytes: 24 * MiB}, PlainBytes: 24 * MiB}, from), nil, "AccessDenied")
	returned.Store(true)
	clear(data)
	wantError(t, s.read(partOf(1), data), proto.ErrNotFound)
}
