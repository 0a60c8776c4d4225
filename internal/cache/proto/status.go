package proto

// A Status describes a cache for people. It crosses the socket and the C ABI as JSON. Totals count from the cache's start.
type Status struct {
	// Version is the server's release, and empty without a server.
	Version       string  `json:"version"`
	UptimeSeconds float64 `json:"uptime_seconds"`
	// Clients are those connected now, apart from the one that asks.
	Clients int64        `json:"clients"`
	Tiers   []TierStatus `json:"tiers"`
	// Models has the largest first, as Tenants has.
	Models []ModelStatus `json:"models"`
	// Tenants has all that are named in a quota, and the 1,000 largest of the rest.
	Tenants []TenantStatus `json:"tenants"`
	// Unnamed adds up all tenants that no quota names, which number UnnamedTenants now.
	Unnamed        Usage `json:"unnamed"`
	UnnamedTenants int64 `json:"unnamed_tenants"`
	// Misses counts the lookups that ended at a miss, by the name of its reason.
	Misses map[string]int64 `json:"misses"`
}

// A TierStatus describes the RAM, one directory, or a tier that other hosts use too.
type TierStatus struct {
	Tier string `json:"tier"`
	// Path is a directory's.
	Path string `json:"path"`
	// State is up, indexing or down. Problem says why it is down, or what else is wrong.
	State   string `json:"state"`
	Problem string `json:"problem"`
	// CapacityBytes is that of all directories together. Both are 0 for peers and a bucket.
	Bytes         int64 `json:"bytes"`
	CapacityBytes int64 `json:"capacity_bytes"`
	// Members counts the other peers that this host knows of, or all owners of a shared directory. Other tiers have 0.
	Members int `json:"members"`
}

// A Usage is what a model or a tenant has in this host's RAM and directories, and has got out of the cache.
type Usage struct {
	// Chunks counts each once for each of its groups.
	Chunks int64 `json:"chunks"`
	// Bytes is RAMBytes and DiskBytes together.
	Bytes     int64 `json:"bytes"`
	RAMBytes  int64 `json:"ram_bytes"`
	DiskBytes int64 `json:"disk_bytes"`
	// Ratio is the plain size of what it has stored over the compressed size, or 0 before its first store.
	Ratio float64 `json:"ratio"`
	// Hits and Misses count keys, and HitRate is the hits' share of both.
	Hits    int64   `json:"hits"`
	Misses  int64   `json:"misses"`
	HitRate float64 `json:"hit_rate"`
	// SavedSeconds adds up what its loads have saved, as far as their engines have said.
	SavedSeconds float64 `json:"saved_seconds"`
}

// A ModelStatus adds up the identities that have one label.
type ModelStatus struct {
	// Model is the label, or the start of the digest if no label is known.
	Model string `json:"model"`
	// Identities has the first 16 digits of each digest.
	Identities []string `json:"identities"`
	Usage
}

// A TenantStatus describes one tenant.
type TenantStatus struct {
	// Tenant is its tag. Named says that a quota names it, whose Label may be empty.
	Tenant string `json:"tenant"`
	Named  bool   `json:"named"`
	Label  string `json:"label"`
	Usage
	// The quotas and the time to live are 0 where there is none.
	RAMQuotaBytes  int64   `json:"ram_quota_bytes"`
	DiskQuotaBytes int64   `json:"disk_quota_bytes"`
	TTLSeconds     float64 `json:"ttl_seconds"`
	// Pins counts the chunks that are pinned, and PinnedBytes is the size of those that are here.
	Pins        int64 `json:"pins"`
	PinnedBytes int64 `json:"pinned_bytes"`
}
