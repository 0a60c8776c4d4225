package s3

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/testutil"
)

func (s *site) newOwner() *owner.Owner {
	o := testutil.Must(owner.Open(s.Context(), owner.Config{RAMBytes: MiB, Backends: []tier.Backend{New(s.opts)}, Stall: testutil.Patience}))(s)
	s.Cleanup(func() { testutil.Check(s, o.Close(context.Background())) })
	return o
}

// awaitUnreached erases again, since on a busy machine a host may have to write its object twice.
func (s *site) awaitUnreached(by *owner.Owner, words string) {
	s.Helper()
	testutil.Eventually(s, "an erasure to list "+words, func() bool {
		erased := testutil.Must(by.Forget(s.Context(), proto.Erasure{Everything: true}))(s)
		return len(erased.Unreached) == 1 && strings.Contains(erased.Unreached[0], words)
	})
}

func TestAnErasureListsTheBucketsOtherHosts(t *testing.T) {
	s := newSite(t)
	asker, stopped, replaced := s.newOwner(), s.newOwner(), s.newOwner()
	s.awaitUnreached(asker, "share the bucket (2)")
	testutil.Equal(t, "places left on this host", len(testutil.Must(asker.Forget(t.Context(), proto.Erasure{Everything: true, Reach: proto.OwnTiers}))(t).Unreached), 0)

	testutil.Check(t, stopped.Close(t.Context()))
	replaced.Freeze(t.Context())
	replaced.Bequeath(t.Context()).Arena.Release()
	s.awaitUnreached(asker, "share the bucket (1)")
	replaced.Withdraw()
	testutil.Equal(t, "places left", len(testutil.Must(asker.Forget(t.Context(), proto.Erasure{Everything: true}))(t).Unreached), 0)
}

func TestAHostJoinsABucketThatWasDownAtItsStart(t *testing.T) {
	s := newSite(t)
	asker, restore := s.newOwner(), s.proxy.Inject(unavailable)
	s.opts.Region = "us-east-1"
	s.newOwner()
	restore()
	s.awaitUnreached(asker, "share the bucket (1)")
}

func TestAHostLapsesByTheServersClock(t *testing.T) {
	s := newSite(t)
	s.store.presence.number = 1
	s.proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.URL.Query().Get("prefix") != s.folder.Prefix+hostsFolder {
			server.ServeHTTP(w, r)
			return
		}
		fmt.Fprint(w, "<ListBucketResult>")
		for name, minutes := range map[string]string{"00000001": "10:00", "00000002": "07:01", "00000003": "06:59", "notes": "10:00"} {
			fmt.Fprintf(w, "<Contents><Key>%s</Key><LastModified>2001-01-01T00:%sZ</LastModified></Contents>", s.folder.Prefix+hostsFolder+name, minutes)
		}
		fmt.Fprint(w, "</ListBucketResult>")
	})
	testutil.Equal(t, "other hosts", fmt.Sprint(testutil.Must(s.store.Others(t.Context(), func() {}))(t)), "[2]")
}
