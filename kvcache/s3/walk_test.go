package s3

import (
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/testutil"
)

func TestATimeToLiveCountsFromAnOlderObjectsWrite(t *testing.T) {
	s, part, data := newSite(t), partOf(1), random(1, proto.PageBytes)
	testutil.Check(t, s.write(part, data))
	ttl, q := time.Hour, query(1)
	s.store.ttl, q.Expiring = func(proto.Tenant) time.Duration { return ttl }, true
	form := testutil.Must(s.store.Read(t.Context(), part, proto.PageBytes, memory(make([]byte, len(data)))))(t)
	testutil.Equal(t, "the time left", time.Until(time.Unix(form.Expiry, 0)).Round(10*time.Minute), ttl)
	ttl = time.Second
	testutil.Eventually(t, "a miss", func() bool { return len(testutil.Must(s.store.Find(t.Context(), q))(t)) == 0 })
	wantError(t, s.read(part, data), format.ErrExpired)
}

func TestABucketThatRefusesStopsOnlyAFirstStart(t *testing.T) {
	s, env := newSite(t), tier.Env{Log: slog.New(slog.DiscardHandler)}
	s.opts.SecretAccessKey = "revoked"
	wantError(t, testutil.ErrOf(open(t.Context(), s.opts, smallSizes, env)), nil)
	env.Resuming = true
	testutil.Check(t, testutil.Must(open(t.Context(), s.opts, smallSizes, env))(t).Close())
}

func TestAWalkOfNoTenantListsNoTenantsChunks(t *testing.T) {
	s, theirs := newSite(t), partOf(1)
	theirs.Shelf.Tenant = proto.TenantOf("alice")
	for _, first := range []byte{0x07, 0x9a, 0xf0} {
		part := partOf(1)
		part.Shelf.Namespace[0] = first
		testutil.Check(t, s.write(part, random(1, proto.PageBytes)))
	}
	testutil.Check(t, s.write(theirs, random(1, proto.PageBytes)))
	listed := 0
	testutil.Check(t, s.store.Walk(t.Context(), proto.Selection{Tenant: new(proto.Tenant)}, func() {}, func(page []tier.Stored) error {
		listed += len(page)
		return nil
	}))
	testutil.Equal(t, "objects listed", listed, 3)
}

func TestTombstonesAreKeptApartFromChunks(t *testing.T) {
	s := newSite(t)
	all, alice := proto.Tombstone{Time: 1}, proto.Tombstone{Plot: proto.Plot{OneTenant: true, Tenant: proto.TenantOf("alice"), OneStem: true, Stem: proto.Stem{7}}, Time: 2}
	testutil.Check(t, s.store.Bury(t.Context(), []proto.Tombstone{all, alice}, nil, func() {}))
	testutil.Check(t, s.store.Bury(t.Context(), nil, []proto.Tombstone{all}, func() {}))
	testutil.Equal(t, "tombstones", fmt.Sprint(testutil.Must(s.store.Tombstones(t.Context()))(t)), fmt.Sprint([]proto.Tombstone{alice}))
	testutil.Check(t, s.store.Walk(t.Context(), proto.Selection{}, func() {}, func(page []tier.Stored) error {
		testutil.Equal(t, "chunks", len(page), 0)
		return nil
	}))
}
