package monitor

import (
	"reflect"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A sample is one figure of a metric. Its label is like "tier=ram", or empty.
type sample struct {
	name, label string
	figure      int64
}

// samples returns the figures that the fields' tags name, and the two that follow from others.
func samples(s proto.Stats) []sample {
	all := append(tagged(s, proto.NoTier), sample{"directories", "state=up", s.Dirs - s.DirsDown - s.DirsIndexing})
	for tier := proto.Peer; tier < proto.Tiers; tier++ {
		if b := s.Backend(tier); b.Enabled {
			all = append(all, sample{"tier_up", "tier=" + tier.String(), oneIf(!b.Down)})
			all = append(all, tagged(*b, tier)...)
		}
	}
	return all
}

// tagged reads the fields of Stats, or those of a tier's TierStats.
func tagged(stats any, tier proto.Tier) (all []sample) {
	fields := reflect.ValueOf(stats)
	for _, field := range reflect.VisibleFields(fields.Type()) {
		name, label, _ := strings.Cut(field.Tag.Get("metric"), " ")
		if only := field.Tag.Get("only"); name == "" || name == "-" || only != "" && only != tier.String() {
			continue
		}
		if tier != proto.NoTier {
			label = "tier=" + tier.String()
		}
		switch figure := fields.FieldByIndex(field.Index).Interface().(type) {
		case bool:
			all = append(all, sample{name, label, oneIf(figure)})
		case int64:
			all = append(all, sample{name, label, figure})
		}
	}
	return all
}

func oneIf(condition bool) int64 {
	if condition {
		return 1
	}
	return 0
}

// A collector takes the owner's figures once for each scrape, so that they agree with each other.
type collector func() proto.Stats

func (c collector) Describe(descriptions chan<- *prometheus.Desc) {
	prometheus.DescribeByCollect(c, descriptions)
}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	for _, s := range samples(c()) {
		kind := prometheus.GaugeValue
		if strings.HasSuffix(s.name, "_total") {
			kind = prometheus.CounterValue
		}
		label, value, _ := strings.Cut(s.label, "=")
		description := prometheus.NewDesc("telpher_"+s.name, proto.MetricHelp[s.name], strings.Fields(label), nil)
		metrics <- prometheus.MustNewConstMetric(description, kind, float64(s.figure), strings.Fields(value)...)
	}
}
