package format

import (
	"encoding/hex"
	"fmt"
	"strings"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// RecordVersion is the format of the records that this package writes, and the newest that it reads.
const RecordVersion = 1

// MaxRecordBytes is the length of the longest record.
const MaxRecordBytes = atRecordTexts + 4*(3+2*proto.MaxFields) + proto.MaxLabelBytes + proto.MaxSplitBytes + proto.MaxFieldsBytes

const (
	recordMagic  = "TELPHID\n"
	recordSuffix = ".record"
	// A record begins as a header does: magic, version, length, checksum and digest.
	atRecordTexts = atKey
)

// RecordName returns the file name of a record.
func RecordName(n proto.RecordName) string {
	return n.Digest.String() + "-" + hex.EncodeToString(n.Split[:]) + recordSuffix
}

// ParseRecordName is the inverse of RecordName. It accepts no other spelling.
func ParseRecordName(name string) (n proto.RecordName, ok bool) {
	digest, split, _ := strings.Cut(strings.TrimSuffix(name, recordSuffix), "-")
	decodeHex(n.Digest[:], digest)
	decodeHex(n.Split[:], split)
	return n, RecordName(n) == name
}

// EncodeRecord returns the bytes of a record that has passed its Check.
func EncodeRecord(r *proto.Record) []byte {
	b := make([]byte, atRecordTexts)
	text := func(s string) { b = append(little.AppendUint32(b, uint32(len(s))), s...) }
	text(r.Label)
	text(r.Split)
	b = little.AppendUint32(b, uint32(len(r.Fields)))
	for _, f := range r.Fields {
		text(f.Name)
		text(f.Value)
	}
	copy(b, recordMagic)
	little.PutUint32(b[atVersion:], RecordVersion)
	little.PutUint32(b[atHeaderBytes:], uint32(len(b)))
	copy(b[atNamespace:], r.Digest[:])
	little.PutUint32(b[atHeaderSum:], headerSum(b))
	return b
}

// CheckRecordStart refuses a file that does not begin with a record's magic, and a version that this release reads.
func CheckRecordStart(b []byte) error {
	switch {
	case !strings.HasPrefix(string(b[:min(len(b), len(recordMagic))]), recordMagic):
		return fmt.Errorf("%w: %w", proto.ErrCorrupt, ErrForeign)
	case len(b) >= atHeaderBytes && little.Uint32(b[atVersion:]) > RecordVersion:
		return fmt.Errorf("%w: %w: a record of version %d, where this release reads up to %d", proto.ErrCorrupt, ErrNewer, little.Uint32(b[atVersion:]), RecordVersion)
	}
	return nil
}

// DecodeRecord checks and parses a whole record, or the first MaxRecordBytes + 1 of a longer file. Every error wraps proto.ErrCorrupt.
func DecodeRecord(b []byte) (r proto.Record, err error) {
	switch err := CheckRecordStart(b); {
	case err != nil:
		return r, err
	case len(b) < atRecordTexts || len(b) > MaxRecordBytes || int64(little.Uint32(b[atHeaderBytes:])) != int64(len(b)):
		return r, corruptf("the record is cut short, or has bytes after its end")
	case little.Uint32(b[atHeaderSum:]) != headerSum(b) || little.Uint32(b[atVersion:]) == 0:
		return r, corruptf("the record fails its checksum")
	}
	r.Digest = proto.Namespace(b[atNamespace:])
	rest, short := b[atRecordTexts:], false
	take := func(size uint32) (taken []byte) {
		if short = short || int64(size) > int64(len(rest)); short {
			return make([]byte, 4)
		}
		taken, rest = rest[:size], rest[size:]
		return taken
	}
	text := func() string { return string(take(little.Uint32(take(4)))) }
	r.Label, r.Split = text(), text()
	for count := little.Uint32(take(4)); count > 0 && !short; count-- {
		r.Fields = append(r.Fields, proto.Field{Name: text(), Value: text()})
	}
	if short || len(rest) > 0 {
		return proto.Record{}, corruptf("the record's texts do not add up to its length")
	} else if err := r.Check(); err != nil {
		return proto.Record{}, corruptf("%v", err)
	}
	return r, nil
}

// DecodeNamedRecord is DecodeRecord for what was found under a name.
func DecodeNamedRecord(name proto.RecordName, b []byte) (proto.Record, error) {
	r, err := DecodeRecord(b)
	if err == nil && r.Name() != name {
		return proto.Record{}, corruptf("it holds %s", RecordName(r.Name()))
	}
	return r, err
}
