package socket_test

import (
	"bytes"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("os/signal.loop")) }

const ramBytes = 16 * proto.PageBytes

var inRAM = owner.Config{RAMBytes: ramBytes, Policy: "lru"}

// A closed socket does not prove that a client's copies have stopped.
func TestExtentsWaitForTheirClient(t *testing.T) {
	for _, lease := range []string{"store", "load"} {
		for _, proof := range []string{"drained", "exited"} {
			t.Run(lease+"/"+proof, func(t *testing.T) {
				s := servertest.Start(t, inRAM)
				pid, kill := standIn(t)
				first, second := connectAs(t, s, pid), connect(t, s)
				if lease == "load" {
					first.store(1, ramBytes)
				}
				first.begin(lease == "store", 1, ramBytes)
				first.granted()
				first.Close()
				await(t, s, func(s proto.Stats) bool { return s.Clients == 1 })

				second.begin(true, 2, ramBytes)
				time.Sleep(100 * time.Millisecond) // Time for a wrong grant, which would come before this reply.
				second.send(&socket.Ping{})
				receive[*socket.Reply](second)
				if proof == "drained" {
					first.signalDrained()
				} else {
					kill()
				}
				second.granted()
			})
		}
	}
}

func TestKilledClientLeavesNothing(t *testing.T) {
	for _, fate := range []string{"closed", "kept open by a forked child"} {
		t.Run(fate, func(t *testing.T) {
			s := servertest.Start(t, inRAM)
			pid, kill := standIn(t)
			victim, other := connectAs(t, s, pid), connect(t, s)
			victim.store(1, proto.PageBytes)
			victim.finds(1, 7)
			victim.begin(true, 2, proto.PageBytes)
			victim.granted()
			other.begin(false, 2, proto.PageBytes)
			await(t, s, func(s proto.Stats) bool { return s.Holds == 1 && s.RAMBytes == 2*proto.PageBytes })

			if kill(); fate == "closed" {
				victim.Close()
			}
			if grant := receive[*socket.Grant](other); !errors.Is(grant.Err, proto.ErrNotFound) {
				t.Fatalf("a load of the half-written chunk got %+v", grant)
			}
			await(t, s, func(s proto.Stats) bool { return s.Holds == 0 && s.Clients == 1 && s.RAMBytes == proto.PageBytes })
			if !other.finds(1, 0) || other.finds(2, 0) {
				t.Fatal("want the finished chunk, and not the half-written one")
			}
		})
	}
}

func TestGreetings(t *testing.T) {
	s := servertest.Start(t, inRAM)
	for message, first := range map[string]socket.Message{
		"version 3, where the server speaks 2): upgrade the server": &socket.Hello{Oldest: 3, Newest: 4},
		"version 1, where the server speaks 2): upgrade the client": &socket.Hello{Oldest: 1, Newest: 1},
		"not Hello": &socket.Ping{},
	} {
		p := dial(t, s)
		if reply, ok := p.greet(socket.Frame{Message: first}, os.Getpid()).(*socket.Reply); !ok || !strings.Contains(reply.Err.Error(), message) {
			t.Errorf("%+v got %+v, want %q", first, reply, message)
		}
		p.awaitHangUp()
	}
	for newest, want := range map[uint32]uint32{2: 2, 9: 2} {
		first := socket.Frame{Message: &socket.Hello{Oldest: 1, Newest: newest}}
		if welcome, ok := dial(t, s).greet(first, os.Getpid()).(*socket.Welcome); !ok || welcome.Version != want {
			t.Errorf("a client that speaks versions 1 to %d got %+v", newest, welcome)
		}
	}

	file := testutil.Must(os.Create(t.TempDir() + "/file"))(t)
	defer file.Close()
	for message, descriptors := range map[string][]int{"0 descriptors": nil, "cannot be watched": {int(file.Fd()), int(file.Fd())}} {
		p := dial(t, s)
		testutil.Check(t, socket.Greet(p.UnixConn, hello, descriptors))
		if err := receive[*socket.Reply](p).Err; !strings.Contains(err.Error(), message) {
			t.Errorf("got %v, want %q", err, message)
		}
	}
}

