package s3

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/s3client"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

func slowDown(w http.ResponseWriter) {
	w.WriteHeader(http.StatusServiceUnavailable)
	fmt.Fprint(w, "<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>")
}

// refuse answers the chosen requests with SlowDown, and counts them.
func (s *site) refuse(chosen func(*http.Request) bool) *atomic.Int64 {
	refusals := new(atomic.Int64)
	s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if chosen(r) {
			refusals.Add(1)
			slowDown(w)
		} else {
			server.ServeHTTP(w, r)
		}
	})
	return refusals
}

// burst has a new host look so many keys up at once, and returns how many of its requests were refused.
func (s *site) burst(lookups int) (*host, int64) {
	h := s.newHost(nil)
	refusals := s.refuse(func(r *http.Request) bool { return r.Method == http.MethodHead })
	var burst sync.WaitGroup
	for i := range lookups {
		burst.Go(func() {
			match, err := h.namespace.Lookup(s.Context(), []kvcache.Key{{0xff, byte(i)}}, kvcache.LookupOptions{})
			if err != nil || match.Prefix != 0 {
				s.Errorf("a throttled lookup gave %v and %v", match, err)
			}
		})
	}
	burst.Wait()
	return h, refusals.Load()
}

func TestAThrottledBurstOfLookupsLeavesTheTierUp(t *testing.T) {
	const lookups, tries = 256, 8
	s := newSite(t)
	h, refusals := s.burst(lookups)
	// On a busy machine the refusals may come after the lookups' time, and a tier that seems silent rightly goes down.
	for try := 1; try < tries && h.stats().Down; try++ {
		_ = h.cache.Close(t.Context()) // It has stored nothing.
		s.count()
		h, refusals = s.burst(lookups)
	}
	if stats := h.stats(); stats.Down || stats.FailedLookups == 0 || refusals > lookups/2 {
		t.Fatalf("after %d requests, the tier has %+v", refusals, stats)
	}
	testutil.Check(t, h.compute(h.chunks))
	s.count()
	s.newHost(nil).awaitHits(promptChunks, kvcache.S3)
}

func TestLookupsFitAServerThatTakesFewRequestsAtOnce(t *testing.T) {
	s, q := newSite(t), query(100)
	for _, key := range q.Keys {
		testutil.Check(t, s.write(partOf(key[0]), random(0, proto.PageBytes)))
	}
	var running, refusals atomic.Int64
	s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		defer running.Add(-1)
		if running.Add(1) > 8 {
			refusals.Add(1)
			slowDown(w)
			return
		}
		time.Sleep(10 * time.Millisecond)
		server.ServeHTTP(w, r)
	})
	hitsAll := func() bool { found, _ := s.store.Find(t.Context(), q); return len(found) == len(q.Keys) }
	testutil.Eventually(t, "a whole hit", hitsAll)
	refusals.Store(0)
	testutil.Eventually(t, "another", hitsAll)
	if refusals.Load() > 20 {
		t.Errorf("it has not slowed down: %d more requests were refused", refusals.Load())
	}
}

func TestThrottledLoadsLeaveTheTierUp(t *testing.T) {
	s := newSite(t)
	first, second := s.newHost(nil), s.newHost(nil)
	testutil.Check(t, first.compute(first.chunks))
	second.awaitHits(promptChunks, kvcache.S3)
	s.refuse(func(r *http.Request) bool { return r.Method == http.MethodGet })
	second.chunks = second.chunks[:4]
	_, err := second.load()
	wantError(t, err, nil, "SlowDown")
	testutil.Equal(t, "the tier is down", second.stats().Down, false)
}

func TestAListingGoesOnPastThrottledAndEmptyPages(t *testing.T) {
	s, digest := newSite(t), proto.Namespace{0xab}
	for split := range 7 {
		r := proto.Record{Digest: digest, Split: fmt.Sprint(split)}
		s.upload(s.store.recordObject(r.Name()), format.EncodeRecord(&r))
	}
	var requests atomic.Int64
	s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		switch requests.Add(1) {
		case 2:
			slowDown(w)
		case 4:
			// Amazon sends such pages where many objects have been removed.
			fmt.Fprintf(w, "<ListBucketResult><IsTruncated>true</IsTruncated><NextContinuationToken>%s</NextContinuationToken></ListBucketResult>",
				r.URL.Query().Get("continuation-token"))
		default:
			server.ServeHTTP(w, r)
		}
	})
	testutil.Equal(t, "records", len(testutil.Must(s.store.ListRecords(t.Context(), new(digest.Stem())))(t)), 7)
	testutil.Equal(t, "requests", requests.Load(), 4+2)

	s.refuse(func(r *http.Request) bool { return r.URL.Query().Has("continuation-token") })
	wantError(t, testutil.ErrOf(s.store.ListRecords(t.Context(), new(digest.Stem()))), nil, "SlowDown")
}

func TestALookupOfSeveralPartsListsNothing(t *testing.T) {
	s := newSite(t)
	q := tier.Query{Shelves: []proto.Shelf{partOf(1).Shelf, partOf(1).Shelf}, Keys: []proto.Key{{1}}}
	q.Shelves[0].Ranks, q.Shelves[1].Ranks, q.Shelves[1].Group = 4, 2, 1
	var heads atomic.Int64
	s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		switch r.Method {
		case http.MethodHead:
			heads.Add(1)
		case http.MethodGet:
			t.Errorf("a lookup asked for %s", r.URL)
		}
		server.ServeHTTP(w, r)
	})
	find := func(hits int, requests int64) {
		t.Helper()
		heads.Store(0)
		testutil.Equal(t, "hits", len(testutil.Must(s.store.Find(t.Context(), q))(t)), hits)
		testutil.Equal(t, "requests", heads.Load(), requests)
	}
	requests := int64(1)
	for _, shelf := range q.Shelves {
		for rank := range shelf.Ranks {
			find(0, requests)
			testutil.Check(t, s.write(proto.Part{Shelf: shelf, Key: q.Keys[0], Rank: rank}, random(0, proto.PageBytes)))
			requests = 6
		}
	}
	find(1, 6)
}

func TestEveryThrottledCallIsBusy(t *testing.T) {
	s, part, ctx := newSite(t), partOf(1), t.Context()
	testutil.Check(t, s.write(part, random(0, proto.PageBytes)))
	refusals := s.refuse(func(r *http.Request) bool { return r.Method != http.MethodHead })
	q := query(1)
	q.Expiring = true
	if _, err := s.store.Find(ctx, q); !tier.IsBusy(err) || !strings.Contains(err.Error(), s3client.ErrThrottled.Error()) {
		t.Errorf("a lookup that reads the expiry gives %v after %d refusals, and not the throttle's answer", err, refusals.Load())
	}
	var calls sync.WaitGroup
	for name, call := range map[string]func() error{
		"a listing": func() error { return s.store.Walk(ctx, proto.Selection{}, func() {}, nil) },
		"a removal": func() error { return s.store.Erase(ctx, tier.Stored{Part: part}) },
		"a write":   func() error { return s.write(part, random(0, proto.PageBytes)) },
	} {
		calls.Go(func() {
			if err := call(); !tier.IsBusy(err) {
				t.Errorf("%s gives %v, without the mark", name, err)
			}
		})
	}
	calls.Wait()
}
