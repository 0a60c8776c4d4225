package main

import (
	"testing"

	"github.com/telpher-io/telpher/cmd/telpher/internal/launch"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

func TestTheStricterOfTwoEnginesLimitsHold(t *testing.T) {
	a := "tenant=tag:" + kvcache.TenantOf("a").String()
	for _, c := range []struct{ newerTTL, newer, olderTTL, older, wantTTL, want string }{
		{"", "", "1h", "ram=1MiB", "1h", "ram=1MiB"},
		{"7d", "ram=2MiB", "1h", "ram=1MiB", "1h", "ram=1MiB"},
		{"1h", "", "7d", "", "1h0m0s", ""},
		{"", a + ",ram=9B,disk=5B", "", "tenant=a,ram=7B,label=x;", "", a + ",ram=7B,disk=5B,label=x"},
		{"", "tenant=a,ttl=7d", "1h", "ram=3B", "1h0m0s", "ram=3B;" + a + ",ram=3B"},
		{"", "disk=4B", "1h", "tenant=a,ttl=2h", "1h0m0s", "disk=4B;" + a + ",disk=4B,ttl=2h0m0s"},
		{"", "nonsense", "1h", "", "", "nonsense"},
	} {
		got := stricterLimits(launch.Limits{TTL: c.newerTTL, Quotas: c.newer}, launch.Limits{TTL: c.olderTTL, Quotas: c.older})
		testutil.Equal(t, "the limits", got, launch.Limits{TTL: c.wantTTL, Quotas: c.want})
	}
}

func TestALaterRunLoosensNoLimitOfAnEarlierOne(t *testing.T) {
	dir := t.TempDir()
	first := launchEngine(t, "--ram=1MiB", "--dir", dir, "--ttl=1h", "--quota=tenant=a,label=a")
	launchEngine(t, "--ram=1MiB", "--dir", dir, "--ttl=7d", "--quota=tenant=b,label=b")
	ttls := map[string]float64{}
	testutil.Check(t, ServerFlag{first.socket}.use(t.Context(), func(cache *kvcache.Cache) error {
		status, err := cache.Status(t.Context())
		for _, tenant := range status.Tenants {
			ttls[tenant.Label] = tenant.TTLSeconds
		}
		return err
	}))
	testutil.Equal(t, "the tenants' times to live", [2]float64{ttls["a"], ttls["b"]}, [2]float64{3600, 3600})
}
