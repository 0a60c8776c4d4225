package monitor

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A family is one metric. A name that ends in _total is a counter.
type family struct {
	name, help string
	// label is the name of its one label, and values has a figure for each value of that.
	label  string
	values values
}

type values map[string]int64

func families(s proto.Stats) []family {
	return append(backendFamilies(s), []family{
		{"hits_total", "Keys that lookups found.", "tier",
			withBackends(s, values{"ram": s.RAMHits, "disk": s.DiskHits}, func(b backend) int64 { return b.Hits })},
		{"misses_total", "Keys that lookups did not find.", "", values{"": s.Misses}},
		{"moved_bytes_total", "Bytes moved between the arena and devices (load, store) or files (read, write), or to peers (serve).", "operation",
			values{"load": s.LoadedBytes, "store": s.StoredBytes, "read": s.ReadBytes, "write": s.WrittenBytes, "serve": s.ServedBytes}},
		{"evictions_total", "Chunks evicted.", "tier",
			withShared(s, values{"ram": s.RAMEvictions, "disk": s.DiskEvictions}, s.Shared.Evictions)},
		{"dropped_parts_total", "Parts that a tier had no room, time or write budget for.", "tier",
			withBackends(s, values{"ram": s.DroppedStores, "disk": s.DroppedWrites}, func(b backend) int64 { return b.DroppedWrites })},
		{"damaged_parts_total", "Parts refused because their file was corrupt or missing.", "cause", values{"corrupt": s.CorruptParts, "missing": s.MissingParts}},
		{"io_errors_total", "Reads and writes that failed or never returned.", "operation", values{"read": s.FailedReads, "write": s.FailedWrites}},
		{"chunks", "Chunks that lookups can find, once for each layout group.", "", values{"": s.Chunks}},
		{"used_bytes", "Space in use.", "tier", withShared(s, values{"ram": s.RAMBytes, "disk": s.DiskBytes}, s.Shared.UsedBytes)},
		{"capacity_bytes", "The cap of each tier.", "tier",
			withShared(s, values{"ram": s.RAMCapacityBytes, "disk": s.DiskCapacityBytes}, s.Shared.CapacityBytes)},
		{"unwritten_bytes", "Bytes in the arena that wait to be written, once for each tier.", "", values{"": s.UnwrittenBytes}},
		{"queued_parts", "Parts that wait for room in the arena, or for their files.", "operation",
			values{"load": s.QueuedLoads, "store": s.QueuedStores, "write": s.QueuedWrites}},
		{"holds", "Holds that are neither released nor expired.", "", values{"": s.Holds}},
		{"clients", "Connected clients.", "", values{"": s.Clients}},
		{"directories", "Directories in each state.", "state",
			values{"up": s.Dirs - s.DirsDown - s.DirsIndexing, "indexing": s.DirsIndexing, "down": s.DirsDown}},
	}...)
}

type backend = *proto.TierStats

// backendFamilies have a value for each of the tiers peer, shared and s3 that the server has.
func backendFamilies(s proto.Stats) []family {
	each := func(name, help string, figure func(backend) int64) family {
		return family{"tier_" + name, help, "tier", withBackends(s, values{}, figure)}
	}
	return []family{
		each("up", "1 while the tier works, and 0 while it gives only misses.", func(b backend) int64 { return oneIf(!b.Down) }),
		each("members", "Peers, or owners of the shared directory, that this host knows of.", func(b backend) int64 { return b.Members }),
		each("members_down", "Those of the members that do not answer.", func(b backend) int64 { return b.MembersDown }),
		each("members_stale", "1 while this host is out of touch with etcd, or with the shared directory's accounts.",
			func(b backend) int64 { return oneIf(b.MembersStale) }),
		each("lookups_total", "Lookups put to the tier.", func(b backend) int64 { return b.Lookups }),
		each("lookup_errors_total", "Lookups that got an error, or no whole answer in time.", func(b backend) int64 { return b.FailedLookups }),
		each("read_bytes_total", "Bytes read from the tier into the arena.", func(b backend) int64 { return b.ReadBytes }),
		each("written_bytes_total", "Bytes written to the tier.", func(b backend) int64 { return b.WrittenBytes }),
		each("unwritten_bytes", "Bytes in the arena that wait for the tier.", func(b backend) int64 { return b.UnwrittenBytes }),
		each("read_errors_total", "Reads that failed or never returned.", func(b backend) int64 { return b.FailedReads }),
		each("write_errors_total", "Writes that failed or never returned.", func(b backend) int64 { return b.FailedWrites }),
		each("corrupt_parts_total", "Parts refused as damaged.", func(b backend) int64 { return b.CorruptParts }),
		each("missing_parts_total", "Parts that had gone since their lookup.", func(b backend) int64 { return b.MissingParts }),
	}
}

func oneIf(condition bool) int64 {
	if condition {
		return 1
	}
	return 0
}

func withBackends(s proto.Stats, v values, figure func(backend) int64) values {
	for kind := proto.Peer; kind < proto.Tiers; kind++ {
		if b := s.Backend(kind); b.Enabled {
			v[kind.String()] = figure(b)
		}
	}
	return v
}

func withShared(s proto.Stats, v values, figure int64) values {
	if s.Shared.Enabled {
		v[proto.Shared.String()] = figure
	}
	return v
}

// A collector takes the owner's figures once for each scrape, so that they agree with each other.
type collector func() proto.Stats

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
