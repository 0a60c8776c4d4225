package kvcache_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

func TestATenantsDay(t *testing.T) {
	onHost(t, func(s *site) {
		alice, bob := kvcache.TenantOf("alice"), kvcache.TenantOf("bob")
		options := kvcache.Options{CapacityBytes: 8 * MiB, Quotas: map[kvcache.Tenant]kvcache.Quota{alice: {DiskBytes: MiB, Label: "first"}}}
		s.openDir(options)
		e, keys := s.attach(model(), 0, 8), prompt("a", 4)
		store := func(tenant kvcache.Tenant, keys []kvcache.Key) {
			testutil.Must(e.tryStore(keys, kvcache.JobOptions{Wait: true, Tenant: tenant}))(s)
			s.flush()
		}
		find := func(tenant kvcache.Tenant) string {
			m := e.lookup(keys, kvcache.LookupOptions{Tenant: tenant})
			return fmt.Sprintf("%v %v", m.Tiers, m.Miss)
		}
		prefix := kvcache.Prefix{Keys: keys, Tenant: alice}
		store(alice, keys)
		testutil.Equal(s, "another tenant's lookup", find(bob), "[] never_stored")
		store(bob, keys)
		testutil.Equal(s, "pinned", testutil.Must(e.namespace.Pin(s.Context(), prefix, time.Hour))(s).Chunks, 4)

		s.openDir(options)
		e.reattach()
		for n := range 8 {
			store(alice, prompt(fmt.Sprint(n), 8))
		}
		testutil.Equal(s, "prefetched", testutil.Must(e.namespace.Prefetch(s.Context(), prefix))(s).Chunks, 4)
		testutil.Equal(s, "after a restart and a flood", find(alice), "[ram ram ram ram] none")
		chunks := e.chunks(keys)
		e.compute(nil)
		testutil.Must(testutil.Must(e.worker.Load(s.Context(), chunks, kvcache.JobOptions{Tenant: alice, Saves: 2 * time.Second}))(s).Wait(s.Context()))(s)
		e.verify(chunks)
		status := testutil.Must(s.cache.Status(s.Context()))(s)
		first := status.Tenants[0]
		testutil.Equal(s, "the status", fmt.Sprintln(status.Clients, status.Models[0].Model, first.Label, first.Pins, first.HitRate, first.SavedSeconds, first.DiskBytes <= MiB), "0 model first 4 1 2 true\n")

		erased := testutil.Must(s.cache.Forget(s.Context(), kvcache.Erasure{Selection: kvcache.Selection{Tenant: &alice}}))(s)
		testutil.Equal(s, "chunks erased", erased.Chunks, first.Chunks)
		testutil.Equal(s, "afterwards", find(alice)+find(bob), "[] forgotten[disk disk disk disk] none")
		testutil.Equal(s, "warmed", testutil.Must(s.cache.Prefetch(s.Context(), kvcache.Selection{Model: "model"}))(s).Chunks, 4)
	})
}

func TestSteeringRefusesMistakes(t *testing.T) {
	onHost(t, func(s *site) {
		s.open(kvcache.Options{})
		e, ctx, keys := s.attach(model(), 0, 1), s.Context(), prompt("a", 1)
		forget := func(what kvcache.Erasure) error { return testutil.ErrOf(s.cache.Forget(ctx, what)) }
		open := func(q kvcache.Quota) error {
			return testutil.ErrOf(kvcache.Open(ctx, kvcache.Options{RAMBytes: MiB, Quotas: map[kvcache.Tenant]kvcache.Quota{{1}: q}}))
		}
		testutil.WantErrors(s.T, kvcache.ErrInvalid, map[string]error{
			"a tenant, a model or everything": forget(kvcache.Erasure{}),
			"cannot be narrowed":              forget(kvcache.Erasure{All: true, Selection: kvcache.Selection{Model: "m"}}),
			"first 16 digits":                 forget(kvcache.Erasure{Selection: kvcache.Selection{Identities: []string{"abcd"}}}),
			"not by key":                      forget(kvcache.Erasure{All: true, Selection: kvcache.Selection{Keys: keys}}),
			"a pin for -1s":                   testutil.ErrOf(e.namespace.Pin(ctx, kvcache.Prefix{Keys: keys}, -time.Second)),
			"a priority for 0s":               testutil.ErrOf(e.namespace.Lookup(ctx, keys, kvcache.LookupOptions{Priority: kvcache.High})),
			"a time to live of 60ns":          testutil.ErrOf(e.worker.Store(ctx, e.chunks(keys), kvcache.JobOptions{TTL: 60})),
			"no directory for it to cap":      open(kvcache.Quota{DiskBytes: MiB}),
			"the label":                       open(kvcache.Quota{Label: "a\"b"}),
			"a quota of -1":                   open(kvcache.Quota{RAMBytes: -1}),
		})
	})
}
