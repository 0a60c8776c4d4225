package s3

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/keytest"
)

func TestAWrongKeyOverwritesNothingInABucketThatWasDownAtTheStart(t *testing.T) {
	s, data := newSite(t), random(1, MiB)
	s.store.keys = keytest.Keys(t, "a")
	testutil.Check(t, s.write(partOf(1), data))

	right, restore := s.store, s.proxy.Inject(unavailable)
	s.keys = keytest.Keys(t, "b")
	s.store = testutil.Must(s.open(s.opts, io.Discard))(t)
	restore()
	err := s.write(partOf(1), data)
	wantError(t, err, proto.ErrInvalid, right.keys.Current().String())
	testutil.Equal(t, "an outage", tier.IsOutage(err), true)
	wantError(t, s.read(partOf(1), data), proto.ErrCorrupt, right.keys.Current().String())

	s.store = right
	testutil.Check(t, s.read(partOf(1), data))
}

func TestAnObjectThatMayNotBeReadStopsNoWrite(t *testing.T) {
	s, data := newSite(t), random(1, MiB)
	testutil.Check(t, s.write(partOf(1), data))
	s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if strings.HasSuffix(r.URL.Path, format.Name(partOf(1))) {
			w.WriteHeader(http.StatusForbidden)
		} else {
			server.ServeHTTP(w, r)
		}
	})
	s.store = testutil.Must(s.open(s.opts, io.Discard))(t)
	testutil.Check(t, s.write(partOf(2), data))
}
