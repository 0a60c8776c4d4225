package etcd

import (
	"crypto/tls"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/etcdtest"
	"github.com/telpher-io/telpher/transfer"
)

func TestTLSAndAuthentication(t *testing.T) {
	s := newSite(t, etcdtest.Options{TLS: true})
	s.server.RequireUser("agent", password, "/ours/")
	s.opts.Username, s.opts.Password, s.opts.Prefix = "agent", password, "/ours"
	a, b := s.member("a", 1), s.member("b", 2)
	for cause, change := range map[string]func(*Options){
		"invalid user ID or password": func(o *Options) { o.Password += "2" },
		"etcdserver: permission":      func(o *Options) { o.Username, o.Password = "", "" },
		"permission denied":           func(o *Options) { o.Prefix = "/theirs" },
		"unknown authority":           func(o *Options) { o.TLS = nil },
		// Under TLS 1.3 the server's refusal races with the client's first write.
		"remote error: tls": func(o *Options) { o.TLS = &tls.Config{RootCAs: o.TLS.RootCAs, MaxVersion: tls.VersionTLS12} },
	} {
		opts := s.opts
		change(&opts)
		_, err := Join(t.Context(), opts, a.Name, a.Address)
		wantSafeError(t, err, ErrRefused, cause)
	}
	first, second := s.join(a), s.join(b)
	s.await(first, nil, b)

	// A restart voids the clients' tokens.
	s.server.Kill()
	s.await(first, ErrUnavailable, b)
	s.server.Restart()
	s.await(first, nil, b)
	testutil.Check(t, second.Close(t.Context()))
	s.await(first, nil)
}

func TestOneEndpointOfTwoIsDown(t *testing.T) {
	s := newSite(t, etcdtest.Options{})
	dead := etcdtest.Start(t, etcdtest.Options{})
	dead.Kill()
	s.opts.Endpoints = []string{dead.Endpoint, strings.TrimPrefix(s.server.Endpoint, "http://")}
	a := s.member("a", 1)
	testutil.Check(t, s.join(a).Err())
	s.wantMembers(s.join(s.member("b", 2)), a)
}

func TestBadInput(t *testing.T) {
	s := newSite(t, etcdtest.Options{})
	address, host := s.member("a", 1).Address, strings.TrimPrefix(s.server.Endpoint, "http://")
	for cause, change := range map[string]func(*Options){
		"TTL of -1ns":            func(o *Options) { o.TTL = -1 },
		"only one is set":        func(o *Options) { o.Password = password },
		"give those as options":  func(o *Options) { o.Endpoints = []string{"http://agent:" + password + "@" + host} },
		"endpoint 2: want host":  func(o *Options) { o.Endpoints = []string{host, "agent:" + password} },
		"endpoint 1: want host":  func(o *Options) { o.Endpoints = []string{host + "/v3"} },
		`not "htp://x:1"`:        func(o *Options) { o.Endpoints = []string{"htp://x:1"} },
		"differ in their use":    func(o *Options) { o.Endpoints = []string{host, "https://" + host} },
		"would not use the TLS ": func(o *Options) { o.TLS = &tls.Config{} },
	} {
		opts := s.opts
		change(&opts)
		_, err := Join(t.Context(), opts, "a", address)
		wantSafeError(t, err, transfer.ErrInvalid, cause)
	}
	for _, name := range []string{"", "a/b", "a\n", "\xff", strings.Repeat("x", 256)} {
		_, err := Join(t.Context(), s.opts, name, address)
		wantSafeError(t, err, transfer.ErrInvalid, "the name")
	}
	_, err := Join(t.Context(), s.opts, "a", transfer.Address{})
	wantSafeError(t, err, transfer.ErrInvalid, "the address")
}

func TestClusterWithASilentMember(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.StartCluster(t, 3, etcdtest.Options{})
	s := siteAt(t, cluster[0])
	// With leases this long, only the connection can show that a member is silent.
	s.opts.TTL, s.opts.Endpoints = time.Hour, []string{cluster[0].Endpoint, cluster[1].Endpoint, cluster[2].Endpoint}
	late := s.member("b", 2)
	var watchers []*Group
	for i := range 12 {
		// Each watches through a member of its own choice.
		s.opts.Prefix = fmt.Sprint("/", i)
		watchers = append(watchers, s.join(s.member("a", 1)))
	}
	defer cluster[0].Freeze()()
	for i := range watchers {
		s.opts.Prefix = fmt.Sprint("/", i)
		s.join(late)
	}
	for _, g := range watchers {
		s.await(g, nil, late)
	}
	// Without a majority there is no leader.
	defer cluster[1].Freeze()()
	s.await(watchers[0], ErrUnavailable, late)
}
