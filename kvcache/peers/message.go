package peers

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/fxamacker/cbor/v2"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/transfer"
)

// These keep a message within one notification. docs/reference/protocols.md describes the protocol.
const (
	protocolVersion = 2
	maxFindKeys     = 1024
	maxExtents      = 4096
	maxErrorBytes   = 1024
	maxNotices      = 2048
	// pieceBytes is what one checksum covers.
	pieceBytes = 2 << 20
)

type verb uint8

const (
	// verbAnswer answers the question with the same ID.
	verbAnswer verb = iota
	// verbFind asks which keys a peer has. With none it is a probe.
	verbFind
	// verbBorrow asks where a part lies in the peer's arena, and to keep it there. Its ID names the loan.
	verbBorrow
	verbRenew
	// verbReturn ends a loan, and asks for the part's checksums, if it has any. Its success proves that the part never moved.
	verbReturn
	// verbRecords names the records that the asker has of an identity, as its answer does the peer's. Each may carry one.
	verbRecords
	// verbForget starts the erasure that Loan names, or without a selection asks after it. Each renews its bar. The answer has the report, once there is one.
	verbForget
	// verbLift ends that bar. Its success proves that the bar never lapsed.
	verbLift
	// verbBrowse asks for a page of the parts that a selection covers.
	verbBrowse
	// verbDescribe asks for a part's plain size.
	verbDescribe
	// verbLocate asks the keepers of chunks who has them.
	verbLocate
	// verbNotify tells the keepers of chunks who has got them or lost them. It has no answer.
	verbNotify
	// verbTombstones asks for a page of the erasures that a peer knows of.
	verbTombstones
)

// A message is a question or an answer, in CBOR. Unknown fields are skipped.
type message struct {
	Version uint8  `cbor:"0,keyasint"`
	Verb    verb   `cbor:"1,keyasint,omitempty"`
	ID      uint64 `cbor:"2,keyasint"`
	// Node is the sender's id, and ReplyTo a question's way back.
	Node    uint64 `cbor:"3,keyasint"`
	ReplyTo []byte `cbor:"4,keyasint,omitempty"`

	Shelves []shelf     `cbor:"5,keyasint,omitempty"`
	Keys    []proto.Key `cbor:"6,keyasint,omitempty"`
	Rank    uint8       `cbor:"7,keyasint,omitempty"`
	Bytes   int64       `cbor:"8,keyasint,omitempty"`
	Loan    uint64      `cbor:"9,keyasint,omitempty"`

	Found    []bool               `cbor:"10,keyasint,omitempty"`
	Segments map[int]transfer.Key `cbor:"11,keyasint,omitempty"`
	Extents  []extent             `cbor:"12,keyasint,omitempty"`
	Sums     []uint32             `cbor:"13,keyasint,omitempty"`
	Error    string               `cbor:"14,keyasint,omitempty"`
	Damaged  bool                 `cbor:"15,keyasint,omitempty"`
	Codec    uint8                `cbor:"16,keyasint,omitempty"`
	Tokens   uint32               `cbor:"17,keyasint,omitempty"`

	Stem  []byte       `cbor:"18,keyasint,omitempty"`
	Names []recordName `cbor:"19,keyasint,omitempty"`
	// Record is as a file has it.
	Record []byte `cbor:"20,keyasint,omitempty"`

	// Tenant is that of all Shelves, or nil for none.
	Tenant    *proto.Tenant `cbor:"21,keyasint,omitempty"`
	Expiry    int64         `cbor:"22,keyasint,omitempty"`
	Selection *selection    `cbor:"23,keyasint,omitempty"`
	Erased    *erased       `cbor:"24,keyasint,omitempty"`
	Parts     []listed      `cbor:"25,keyasint,omitempty"`
	// Cursor is where a page begins, and in the answer the next, which is 0 after the last.
	Cursor uint32 `cbor:"26,keyasint,omitempty"`
	Label  string `cbor:"27,keyasint,omitempty"`
	// Sharers comes with Erased, and has the host's numbers in its shared directory and its bucket.
	Sharers []uint32 `cbor:"28,keyasint,omitempty"`
	// Time is that of an erasure's tombstones.
	Time       int64       `cbor:"35,keyasint,omitempty"`
	Tombstones []tombstone `cbor:"36,keyasint,omitempty"`

	// Relay has the receiver pass a question on to the members of its zone that it concerns.
	Relay     bool       `cbor:"29,keyasint,omitempty"`
	Chunks    []chunkID  `cbor:"30,keyasint,omitempty"`
	Locations []location `cbor:"31,keyasint,omitempty"`
	Notices   []notice   `cbor:"32,keyasint,omitempty"`
	// Summed has a lender work out the Sums of a loan.
	Summed bool `cbor:"33,keyasint,omitempty"`
	// Partial says that a verbRecords has not reached all of the zone.
	Partial bool `cbor:"34,keyasint,omitempty"`
}

// A location is a keeper's answer about one chunk. Unless it is Sure, the chunk may have holders that the keeper has yet to hear of.
type location struct {
	_       struct{} `cbor:",toarray"`
	Holders []hostID
	Sure    bool
}

// A notice says that a host has a chunk, or no longer.
type notice struct {
	_      struct{} `cbor:",toarray"`
	Chunk  chunkID
	Holder hostID
	Gone   bool
}

