package monitor

import (
	"cmp"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("telpher_"+name, help, labels, nil)
}

var (
	tenantChunks = describe("tenant_chunks", "A tenant's chunks on this host.", "tenant")
	tenantUsed   = describe("tenant_used_bytes", "Space that a tenant's chunks take.", "tenant", "tier")
	tenantQuota  = describe("tenant_quota_bytes", "A tenant's quota, where it has one.", "tenant", "tier")
	tenantPinned = describe("tenant_pinned_bytes", "Space that a tenant's pinned chunks take.", "tenant")
	tenantHits   = describe("tenant_hits_total", "Keys that a tenant's lookups found.", "tenant")
	tenantMisses = describe("tenant_misses_total", "Keys that a tenant's lookups did not find.", "tenant")
	tenantSaved  = describe("tenant_saved_seconds_total", "Time that a tenant's loads have saved, as far as their engines have said.", "tenant")
	missReasons  = describe("missed_lookups_total", "Lookups that ended at a miss, by its reason.", "reason")
)

// A tenantCollector has a label for each tenant that a quota names, one for the chunks without a tenant, and one for all others together. So no request can add one.
type tenantCollector func() proto.Status

// WatchTenants starts reporting an owner's tenants, and why its lookups miss.
func (m *Monitor) WatchTenants(status func() proto.Status) {
	m.registry.MustRegister(tenantCollector(status))
}

func (tenantCollector) Describe(descriptions chan<- *prometheus.Desc) {
	for _, d := range []*prometheus.Desc{tenantChunks, tenantUsed, tenantQuota, tenantPinned, tenantHits, tenantMisses, tenantSaved, missReasons} {
		descriptions <- d
	}
}

func (c tenantCollector) Collect(metrics chan<- prometheus.Metric) {
	status := c()
	gauge := func(d *prometheus.Desc, value int64, labels ...string) {
		metrics <- prometheus.MustNewConstMetric(d, prometheus.GaugeValue, float64(value), labels...)
	}
	counter := func(d *prometheus.Desc, value float64, label string) {
		metrics <- prometheus.MustNewConstMetric(d, prometheus.CounterValue, value, label)
	}
	usage := func(tenant string, u proto.Usage) {
		gauge(tenantChunks, u.Chunks, tenant)
		gauge(tenantUsed, u.RAMBytes, tenant, proto.RAM.String())
		gauge(tenantUsed, u.DiskBytes, tenant, proto.Disk.String())
		counter(tenantHits, float64(u.Hits), tenant)
		counter(tenantMisses, float64(u.Misses), tenant)
		counter(tenantSaved, u.SavedSeconds, tenant)
	}
	usage("unnamed", status.Unnamed)
	for _, t := range status.Tenants {
		if !t.Named && t.Tenant != (proto.Tenant{}).String() {
			continue
		}
		tenant := cmp.Or(t.Label, t.Tenant)
		usage(tenant, t.Usage)
		gauge(tenantPinned, t.PinnedBytes, tenant)
		for tier, bytes := range map[proto.Tier]int64{proto.RAM: t.RAMQuotaBytes, proto.Disk: t.DiskQuotaBytes} {
			if bytes > 0 {
				gauge(tenantQuota, bytes, tenant, tier.String())
			}
		}
	}
	for reason, count := range status.Misses {
		counter(missReasons, float64(count), reason)
	}
}
