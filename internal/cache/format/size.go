package format

import (
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/units"
)

// PieceBytes is what one checksum covers in the files that are written now. It is small
// enough to be checksummed from the CPU's cache, and large enough to hide a system call.
const PieceBytes = 512 << 10

// longFileBytes is the length beyond which a file may need a block for its own list of extents.
const longFileBytes = 1 << 20

// FileBytes returns the length of the file that is written for a part.
func FileBytes(form proto.Form, plainBytes int64) int64 {
	return (&Header{Form: form, PlainBytes: plainBytes, PieceBytes: PieceBytes}).FileBytes()
}

// DiskBytes returns the space that a file of this length may take.
func DiskBytes(fileBytes int64) int64 {
	if fileBytes > longFileBytes {
		fileBytes += proto.PageBytes
	}
	return proto.RoundUp(fileBytes)
}

// MostDataBytes returns the most padded data that any of some files can hold, whose DiskBytes add up to this.
func MostDataBytes(diskBytes int64) int64 {
	if diskBytes > longFileBytes {
		diskBytes -= proto.PageBytes
	}
	return max(diskBytes-proto.PageBytes, proto.PageBytes)
}

// CheckFits refuses a chunk that could never be kept unless it shrank.
func CheckFits(c proto.Caps, shelf proto.Shelf, partBytes int64) error {
	if partBytes < 1 || partBytes > proto.MaxPartBytes {
		return proto.Invalidf("a part of %d bytes: the limit is %s", partBytes, units.Size(proto.MaxPartBytes))
	}
	inRAM, onDisk := proto.RoundUp(partBytes), DiskBytes(FileBytes(proto.Form{Bytes: partBytes}, partBytes))*int64(shelf.Ranks)
	if c.DiskBytes == 0 {
		inRAM *= int64(shelf.Ranks)
	} else if onDisk > c.DiskBytes {
		return proto.Invalidf("one chunk takes %s on disk, more than the capacity of %s", units.Size(onDisk), units.Size(c.DiskBytes))
	}
	if inRAM > c.RAMBytes {
		return proto.Invalidf("one chunk needs %s of RAM, more than the arena's %s", units.Size(inRAM), units.Size(c.RAMBytes))
	}
	return nil
}
