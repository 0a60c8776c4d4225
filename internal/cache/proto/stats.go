package proto

// To add a figure, add a field with a comment and a metric tag, and run `go generate ./internal/mirrorgen`.
// The field's name is also its JSON key on the socket, and in snake case its name in C and Python.
//
// A tag has the metric's name, which ends in _total for a counter, and may have one label.
// Those of TierStats get the label tier, and with only:"shared" no other tier has them.
// The tag "-" is for a field that is not a metric by itself.

// Stats describes the whole cache: through a server, that is every client's use of it.
// A part is one rank's share of a chunk in one group. Totals count from the cache's start.
// Bytes are counted as they are stored, which may be compressed, unless they are called plain.
type Stats struct {
	// Chunks is how many can be found now. A chunk counts once for each of its groups.
	Chunks int64 `metric:"chunks"`
	// RAMBytes is the space in use in RAM.
	RAMBytes int64 `metric:"used_bytes tier=ram"`
	// RAMPlainBytes is the space that the same chunks would take without compression.
	RAMPlainBytes int64 `metric:"used_plain_bytes tier=ram"`
	// RAMCapacityBytes is the cap on RAMBytes.
	RAMCapacityBytes int64 `metric:"capacity_bytes tier=ram"`
	// DiskBytes is the space in use in the directories.
	DiskBytes int64 `metric:"used_bytes tier=disk"`
	// DiskCapacityBytes is the cap on DiskBytes.
	DiskCapacityBytes int64 `metric:"capacity_bytes tier=disk"`
	// UnwrittenBytes are in RAM and wait to be written. A part counts once for each tier that it waits for.
	UnwrittenBytes int64 `metric:"unwritten_bytes"`
	// QueuedLoads are parts that wait for room in RAM, or for their files to be read.
	QueuedLoads int64 `metric:"queued_parts operation=load"`
	// QueuedStores are parts that wait for room in RAM.
	QueuedStores int64 `metric:"queued_parts operation=store"`
	// QueuedWrites are parts that wait for their files to be written.
	QueuedWrites int64 `metric:"queued_parts operation=write"`
	// Holds are those that are neither released nor expired.
	Holds int64 `metric:"holds"`
	// Clients are those connected now.
	Clients int64 `metric:"clients"`
	// Dirs is the number of directories, in any state.
	Dirs int64 `metric:"-"`
	// DirsDown of them give only misses.
	DirsDown int64 `metric:"directories state=down"`
	// DirsIndexing of them are still being scanned.
	DirsIndexing int64 `metric:"directories state=indexing"`

	// RAMHits are the keys that lookups have found in RAM.
	RAMHits int64 `metric:"hits_total tier=ram"`
	// DiskHits are the keys that lookups have found in a directory.
	DiskHits int64 `metric:"hits_total tier=disk"`
	// Misses are the keys that lookups have not found.
	Misses int64 `metric:"misses_total"`
	// LoadedBytes are the plain bytes that have moved from RAM to devices.
	LoadedBytes int64 `metric:"moved_bytes_total operation=load"`
	// StoredBytes are the plain bytes that have moved from devices to RAM.
	StoredBytes int64 `metric:"moved_bytes_total operation=store"`
	// ReadBytes have moved from files to RAM.
	ReadBytes int64 `metric:"moved_bytes_total operation=read"`
	// WrittenBytes have moved from RAM to files.
	WrittenBytes int64 `metric:"moved_bytes_total operation=write"`
	// RAMEvictions are the chunks that have been evicted from RAM.
	RAMEvictions int64 `metric:"evictions_total tier=ram"`
	// DiskEvictions are the chunks that have been evicted from the directories.
	DiskEvictions int64 `metric:"evictions_total tier=disk"`
	// DroppedStores are the parts that got no place in RAM.
	DroppedStores int64 `metric:"dropped_parts_total tier=ram"`
	// DroppedWrites are the parts that got no file.
	DroppedWrites int64 `metric:"dropped_parts_total tier=disk"`
	// CorruptParts had a damaged file, or could not be decoded.
	CorruptParts int64 `metric:"damaged_parts_total cause=corrupt"`
	// MissingParts had a file that was gone.
	MissingParts int64 `metric:"damaged_parts_total cause=missing"`
	// FailedReads ended in an I/O error, or never ended.
	FailedReads int64 `metric:"io_errors_total operation=read"`
	// FailedWrites ended in an I/O error, or never ended.
	FailedWrites int64 `metric:"io_errors_total operation=write"`
	// ServedBytes were read by peers.
	ServedBytes int64 `metric:"moved_bytes_total operation=serve"`
	// CutHolds counts the chunks whose hold ended early, since their client held more than its share.
	CutHolds int64 `metric:"cut_holds_total"`
	// LoadedEncodedBytes is what LoadedBytes took in RAM.
	LoadedEncodedBytes int64 `metric:"moved_encoded_bytes_total operation=load"`
	// StoredEncodedBytes is what StoredBytes took in RAM.
	StoredEncodedBytes int64 `metric:"moved_encoded_bytes_total operation=store"`
	// ReadPlainBytes is the plain size of ReadBytes.
	ReadPlainBytes int64 `metric:"moved_plain_bytes_total operation=read"`
	// WrittenPlainBytes is the plain size of WrittenBytes.
	WrittenPlainBytes int64 `metric:"moved_plain_bytes_total operation=write"`
	// ServedPlainBytes is the plain size of ServedBytes.
	ServedPlainBytes int64 `metric:"moved_plain_bytes_total operation=serve"`

	// The tiers that other hosts use too have their own hits, bytes and failures, which are not in the counts above.
	Peer, Shared, S3 TierStats
}

