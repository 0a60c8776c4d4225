package tier

import (
	"context"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// A Local tier is one that only this owner changes, as its own directories are. So the owner
// keeps an index of it, and decides what it holds. Its slow methods call progress as Memory has it.
type Local interface {
	Tier
	Preparer
	Walker
	// Its records count as overhead, from when they are listed or written until they are removed.
	Recorder
	// Scan lists the stored parts, and removes what an earlier owner left unfinished.
	Scan(ctx context.Context, progress func()) ([]Stored, error)
	// Remove deletes a part. If it cannot, diskBytes count as overhead until Tend succeeds.
	Remove(part proto.Part, diskBytes int64) error
	// RemoveRecord deletes a record, which need not be there.
	RemoveRecord(name proto.RecordName) error
	// ReadPins returns the list that WritePins has left, if any. Its file counts as overhead.
	ReadPins() ([]format.Pin, error)
	// WritePins replaces the list, whole or not at all, and so that it outlasts a power cut.
	WritePins(encoded []byte) error
	// Tend checks that the tier is still this owner's, and tries failed removals again.
	Tend(progress func()) error
	// Space describes its file system.
	Space() (vfs.Space, error)
	// FileSystem returns a number that tiers on one file system share. It must not block.
	FileSystem() uint64
	// OverheadBytes returns the space taken by all but the parts. It must not block.
	OverheadBytes() int64
}

// GrowthBytes is the most that a Local tier's overhead grows by when a part is added, or beyond a record's own size.
const GrowthBytes = 3 * proto.PageBytes

// A Stored is a part's file as a directory lists it.
type Stored struct {
	Part proto.Part
	// Bytes is the file's length, and Modified its time in Unix nanoseconds.
	Bytes, Modified int64
	// Expiry is its header's. Only Scan sets it.
	Expiry int64
}
