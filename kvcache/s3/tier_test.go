package s3

import (
	"bytes"
	"context"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/minio/minio-go/v7"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/tier/tiertest"
	"github.com/telpher-io/telpher/internal/s3client"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/keytest"
	"github.com/telpher-io/telpher/internal/testutil/s3test"
)

func TestSuite(t *testing.T) {
	for name, backend := range map[string]func(Options) tier.Backend{
		"usual": New,
		"small": func(opts Options) tier.Backend {
			opts.Connections = 2
			return newBackend(opts, smallSizes)
		},
	} {
		t.Run(name, func(t *testing.T) {
			tiertest.Run(t, func(t *testing.T) tiertest.Rig { return newSite(t).rig(backend) })
		})
	}
	t.Run("encrypted", func(t *testing.T) {
		tiertest.Run(t, func(t *testing.T) tiertest.Rig {
			rig := newSite(t).rig(func(opts Options) tier.Backend { return newBackend(opts, smallSizes) })
			rig.Keys = keytest.Keys(t, "a")
			return rig
		})
	})
}

func (s *site) rig(backend func(Options) tier.Backend) tiertest.Rig {
	return tiertest.Rig{
		Backend: backend(s.opts),
		Damage:  func(p proto.Part) { s.damage(s.store.object(p)) },
		Drop: func(p proto.Part) {
			testutil.Check(s, s.folder.Client.RemoveObject(s.Context(), s3test.Bucket, s.store.object(p), minio.RemoveObjectOptions{}))
		},
		Outage: func() func() { return s.proxy.Inject(unavailable) },
		Stall: func() func() {
			stalled, resume := context.WithCancel(s.Context())
			s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
				server.ServeHTTP(&halfway{ResponseWriter: w, reached: func() { <-stalled.Done() }}, r)
			})
			return resume
		},
	}
}

func TestObjectsHaveTheFormatOfFiles(t *testing.T) {
	s, part, data := newSite(t), partOf(1), random(1, 11*MiB)
	testutil.Check(t, s.write(part, data))
	name := s.folder.Prefix + part.Shelf.Namespace.String() + "/" + part.Key.String() + "/" + format.Name(part)
	if !bytes.Equal(s.download(name), fileOf(part, data, 512<<10)) {
		t.Error("the object differs from the file")
	}
}

func TestOtherPieceSizes(t *testing.T) {
	// With the smallest pieces, this much data has a header of two pages.
	s, data := newSite(t), random(1, 59*MiB)
	for _, pieceBytes := range []int64{64 << 10, 3 * MiB} {
		s.upload(s.store.object(partOf(1)), fileOf(partOf(1), data, pieceBytes))
		testutil.Check(t, s.read(partOf(1), data))
		data = data[:4*MiB]
	}
}

func TestFormat1WithAShorterHeader(t *testing.T) {
	// The checksums of this many pieces fit in one page only in format 1.
	s, data := newSite(t), random(1, 57*MiB)
	header := testutil.Must(format.Decode(fileOf(partOf(1), data, 64<<10)))(t)
	header.Format1 = true
	testutil.Equal(t, "the header's length", header.DataOffset(), proto.PageBytes)
	s.upload(s.store.object(partOf(1)), append(header.Encode(), data...))
	testutil.Check(t, s.read(partOf(1), data))
}

func TestACodedObjectTakesOneRoundTrip(t *testing.T) {
	s, data := newSite(t), random(1, 4*MiB)
	header := format.Header{Part: partOf(1), Form: proto.Form{Codec: 1, Bytes: 4 * MiB}, PlainBytes: 6 * MiB}
	testutil.Check(t, s.store.Write(t.Context(), header, memory(data)))
	read := func() {
		got := make([]byte, header.PlainBytes)
		testutil.Equal(t, "the form", testutil.Must(s.store.Read(t.Context(), header.Part, header.PlainBytes, memory(got)))(t), header.Form)
		testutil.Equal(t, "the bytes are right", bytes.HasPrefix(got, data), true)
	}
	s.gather(6, func(*http.Request) bool { return true })
	read()

	// Ranges that have to wait their turn know where the object ends.
	s.store.ranges = newTurnstile(1)
	requests := s.count()
	read()
	testutil.Equal(t, "requests", requests.Load(), 4)
}

func TestDamagedObjectsAreRemoved(t *testing.T) {
	s, part, data := newSite(t), partOf(1), random(1, 3*MiB)
	file := fileOf(part, data, pieceBytes)
	changed := func(at int) []byte {
		b := slices.Clone(file)
		b[at]++
		return b
	}
	for _, c := range []struct {
		file  []byte
		cause string
	}{
		{nil, "ends after 0 bytes"},
		{file[:100], "inside its header"},
		{file[:MiB/2], "has 524288 bytes"},
		{file[:len(file)-1], "has 3149823 bytes"},
		{append(slices.Clone(file), 0), "has 3149825 bytes"},
		{[]byte("<html>a page that is no chunk</html>"), "not a Telpher file"},
		{changed(200), "header fails its checksum"},
		{changed(2 * MiB), "piece 4 of 6"},
		{fileOf(partOf(2), data, pieceBytes), "holds " + format.Name(partOf(2))},
	} {
		s.upload(s.store.object(part), c.file)
		wantError(t, s.read(part, data), proto.ErrCorrupt, c.cause, s3test.Bucket)
		wantError(t, s.read(part, data), proto.ErrNotFound)
	}
	s.upload(s.store.object(part), changed(8))
	for range 2 {
		wantError(t, s.read(part, data), format.ErrNewer)
	}
}

