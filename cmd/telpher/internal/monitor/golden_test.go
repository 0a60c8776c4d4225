package monitor

import (
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

func TestGoldenMetrics(t *testing.T) {
	m := testutil.Must(Start(t.Context(), "127.0.0.1:0", slog.New(slog.DiscardHandler)))(t)
	defer m.Close()
	var stats proto.Stats
	stats.Peer.Enabled, stats.Shared.Enabled, stats.S3.Enabled = true, true, true
	m.Watch(t.Context(), func() proto.Stats { return stats })
	cache := testutil.Must(owner.Open(t.Context(), owner.Config{RAMBytes: 1 << 20, Dirs: []string{t.TempDir()}, Quotas: map[proto.Tenant]proto.Quota{
		proto.TenantOf("a salt"): {RAMBytes: 1 << 19, DiskBytes: 1 << 20, Label: "LABEL"},
	}}))(t)
	defer cache.Close(t.Context())
	m.WatchTenants(cache.Status)
	for _, stage := range []owner.Stage{
		owner.StageLookup, owner.StageLoadWait, owner.StageLoadMove, owner.StageStoreWait, owner.StageStoreMove,
		owner.StageWriteQueue, owner.StageRead, owner.StageWrite, owner.StageChecksum,
	} {
		m.Observe(stage, 0)
	}
	var lines []string
	page := metricsIntroduction
	for _, family := range testutil.Must(m.registry.Gather())(t) {
		if !strings.HasPrefix(family.GetName(), "telpher_") {
			continue
		}
		labels := map[string][]string{}
		for _, metric := range family.GetMetric() {
			line := family.GetName()
			for _, label := range metric.GetLabel() {
				labels[label.GetName()] = append(labels[label.GetName()], label.GetValue())
				line += fmt.Sprintf(" %s=%s", label.GetName(), label.GetValue())
			}
			lines = append(lines, line+" "+strings.ToLower(family.GetType().String()))
		}
		if family.GetHelp() == "" {
			t.Errorf("%s has no help", family.GetName())
		}
		page += fmt.Sprintf("| `%s` | %s | %s |\n", family.GetName(), describeLabels(labels), family.GetHelp())
	}
	testutil.Golden(t, "metrics.txt", lines)
	testutil.GoldenPage(t, "metrics.md", page)
}

const metricsIntroduction = `# The server's metrics

With its flag --metrics, a server has these beside Prometheus's usual ones. The engines have [their own](connector.md#metrics).
A part is one rank's share of a chunk. Sizes are of compressed bytes, unless they are called plain. A tenant is shown by its quota's label, or else its tag.

| metric | labels | meaning |
|---|---|---|
`

func describeLabels(labels map[string][]string) string {
	var all []string
	for _, name := range slices.Sorted(maps.Keys(labels)) {
		if values := slices.Compact(slices.Sorted(slices.Values(labels[name]))); name == "tenant" {
			all = append(all, "`tenant`")
		} else {
			all = append(all, fmt.Sprintf("`%s`: %s", name, strings.Join(values, ", ")))
		}
	}
	return strings.Join(all, "; ")
}
