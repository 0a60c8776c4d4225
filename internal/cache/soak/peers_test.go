package soak

import (
	"context"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/etcdtest"
	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/ucx"
)

// A member is a server on a host of its own, with one engine that is busy all the time and one that the test steers.
type member struct {
	*process
	host    *testutil.Host
	args    []string
	busy    *actor
	steered *actor
}

func (m *member) start(t *testing.T) {
	t.Helper()
	m.process = start(t, m.host.Enter(exec.Command(testutil.Must(telpherBinary())(t), m.args...)))
	m.await(t, func() error {
		return want(strings.Contains(m.stderr.String(), "msg=serving "), "no server yet: %s", &m.stderr)
	})
}

// A cluster is three members and their etcd.
type cluster struct {
	*testing.T
	members []*member
	etcd    *etcdtest.Server
	// conversation numbers those that only one member has stored.
	conversation int
}

func newCluster(t *testing.T) *cluster {
	hosts := testutil.NewHosts(t, 4)
	// etcd is started by its own helper, which takes the words that lead a command onto a host.
	enter := hosts[3].Enter(exec.Command("true")).Args
	c := &cluster{T: t, conversation: conversations, etcd: etcdtest.Start(t, etcdtest.Options{Wrap: enter[:len(enter)-1], Host: hosts[3].IP, TLS: true})}
	for i, host := range hosts[:3] {
		options := kvcache.Options{Server: servertest.SocketPath(t)}
		m := &member{host: host, args: []string{
			"serve", "--socket", options.Server, "--ram", "8MiB", "--dir", t.TempDir(), "--capacity", "24MiB", "--policy", "lru",
			"--etcd", c.etcd.Endpoint, "--etcd-ca", c.etcd.CertFile, "--etcd-cert", c.etcd.CertFile, "--etcd-key", c.etcd.KeyFile,
			"--peer-listen", host.IP + ":7400",
		}}
		m.start(t)
		m.steered, m.busy = open(t.Context(), t, options, "host", smallModels[1]), open(t.Context(), t, options, "host", smallModels[2])
		m.busy.random = rand.New(rand.NewPCG(*seedFlag, uint64(i)))
		c.members = append(c.members, m)
	}
	return c
}

// fresh stores a conversation on one member alone.
func (c *cluster) fresh(m *member) (chain []kvcache.Key, err error) {
	c.conversation++
	chain = keys(c.conversation, m.steered.Chunks)
	return chain, m.steered.must(store, chain)
}

// awaitSharing waits until what one member stores hits and loads on another.
func (c *cluster) awaitSharing(from, to int) {
	c.Helper()
	eventually(c.T, func() error {
		chain, err := c.fresh(c.members[from])
		if err != nil {
			return err
		}
		asker := c.members[to].steered
		match := testutil.Must(asker.namespace.Lookup(c.Context(), chain, kvcache.LookupOptions{}))(c)
		if match.Prefix < len(chain) || match.Tiers[0] != kvcache.Peer {
			return want(false, "member %d finds member %d's chunks in %v", to, from, match.Tiers)
		}
		failure, wrong := asker.run(load, chain)
		testutil.Check(c, wrong)
		return failure
	})
}

func (c *cluster) awaitAllSharing() {
	c.Helper()
	for from := range c.members {
		c.awaitSharing(from, (from+1)%3)
		c.awaitSharing(from, (from+2)%3)
	}
}

// wantMisses expects a clean miss, from a lookup and from a load, of what only an absent member has.
func (c *cluster) wantMisses(asker int, chain []kvcache.Key) {
	c.Helper()
	a := c.members[asker].steered
	testutil.Check(c, want(a.hits(c.T, chain) == 0, "member %d finds what only an absent one has", asker))
	failure, wrong := a.run(load, chain)
	testutil.Check(c, wrong)
	testutil.Check(c, want(failure != nil, "member %d loads what only an absent one has", asker))
}

