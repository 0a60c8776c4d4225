package proto

// Stats is documented as kvcache.Stats, which has the same fields.
type Stats struct {
	Chunks                       int64
	RAMBytes, RAMCapacityBytes   int64
	DiskBytes, DiskCapacityBytes int64
	UnwrittenBytes               int64
	QueuedLoads, QueuedStores    int64
	QueuedWrites                 int64
	Holds, Clients               int64
	Dirs, DirsDown, DirsIndexing int64
	RAMHits, DiskHits, Misses    int64
	LoadedBytes, StoredBytes     int64
	ReadBytes, WrittenBytes      int64
	RAMEvictions, DiskEvictions  int64
	DroppedStores, DroppedWrites int64
	CorruptParts, MissingParts   int64
	FailedReads, FailedWrites    int64
	ServedBytes                  int64
	Peer, Shared, S3             TierStats
}

// TierStats is documented as kvcache.TierStats, which has the same fields.
type TierStats struct {
	Enabled, Down              bool
	Members, MembersDown       int64
	MembersStale               bool
	UsedBytes, CapacityBytes   int64
	UnwrittenBytes             int64
	Hits                       int64
	Lookups, FailedLookups     int64
	ReadBytes, WrittenBytes    int64
	Evictions                  int64
	DroppedWrites              int64
	CorruptParts, MissingParts int64
	FailedReads, FailedWrites  int64
}

// Backend returns the figures of Peer, Shared or S3.
func (s *Stats) Backend(kind Tier) *TierStats {
	return [...]*TierStats{&s.Peer, &s.Shared, &s.S3}[kind-Peer]
}
