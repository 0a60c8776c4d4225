package soak

import (
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

// expectExit waits for a process to fail with a status and a message.
func expectExit(t *testing.T, p *process, status int, message string) {
	t.Helper()
	if got := p.wait(t); got != status || !strings.Contains(p.stderr.String(), message) {
		t.Errorf("%q: want status %d and %q, got %d and:\n%s", p.Args[1:], status, message, got, &p.stderr)
	}
}

func TestOneServerForEachSocketAndDirectory(t *testing.T) {
	s := newService(t, 1, "--ram", "4MiB").start(t)
	expectExit(t, serve(t, nil, "--ram", "4MiB", "--socket", s.socket), 1, "another server is running at "+s.socket)
	expectExit(t, serve(t, nil, "--ram", "4MiB", "--socket", servertest.SocketPath(t), "--dir", s.dirs[0]), 1, "in use by another Telpher process")
	_, err := kvcache.Open(t.Context(), kvcache.Options{RAMBytes: 4 << 20, Dirs: s.dirs})
	testutil.Check(t, want(err != nil && strings.Contains(err.Error(), "telpher serve"), "an embedded owner got %v", err))

	a := open(t.Context(), t, s.options(), "host", small)
	testutil.Check(t, errors.Join(a.must(store, keys(0, 2)), a.cache.Flush(t.Context())))
}

func TestServeRefusesMistakes(t *testing.T) {
	socket, file := servertest.SocketPath(t), filepath.Join(t.TempDir(), "notes")
	testutil.Check(t, os.WriteFile(file, []byte("mine"), 0o600))
	for _, c := range []struct {
		args    []string
		status  int
		message string
	}{
		{[]string{"--socket", file}, 2, "something else is there"},
		{[]string{"--socket", socket + strings.Repeat("x", 100)}, 2, "Linux allows 107"},
		{[]string{"--socket", "@abstract"}, 2, "a path in the file system"},
		{[]string{"--group", "no such group"}, 2, "no such group"},
		{[]string{"--ram", "lots"}, 2, `"lots" is not a size`},
		{[]string{"--ram", "1000TiB"}, 2, "more than 90%"},
		{[]string{"--capacity", "1GiB"}, 2, "no directory"},
		{[]string{"--policy", "fifo"}, 2, `"fifo"`},
		{[]string{"--threads=-1"}, 2, "-1 threads"},
		{[]string{"--shutdown-timeout=-1s"}, 2, "-1s"},
		{[]string{"--dir", file}, 1, file},
		{[]string{"--metrics", "127.0.0.1"}, 1, "missing port"},
	} {
		expectExit(t, serve(t, []string{"TELPHER_SOCKET=" + socket, "TELPHER_RAM=4MiB"}, c.args...), c.status, c.message)
	}
	expectExit(t, serve(t, nil), 2, "--socket")
	testutil.Check(t, want(string(testutil.Must(os.ReadFile(file))(t)) == "mine", "a file has been overwritten"))
}

func TestFlagsFromTheEnvironment(t *testing.T) {
	s := &service{socket: servertest.SocketPath(t), args: []string{"--ram", "6MiB"}}
	s.env = []string{
		"TELPHER_SOCKET=" + s.socket, "TELPHER_METRICS=127.0.0.1:0", "TELPHER_RAM=4MiB", "TELPHER_CAPACITY=10MB",
		"TELPHER_DIR=" + t.TempDir() + "/a,b:" + t.TempDir(), "TELPHER_DIRECT_IO=true",
		// Templates leave variables empty.
		"TELPHER_GROUP=", "TELPHER_MIN_FREE=", "TELPHER_THREADS=", "TELPHER_SHUTDOWN_TIMEOUT=",
	}
	a := open(t.Context(), t, s.start(t).options(), "host", small)
	a.await(t, func(s kvcache.Stats) bool {
		return s.RAMCapacityBytes == 6<<20 && s.DiskCapacityBytes == 10e6 && s.Dirs == 2
	})

	s = newService(t, 0, "--ram", "4MiB", "--dir", t.TempDir()+"/a:b")
	s.env = []string{"TELPHER_DIR=" + t.TempDir() + ":" + t.TempDir()}
	testutil.Check(t, want(s.start(t).metrics(t)[`telpher_directories{state="up"}`] == 1, "--dir is not taken whole, or does not replace TELPHER_DIR"))
}

func TestWhoMayConnect(t *testing.T) {
	const stranger, member = 54321, 54322
	private := newService(t, 0, "--ram", "4MiB").start(t)
	testutil.Check(t, want(testutil.Must(os.Stat(private.socket))(t).Mode().Perm() == 0o600, "the socket is not private"))

	testutil.Need(t, "root", want(os.Getuid() == 0, "only root can run a client as another user"))
	shared := newService(t, 0, "--ram", "4MiB", "--group", fmt.Sprint(member)).start(t)
	// The test binary's own directory is private.
	binary := filepath.Join(filepath.Dir(shared.socket), "client")
	testutil.Check(t, os.WriteFile(binary, testutil.Must(os.ReadFile("/proc/self/exe"))(t), 0o755))
	connect := func(s *service, groups ...uint32) *process {
		testutil.Check(t, os.Chmod(filepath.Dir(s.socket), fs.ModePerm&^0o022))
		command, variable := childSpec{Role: storer, Options: s.options(), Device: "host", Model: small}.command(t)
		command.Path, command.Dir = binary, "/"
		command.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: stranger, Gid: stranger, Groups: groups}}
		return start(t, command, variable)
	}
	expectExit(t, connect(shared), 1, "permission denied; the server's --group")
	expectExit(t, connect(private, member), 1, "permission denied; the server's --group")
	connect(shared, member).awaitReport(t, 1)
}

