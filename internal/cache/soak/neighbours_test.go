package soak

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

// These repeat scenes of package sim with real processes and mounts. What went wrong there took 30 s or for ever.
const brisk = 10 * time.Second

func plainModel(chunkBytes int64, chunks int) model {
	return model{kvcache.Identity{Model: "plain", Ranks: 1, Groups: []kvcache.Group{group(int(chunkBytes>>20), 1<<20)}}, chunks}
}

func (s *service) connect(t *testing.T, m model) *actor {
	return open(t.Context(), t, kvcache.Options{Server: s.socket, Timeout: brisk}, "host", m)
}

// hoard asks for the leases of five stores, and stops this process once it has some.
func hoard(ctx context.Context, spec childSpec) error {
	session, err := socket.Dial(ctx, spec.Options.Server)
	granted := make(chan proto.Grant, 5)
	for n := uint64(1); n <= 5 && err == nil; n++ {
		part := proto.Part{Shelf: proto.Shelf{Ranks: 1}, Key: proto.Key{byte(n), byte(spec.Seed)}}
		request := proto.Request{Lease: n, Part: part, Bytes: int64(spec.Model.Groups[0].ChunkBlocks) << 20}
		err = session.Begin(proto.Batch{Store: true, Requests: []proto.Request{request}}, func(g proto.Grant) { granted <- g })
	}
	if err != nil {
		return err
	}
	<-granted
	// The answer to this comes after all five have been seen.
	if _, err := session.Stats(ctx); err != nil {
		return err
	}
	fmt.Println(0)
	return errors.Join(syscall.Kill(os.Getpid(), syscall.SIGSTOP), <-make(chan error))
}

func TestAStoppedClientWithFiveStores(t *testing.T) {
	m := plainModel(16<<20, 2)
	s := newService(t, 1, "--ram", "64MiB").start(t)
	a := s.connect(t, m)
	testutil.Check(t, errors.Join(a.must(store, keys(0, 2)), a.cache.Flush(t.Context())))
	childSpec{Role: hoarder, Options: s.options(), Model: m}.start(t).awaitReport(t, 0)
	testutil.Check(t, errors.Join(a.must(load, keys(0, 2)), a.must(job{store: true}, keys(1, 2))))
	status, _ := s.get(t, "/readyz")
	testutil.Equal(t, "readiness", status, http.StatusOK)

	// Each further one can take half of the rest, and always one part.
	var last *process
	for seed := range uint64(2) {
		last = childSpec{Role: hoarder, Options: s.options(), Model: m, Seed: 1 + seed}.start(t)
		last.awaitReport(t, 0)
	}
	testutil.Eventually(t, "the server not to be ready", func() bool {
		status, body := s.get(t, "/readyz")
		return status == http.StatusServiceUnavailable && strings.Contains(body, "stalled")
	})
	last.kill(t)
	testutil.Eventually(t, "the server to be ready", func() bool { status, _ := s.get(t, "/readyz"); return status == http.StatusOK })
}

func TestAHolderOfAHundredChunks(t *testing.T) {
	m := plainModel(1<<20, 4)
	s := newService(t, 1, "--ram", "16MiB", "--capacity", "64MiB").start(t)
	a, holder, hold := s.connect(t, m), s.connect(t, m), kvcache.LookupOptions{Hold: time.Hour}
	testutil.Check(t, errors.Join(a.must(store, keys(0, 4)), a.cache.Flush(t.Context())))
	testutil.Must(a.namespace.Lookup(t.Context(), keys(0, 4), hold))(t)
	for n := range 100 {
		_ = errors.Join(holder.must(job{store: true}, keys(1+n, 1)), holder.cache.Flush(t.Context())) // It may meet any limit.
		testutil.Must(holder.namespace.Lookup(t.Context(), keys(1+n, 1), hold))(t)
	}
	testutil.Check(t, errors.Join(a.must(load, keys(0, 4)), a.must(store, keys(200, 4)), a.cache.Flush(t.Context())))
	testutil.Equal(t, "the holder has met its limit", s.metrics(t)["telpher_cut_holds_total"] >= 100-40, true)
}

// A realDrive is a file system of the test's own, which can be taken from its place and put back.
type realDrive struct{ home, place string }

func newRealDrive(t *testing.T) realDrive {
	d := realDrive{t.TempDir(), t.TempDir()}
	testutil.Need(t, "root", unix.Mount("tmpfs", d.home, "tmpfs", 0, "size=256m,mode=700"))
	t.Cleanup(func() {
		_ = unix.Unmount(d.place, unix.MNT_DETACH) // It may be away.
		testutil.Check(t, unix.Unmount(d.home, unix.MNT_DETACH))
	})
	d.mount(t)
	return d
}

