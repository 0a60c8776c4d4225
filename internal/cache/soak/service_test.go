package soak

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/chaos"
	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

var (
	small = smallModels[0]
	store = job{store: true, wait: true}
	load  = job{}
)

func TestEightProcessesShareOneCap(t *testing.T) {
	const capacityBytes = 4 << 20
	s := newService(t, 2, "--ram", "2MiB", "--capacity", fmt.Sprint(capacityBytes)).start(t)
	var clients []*process
	for i := range 8 {
		m := small
		m.Model = fmt.Sprint("model ", i)
		clients = append(clients, childSpec{Role: storer, Options: s.options(), Device: "host", Model: m}.start(t))
	}
	var peakBytes int64
	s.await(t, func() error {
		peakBytes = max(peakBytes, s.usage(t, s.dirs).DiskBytes)
		testutil.Check(t, want(peakBytes <= capacityBytes, "the directories take %d bytes", peakBytes))
		// Each has to store about half of the cap.
		return want(!slices.ContainsFunc(clients, func(p *process) bool { return p.report() < 10 }), "some client is behind")
	})
	testutil.Check(t, want(peakBytes > capacityBytes/4*3, "the directories took only %d bytes", peakBytes))
	testutil.Check(t, want(s.metrics(t)["telpher_clients"] == 8, "the server does not count eight clients"))
	for _, client := range clients {
		client.kill(t)
	}
}

func TestStoreKillReopen(t *testing.T) {
	m := smallModels[2]
	for _, mode := range []string{"embedded", "server"} {
		t.Run(mode, func(t *testing.T) {
			s := newService(t, 1, "--ram", "8MiB", "--capacity", "1GiB")
			options := kvcache.Options{RAMBytes: 8 << 20, Dirs: s.dirs, CapacityBytes: 1 << 30}
			if mode == "server" {
				options = s.start(t).options()
			}
			client := childSpec{Role: storer, Options: options, Device: "host", Model: m}.start(t)
			writer := client
			if mode == "server" {
				writer = s.process
			}
			client.awaitReport(t, 3)
			writer.freezeInMidWrite(t, s.dirs)
			client.kill(t)
			if mode == "server" {
				s.kill(t)
				s.start(t)
			}

			a, flushed := open(t.Context(), t, options, "host", m), int(client.report())
			a.await(t, indexed)
			left := testutil.Must(chaos.Measure(s.dirs))(t)
			testutil.Check(t, want(len(left.Temporary) == 0, "%q are left behind", left.Temporary))
			for conversation := range flushed + 2 {
				chain := keys(conversation, m.Chunks)
				hits := a.hits(t, chain)
				testutil.Check(t, want(conversation >= flushed || hits == m.Chunks, "conversation %d was flushed, and has %d hits", conversation, hits))
				testutil.Check(t, a.must(load, chain[:hits]))
			}
		})
	}
}

func TestRAMTierOutlivesClients(t *testing.T) {
	s := newService(t, 0, "--ram", "64MiB", "--policy", "lru").start(t)
	m := model{kvcache.Identity{Model: "copied", Ranks: 1, Groups: []kvcache.Group{group(4, 4100)}}, 1}
	client := childSpec{Role: copier, Options: s.options(), Device: "host", Model: m}.start(t)
	testutil.Must(client.stdin.Write([]byte{0}))(t)
	client.await(t, func() error { return want(s.metrics(t)["telpher_chunks"] == 1, "nothing is stored") })
	client.kill(t)
	s.await(t, func() error { return want(s.metrics(t)["telpher_clients"] == 0, "a client is left") })

	a := open(t.Context(), t, s.options(), "host", m)
	testutil.Check(t, a.must(load, keys(0, 1)))
	a.await(t, func(s kvcache.Stats) bool { return s.Chunks == 1 && s.LoadedBytes == 4*4100 })
}

