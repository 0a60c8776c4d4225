package peers

import (
	"fmt"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/etcdtest"
	"github.com/telpher-io/telpher/transfer/etcd"
)

func TestANewHostWarmsFromAPeerAndErasesThere(t *testing.T) {
	const parts = 600 // More than a page of a listing.
	lender, tenant := newHost(t, options(nobody(t)), t.TempDir()), proto.TenantOf("alice")
	data, other := newData()[:5000], newPart()
	var last proto.Part
	for i := range parts {
		last = newPart()
		last.Shelf.Tenant = tenant
		if lender.store(last, data); i == parts/2 {
			lender.flood()
		}
	}
	lender.store(other, data)
	testutil.Check(t, lender.client.Flush(t.Context()))

	link := newRelay(t, lender.hostPort())
	newcomer, theirs := newHost(t, options(link.Addr().String())), proto.Selection{Tenant: &tenant}
	testutil.Equal(t, "warmed", testutil.Must(newcomer.client.Prefetch(t.Context(), proto.Target{Selection: theirs}))(t).Chunks, parts)
	newcomer.wantLoad(last, data, proto.RAM)

	restore := link.outage()
	erased := testutil.Must(newcomer.client.Forget(t.Context(), proto.Erasure{Selection: theirs}))(t)
	testutil.WantWords(t, strings.Join(erased.Unreached, ""), link.Addr().String())
	restore()
	erased = testutil.Must(newcomer.client.Forget(t.Context(), proto.Erasure{Selection: theirs}))(t)
	testutil.Equal(t, "the second try", fmt.Sprint(erased.Chunks, erased.Peers, erased.Unreached), fmt.Sprint(parts, 1, []string{}))
	testutil.WantError(t, testutil.ErrOf(lender.load(last, data)), proto.ErrNotFound)
	lender.wantLoad(other, data, proto.RAM)
	// The bar has ended.
	lender.store(last, data)
}

func TestABarEndsWhenItsHostStopsAsking(t *testing.T) {
	opts := options(nobody(t))
	opts.tuning.beat, opts.tuning.silence = 10*time.Millisecond, 50*time.Millisecond
	h, part := newHost(t, opts), newPart()
	h.store(part, []byte{1})
	question := &message{Verb: verbForget, Node: h.id + 1, Selection: selectionOut(proto.Selection{})}
	// On a busy machine an errand may lapse before it has begun.
	testutil.Eventually(t, "the erasure", func() bool {
		question.Loan++
		h.workOnErrand(question)()
		testutil.Eventually(t, "the lapse", func() bool { _, open := h.lender.errands.Load(loanName{question.Node, question.Loan}); return !open })
		return h.owner.Stats().Chunks == 0
	})
	testutil.Eventually(t, "a store", func() bool { return testutil.ErrOf(h.lease(true, part, 1, proto.Form{}, func([][]byte) {})) == nil })
	question.Verb, question.Selection = verbLift, nil
	testutil.WantWords(t, h.workOnErrand(question)().Error, "lost touch")
}

func (h *host) unreached() string {
	return strings.Join(testutil.Must(h.client.Forget(h.Context(), proto.Erasure{Everything: true}))(h).Unreached, "\n")
}

func TestAHostThatIsBeingReplacedStaysInEtcd(t *testing.T) {
	opts := options()
	opts.Etcd = &etcd.Options{Endpoints: []string{etcdtest.Start(t, etcdtest.Options{}).Endpoint}}
	replaced := newHost(t, opts)
	replaced.owner.Freeze(t.Context())
	replaced.owner.Bequeath(t.Context()).Arena.Release()
	defer replaced.owner.Withdraw()
	asker := newHost(t, opts)
	testutil.WantWords(t, asker.unreached(), replaced.hostPort())
	replaced.owner.Withdraw()
	asker.awaitMembers(0, 0)
}

func TestOnlyAPeerOfTheSameSharedDirectoryAnswersForItsHost(t *testing.T) {
	ours, theirs := owner.Config{SharedDir: t.TempDir(), SharedCapacityBytes: 1 << 30}, owner.Config{SharedDir: t.TempDir(), SharedCapacityBytes: 1 << 30}
	sharer, outsider := newHostWith(t, options(nobody(t)), ours), newHostWith(t, options(nobody(t)), theirs)
	asker := newHostWith(t, options(sharer.hostPort(), outsider.hostPort()), ours)
	testutil.Equal(t, "places left", asker.unreached(), "")
	newHostWith(t, options(nobody(t)), ours)
	testutil.WantWords(t, asker.unreached(), "share the directory (1)")
}

func TestAHostThatResumesJoinsEtcdOnceItMay(t *testing.T) {
	server, opts := etcdtest.Start(t, etcdtest.Options{}), options()
	server.RequireUser("agent", "a password", "/ours/")
	opts.Etcd = &etcd.Options{Endpoints: []string{server.Endpoint}, Prefix: "/ours/", Username: "agent", Password: "another"}
	h := newHostWith(t, opts, owner.Config{Resuming: true})
	testutil.WantWords(t, h.unreached(), "out of touch with etcd")
	root := testutil.Must(clientv3.New(clientv3.Config{Endpoints: opts.Etcd.Endpoints, Username: "root", Password: "a password"}))(t)
	defer root.Close()
	testutil.Must(root.UserChangePassword(t.Context(), "agent", "another"))(t)
	testutil.Eventually(t, "the joining", func() bool { return !h.Stale() })
}
