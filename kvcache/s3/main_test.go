package s3

import (
	"bytes"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/minio/minio-go/v7"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/s3test"
)

const MiB, pieceBytes = 1 << 20, format.PieceBytes

var (
	// smallSizes give small objects several ranges, upload parts and pages.
	smallSizes = sizes{rangeBytes: MiB, uploadBytes: 5 * MiB, pageKeys: 2}
)

func TestMain(m *testing.M) {
	os.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	defer s3test.Stop()
	m.Run()
}

// A site is an empty folder on the real server, behind a proxy.
type site struct {
	*testing.T
	folder s3test.Folder
	proxy  *s3test.Proxy
	opts   Options
	keys   *seal.Keys
	// store is open on opts, with smallSizes.
	store *store
}

func newSite(t *testing.T) *site {
	s := &site{T: t, folder: s3test.NewFolder(t)}
	s.proxy = s3test.NewProxy(t, s.folder)
	s.proxy.Start()
	s.opts = Options{URL: s.folder.URL, Endpoint: s.proxy.URL, AccessKeyID: s3test.AccessKeyID, SecretAccessKey: s3test.SecretAccessKey}
	s.store = testutil.Must(s.open(s.opts, io.Discard))(t)
	return s
}

func (s *site) open(opts Options, log io.Writer) (*store, error) {
	opened, err := open(s.Context(), opts, smallSizes, tier.Env{Keys: s.keys, Log: slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug}))})
	if err != nil {
		return nil, err
	}
	s.Cleanup(func() { testutil.Check(s, opened.Close()) })
	return opened.(*store), nil
}

// download and upload go round the tier and the proxy.
func (s *site) download(name string) []byte {
	object := testutil.Must(s.folder.Client.GetObject(s.Context(), s3test.Bucket, name, minio.GetObjectOptions{}))(s)
	defer object.Close()
	return testutil.Must(io.ReadAll(object))(s)
}

func (s *site) upload(name string, file []byte) {
	testutil.Must(s.folder.Client.PutObject(s.Context(), s3test.Bucket, name, bytes.NewReader(file), int64(len(file)), minio.PutObjectOptions{}))(s)
}

func (s *site) damage(name string) {
	file := s.download(name)
	file[len(file)-proto.PageBytes]++
	s.upload(name, file)
}

// count returns the number of requests from now on.
func (s *site) count() *atomic.Int64 {
	requests := new(atomic.Int64)
	s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		requests.Add(1)
		server.ServeHTTP(w, r)
	})
	return requests
}

func hang(_ http.ResponseWriter, r *http.Request, _ http.Handler) {
	_, _ = io.Copy(io.Discard, r.Body) // Until then, the server would not notice that the client has left.
	<-r.Context().Done()
}

func unavailable(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
	w.WriteHeader(http.StatusServiceUnavailable)
}

// A halfway calls reached once the first 2,048 bytes of data, or so, have been sent.
type halfway struct {
	http.ResponseWriter
	reached func()
	sent    int
}

func (h *halfway) Write(b []byte) (int, error) {
	const point = proto.PageBytes * 3 / 2
	if before := point - h.sent; before >= 0 && before < len(b) {
		n, _ := h.ResponseWriter.Write(b[:before])
		h.ResponseWriter.(http.Flusher).Flush()
		h.reached()
		h.sent += len(b)
		rest, err := h.ResponseWriter.Write(b[before:])
		return n + rest, err
	}
	h.sent += len(b)
	return h.ResponseWriter.Write(b)
}

func partOf(key byte) proto.Part {
	return proto.Part{Shelf: proto.Shelf{Namespace: proto.Namespace{7}, Ranks: 1}, Key: proto.Key{key}}
}

func random(seed byte, size int) []byte { return testutil.RandomBytes(uint64(seed), size) }

func memory(data []byte) tier.Memory {
	return tier.Memory{Buffers: slices.Collect(slices.Chunk(data, 75*proto.PageBytes)), Progress: func() {}}
}

// fileOf is what Write stores for data, which is whole pages, if its pieces had this size.
func fileOf(part proto.Part, data []byte, pieceBytes int64) []byte {
	header := format.Header{Part: part, Form: proto.Form{Bytes: int64(len(data))}, PlainBytes: int64(len(data)), PieceBytes: pieceBytes}
	for i := range header.Pieces() {
		header.Sums = append(header.Sums, memory(data).Sum(header.Piece(i)))
	}
	return append(header.Encode(), data...)
}

func (s *site) write(part proto.Part, data []byte) error {
	return s.store.Write(s.Context(), format.Header{Part: part, Form: proto.Form{Bytes: int64(len(data))}, PlainBytes: int64(len(data))}, memory(data))
}

// read fails the test if it succeeds with other bytes than want.
func (s *site) read(part proto.Part, want []byte) error {
	got := make([]byte, len(want))
	_, err := s.store.Read(s.Context(), part, int64(len(want)), memory(got))
	if err == nil && !bytes.Equal(got, want) {
		s.Error("a read succeeded with wrong bytes")
	}
	return err
}

func query(keys int) tier.Query {
	q := tier.Query{Shelves: []proto.Shelf{partOf(0).Shelf}}
	for key := range keys {
		q.Keys = append(q.Keys, partOf(byte(1+key)).Key)
	}
	return q
}

func wantError(t testing.TB, err, want error, words ...string) {
	t.Helper()
	if err == nil || want != nil && !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v %q", err, want, words)
	}
	wantWords(t, err.Error(), words...)
}

// wantWords also checks that no message has the credentials.
func wantWords(t testing.TB, message string, words ...string) {
	t.Helper()
	testutil.WantWords(t, message, words...)
	if strings.Contains(message, s3test.SecretAccessKey) || strings.Contains(message, s3test.AccessKeyID) {
		t.Errorf("%q shows the credentials", message)
	}
}
