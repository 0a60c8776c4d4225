package session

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
}