func (d realDrive) mount(t *testing.T) {
	testutil.Check(t, unix.Mount(d.home, d.place, "", unix.MS_BIND, ""))
}

// storeWhileAway returns once the server has tried to bring the directory back, and checks that it has made nothing.
func (d realDrive) storeWhileAway(t *testing.T, a *actor) {
	testutil.Check(t, unix.Unmount(d.place, unix.MNT_DETACH))
	for n := range 12 {
		testutil.Check(t, a.must(job{store: true}, keys(100+n, 1)))
		time.Sleep(time.Second / 2)
	}
	testutil.Equal(t, "names below the mount", len(testutil.Must(os.ReadDir(d.place))(t)), 0)
	testutil.WantFailure(t, a.cache.Flush(t.Context()), "not mounted at "+d.place)
	d.mount(t)
}

func TestAnUnmountedDriveComesBackWhole(t *testing.T) {
	t.Parallel()
	const capacity = 50 << 20
	d := newRealDrive(t)
	s := newService(t, 0, "--ram", "8MiB", "--dir", d.place+"/kv", "--capacity", "50MiB", "--policy", "lru").start(t)
	a := s.connect(t, plainModel(1<<20, 4))
	fill := func(from int) {
		for n := range 15 {
			testutil.Check(t, errors.Join(a.must(store, keys(from+n, 4)), a.cache.Flush(t.Context())))
		}
	}
	fill(0)
	d.storeWhileAway(t, a)
	a.await(t, idle)
	testutil.Check(t, a.must(load, keys(10, 4)))
	fill(200)
	if used := s.usage(t, []string{d.home}).DiskBytes; used > capacity {
		t.Errorf("the drive has %d bytes, over the cap of %d", used, capacity)
	}
	expectExit(t, serve(t, nil, "--ram", "4MiB", "--socket", servertest.SocketPath(t), "--dir", d.place+"/kv"), 1, "in use by another")
}

func TestAnUnmountedSharedDirectoryDoesNotTurnPrivate(t *testing.T) {
	t.Parallel()
	d := newRealDrive(t)
	s := newService(t, 0, "--ram", "8MiB", "--shared-dir", d.place+"/kv", "--shared-capacity", "50MiB").start(t)
	a := s.connect(t, plainModel(1<<20, 4))
	testutil.Check(t, errors.Join(a.must(store, keys(0, 4)), a.cache.Flush(t.Context())))
	d.storeWhileAway(t, a)
	testutil.WantWords(t, s.stderr.String(), "the shared tier is down", "not mounted")
	a.await(t, func(stats kvcache.Stats) bool { return !stats.Shared.Down })
	testutil.Check(t, errors.Join(a.must(load, keys(0, 4)), a.must(store, keys(1, 4)), a.cache.Flush(t.Context())))
}

func TestASharedDirectoryOutlivesAnyNumberOfKills(t *testing.T) {
	t.Parallel()
	s := newService(t, 0, "--ram", "4MiB", "--shared-dir", t.TempDir(), "--shared-capacity", "50MiB")
	for range 257 {
		s.start(t).kill(t)
	}
	a := s.start(t).connect(t, small)
	testutil.Check(t, errors.Join(a.must(store, keys(0, 2)), a.cache.Flush(t.Context())))
}

// viewOf mounts a folder through FUSE. As on two hosts of an NFS share, a lock on a folder in one view does not show in another.
func viewOf(t *testing.T, folder string) string {
	view := t.TempDir()
	output, err := exec.CommandContext(t.Context(), "bindfs", folder, view).CombinedOutput()
	if err != nil {
		testutil.Need(t, "bindfs", fmt.Errorf("%w: %s", err, output))
	}
	t.Cleanup(func() { testutil.Check(t, exec.Command("fusermount", "-uz", view).Run()) })
	return view
}

func TestOneNetworkFolderOnTwoHosts(t *testing.T) {
	t.Parallel()
	folder := t.TempDir()
	first := newService(t, 0, "--ram", "4MiB", "--dir", viewOf(t, folder)).start(t)
	second := newService(t, 0, "--ram", "4MiB", "--dir", viewOf(t, folder))
	expectExit(t, serve(t, nil, second.args...), 1, "give it to all as --shared-dir")
	a := first.connect(t, small)
	testutil.Check(t, errors.Join(a.must(store, keys(0, 2)), a.cache.Flush(t.Context())))
	first.kill(t)
	testutil.Check(t, second.start(t).connect(t, small).must(load, keys(0, 2)))
}