func TestStaleEpoch(t *testing.T) {
	old := servertest.Start(t, inRAM)
	stale := connect(t, old).epoch
	old.Stop()
	s := servertest.StartAt(t, old.Socket, inRAM)
	p := connect(t, s)
	p.begin(true, 1, 1)
	p.granted()
	p.epoch = stale
	p.send(&socket.End{Endings: []proto.Ending{{Lease: 1, Moved: true}}})
	p.awaitHangUp()
	if connect(t, s).finds(1, 0) {
		t.Fatal("a frame of an earlier run has ended a lease of this one")
	}
}

func TestJunkThenAGoodClient(t *testing.T) {
	s := servertest.Start(t, inRAM)
	dial(t, s) // It stays silent.
	for _, junk := range [][]byte{[]byte("GET / HTTP/1.1\r\nHost: x\r\n\r\n"), make([]byte, 64), bytes.Repeat([]byte{0xff}, 64), {1}} {
		for _, p := range []*peer{dial(t, s), connect(t, s)} {
			testutil.Must(p.Write(junk))(t)
			testutil.Check(t, p.CloseWrite())
			p.awaitHangUp()
		}
	}
	p := connect(t, s)
	if p.store(1, 100); !p.finds(1, 0) {
		t.Fatal("the good client's chunk is missing")
	}
	await(t, s, func(s proto.Stats) bool { return s.Clients == 1 })
}

func TestTooManyClients(t *testing.T) {
	s := servertest.Start(t, inRAM)
	var last *peer
	for range socket.MaxClients {
		last = connect(t, s)
	}
	if err := receive[*socket.Reply](dial(t, s)).Err; !errors.Is(err, proto.ErrLimit) || !errors.Is(err, proto.ErrUnavailable) {
		t.Fatalf("one client too many got %v", err)
	}
	last.store(2, 1)
}

// A subscriber that does not read loses events, hears so, and slows nobody down.
func TestSlowSubscriber(t *testing.T) {
	s := servertest.Start(t, owner.Config{RAMBytes: proto.PageBytes, Policy: "lru"})
	slow, busy := connect(t, s), s.Owner.Connect()
	defer busy.Close()
	slow.send(&socket.Subscribe{})
	receive[*socket.Reply](slow)
	// Each makes two events of 88 bytes. Twice 4 MiB may be kept: what is being sent, and what waits behind it.
	const stores = 60_000
	for i := range uint64(stores) {
		request := proto.Request{Lease: i + 1, Part: proto.Part{Shelf: shelf, Key: proto.Key{byte(i)}}, Bytes: proto.PageBytes}
		testutil.Check(t, busy.Begin(proto.Batch{Store: true, Requests: []proto.Request{request}}, func(proto.Grant) {}))
		testutil.Check(t, busy.End(t.Context(), []proto.Ending{{Lease: i + 1, Moved: true}}))
	}
	for heard := 0; receive[*socket.Event](slow).Kind != proto.Lost; heard++ {
		if heard == 2*stores-2 {
			t.Fatal("the server has queued every event")
		}
	}
}

// slowIndex never finishes listing the directory, and answers a probe only when it is let.
type slowIndex struct {
	vfs.OS
	listed, probed <-chan struct{}
}

func (s slowIndex) List(dir string) ([]string, error) {
	if strings.Contains(dir, "telpher-v") {
		<-s.listed
	}
	return s.OS.List(dir)
}

func (s slowIndex) Stat(path string) (vfs.Info, error) {
	if strings.HasSuffix(path, ".kv") {
		<-s.probed
	}
	return s.OS.Stat(path)
}

// A client that gives a slow lookup up releases its hold before the server has made it.
func TestReleaseOvertakesItsLookup(t *testing.T) {
	probed := make(chan struct{})
	system := slowIndex{listed: t.Context().Done(), probed: probed}
	s := servertest.Start(t, owner.Config{RAMBytes: ramBytes, Dirs: []string{t.TempDir()}, FS: system, Stall: time.Hour})
	p := connect(t, s)
	p.store(1, 1)
	slow := lookup(1, 7)
	slow.Keys = append(slow.Keys, proto.Key{2})
	p.send(slow)
	p.send(&socket.Release{Hold: 7})
	p.send(&socket.Ping{})
	testutil.Must(p.frames.Next())(t)
	close(probed)
	testutil.Must(p.frames.Next())(t)
	await(t, s, func(s proto.Stats) bool { return s.Holds == 0 })
}