func TestMetrics(t *testing.T) {
	s := newService(t, 1, "--ram", "128KiB", "--capacity", "16MiB", "--policy", "lru").start(t)
	a, chain := open(t.Context(), t, s.options(), "host", small), keys(0, 6)
	testutil.Check(t, errors.Join(a.must(store, chain), a.cache.Flush(t.Context())))
	a.hits(t, keys(0, 7))
	testutil.Check(t, a.must(load, chain))
	stats, metrics := a.await(t, idle), s.metrics(t)

	const partBytes = 4 * (4100 + 4100 + 12)
	for name, value := range map[string]int64{
		`telpher_hits_total{tier="ram"}`: stats.RAMHits, `telpher_hits_total{tier="disk"}`: 6 - stats.RAMHits, `telpher_misses_total`: 1,
		`telpher_moved_bytes_total{operation="store"}`: 6 * partBytes, `telpher_moved_bytes_total{operation="write"}`: 6 * partBytes,
		`telpher_moved_bytes_total{operation="load"}`: 6 * partBytes, `telpher_moved_bytes_total{operation="read"}`: stats.ReadBytes,
		`telpher_evictions_total{tier="ram"}`: stats.RAMEvictions, `telpher_chunks`: 6, `telpher_clients`: 1,
		`telpher_used_bytes{tier="disk"}`: s.usage(t, s.dirs).DiskBytes, `telpher_capacity_bytes{tier="ram"}`: 128 << 10,
		`telpher_stage_seconds_count{stage="lookup"}`: 1, `telpher_stage_seconds_count{stage="write"}`: 6,
	} {
		if metrics[name] != float64(value) || value == 0 {
			t.Errorf("%s is %v, want %d and more than 0", name, metrics[name], value)
		}
	}
	for path, wanted := range map[string]int{"/healthz": http.StatusOK, "/readyz": http.StatusOK, "/": http.StatusNotFound} {
		status, _ := s.get(t, path)
		testutil.Check(t, want(status == wanted, "%s has status %d", path, status))
	}
}

// The digest in the manual was worked out from the manual's own rules.
func TestDocumentedDigest(t *testing.T) {
	m := model{kvcache.Identity{Model: "m", Groups: []kvcache.Group{{PageBytes: []int64{4096}}}}, 0}
	digest := open(t.Context(), t, kvcache.Options{RAMBytes: 1 << 20}, "host", m).namespace.String()
	manual := string(testutil.Must(os.ReadFile("../../../docs/reference/formats.md"))(t))
	testutil.Check(t, want(strings.Contains(manual, digest), "docs/reference/formats.md lacks the digest %s", digest))
}