// TierStats describes a tier that other hosts use too. Totals count this host's use from the cache's start.
type TierStats struct {
	// Enabled says that the cache has this tier.
	Enabled bool `metric:"-"`
	// Down says that it gives only misses.
	Down bool `metric:"-"`
	// Members are the peers, or the owners of a shared directory, that this host knows of.
	Members int64 `metric:"tier_members"`
	// MembersDown of them do not answer.
	MembersDown int64 `metric:"tier_members_down"`
	// UsedBytes is a shared directory's space, with what its owners have claimed for their next writes.
	UsedBytes int64 `metric:"used_bytes" only:"shared"`
	// CapacityBytes is the cap on UsedBytes.
	CapacityBytes int64 `metric:"capacity_bytes" only:"shared"`
	// UnwrittenBytes are in RAM and wait for this tier.
	UnwrittenBytes int64 `metric:"tier_unwritten_bytes"`

	// Hits are the keys that lookups have found in this tier.
	Hits int64 `metric:"hits_total"`
	// Lookups were put to the tier.
	Lookups int64 `metric:"tier_lookups_total"`
	// FailedLookups of them got an error, or no whole answer in time.
	FailedLookups int64 `metric:"tier_lookup_errors_total"`
	// ReadBytes have moved from the tier to RAM.
	ReadBytes int64 `metric:"tier_read_bytes_total"`
	// WrittenBytes have moved from RAM to the tier.
	WrittenBytes int64 `metric:"tier_written_bytes_total"`
	// ReadPlainBytes is the plain size of ReadBytes.
	ReadPlainBytes int64 `metric:"tier_read_plain_bytes_total"`
	// WrittenPlainBytes is the plain size of WrittenBytes.
	WrittenPlainBytes int64 `metric:"tier_written_plain_bytes_total"`
	// Evictions are the chunks that this host has removed from a shared directory.
	Evictions int64 `metric:"evictions_total" only:"shared"`
	// DroppedWrites are the parts that the tier had no room or no time for.
	DroppedWrites int64 `metric:"dropped_parts_total"`
	// CorruptParts were damaged.
	CorruptParts int64 `metric:"tier_corrupt_parts_total"`
	// MissingParts had gone since their lookup.
	MissingParts int64 `metric:"tier_missing_parts_total"`
	// FailedReads ended in an error, or never ended.
	FailedReads int64 `metric:"tier_read_errors_total"`
	// FailedWrites ended in an error, or never ended.
	FailedWrites int64 `metric:"tier_write_errors_total"`

	// MembersStale says that this host is out of touch with etcd, or with the shared directory's accounts.
	MembersStale bool `metric:"tier_members_stale"`
}

// Backend returns the figures of Peer, Shared or S3.
func (s *Stats) Backend(kind Tier) *TierStats {
	return [...]*TierStats{&s.Peer, &s.Shared, &s.S3}[kind-Peer]
}

// MetricHelp describes each metric.
var MetricHelp = map[string]string{
	"hits_total":                     "Keys that lookups found.",
	"cut_holds_total":                "Chunks whose hold ended early, since their client held more than its share.",
	"misses_total":                   "Keys that lookups did not find.",
	"moved_bytes_total":              "Plain bytes moved between RAM and devices (load, store), and encoded ones to or from files (read, write) and to peers (serve).",
	"moved_encoded_bytes_total":      "What the bytes moved between RAM and devices took in RAM.",
	"moved_plain_bytes_total":        "The plain size of the bytes moved to or from files, and to peers.",
	"used_plain_bytes":               "The space that the chunks in RAM would take without compression.",
	"tier_read_plain_bytes_total":    "The plain size of the bytes read from the tier.",
	"tier_written_plain_bytes_total": "The plain size of the bytes written to the tier.",
	"evictions_total":                "Chunks evicted.",
	"dropped_parts_total":            "Parts that a tier had no room, time or write budget for.",
	"damaged_parts_total":            "Parts refused because they were corrupt, or their file was missing.",
	"io_errors_total":                "Reads and writes that failed or never returned.",
	"chunks":                         "Chunks that lookups can find, once for each layout group.",
	"used_bytes":                     "Space in use.",
	"capacity_bytes":                 "The cap of each tier.",
	"unwritten_bytes":                "Bytes in RAM that wait to be written, once for each tier.",
	"queued_parts":                   "Parts that wait for room in RAM, or for their files.",
	"holds":                          "Holds that are neither released nor expired.",
	"clients":                        "Connected clients.",
	"directories":                    "Directories in each state.",
	"tier_up":                        "1 while the tier works, and 0 while it gives only misses.",
	"tier_members":                   "Peers, or owners of the shared directory, that this host knows of.",
	"tier_members_down":              "Those of the members that do not answer.",
	"tier_members_stale":             "1 while this host is out of touch with etcd, or with the shared directory's accounts.",
	"tier_lookups_total":             "Lookups put to the tier.",
	"tier_lookup_errors_total":       "Lookups that got an error, or no whole answer in time.",
	"tier_read_bytes_total":          "Bytes read from the tier into RAM.",
	"tier_written_bytes_total":       "Bytes written to the tier.",
	"tier_unwritten_bytes":           "Bytes in RAM that wait for the tier.",
	"tier_read_errors_total":         "Reads that failed or never returned.",
	"tier_write_errors_total":        "Writes that failed or never returned.",
	"tier_corrupt_parts_total":       "Parts refused as damaged.",
	"tier_missing_parts_total":       "Parts that had gone since their lookup.",
}
