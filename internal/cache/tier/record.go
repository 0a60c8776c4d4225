package tier

import (
	"cmp"
	"context"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// RecordsDivisor sets the share of a directory's capacity that records may take.
const RecordsDivisor = 16

// A Recorder is a Tier that keeps records beside its parts. Losing one costs only misses, so the owner holds no failure here against the tier.
type Recorder interface {
	// ListRecords returns those of one identity, or with nil of all. Only a Local tier is asked for all.
	ListRecords(ctx context.Context, of *proto.Stem) ([]StoredRecord, error)
	// ReadRecord returns a checked record. The error wraps proto.ErrNotFound or proto.ErrCorrupt, as for a part.
	ReadRecord(ctx context.Context, name proto.RecordName) (proto.Record, error)
	// WriteRecord replaces what has the record's name, whole or not at all. It calls progress as Memory has it.
	WriteRecord(ctx context.Context, r *proto.Record, progress func()) error
}

// A StoredRecord is a record as a tier lists it.
type StoredRecord struct {
	Name proto.RecordName
	// Bytes is its length, and Modified its time in Unix nanoseconds.
	Bytes, Modified int64
}

// NewestFirst sorts records.
func NewestFirst(records []StoredRecord) {
	slices.SortFunc(records, func(a, b StoredRecord) int {
		return cmp.Or(cmp.Compare(b.Modified, a.Modified), a.Name.Compare(b.Name))
	})
}

// An Exchanger is a Tier of other owners, which tell each other their records through their guests' sessions.
type Exchanger interface {
	// Exchange follows a client's announcement. It returns once the owners that answer have the records
	// of the open identities, and have given theirs, or when ctx ends. The tier goes on by itself with the rest.
	Exchange(ctx context.Context)
}
