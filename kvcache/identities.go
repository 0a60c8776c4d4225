package kvcache

import "context"

// IdentityStats is what the cache has of one identity, in this host's RAM and directories, however its chunks are split among workers.
// Its texts are whatever their writer chose, control characters included.
type IdentityStats struct {
	// Digest is what [Namespace.String] returns. Without Fields, only its first 16 digits are sure to be that.
	Digest string
	// Label may be empty without Fields.
	Label string
	// Fields has the identity's fields by name, as text. A long one ends in a hash of the whole.
	// It is nil if the identity's record is lost, or its chunks are from a release that kept none.
	Fields map[string]string
	// Splits is the number of ways to split it that the cache knows of.
	Splits int
	// Open says that a Cache which is still open has its namespace.
	Open bool
	// Chunks is how many can be found now. A chunk counts once for each of its groups, and for each stage and host that has a share of it here.
	Chunks int64
	// RAMBytes and DiskBytes are the space that its chunks take, as they are stored.
	RAMBytes, DiskBytes int64
}

// Identities lists, by digest, those that have chunks on this host or are open, or returns [ErrUnavailable] while the server is down.
// While [Stats.DirsIndexing] is not 0, the directories have more than it says.
// Comparing the Fields of two tells why they do not share their chunks.
func (c *Cache) Identities(ctx context.Context) ([]IdentityStats, error) {
	if c.zero() {
		return nil, errNoCache
	}
	l, err := c.acquire()
	if err != nil {
		return nil, err
	}
	defer l.users.Done()
	l.awaitAnnounced(ctx)
	known, err := l.Identities(ctx, 0)
	list := make([]IdentityStats, len(known))
	for i, id := range known {
		list[i] = IdentityStats{
			Digest: id.Digest.String(), Label: id.Label, Splits: int(id.Splits), Open: id.Open,
			Chunks: id.Chunks, RAMBytes: id.RAMBytes, DiskBytes: id.DiskBytes,
		}
		if len(id.Fields) > 0 {
			list[i].Fields = make(map[string]string, len(id.Fields))
		}
		for _, f := range id.Fields {
			list[i].Fields[f.Name] = f.Value
		}
	}
	return list, err
}
