package monitor

import (
	"fmt"
	"maps"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

// scrape returns each metric that has a tier, by name and tier.
func scrape(t *testing.T, stats proto.Stats) map[string]float64 {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(collector(func() proto.Stats { return stats }))
	figures := map[string]float64{}
	for _, family := range testutil.Must(registry.Gather())(t) {
		for _, m := range family.GetMetric() {
			if labels := m.GetLabel(); len(labels) == 1 && labels[0].GetName() == "tier" {
				figures[fmt.Sprint(family.GetName(), " ", labels[0].GetValue())] = m.GetGauge().GetValue() + m.GetCounter().GetValue()
			}
		}
	}
	return figures
}

func TestMetricsOfEachTier(t *testing.T) {
	figures := scrape(t, proto.Stats{
		Shared: proto.TierStats{Enabled: true, Hits: 2, UsedBytes: 3, Members: 4, MembersStale: true},
		S3:     proto.TierStats{Enabled: true, Down: true, Hits: 5, FailedLookups: 6, WrittenBytes: 7},
	})
	if _, shown := figures["telpher_tier_up peer"]; shown {
		t.Error("a tier that the server lacks is shown")
	}
	if _, shown := figures["telpher_tier_up s3"]; !shown {
		t.Error("a tier that is down is not shown")
	}
	maps.DeleteFunc(figures, func(_ string, figure float64) bool { return figure == 0 })
	want := map[string]float64{
		"telpher_tier_up shared": 1, "telpher_hits_total shared": 2, "telpher_used_bytes shared": 3, "telpher_tier_members shared": 4,
		"telpher_tier_members_stale shared": 1,
		"telpher_hits_total s3":             5, "telpher_tier_lookup_errors_total s3": 6, "telpher_tier_written_bytes_total s3": 7,
	}
	if !maps.Equal(figures, want) {
		t.Errorf("got %v, want %v", figures, want)
	}
}
