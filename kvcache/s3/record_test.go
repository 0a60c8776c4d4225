package s3

import (
	"context"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/testutil"
)

func TestAnOpaqueIdentityCostsNoListing(t *testing.T) {
	s := newSite(t)
	o := testutil.Must(owner.Open(t.Context(), owner.Config{RAMBytes: MiB, Backends: []tier.Backend{New(s.opts)}}))(t)
	defer o.Close(context.Background())
	listed := make(chan string, 16)
	s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if prefix := r.URL.Query().Get("prefix"); strings.HasSuffix(prefix, ".records/") {
			listed <- prefix
		}
		server.ServeHTTP(w, r)
	})
	client := o.Connect()
	testutil.Check(t, client.Announce(t.Context(), proto.Record{Digest: proto.Namespace{0xab}}))
	testutil.Check(t, client.Announce(t.Context(), proto.Record{Digest: proto.Namespace{0xcd}, Split: "own"}))
	testutil.Eventually(t, "a listing", func() bool { return len(listed) > 0 })
	testutil.Equal(t, "the first listing", <-listed, s.folder.Prefix+"cd00000000000000.records/")
}

func TestRecordsAreListedOnceAndNotByLookups(t *testing.T) {
	s := newSite(t)
	theirs, damaged, own := proto.Record{Digest: proto.Namespace{0xab}, Split: "theirs"}, proto.Record{Digest: proto.Namespace{0xab}}, proto.Record{Digest: proto.Namespace{0xab}, Split: "own"}
	folder := s.folder.Prefix + "ab00000000000000.records/"
	s.upload(folder+format.RecordName(theirs.Name()), format.EncodeRecord(&theirs))
	s.upload(folder+format.RecordName(damaged.Name()), make([]byte, MiB))
	s.upload(folder+"notes", []byte("not a record"))
	_, err := s.store.ReadRecord(t.Context(), damaged.Name())
	testutil.WantError(t, err, proto.ErrCorrupt)

	o := testutil.Must(owner.Open(t.Context(), owner.Config{RAMBytes: MiB, Backends: []tier.Backend{New(s.opts)}}))(t)
	defer o.Close(context.Background())
	var listings atomic.Int64
	s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		// A start that was slow lists the tombstones later.
		if prefix := r.URL.Query().Get("prefix"); r.URL.Query().Has("prefix") && !strings.HasSuffix(prefix, ".records/") && !strings.HasSuffix(prefix, tombstonesFolder) {
			listings.Add(1)
		}
		server.ServeHTTP(w, r)
	})
	client := o.Connect()
	testutil.Check(t, client.Announce(t.Context(), own))
	testutil.Eventually(t, "the other host's record", func() bool { return len(testutil.Must(client.Records(t.Context(), own.Digest.Stem()))(t).List) == 2 })
	shelves := func(share byte) []proto.Shelf {
		return []proto.Shelf{{Namespace: proto.Namespace{0: 0xab, 15: share}, Ranks: 1}}
	}
	testutil.Must(client.Lookup(t.Context(), proto.Query{Shelves: shelves(0), Others: [][]proto.Shelf{shelves(1)}, Keys: []proto.Key{{1}}}))(t)
	testutil.Equal(t, "questions", o.Stats().S3.Lookups, 2)
	testutil.Equal(t, "listings", listings.Load(), 0)
}
