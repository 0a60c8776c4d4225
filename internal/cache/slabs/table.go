package slabs

import (
	"encoding/binary"
	"io"

	"github.com/telpher-io/telpher/internal/cache/codec"
)

// The limits of any coded part.
const (
	MaxSlabs     = 1 << 20
	MaxSlabBytes = 64 << 20
)

const (
	version     = 1
	headerBytes = 40
	entryBytes  = 8
	alignment   = 16
	// tableAlignment starts the slabs on a line of the bus.
	tableAlignment = 128
)

var le = binary.LittleEndian

// A Table is the start of a coded part.
type Table struct {
	Type    codec.Type
	Heads   Heads
	Entries []Entry
	// End is where the last entry's slab ends, with its padding.
	End int64
}

// Heads describes a part whose slabs are each one layer's and one head's. It is zero for opaque pages.
// Layers count a group's caches, and Tokens its rows.
type Heads struct {
	FirstLayer, Layers, FirstHead, Heads, Tokens, RowBytes uint32
}

func (h *Heads) fields() [6]*uint32 {
	return [...]*uint32{&h.FirstLayer, &h.Layers, &h.FirstHead, &h.Heads, &h.Tokens, &h.RowBytes}
}

// An Entry says where a slab is stored. If its two sizes are equal, it is raw.
type Entry struct {
	Offset                  int64
	PlainBytes, StoredBytes uint32
}

// Padded returns the room that a slab of this stored size takes.
func Padded(size int64) int64 { return (size + alignment - 1) &^ (alignment - 1) }

// TableBytes returns where the first of count slabs starts.
func TableBytes(count int) int64 {
	return divideUp(headerBytes+int64(count)*entryBytes, tableAlignment) * tableAlignment
}

// NewTable returns a table to which count slabs have to be added.
func NewTable(t codec.Type, count int) *Table {
	return &Table{Type: t, Entries: make([]Entry, 0, count), End: TableBytes(count)}
}

// Add appends a slab.
func (t *Table) Add(plainBytes, storedBytes uint32) {
	t.Entries = append(t.Entries, Entry{t.End, plainBytes, storedBytes})
	t.End += Padded(int64(storedBytes))
}

// Bytes returns all that precedes the first slab.
func (t *Table) Bytes() []byte {
	b := make([]byte, TableBytes(len(t.Entries)))
	var plainBytes uint64
	for i, e := range t.Entries {
		le.PutUint32(b[headerBytes+i*entryBytes:], e.PlainBytes)
		le.PutUint32(b[headerBytes+i*entryBytes+4:], e.StoredBytes)
		plainBytes += uint64(e.PlainBytes)
	}
	le.PutUint16(b, version)
	le.PutUint16(b[2:], uint16(t.Type))
	le.PutUint32(b[4:], uint32(len(t.Entries)))
	le.PutUint64(b[8:], plainBytes)
	for i, field := range t.Heads.fields() {
		le.PutUint32(b[16+4*i:], *field)
	}
	return b
}

// ReadTable reads the table of a coded part of storedBytes. It reads each byte once, and checks its
// own copy, so the table is sound even if the part is changing: its slabs tile both the stored and the plain bytes.
func ReadTable(codecNumber uint8, part io.Reader, storedBytes, plainBytes int64) (*Table, error) {
	t, count, err := readHeader(codecNumber, part, storedBytes, plainBytes)
	if err != nil {
		return nil, err
	}
	entries := make([]byte, count*entryBytes)
	if _, err := io.ReadFull(part, entries); err != nil {
		return nil, damaged("reading its table: %v", err)
	}
	var covered int64
	for i := range count {
		plain, stored := le.Uint32(entries[i*entryBytes:]), le.Uint32(entries[i*entryBytes+4:])
		if stored == 0 || stored > plain || plain > MaxSlabBytes {
			return nil, damaged("slab %d has %d bytes that stand for %d", i, stored, plain)
		}
		t.Add(plain, stored)
		covered += int64(plain)
	}
	if t.End != storedBytes || covered != plainBytes {
		return nil, damaged("its slabs end at byte %d of %d, and stand for %d of %d", t.End, storedBytes, covered, plainBytes)
	}
	return t, nil
}

func readHeader(codecNumber uint8, part io.Reader, storedBytes, plainBytes int64) (t *Table, count int, err error) {
	header := make([]byte, headerBytes)
	if _, err := io.ReadFull(part, header); err != nil {
		return nil, 0, damaged("reading its header: %v", err)
	}
	var heads Heads
	for i, field := range heads.fields() {
		*field = le.Uint32(header[16+4*i:])
	}
	count = int(le.Uint32(header[4:]))
	switch stated := le.Uint16(header[2:]); {
	case le.Uint16(header) != version:
		return nil, 0, damaged("a table of version %d", le.Uint16(header))
	case stated != uint16(codecNumber) || !codec.Type(codecNumber).IsFloat():
		return nil, 0, damaged("a table of codec %d, in a part of codec %d", stated, codecNumber)
	case le.Uint64(header[8:]) != uint64(plainBytes):
		return nil, 0, damaged("it stands for %d bytes, not %d", le.Uint64(header[8:]), plainBytes)
	case count > MaxSlabs || TableBytes(count)+int64(count)*alignment > storedBytes:
		return nil, 0, damaged("%d slabs in %d bytes", count, storedBytes)
	case heads.Heads == 0 && heads != Heads{}:
		return nil, 0, damaged("opaque pages with a shape: %+v", heads)
	}
	t = NewTable(codec.Type(codecNumber), count)
	t.Heads = heads
	return t, count, nil
}
