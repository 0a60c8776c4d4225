package soak

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/etcdtest"
	"github.com/telpher-io/telpher/internal/testutil/s3test"
	"github.com/telpher-io/telpher/kvcache"
)

// savedOnWindows returns a copy of a text file with a byte order mark and CRLF.
func savedOnWindows(t *testing.T, path string) string {
	text := bytes.ReplaceAll(testutil.Must(os.ReadFile(path))(t), []byte("\n"), []byte("\r\n"))
	path = filepath.Join(t.TempDir(), filepath.Base(path))
	testutil.Check(t, os.WriteFile(path, append([]byte("\uFEFF"), text...), 0o600))
	return path
}

// awaitTier waits until a lookup finds a whole chain in one tier, and then loads it.
func (a *actor) awaitTier(t *testing.T, chain []kvcache.Key, tier kvcache.Tier) {
	t.Helper()
	eventually(t, func() error {
		// Peek also counts the tiers whose answers came after the quickest.
		match := testutil.Must(a.namespace.Lookup(t.Context(), chain, kvcache.LookupOptions{Peek: true}))(t)
		return want(slices.Equal(match.Tiers, slices.Repeat([]kvcache.Tier{tier}, len(chain))), "found in %v, want %v", match.Tiers, tier)
	})
	// A hold does not reach other hosts, and a busy machine may make one of them count as down for a moment.
	eventually(t, func() error {
		failure, wrong := a.run(load, chain)
		testutil.Check(t, wrong)
		return failure
	})
}

func TestAllTiersInOneServer(t *testing.T) {
	etcd, bucket, sharedDir := etcdtest.Start(t, etcdtest.Options{TLS: true}), s3test.NewFolder(t), t.TempDir()
	cert, key := savedOnWindows(t, etcd.CertFile), savedOnWindows(t, etcd.KeyFile)
	newHost := func(args ...string) (*service, *actor) {
		s := newService(t, 1, append(args, "--ram", "8MiB", "--capacity", "64MiB", "--s3", bucket.URL)...)
		s.env = bucket.Env()
		return s, open(t.Context(), t, s.start(t).options(), "host", small)
	}
	all := []string{
		"--shared-dir", sharedDir, "--shared-capacity", "64MiB",
		"--etcd", etcd.Endpoint, "--etcd-ca", cert, "--etcd-cert", cert, "--etcd-key", key, "--peer-listen", "127.0.0.1:0",
	}
	first, storer := newHost(slices.Clone(all)...)
	second, loader := newHost(slices.Clone(all)...)
	var stops []func()
	for i, s := range []*service{first, second} {
		busy := open(t.Context(), t, s.options(), "host", smallModels[2])
		busy.random = rand.New(rand.NewPCG(*seedFlag, uint64(i)))
		stops = append(stops, work(t, busy))
		busy.await(t, func(kvcache.Stats) bool { return busy.tally.steps.Load() > 20 })
	}
	for _, stop := range stops {
		stop()
	}

	chains := [][]kvcache.Key{keys(0, 3), keys(1, 3), keys(2, 3)}
	eventually(t, func() error {
		return errors.Join(storer.must(store, chains[0]), storer.must(store, chains[1]), storer.cache.Flush(t.Context()))
	})
	loader.awaitTier(t, chains[0], kvcache.Peer)
	first.kill(t)
	loader.awaitTier(t, chains[1], kvcache.Shared)

	// The third chain is only in S3, from a host that has nothing else in common with these.
	_, outsider := newHost()
	eventually(t, func() error { return errors.Join(outsider.must(store, chains[2]), outsider.cache.Flush(t.Context())) })
	loader.awaitTier(t, chains[2], kvcache.S3)

	etcd.Kill()
	second.await(t, func() error {
		return want(second.metrics(t)[`telpher_tier_members_stale{tier="peer"}`] == 1, "no metric shows that etcd is down")
	})
	testutil.Check(t, second.Process.Signal(syscall.SIGTERM))
	status, log := second.wait(t), second.stderr.String()
	testutil.Check(t, want(status == 0 && !strings.Contains(log, s3test.SecretAccessKey), "status %d:\n%s", status, log))
	// Whatever was loaded has got a local file.
	again := open(t.Context(), t, second.start(t).options(), "host", small)
	for _, chain := range chains {
		again.awaitTier(t, chain, kvcache.Disk)
	}
}
