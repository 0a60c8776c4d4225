package etcd

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/etcdtest"
	"github.com/telpher-io/telpher/transfer"
)

// Both hold "hush", which no log or error may.
const (
	secret   = "hush-hush-hush-hush-hush-hush-hush"
	password = "hush-password"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A site is a server, and the log of all agents that use it.
type site struct {
	*testing.T
	server *etcdtest.Server
	opts   Options
	log    testutil.Log
}

func newSite(t *testing.T, server etcdtest.Options) *site {
	t.Parallel()
	return siteAt(t, etcdtest.Start(t, server))
}

func siteAt(t *testing.T, server *etcdtest.Server) *site {
	s := &site{T: t, server: server}
	s.opts = Options{
		Endpoints: []string{s.server.Endpoint}, TLS: s.server.TLS, TTL: 6 * time.Second,
		Logger: s.log.Logger(slog.LevelDebug),
	}
	t.Cleanup(func() { wantNoSecret(t, s.log.String()) })
	return s
}

// member is never dialled, so its port is only a label.
func (s *site) member(name string, port int) Member {
	return Member{name, testutil.Must(transfer.AddressFor(fmt.Sprintf("127.0.0.1:%d", port), secret))(s)}
}

func (s *site) join(m Member) *Group {
	s.Helper()
	g := testutil.Must(Join(s.Context(), s.opts, m.Name, m.Address))(s)
	s.Cleanup(func() { _ = g.Close(context.Background()) }) // Tests that care call Close themselves.
	return g
}

// await looks again only when the group says that it has changed.
func (s *site) await(g *Group, state error, want ...Member) {
	s.Helper()
	for deadline := time.After(time.Minute); ; {
		members, changed := g.Members()
		if errors.Is(g.Err(), state) && slices.Equal(members, want) {
			return
		}
		select {
		case <-changed:
		case <-deadline:
			s.Fatalf("%s has %v and error %v, want %v and %v\n%s", g.name, members, g.Err(), want, state, s.log.String())
		}
	}
}

func (s *site) wantMembers(g *Group, want ...Member) {
	s.Helper()
	if members, _ := g.Members(); !slices.Equal(members, want) {
		s.Fatalf("%s has %v, want %v", g.name, members, want)
	}
}

func (s *site) eventually(what string, happened func() bool) {
	s.Helper()
	if !testutil.Poll(time.Minute, happened) {
		s.Fatalf("still waiting for %s\n%s", what, s.log.String())
	}
}

// crash leaves the agent's lease behind.
func crash(g *Group) {
	g.stop()
	<-g.stopped
}

func wantNoSecret(t testing.TB, message string) {
	t.Helper()
	text := string(testutil.Must(testutil.Must(transfer.AddressFor("127.0.0.1:1", secret))(t).MarshalText())(t))
	for word := range strings.FieldsFuncSeq("hush "+text, func(r rune) bool { return strings.ContainsRune(" :/@?=#", r) }) {
		if (word == "hush" || len(word) >= 20) && strings.Contains(message, word) {
			t.Errorf("%q shows a secret", message)
		}
	}
}

func wantSafeError(t testing.TB, err, want error, word string) {
	t.Helper()
	testutil.WantError(t, err, want, word)
	wantNoSecret(t, err.Error())
}

func TestJoinAndLeave(t *testing.T) {
	s := newSite(t, etcdtest.Options{})
	s.opts.TTL = time.Hour
	a, b, c := s.member("a", 1), s.member("b ü", 2), s.member("c", 3)
	third, second, first := s.join(c), s.join(b), s.join(a)
	s.wantMembers(first, b, c)
	s.await(third, nil, a, b)

	_, changed := second.Members()
	testutil.Check(t, errors.Join(second.Close(t.Context()), second.Close(t.Context()), (*Group)(nil).Close(t.Context())))
	<-changed
	s.await(second, transfer.ErrClosed)
	s.await(first, nil, c)
}

func TestARestartAtTheSameAddressShows(t *testing.T) {
	s := newSite(t, etcdtest.Options{})
	s.opts.TTL = time.Hour
	b := s.member("b", 2)
	crash(s.join(b))
	watcher := s.join(s.member("a", 1))
	_, changed := watcher.Members()
	first := watcher.Instance(b.Name)
	s.join(b)
	<-changed
	if second := watcher.Instance(b.Name); first == "" || second == "" || second == first || watcher.Instance("c") != "" {
		t.Errorf("the instances are %q and %q", first, second)
	}
}

func TestDeadAgentExpires(t *testing.T) {
	s := newSite(t, etcdtest.Options{})
	a, b := s.member("a", 1), s.member("b", 2)
	second, first := s.join(b), s.join(a)
	s.wantMembers(first, b)
	crash(second)
	s.await(first, nil)
}

func TestOneName(t *testing.T) {
	s := newSite(t, etcdtest.Options{})
	s.opts.TTL = time.Hour
	w, older, newer, restarted := s.member("w", 1), s.member("a", 2), s.member("a", 3), s.member("a", 4)
	watcher, first, second := s.join(w), s.join(older), s.join(newer)
	s.await(watcher, nil, newer)
	s.await(first, ErrNameTaken, w)
	s.await(second, nil, w)

	testutil.Check(t, second.Close(t.Context()))
	s.await(watcher, nil, older)
	s.await(first, nil, w)

	crash(first)
	testutil.Check(t, s.join(restarted).Err())
	s.await(watcher, nil, restarted)
}

func TestJunkAndPages(t *testing.T) {
	s := newSite(t, etcdtest.Options{})
	client, a := s.server.Client(), s.member("a", 1)
	valid := string(testutil.Must(a.Address.MarshalText())(t))
	var want []Member
	for batch := range 11 {
		var puts []clientv3.Op
		for i := range 100 {
			want = append(want, Member{fmt.Sprintf("m%02d%02d", batch, i), a.Address})
			puts = append(puts, clientv3.OpPut(defaultPrefix+want[len(want)-1].Name+"/static", valid))
		}
		testutil.Must(client.Txn(t.Context()).Then(puts...).Commit())(t)
	}
	junk := func() {
		for key, value := range map[string]string{
			"": valid, "bare": valid, "inner/group/x": valid, "\xff\n/x": valid, "empty/x": "", "text/x": "no address", "bent/x": "\x00" + valid,
		} {
			testutil.Must(client.Put(t.Context(), defaultPrefix+key, value))(t)
		}
	}
	junk()
	g := s.join(a)
	s.wantMembers(g, want...)
	junk()
	testutil.Must(client.Put(t.Context(), defaultPrefix+"m0000/static", "no address any more"))(t)
	s.await(g, nil, want[1:]...)
	if !strings.Contains(s.log.String(), "keys=7") {
		t.Errorf("the log does not count the junk: %s", s.log.String())
	}
}

func TestPublishesAgain(t *testing.T) {
	s := newSite(t, etcdtest.Options{})
	client, g := s.server.Client(), s.join(s.member("a", 1))
	for _, undo := range []func(clientv3.LeaseID){
		func(lease clientv3.LeaseID) { testutil.Must(client.Revoke(t.Context(), lease))(t) },
		func(clientv3.LeaseID) { testutil.Must(client.Delete(t.Context(), g.key))(t) },
		func(clientv3.LeaseID) { testutil.Must(client.Put(t.Context(), g.key, "junk"))(t) },
	} {
		undo(clientv3.LeaseID(testutil.Must(client.Get(t.Context(), g.key))(t).Kvs[0].Lease))
		s.eventually("the key to be back", func() bool {
			keys := testutil.Must(client.Get(t.Context(), g.key))(t).Kvs
			return len(keys) == 1 && string(keys[0].Value) == g.value && keys[0].Lease != 0
		})
		s.await(g, nil)
	}
}

func TestCompactedWatch(t *testing.T) {
	s := newSite(t, etcdtest.Options{})
	a, b, c := s.member("a", 1), s.member("b", 2), s.member("c", 3)
	client, leaver, opts := s.server.Client(), s.join(b), s.opts
	opts.afterList = sync.OnceFunc(func() {
		testutil.Check(t, leaver.Close(t.Context()))
		s.join(c)
		testutil.Must(client.Compact(t.Context(), testutil.Must(client.Put(t.Context(), "elsewhere", ""))(t).Header.Revision))(t)
	})
	g := testutil.Must(Join(t.Context(), opts, a.Name, a.Address))(t)
	s.await(g, nil, c)
	testutil.Check(t, g.Close(t.Context()))
	if !strings.Contains(s.log.String(), "compacted") {
		t.Errorf("the watch was not compacted: %s", s.log.String())
	}
}

func TestOutages(t *testing.T) {
	for name, begin := range map[string]func(s *site, backup string) (end func()){
		"restart": func(s *site, _ string) func() { s.server.Kill(); return s.server.Restart },
		"wiped":   func(s *site, _ string) func() { s.server.Wipe(); return s.server.Restart },
		"frozen":  func(s *site, _ string) func() { return s.server.Freeze() },
		"restored": func(s *site, backup string) func() {
			s.server.Wipe()
			testutil.Check(s, os.CopyFS(s.server.DataDir(), os.DirFS(backup)))
			return s.server.Restart
		},
	} {
		t.Run(name, func(t *testing.T) {
			s, backup := newSite(t, etcdtest.Options{}), t.TempDir()
			a, b, c, d := s.member("a", 1), s.member("b", 2), s.member("c", 3), s.member("d", 4)
			first, second := s.join(a), s.join(b)
			if name == "restored" {
				thaw := s.server.Freeze()
				testutil.Check(t, os.CopyFS(backup, os.DirFS(s.server.DataDir())))
				thaw()
			}
			third := s.join(c)
			s.await(first, nil, b, c)

			end := begin(s, backup)
			s.await(first, ErrUnavailable, b, c)
			crash(third)
			end()
			s.await(first, nil, b)
			s.await(second, nil, a)
			s.await(s.join(d), nil, a, b)
			s.await(first, nil, b, d)
		})
	}
}

func TestMembersOutlastAnEmptyEtcd(t *testing.T) {
	s := newSite(t, etcdtest.Options{})
	s.opts.TTL = time.Hour
	a, b := s.member("a", 1), s.member("b", 2)
	crash(s.join(b))
	g := s.join(a)
	s.server.Wipe()
	s.await(g, ErrUnavailable, b)
	s.server.Restart()
	s.await(g, nil, b)
}

func TestServerStartsLater(t *testing.T) {
	s := newSite(t, etcdtest.Options{})
	a, b := s.member("a", 1), s.member("b", 2)
	early := s.join(s.member("early", 3))
	s.server.Wipe()
	wantSafeError(t, early.Close(t.Context()), ErrUnavailable, "connection refused")
	first, second := s.join(a), s.join(b)
	wantSafeError(t, first.Err(), ErrUnavailable, "connection refused")
	s.server.Restart()
	s.await(first, nil, b)
	s.await(second, nil, a)
}

func TestJoinEndsWithItsContext(t *testing.T) {
	s := newSite(t, etcdtest.Options{})
	defer s.server.Freeze()()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err := Join(ctx, s.opts, "a", s.member("a", 1).Address)
	wantSafeError(t, err, context.DeadlineExceeded, s.server.Endpoint)
	wantSafeError(t, s.join(s.member("a", 1)).Err(), ErrUnavailable, "no answer within 5s")
}