// checkDown expects what a client sees without a server. Every wait here is far below the jobs' own timeout.
func checkDown(t *testing.T, a *actor, chain []kvcache.Key) {
	t.Helper()
	testutil.Check(t, want(a.hits(t, chain) == 0, "a lookup hits"))
	for _, j := range []job{load, store} {
		failure, err := a.run(j, chain)
		testutil.Check(t, errors.Join(err, want(errors.Is(failure, kvcache.ErrUnavailable), "%+v ended with %v", j, failure)))
	}
	_, err := a.cache.Stats(t.Context())
	testutil.Check(t, want(errors.Is(err, kvcache.ErrUnavailable), "Stats ended with %v", err))
	eventually(t, func() error { return want(mappedArenas(t) == 0, "the old arena is still mapped") })
}

// awaitEvent skips events until one matches.
func awaitEvent(t *testing.T, subscription *kvcache.Subscription, wanted kvcache.Event) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	for !slices.Contains(testutil.Must(subscription.Next(ctx))(t), wanted) {
		t.Logf("no %+v yet", wanted)
	}
}

func TestClientsOutliveTheServer(t *testing.T) {
	for name, outage := range map[string]struct{ begin, end func(*service, *testing.T) }{
		"killed":  {(*service).kill, func(s *service, t *testing.T) { s.start(t) }},
		"stopped": {(*service).freeze, (*service).thaw},
	} {
		t.Run(name, func(t *testing.T) {
			s := newService(t, 1, "--ram", "4MiB").start(t)
			a, chain := open(t.Context(), t, s.options(), "host", small), keys(0, 3)
			events := testutil.Must(a.namespace.Subscribe(t.Context()))(t)
			testutil.Check(t, errors.Join(a.must(store, chain), a.cache.Flush(t.Context())))

			outage.begin(s, t)
			checkDown(t, a, chain)
			awaitEvent(t, events, kvcache.Event{Kind: kvcache.Lost})

			outage.end(s, t)
			awaitEvent(t, events, kvcache.Event{Kind: kvcache.Lost})
			a.await(t, func(s kvcache.Stats) bool { return idle(s) && s.Clients == 1 })
			testutil.Check(t, want(a.hits(t, chain) == len(chain), "the chunks are gone"))
			testutil.Check(t, errors.Join(a.must(load, chain), a.must(store, keys(1, 1)), a.cache.Flush(t.Context())))
			awaitEvent(t, events, kvcache.Event{Kind: kvcache.Stored, Key: keys(1, 1)[0]})
		})
	}
}

func TestClientStartsBeforeTheServer(t *testing.T) {
	s := newService(t, 0, "--ram", "4MiB")
	options := s.options()
	_, err := kvcache.Open(t.Context(), options)
	testutil.Check(t, want(errors.Is(err, kvcache.ErrUnavailable) && strings.Contains(err.Error(), s.socket), "Open ended with %v", err))

	options.ServerMayBeDown = true
	a := open(t.Context(), t, options, "host", small)
	checkDown(t, a, keys(0, 1))
	s.start(t)
	a.await(t, idle)
	testutil.Check(t, errors.Join(a.must(store, keys(0, 1)), a.must(load, keys(0, 1))))
}

func TestServerShortOfDescriptorsSaysSoAndServesOn(t *testing.T) {
	const limit = 128
	s := newService(t, 1, "--ram", "4MiB").start(t)
	testutil.Check(t, unix.Prlimit(s.Process.Pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: limit, Max: limit}, nil))
	a := open(t.Context(), t, s.options(), "host", small)
	var err error
	for clients := 0; err == nil && clients < limit; clients++ {
		var cache *kvcache.Cache
		if cache, err = kvcache.Open(t.Context(), s.options()); err == nil {
			defer cache.Close(t.Context())
		}
	}
	testutil.Check(t, want(errors.Is(err, kvcache.ErrLimit) && strings.Contains(err.Error(), "ulimit -n"), "Open ended with %v", err))
	testutil.Check(t, errors.Join(a.must(store, keys(0, 3)), a.cache.Flush(t.Context())))
}