// A selection is a proto.Selection.
type selection struct {
	_      struct{} `cbor:",toarray"`
	Stems  []proto.Stem
	Model  string
	Tenant *proto.Tenant
}

func selectionOut(s proto.Selection) *selection {
	return &selection{Stems: s.Stems, Model: s.Model, Tenant: s.Tenant}
}

func (s *selection) in() proto.Selection {
	return proto.Selection{Stems: s.Stems, Model: s.Model, Tenant: s.Tenant}
}

// An erased is a peer's own share of a proto.Erased.
type erased struct {
	_                            struct{} `cbor:",toarray"`
	Chunks, Bytes, Format1Chunks int64
	Unreached                    []string
}

// A listed is a part in an answer to verbBrowse.
type listed struct {
	_      struct{} `cbor:",toarray"`
	Shelf  shelf
	Tenant proto.Tenant
	Key    proto.Key
	Rank   uint8
	InRAM  bool
}

func tenantOut(s proto.Shelf) *proto.Tenant {
	if s.Tenant == (proto.Tenant{}) {
		return nil
	}
	return &s.Tenant
}

func (s shelf) of(tenant proto.Tenant) proto.Shelf {
	return proto.Shelf{Namespace: s.Namespace, Group: s.Group, Ranks: s.Ranks, Tenant: tenant}
}

type shelf struct {
	_            struct{} `cbor:",toarray"`
	Namespace    proto.Namespace
	Group, Ranks uint8
}

// A recordName is a digest, then the hash of a split.
type recordName [24]byte

func nameOut(name proto.RecordName) recordName {
	return recordName(slices.Concat(name.Digest[:], name.Split[:]))
}

// An extent is a run of pages in one of the lender's segments.
type extent struct {
	_           struct{} `cbor:",toarray"`
	Segment     int
	Page, Pages uint32
}

func shelvesOut(shelves ...proto.Shelf) (out []shelf) {
	for _, s := range shelves {
		out = append(out, shelf{Namespace: s.Namespace, Group: s.Group, Ranks: s.Ranks})
	}
	return out
}

func (m *message) shelves() (shelves []proto.Shelf) {
	for _, s := range m.Shelves {
		shelves = append(shelves, s.of(*cmp.Or(m.Tenant, new(proto.Tenant))))
	}
	return shelves
}

// part returns what a verbBorrow asks for.
func (m *message) part() (proto.Part, error) {
	shelves := m.shelves()
	if len(shelves) != 1 || len(m.Keys) != 1 || !shelves[0].Valid() || m.Rank >= shelves[0].Ranks {
		return proto.Part{}, proto.Invalidf("a loan of no possible part")
	}
	return proto.Part{Shelf: shelves[0], Key: m.Keys[0], Rank: m.Rank}, nil
}

// form returns what an answer to verbBorrow says that its extents hold.
func (m *message) form() proto.Form {
	return proto.Form{Codec: m.Codec, Tokens: m.Tokens, Bytes: m.Bytes, Expiry: m.Expiry}
}

// spans returns where an answer to verbBorrow says that a part of plainBytes lies, in whole pages.
func (m *message) spans(plainBytes int64) (spans []transfer.Span, err error) {
	if !m.form().Holds(plainBytes) {
		return nil, fmt.Errorf("%w: the peer has %d bytes in codec %d, for %d plain ones", proto.ErrCorrupt, m.Bytes, m.Codec, plainBytes)
	}
	left := proto.RoundUp(m.Bytes)
	for _, e := range m.Extents {
		spans = append(spans, m.Segments[e.Segment].Span(int64(e.Page)*proto.PageBytes, int64(e.Pages)*proto.PageBytes))
		left -= int64(e.Pages) * proto.PageBytes
	}
	if left != 0 {
		return nil, fmt.Errorf("%w: the peer's extents do not add up to %d bytes", proto.ErrCorrupt, m.Bytes)
	}
	return spans, nil
}

func refusal(err error) *message {
	text := err.Error()
	return &message{Error: strings.ToValidUTF8(text[:min(len(text), maxErrorBytes)], ""), Damaged: errors.Is(err, proto.ErrCorrupt)}
}

// A refusedError is a peer's answer that it cannot do what was asked. It says nothing against the peer's health.
type refusedError struct {
	text    string
	damaged bool
}

func (e refusedError) Error() string        { return e.text }
func (e refusedError) Is(target error) bool { return e.damaged && target == proto.ErrCorrupt }

func (m *message) refused() error {
	if m.Error == "" {
		return nil
	}
	return refusedError{printable(m.Error), m.Damaged}
}

func printable(text string) string {
	return string(slices.DeleteFunc([]rune(text), func(r rune) bool { return !unicode.IsPrint(r) }))
}

func decode(data []byte) (*message, error) {
	m := new(message)
	if err := cbor.Unmarshal(data, m); err != nil {
		return nil, err
	}
	if m.Version != protocolVersion {
		return nil, fmt.Errorf("it is of version %d of the peers' protocol, and this release speaks %d: the two give each other only misses until the older is upgraded", m.Version, protocolVersion)
	}
	return m, nil
}

func (n *node) encode(m message) ([]byte, error) {
	m.Version, m.Node = protocolVersion, n.id
	return cbor.Marshal(m)
}