func TestObjectReplacedBetweenRanges(t *testing.T) {
	for _, replacement := range [][]byte{random(2, 3*MiB), random(2, MiB)} {
		s := newSite(t)
		s.opts.Connections = 1
		s.store = testutil.Must(s.open(s.opts, t.Output()))(t)
		testutil.Check(t, s.write(partOf(1), random(1, 3*MiB)))
		var requests atomic.Int64
		s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if requests.Add(1) == 2 {
				s.upload(s.store.object(partOf(1)), fileOf(partOf(1), replacement, pieceBytes))
			}
			server.ServeHTTP(w, r)
		})
		if err := s.read(partOf(1), random(2, 3*MiB)); len(replacement) == 3*MiB {
			testutil.Check(t, err)
		} else {
			wantError(t, err, proto.ErrCorrupt, "bytes of data")
		}
	}
}

// gather holds requests until n of them wait together, and fails the test if they never do.
func (s *site) gather(n int64, counts func(*http.Request) bool) {
	var waiting atomic.Int64
	all, arrived := context.WithCancel(s.Context())
	s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if counts(r) {
			if waiting.Add(1) == n {
				arrived()
			}
			select {
			case <-all.Done():
			case <-time.After(20 * time.Second):
				s.Errorf("%d requests came at once, not %d", waiting.Load(), n)
				arrived()
			}
		}
		server.ServeHTTP(w, r)
	})
}

func TestRangesAreReadAtOnce(t *testing.T) {
	s, data := newSite(t), random(1, 6*MiB)
	testutil.Check(t, s.write(partOf(1), data))
	s.gather(6, func(*http.Request) bool { return true })
	testutil.Check(t, s.read(partOf(1), data))
}

func TestRequestsOfALookup(t *testing.T) {
	s, q := newSite(t), query(100)
	requests := s.count()
	if found := testutil.Must(s.store.Find(t.Context(), q))(t); len(found) != 0 || requests.Load() != 1 {
		t.Fatalf("a new prompt found %d keys with %d requests, want one request", len(found), requests.Load())
	}
	for _, key := range q.Keys {
		testutil.Check(t, s.write(partOf(key[0]), random(0, proto.PageBytes)))
	}
	// The first nine keys take two round trips, and then 64 are asked for together.
	s.gather(maxAhead, func(r *http.Request) bool {
		return !slices.ContainsFunc(q.Keys[:9], func(key proto.Key) bool { return strings.Contains(r.URL.Path, "/"+key.String()) })
	})
	if found := testutil.Must(s.store.Find(t.Context(), q))(t); len(found) != 100 {
		t.Fatalf("found %d keys of 100", len(found))
	}
}

func TestRetriesAreBounded(t *testing.T) {
	broken := func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		server.ServeHTTP(&halfway{ResponseWriter: w, reached: func() { panic(http.ErrAbortHandler) }}, r)
	}
	read, write := func(s *site, data []byte) error { return s.read(partOf(1), data) }, func(s *site, data []byte) error { return s.write(partOf(1), data) }
	for name, c := range map[string]struct {
		fault s3test.Fault
		call  func(*site, []byte) error
		cause string
	}{
		"read":     {unavailable, read, "503"},
		"write":    {unavailable, write, "503"},
		"download": {broken, read, "broke off"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, data := newSite(t), random(1, MiB/8)
			testutil.Check(t, s.write(partOf(1), data))
			var failures atomic.Int64
			s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
				if failures.Add(-1) >= 0 {
					c.fault(w, r, server)
				} else {
					server.ServeHTTP(w, r)
				}
			})
			failures.Store(s3client.Attempts - 1)
			testutil.Check(t, c.call(s, data))
			failures.Store(s3client.Attempts)
			wantError(t, c.call(s, data), nil, c.cause)
			testutil.Check(t, s.read(partOf(1), data))
		})
	}
}

func TestWaitingCountsAsProgressOnlyBehindRangesThatMove(t *testing.T) {
	for _, moving := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			gate := newTurnstile(1)
			ctx, cancel := context.WithTimeout(t.Context(), 5500*time.Millisecond)
			defer cancel()
			var others sync.WaitGroup
			others.Go(func() {
				for ; moving && ctx.Err() == nil; time.Sleep(300 * time.Millisecond) {
					gate.moves.Add(1)
				}
			})
			var started, progressed atomic.Int64
			wantError(t, gate.admit(ctx, 2, func() { progressed.Add(1) }, func(int) { started.Add(1) }), context.DeadlineExceeded)
			others.Wait()
			if started.Load() != 1 || (progressed.Load() > 0) != moving {
				t.Errorf("moving %v: %d started in one slot, with %d calls of progress", moving, started.Load(), progressed.Load())
			}
		})
	}
}

func TestConnectionsAreKept(t *testing.T) {
	s, data := newSite(t), random(1, 2*MiB)
	var clients sync.Map
	s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		clients.Store(r.RemoteAddr, true)
		server.ServeHTTP(w, r)
	})
	for range 20 {
		testutil.Check(t, s.write(partOf(1), data))
		testutil.Check(t, s.read(partOf(1), data))
		testutil.Must(s.store.Find(t.Context(), query(3)))(t)
	}
	connections := 0
	for range clients.Range {
		connections++
	}
	if connections > 10 {
		t.Errorf("20 rounds of at most three requests at once took %d connections", connections)
	}
}
