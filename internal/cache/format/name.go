package format

import (
	"encoding/hex"
	"strconv"
	"strings"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/crc32c"
)

// Shards is the number of folders that files are spread over.
const Shards = 16

const (
	suffix     = ".kv"
	tempSuffix = ".tmp"
)

// Shard returns the folder of a key. Keys are hashed because callers' keys need not be random.
func Shard(key proto.Key) int { return int(crc32c.Update(0, key[:]) % Shards) }

// Name returns the file name of a part. It holds all that an index needs, so
// that opening a directory reads no file.
func Name(p proto.Part) string {
	b := make([]byte, 0, 160)
	b = hex.AppendEncode(b, p.Shelf.Namespace[:])
	b = hex.AppendEncode(append(b, '-'), p.Key[:])
	b = strconv.AppendUint(append(b, "-g"...), uint64(p.Shelf.Group), 10)
	b = strconv.AppendUint(append(b, "-r"...), uint64(p.Rank), 10)
	b = strconv.AppendUint(append(b, "of"...), uint64(p.Shelf.Ranks), 10)
	if p.Shelf.Tenant != (proto.Tenant{}) {
		b = hex.AppendEncode(append(b, "-t"...), p.Shelf.Tenant[:])
	}
	return string(append(b, suffix...))
}

// ParseName is the inverse of Name. It accepts no other spelling.
func ParseName(name string) (p proto.Part, ok bool) {
	namespace, rest, _ := strings.Cut(name, "-")
	key, rest, _ := strings.Cut(rest, "-g")
	group, rest, _ := strings.Cut(rest, "-r")
	rest, tenant, _ := strings.Cut(strings.TrimSuffix(rest, suffix), "-t")
	rank, ranks, _ := strings.Cut(rest, "of")
	decodeHex(p.Shelf.Tenant[:], tenant)
	decodeHex(p.Shelf.Namespace[:], namespace)
	decodeHex(p.Key[:], key)
	p.Shelf.Group, p.Rank, p.Shelf.Ranks = decodeByte(group), decodeByte(rank), decodeByte(ranks)
	// A field that did not parse cannot survive the way back.
	return p, p.Shelf.Valid() && p.Rank < p.Shelf.Ranks && Name(p) == name
}

func decodeHex(dst []byte, text string) {
	if len(text) == 2*len(dst) {
		_, _ = hex.Decode(dst, []byte(text))
	}
}

func decodeByte(text string) uint8 {
	n, _ := strconv.ParseUint(text, 10, 8)
	return uint8(n)
}

// TempSuffix returns an ending for the name of a file that is being written.
// It tells who the writer is, in a shared directory.
func TempSuffix(writer, random uint32) string {
	return "." + strconv.FormatUint(uint64(writer)<<32|uint64(random), 16) + tempSuffix
}

// TempWriter returns the writer of a name that has a TempSuffix.
func TempWriter(name string) uint32 {
	name = strings.TrimSuffix(name, tempSuffix)
	number, _ := strconv.ParseUint(name[strings.LastIndexByte(name, '.')+1:], 16, 64)
	return uint32(number >> 32)
}

// IsTemp reports whether name is a part's name followed by a TempSuffix.
func IsTemp(name string) bool {
	_, ok := ParseName(finishedName(name))
	return ok
}

// IsRecordTemp is IsTemp for a record.
func IsRecordTemp(name string) bool {
	_, ok := ParseRecordName(finishedName(name))
	return ok
}

// finishedName returns what comes before a TempSuffix, or "" if name has none.
func finishedName(name string) string {
	name, ok := strings.CutSuffix(name, tempSuffix)
	dot := strings.LastIndexByte(name, '.')
	if _, err := strconv.ParseUint(name[dot+1:], 16, 64); !ok || dot < 0 || err != nil {
		return ""
	}
	return name[:dot]
}
