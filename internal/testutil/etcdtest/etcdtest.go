// Package etcdtest runs a real etcd, the one on PATH, for a test.
package etcdtest

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/internal/testutil"
)

// Options configure a Server. The zero value is a plain one on loopback.
type Options struct {
	// TLS makes the server encrypt, and demand a client's certificate.
	TLS bool
	// Wrap is a command that executes the server in its own place, such as `ip netns exec NAME`.
	Wrap []string
	// Host is an address inside Wrap's network namespace for clients to reach.
	Host string
}

// A Server is one member of a cluster, which ends with the test.
type Server struct {
	Endpoint string
	// TLS is a client's configuration. CertFile is its certificate and also the authority; KeyFile is its key.
	TLS               *tls.Config
	CertFile, KeyFile string

	t       testing.TB
	dir     string
	command []string
	process *testutil.Daemon
}

// Start returns a cluster of one member, once it takes requests.
func Start(t testing.TB, opts Options) *Server {
	t.Helper()
	return StartCluster(t, 1, opts)[0]
}

// StartCluster is Start for several members. With TLS, each has an authority of its own.
func StartCluster(t testing.TB, members int, opts Options) (cluster []*Server) {
	t.Helper()
	program, err := exec.LookPath("etcd")
	testutil.Need(t, "etcd", err)
	ports, err := testutil.FreePorts(2 * members)
	if err != nil {
		t.Fatal(err)
	}
	var peers []string
	for i := range members {
		s := &Server{t: t, dir: t.TempDir(), command: append(slices.Clone(opts.Wrap), program, "--name", fmt.Sprint(i))}
		peers = append(peers, fmt.Sprintf("%d=%s", i, s.configure(opts, ports[2*i], ports[2*i+1])))
		cluster = append(cluster, s)
		t.Cleanup(s.Kill)
	}
	var starts errgroup.Group
	for _, s := range cluster {
		s.command = append(s.command, "--initial-cluster", strings.Join(peers, ","))
		starts.Go(s.start)
	}
	cluster[0].must(starts.Wait())
	return cluster
}

// configure returns the URL at which other members reach this one.
func (s *Server) configure(opts Options, clientPort, peerPort int) (peer string) {
	host, scheme := cmp.Or(opts.Host, "127.0.0.1"), "http"
	if opts.TLS {
		scheme = "https"
		s.certify(host)
		s.command = append(s.command, "--cert-file", s.CertFile, "--key-file", s.KeyFile, "--trusted-ca-file", s.CertFile, "--client-cert-auth")
	}
	s.Endpoint, peer = fmt.Sprintf("%s://%s:%d", scheme, host, clientPort), fmt.Sprintf("http://%s:%d", host, peerPort)
	s.command = append(s.command, "--data-dir", s.DataDir(),
		"--listen-client-urls", s.Endpoint, "--advertise-client-urls", s.Endpoint,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer,
		// Short elections make for a quick start, and allow leases of one second.
		"--heartbeat-interval", "20", "--election-timeout", "200", "--bcrypt-cost", "4")
	return peer
}

// DataDir holds all that the server knows.
func (s *Server) DataDir() string { return filepath.Join(s.dir, "data") }

// Kill ends the server without warning.
func (s *Server) Kill() {
	if s.process != nil {
		s.process.Stop()
	}
}

// Wipe kills the server and removes its data.
func (s *Server) Wipe() {
	s.Kill()
	s.must(os.RemoveAll(s.DataDir()))
}

// Restart kills the server if it runs, and starts it on the same ports.
func (s *Server) Restart() {
	s.t.Helper()
	s.Kill()
	s.must(s.start())
}

func (s *Server) start() (err error) {
	s.process, err = testutil.StartDaemon(exec.Command(s.command[0], s.command[1:]...), filepath.Join(s.dir, "log"),
		func(output string) bool { return strings.Contains(output, "serving client traffic") })
	return err
}

// Freeze stops the server with its connections open, until thaw is called.
func (s *Server) Freeze() (thaw func()) {
	s.must(s.process.Signal(syscall.SIGSTOP))
	return func() { s.must(s.process.Signal(syscall.SIGCONT)) }
}

// Client returns a client that is closed with the test.
func (s *Server) Client() *clientv3.Client {
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{s.Endpoint}, TLS: s.TLS, Logger: zap.NewNop()})
	s.must(err)
	s.t.Cleanup(func() { client.Close() })
	return client
}

// RequireUser turns authentication on, with one user who may read and write under prefix.
func (s *Server) RequireUser(name, password, prefix string) {
	s.t.Helper()
	ctx, client := s.t.Context(), s.Client()
	must := func(_ any, err error) { s.must(err) }
	for _, user := range []string{"root", name} {
		must(client.RoleAdd(ctx, user))
		must(client.UserAdd(ctx, user, password))
		must(client.UserGrantRole(ctx, user, user))
	}
	must(client.RoleGrantPermission(ctx, name, prefix, clientv3.GetPrefixRangeEnd(prefix), clientv3.PermissionType(clientv3.PermReadWrite)))
	must(client.AuthEnable(ctx))
}

func (s *Server) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}