// So they come after a restart: each is accepted before any has sent its descriptors.
func TestClientsThatComeAtOnceLeaveTheServerDescriptors(t *testing.T) {
	const limit, clients = 128, 60
	s := newService(t, 1, "--ram", "4MiB").start(t)
	testutil.Check(t, unix.Prlimit(s.Process.Pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: limit, Max: limit}, nil))
	a := open(t.Context(), t, s.options(), "host", small)
	conns := make([]*net.UnixConn, clients)
	for i := range conns {
		conns[i] = testutil.Must(net.DialUnix("unix", nil, &net.UnixAddr{Name: s.socket}))(t)
		defer conns[i].Close()
	}
	s.await(t, func() error {
		held := len(testutil.Must(os.ReadDir(fmt.Sprintf("/proc/%d/fd", s.Process.Pid)))(t))
		return want(held > clients, "the server has %d descriptors", held)
	})
	never := testutil.Must(unix.Eventfd(0, unix.EFD_CLOEXEC))(t)
	defer unix.Close(never)
	var welcomed int
	for _, conn := range conns {
		hello := socket.Frame{Message: &socket.Hello{Oldest: socket.Version, Newest: socket.Version}}
		_ = socket.Greet(conn, hello, []int{never, never}) // a refusal may have come first
		greeting, files, err := socket.ReadGreeting(conn)
		socket.CloseAll(files)
		testutil.Check(t, err)
		if reply, refused := greeting.Message.(*socket.Reply); refused {
			testutil.Check(t, want(errors.Is(reply.Err, kvcache.ErrLimit), "after %d clients, one was told: %v", welcomed, reply.Err))
		} else {
			welcomed++
		}
	}
	testutil.Check(t, want(welcomed > 0 && 4*welcomed <= limit/4*3, "%d clients were let in", welcomed))
	testutil.Check(t, errors.Join(a.must(store, keys(0, 3)), a.cache.Flush(t.Context())))
}

func TestSIGTERM(t *testing.T) {
	m := smallModels[1]
	// terminate stops a server that has more to write than it can have written. It returns the exit status.
	terminate := func(t *testing.T, s *service) (status, conversations int) {
		a := open(t.Context(), t, s.start(t).options(), "host", m)
		tiny := model{kvcache.Identity{Model: "ballast", Ranks: 1, Groups: []kvcache.Group{group(1, 8)}}, 2000}
		ballast := testutil.Must(newActor(a.cache, a.ranks[0].memory.Device(), tiny, 0, new(tally)))(t)
		for {
			testutil.Check(t, errors.Join(ballast.must(job{store: true}, keys(conversations, tiny.Chunks)), a.must(job{store: true}, keys(conversations, m.Chunks))))
			conversations++
			s.freeze(t)
			if written := len(testutil.Must(chaos.Measure(s.dirs))(t).Files); conversations*tiny.Chunks-written > tiny.Chunks/2 {
				break
			}
			s.thaw(t)
		}
		testutil.Check(t, s.Process.Signal(syscall.SIGTERM))
		s.thaw(t)
		return s.wait(t), conversations
	}

	t.Run("finishes pending writes", func(t *testing.T) {
		s := newService(t, 1, "--ram", "256MiB", "--threads", "1", "--shutdown-timeout", patience.String())
		status, conversations := terminate(t, s)
		testutil.Check(t, want(status == 0, "status %d:\n%s", status, &s.stderr))
		a := open(t.Context(), t, s.start(t).options(), "host", m)
		a.await(t, func(s kvcache.Stats) bool { return s.Chunks == int64(conversations*(2000+m.Chunks*len(m.Groups))) })
		testutil.Check(t, a.must(load, keys(conversations-1, m.Chunks)))
	})
	t.Run("keeps its deadline", func(t *testing.T) {
		s := newService(t, 1, "--ram", "256MiB", "--threads", "1", "--shutdown-timeout", "0s")
		status, _ := terminate(t, s)
		testutil.Check(t, want(status == 1 && strings.Contains(s.stderr.String(), "parts are not written"), "status %d:\n%s", status, &s.stderr))
	})
}
