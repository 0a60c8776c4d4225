package monitor

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/telpher-io/telpher/internal/kvcache/session"
)

// A family is one metric. A name that ends in _total is a counter.
type family struct {
	name, help string
	// label is the name of its one label, and values has a figure for each value of that.
	label  string
	values values
}

type values map[string]int64

func families(s session.Stats) []family {
	return []family{
		{"hits_total", "Keys that lookups found.", "tier", values{"ram": s.RAMHits, "disk": s.DiskHits}},
		{"misses_total", "Keys that lookups did not find.", "", values{"": s.Misses}},
		{"moved_bytes_total", "Bytes moved between the arena and devices (load, store) or files (read, write).", "operation",
			values{"load": s.LoadedBytes, "store": s.StoredBytes, "read": s.ReadBytes, "write": s.WrittenBytes}},
		{"evictions_total", "Chunks evicted.", "tier", values{"ram": s.RAMEvictions, "disk": s.DiskEvictions}},
		{"dropped_parts_total", "Parts that a tier had no room, time or write budget for.", "tier", values{"ram": s.DroppedStores, "disk": s.DroppedWrites}},
		{"damaged_parts_total", "Parts refused because their file was corrupt or missing.", "cause", values{"corrupt": s.CorruptParts, "missing": s.MissingParts}},
		{"io_errors_total", "Reads and writes that failed or never returned.", "operation", values{"read": s.FailedReads, "write": s.FailedWrites}},
		{"chunks", "Chunks that lookups can find, once for each layout group.", "", values{"": s.Chunks}},
		{"used_bytes", "Space in use.", "tier", values{"ram": s.RAMBytes, "disk": s.DiskBytes}},
		{"capacity_bytes", "The cap of each tier.", "tier", values{"ram": s.RAMCapacityBytes, "disk": s.DiskCapacityBytes}},
		{"unwritten_bytes", "Bytes in the arena that wait for their files.", "", values{"": s.UnwrittenBytes}},
		{"queued_parts", "Parts that wait for room in the arena, or for their files.", "operation",
			values{"load": s.QueuedLoads, "store": s.QueuedStores, "write": s.QueuedWrites}},
		{"holds", "Holds that are neither released nor expired.", "", values{"": s.Holds}},
		{"clients", "Connected clients.", "", values{"": s.Clients}},
		{"directories", "Directories in each state.", "state",
			values{"up": s.Dirs - s.DirsDown - s.DirsIndexing, "indexing": s.DirsIndexing, "down": s.DirsDown}},
	}
}

// A collector takes the owner's figures once for each scrape, so that they agree with each other.
type collector func() session.Stats

func (c collector) Describe(descriptions chan<- *prometheus.Desc) {
	prometheus.DescribeByCollect(c, descriptions)
}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	for _, f := range families(c()) {
		kind := prometheus.GaugeValue
		if strings.HasSuffix(f.name, "_total") {
			kind = prometheus.CounterValue
		}
		description := prometheus.NewDesc("telpher_"+f.name, f.help, strings.Fields(f.label), nil)
		for label, value := range f.values {
			metrics <- prometheus.MustNewConstMetric(description, kind, float64(value), strings.Fields(label)...)
		}
	}
}