func TestThreeHosts(t *testing.T) {
	c := newCluster(t)
	c.awaitAllSharing()
	var stops []func()
	for _, m := range c.members {
		stops = append(stops, work(t, m.busy))
	}

	t.Log("a peer is killed")
	lost := testutil.Must(c.fresh(c.members[2]))(t)
	c.members[2].kill(t)
	c.wantMisses(0, lost)
	c.awaitSharing(0, 1)
	c.members[2].start(t)
	c.awaitAllSharing()

	t.Log("a link is cut")
	lost = testutil.Must(c.fresh(c.members[1]))(t)
	c.members[1].host.Cut(t)
	c.wantMisses(0, lost)
	c.awaitSharing(2, 0)
	alone := testutil.Must(c.fresh(c.members[1]))(t)
	testutil.Check(t, c.members[1].steered.must(load, alone))
	// Long enough for its lease in etcd to run out.
	c.members[0].steered.await(t, func(s kvcache.Stats) bool { return s.Peer.Members == 1 })
	c.members[1].host.Mend(t)
	c.awaitAllSharing()

	t.Log("etcd is down, and then restarts")
	c.etcd.Kill()
	c.awaitAllSharing()
	c.members[0].kill(t)
	c.members[0].start(t)
	c.etcd.Restart()
	c.awaitAllSharing()

	for i, m := range c.members {
		stops[i]()
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		stats := testutil.Must(m.steered.cache.Stats(ctx))(t)
		cancel()
		t.Logf("member %d: %d bytes checked by its busy engine; %+v", i, m.busy.tally.checkedBytes.Load(), stats.Peer)
		testutil.Check(t, want(m.busy.tally.checkedBytes.Load() > 0 && stats.Peer.CorruptParts == 0, "member %d checked nothing, or met damage", i))
	}
}

// A server has to outwait both: etcd to withdraw its address, and a peer that has its arena mapped.
func TestACleanStopBesideAFrozenPeerAndEtcd(t *testing.T) {
	trial, err := transfer.NewAgent(transfer.Options{Transports: []transfer.Transport{ucx.New(ucx.Options{})}})
	testutil.Need(t, "ucx", err)
	testutil.Check(t, trial.Close(t.Context()))
	etcd, chain := etcdtest.Start(t, etcdtest.Options{}), keys(0, 3)
	newHost := func() (*service, *actor) {
		s := newService(t, 0, "--ram", "4MiB", "--etcd", etcd.Endpoint, "--peer-listen", "127.0.0.1:0", "--peer-ucx")
		s.env = []string{"TELPHER_UCX_LIBRARY=" + os.Getenv("TELPHER_UCX_LIBRARY")}
		return s, open(t.Context(), t, s.start(t).options(), "host", small)
	}
	lender, storer := newHost()
	borrower, loader := newHost()
	testutil.Check(t, storer.must(store, chain))
	loader.awaitTier(t, chain, kvcache.Peer)

	borrower.freeze(t)
	defer etcd.Freeze()()
	testutil.Check(t, lender.Process.Signal(syscall.SIGTERM))
	status := lender.wait(t)
	testutil.Check(t, want(status == 0, "status %d:\n%s", status, &lender.stderr))
}

func TestServeRefusesMistakesAboutPeers(t *testing.T) {
	const secret = "TELPHER_PEER_SECRET=a secret for this test"
	for _, c := range []struct {
		variable, message string
		args              []string
	}{
		{"", "TELPHER_PEER_SECRET", []string{"--peers", "127.0.0.1:1"}},
		{"TELPHER_PEER_SECRET=short", "at least 16", []string{"--peers", "127.0.0.1:1"}},
		{secret, `"gpu-1" is not a host and a port`, []string{"--peers", "gpu-1"}},
		{secret, "need --etcd or --peers", []string{"--peer-cleartext"}},
		{"", "need --etcd", []string{"--etcd-user", "me"}},
		{"", `"htp://127.0.0.1:2379"`, []string{"--etcd", "htp://127.0.0.1:2379"}},
		{"", "doc.go holds no certificate", []string{"--etcd", "unused", "--etcd-ca", "doc.go"}},
		{"", "--etcd-cert and --etcd-key go together", []string{"--etcd", "unused", "--etcd-key", "doc.go"}},
		{"", "doc.go: tls: failed to find any PEM data", []string{"--etcd", "unused", "--etcd-cert", "doc.go", "--etcd-key", "doc.go"}},
	} {
		env := []string{"TELPHER_SOCKET=" + servertest.SocketPath(t), "TELPHER_RAM=4MiB", "TELPHER_PEER_LISTEN=127.0.0.1:0", c.variable}
		expectExit(t, serve(t, env, c.args...), 2, c.message)
	}
}
