package proto

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Limits on records. One fits in a message between peers.
const (
	// MaxRecords bounds those that an owner knows, and MaxSplits those of one identity.
	MaxRecords = 2048
	MaxSplits  = MaxAlternatives
	// MaxOpenRecords bounds those that one session has open, so that it cannot take all the room.
	MaxOpenRecords = MaxRecords / 8
	// MaxSplitBytes bounds a record's split, and MaxFieldsBytes the names and values of its fields together.
	MaxSplitBytes  = 8 << 10
	MaxFieldsBytes = 24 << 10
	MaxFields      = 256
)

// A Stem is how all namespaces of one identity begin. Counting and erasing go by it, and so need no record.
type Stem [8]byte

func (s Stem) String() string { return hex.EncodeToString(s[:]) }

// Stem returns that of the namespace's identity.
func (n Namespace) Stem() Stem { return Stem(n[:]) }

// A Record describes an identity, and one way to split its chunks among workers. The owner does not interpret its split,
// and may have it from a disk or another host: whoever uses a split has to check it, and work the namespaces out afresh.
type Record struct {
	Digest Namespace
	Label  string
	// Fields are for people, in the order of their names.
	Fields []Field
	Split  string
}

// Described reports whether the identity may have other splits. If not, no other host's records are of use.
func (r *Record) Described() bool { return r.Split != "" }

// A Field is one part of an identity, as text.
type Field struct{ Name, Value string }

// A RecordName is the same for all records of one digest and split.
type RecordName struct {
	Digest Namespace
	Split  [8]byte
}

// Name returns what the record is kept under.
func (r *Record) Name() RecordName {
	sum := sha256.Sum256([]byte(r.Split))
	return RecordName{r.Digest, [8]byte(sum[:])}
}

// Compare orders names by digest first.
func (n RecordName) Compare(other RecordName) int {
	if n.Digest != other.Digest {
		return slices.Compare(n.Digest[:], other.Digest[:])
	}
	return slices.Compare(n.Split[:], other.Split[:])
}

// Equal reports whether two records say the same.
func (r *Record) Equal(other *Record) bool {
	return r.Digest == other.Digest && r.Label == other.Label && r.Split == other.Split && slices.Equal(r.Fields, other.Fields)
}

// Check refuses a record that is malformed or over a limit.
func (r *Record) Check() error {
	for i := 1; i < len(r.Fields); i++ {
		if r.Fields[i-1].Name >= r.Fields[i].Name {
			return Invalidf("a record whose fields are not in the order of their names")
		}
	}
	if bytes := fieldsBytes(r.Fields); len(r.Label) > MaxLabelBytes || len(r.Split) > MaxSplitBytes || len(r.Fields) > MaxFields || bytes > MaxFieldsBytes {
		return fmt.Errorf("%w: a record with a label of %d bytes, a split of %d, and %d fields of %d, where the limits are %d, %d, %d and %d",
			ErrLimit, len(r.Label), len(r.Split), len(r.Fields), bytes, MaxLabelBytes, MaxSplitBytes, MaxFields, MaxFieldsBytes)
	}
	return nil
}

func fieldsBytes(fields []Field) (total int) {
	for _, f := range fields {
		total += len(f.Name) + len(f.Value)
	}
	return total
}

// FieldsOf returns any fields in a form that fits a record. What it has to leave out is replaced by its hash, so that differences still show.
func FieldsOf(values map[string]string) []Field {
	// Two texts of this length fit for each field.
	const leastBytes = MaxFieldsBytes / MaxFields / 2
	names := slices.Sorted(maps.Keys(values))
	for most := MaxFieldsBytes; ; most /= 2 {
		fitted := map[string]string{}
		var rest []byte
		for i, name := range names {
			if i < MaxFields-1 || len(names) == MaxFields {
				fitted[abridge(name, max(most, leastBytes))] = abridge(values[name], max(most, leastBytes))
			} else {
				rest = fmt.Appendf(rest, "%q%q", name, values[name])
			}
		}
		if rest != nil {
			fitted[ellipsis] = fmt.Sprintf("%d more%s", len(names)-MaxFields+1, hashMark(string(rest)))
		}
		var fields []Field
		for _, name := range slices.Sorted(maps.Keys(fitted)) {
			fields = append(fields, Field{name, fitted[name]})
		}
		if fieldsBytes(fields) <= MaxFieldsBytes {
			return fields
		}
	}
}

const ellipsis = "…"

func hashMark(text string) string {
	sum := sha256.Sum256([]byte(text))
	return fmt.Sprintf("%s#%x", ellipsis, sum[:8])
}

func abridge(text string, most int) string {
	if len(text) <= most {
		return text
	}
	mark := hashMark(text)
	return strings.ToValidUTF8(text[:most-len(mark)], "") + mark
}

// Records are those that an owner knows of one identity, the latest to be announced or found last.
type Records struct {
	// Version is Answer.RecordsVersion as it was then.
	Version uint64
	List    []Record
}

// An Identity is what an owner has under one stem, in its arena and its directories.
type Identity struct {
	// Digest is its records'. Without any, it is the first of its namespaces to be seen.
	Digest Namespace
	// Label is its records', or else what its chunks came to the arena with.
	Label  string
	Fields []Field
	// Splits counts its records, and Open says that a client which is still there has announced one.
	Splits int64
	Open   bool
	// Chunks counts each once for each shelf.
	Chunks, RAMBytes, DiskBytes int64
}
