package monitor

import (
	"fmt"
	"log/slog"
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
	for _, family := range testutil.Must(m.registry.Gather())(t) {
		if !strings.HasPrefix(family.GetName(), "telpher_") {
			continue
		}
		for _, metric := range family.GetMetric() {
			line := family.GetName()
			for _, label := range metric.GetLabel() {
				line += fmt.Sprintf(" %s=%s", label.GetName(), label.GetValue())
			}
			lines = append(lines, line+" "+strings.ToLower(family.GetType().String()))
		}
	}
	testutil.Golden(t, "metrics.txt", lines)
}
