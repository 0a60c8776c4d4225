package socket

import (
	"math"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// Version is the only version of the protocol that this release speaks. A client of version 1 could not decode what is stored now.
const Version = 2

const magic = "TELPHER\n"

// A Message is the body of a frame.
type Message interface {
	// code returns the message's number on the wire, and codes its fields.
	code(*codec) uint8
}

// newMessage is indexed by the number that code returns.
var newMessage = [...]func() Message{
	1:  func() Message { return new(Hello) },
	2:  func() Message { return new(Reply) },
	3:  func() Message { return new(Welcome) },
	4:  func() Message { return new(Lookup) },
	5:  func() Message { return new(Answer) },
	6:  func() Message { return new(Release) },
	7:  func() Message { return new(Begin) },
	8:  func() Message { return new(Grant) },
	9:  func() Message { return new(End) },
	10: func() Message { return new(Flush) },
	11: func() Message { return new(GetStats) },
	12: func() Message { return new(Stats) },
	13: func() Message { return new(Subscribe) },
	14: func() Message { return new(Event) },
	15: func() Message { return new(Ping) },
	16: func() Message { return new(GetIdentities) },
	17: func() Message { return new(Identities) },
	18: func() Message { return new(Forget) },
	19: func() Message { return new(Report) },
	20: func() Message { return new(Announce) },
	21: func() Message { return new(GetRecords) },
	22: func() Message { return new(Records) },
	23: func() Message { return new(GetStatus) },
	24: func() Message { return new(Pin) },
	25: func() Message { return new(Prefetch) },
	26: func() Message { return new(Replace) },
	27: func() Message { return new(Bequest) },
}

// Hello opens a session with the range of versions that the client speaks. It comes with
// two descriptors: a pidfd of the client, and an eventfd that it signals once it has drained.
// Hello and Reply are the same in every version.
type Hello struct{ Oldest, Newest uint32 }

func (m *Hello) code(c *codec) uint8 {
	codeMagic(c)
	number(c, 4, &m.Oldest)
	number(c, 4, &m.Newest)
	return 1
}

func codeMagic(c *codec) {
	got := []byte(magic)
	if c.raw(got); string(got) != magic {
		c.failf("it does not begin as Telpher's protocol does")
	}
}

// Reply answers a call that has no other answer, or that failed.
type Reply struct{ Err error }

func (m *Reply) code(c *codec) uint8 {
	c.error(&m.Err)
	return 2
}

// Welcome accepts a session. It comes with a descriptor for each segment of the arena.
type Welcome struct {
	Version  uint32
	Caps     proto.Caps
	Geometry arena.Geometry
}

func (m *Welcome) code(c *codec) uint8 {
	number(c, 4, &m.Version)
	number(c, 8, &m.Caps.RAMBytes)
	number(c, 8, &m.Caps.DiskBytes)
	c.flag(&m.Caps.WritesBehind)
	codeGeometry(c, &m.Geometry)
	return 3
}

func codeGeometry(c *codec, g *arena.Geometry) {
	number(c, 8, &g.Bytes)
	number(c, 8, &g.SegmentBytes)
	list(c, &g.Nodes, 4, arena.MaxSegments, func(c *codec, node *int) { number(c, 4, node) })
	if g.Bytes < 1 || g.SegmentBytes < 1 || (g.Bytes-1)/g.SegmentBytes+1 != int64(len(g.Nodes)) {
		c.failf("an arena of %d bytes in %d segments of %d", g.Bytes, len(g.Nodes), g.SegmentBytes)
	}
}

// Lookup is a call, answered by Answer.
type Lookup proto.Query

func (m *Lookup) code(c *codec) uint8 {
	codeShelves(c, &m.Shelves)
	list(c, &m.Others, 4, proto.MaxAlternatives-1, codeShelves)
	byteList(c, &m.Keys, proto.MaxLookupKeys)
	c.text(&m.Label, proto.MaxLabelBytes)
	c.flag(&m.Each)
	c.flag(&m.Peek)
	c.flag(&m.Local)
	number(c, 8, &m.Hold)
	number(c, 8, &m.HoldFor)
	c.flag(&m.UntilLoaded)
	number(c, 1, &m.Priority)
	number(c, 8, &m.PriorityFor)
	return 4
}

// Answer answers Lookup.
type Answer proto.Answer

func (m *Answer) code(c *codec) uint8 {
	byteList(c, &m.Tiers, proto.MaxLookupKeys)
	byteList(c, &m.Choices, proto.MaxLookupKeys)
	number(c, 8, &m.RecordsVersion)
	for tier := proto.RAM; tier < proto.Tiers; tier++ {
		c.float(&m.Rates[tier])
	}
	number(c, 1, &m.Miss)
	return 5
}

// Release ends a hold. It has no answer.
type Release struct{ Hold uint64 }

func (m *Release) code(c *codec) uint8 {
	number(c, 8, &m.Hold)
	return 6
}

// Begin asks for leases. Each is answered by a Grant.
type Begin proto.Batch

func (m *Begin) code(c *codec) uint8 {
	c.flag(&m.Store)
	c.flag(&m.Wait)
	number(c, 8, &m.Node)
	number(c, 8, &m.Job)
	c.text(&m.Label, proto.MaxLabelBytes)
	number(c, 8, &m.Submitted)
	number(c, 8, &m.TTL)
	number(c, 8, &m.Saves)
	list(c, &m.Requests, 1, proto.MaxBatch, func(c *codec, r *proto.Request) {
		number(c, 8, &r.Lease)
		codeShelf(c, &r.Part.Shelf)
		c.raw(r.Part.Key[:])
		number(c, 1, &r.Part.Rank)
		c.raw(r.Parent[:])
		number(c, 8, &r.Bytes)
		number(c, 4, &r.Tokens)
	})
	return 7
}

// Grant answers one request of a Begin.
type Grant proto.Grant

func (m *Grant) code(c *codec) uint8 {
	number(c, 8, &m.Lease)
	c.error(&m.Err)
	number(c, 1, &m.Tier)
	list(c, &m.Extents, 16, math.MaxInt32, func(c *codec, e *arena.Extent) {
		number(c, 8, &e.Offset)
		number(c, 8, &e.Size)
	})
	codeForm(c, &m.Form)
	number(c, 8, &m.Read.IO)
	number(c, 8, &m.Read.Checksum)
	return 8
}

// End is a call that ends leases.
type End struct{ Endings []proto.Ending }

func (m *End) code(c *codec) uint8 {
	list(c, &m.Endings, 31, proto.MaxBatch, func(c *codec, e *proto.Ending) {
		number(c, 8, &e.Lease)
		c.flag(&e.Moved)
		codeForm(c, &e.Form)
		c.flag(&e.Damaged)
		number(c, 8, &e.SliceBytes)
	})
	return 9
}

// Flush is a call that is answered once pending writes are done.
type Flush struct{}

func (*Flush) code(*codec) uint8 { return 10 }

// GetStats is a call, answered by Stats.
type GetStats struct{}

func (*GetStats) code(*codec) uint8 { return 11 }

// Stats holds proto.Stats as JSON, so that figures can be added without a new version.
type Stats struct{ JSON string }

func (m *Stats) code(c *codec) uint8 {
	c.text(&m.JSON, 1<<20)
	return 12
}

// Subscribe is a call after which the server sends every Event.
type Subscribe struct{}

func (*Subscribe) code(*codec) uint8 { return 13 }

// Event tells a subscriber of a change.
type Event proto.Event

func (m *Event) code(c *codec) uint8 {
	number(c, 1, &m.Kind)
	codeShelf(c, &m.Shelf)
	c.raw(m.Key[:])
	return 14
}

// Ping is a call that shows the server to be alive.
type Ping struct{}

func (*Ping) code(*codec) uint8 { return 15 }

// GetIdentities is a call, answered by Identities.
type GetIdentities struct{ Directory uint64 }

func (m *GetIdentities) code(c *codec) uint8 {
	number(c, 8, &m.Directory)
	return 16
}

// Identities answers GetIdentities.
type Identities struct{ List []proto.Identity }

func (m *Identities) code(c *codec) uint8 {
	list(c, &m.List, len(proto.Namespace{})+4, math.MaxInt32, func(c *codec, id *proto.Identity) {
		c.raw(id.Digest[:])
		c.text(&id.Label, proto.MaxLabelBytes)
		codeFields(c, &id.Fields)
		number(c, 8, &id.Splits)
		c.flag(&id.Open)
		number(c, 8, &id.Chunks)
		number(c, 8, &id.RAMBytes)
		number(c, 8, &id.DiskBytes)
	})
	return 17
}

// Announce is a call that opens a record.
type Announce proto.Record

func (m *Announce) code(c *codec) uint8 {
	codeRecord(c, (*proto.Record)(m))
	return 20
}

// GetRecords is a call, answered by Records.
type GetRecords struct{ Stem proto.Stem }

func (m *GetRecords) code(c *codec) uint8 {
	c.raw(m.Stem[:])
	return 21
}

// Records answers GetRecords.
type Records proto.Records

func (m *Records) code(c *codec) uint8 {
	number(c, 8, &m.Version)
	list(c, &m.List, len(proto.Namespace{}), proto.MaxSplits, codeRecord)
	return 22
}

func codeRecord(c *codec, r *proto.Record) {
	c.raw(r.Digest[:])
	c.text(&r.Label, proto.MaxLabelBytes)
	codeFields(c, &r.Fields)
	c.text(&r.Split, proto.MaxSplitBytes)
}

func codeFields(c *codec, fields *[]proto.Field) {
	list(c, fields, 8, proto.MaxFields, func(c *codec, f *proto.Field) {
		c.text(&f.Name, proto.MaxFieldsBytes)
		c.text(&f.Value, proto.MaxFieldsBytes)
	})
}

func codeShelves(c *codec, shelves *[]proto.Shelf) {
	list(c, shelves, shelfBytes, proto.MaxGroups, codeShelf)
}

const shelfBytes = len(proto.Namespace{}) + 2 + len(proto.Tenant{})

func codeShelf(c *codec, s *proto.Shelf) {
	c.raw(s.Namespace[:])
	number(c, 1, &s.Group)
	number(c, 1, &s.Ranks)
	c.raw(s.Tenant[:])
}

func codeForm(c *codec, f *proto.Form) {
	number(c, 1, &f.Codec)
	number(c, 4, &f.Tokens)
	number(c, 8, &f.Bytes)
}
