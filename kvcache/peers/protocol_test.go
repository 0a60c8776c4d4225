package peers

import (
	"fmt"
	"reflect"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

const someKey = "ASe3hr6NyIMFjcFNXp_BwqoUOsy0N-_ufQAQAAAAAAAAAAGG_sAw"

func TestMessagesAreAsDocumented(t *testing.T) {
	shelves, keys := shelvesOut(proto.Shelf{Namespace: proto.Namespace{1}, Group: 2, Ranks: 4}), []proto.Key{{5}}
	segment := testutil.Must(transfer.ParseKey(someKey))(t)
	back := []byte("an address")
	lines := []string{fmt.Sprintf("a page has %d bytes, and a checksum covers %d", proto.PageBytes, pieceBytes)}
	for name, m := range map[string]message{
		"find":          {Verb: verbFind, ID: 1, ReplyTo: back, Shelves: shelves, Keys: keys},
		"found":         {Verb: verbAnswer, ID: 1, Found: []bool{true, false}},
		"borrow":        {Verb: verbBorrow, ID: 2, ReplyTo: back, Shelves: shelves, Keys: keys, Rank: 3, Bytes: 5000},
		"borrow-summed": {Verb: verbBorrow, ID: 2, Summed: true},
		"lent":          {Verb: verbAnswer, ID: 2, Codec: 1, Tokens: 7, Bytes: 4100, Segments: map[int]transfer.Key{1: segment}, Extents: []extent{{Segment: 1, Page: 7, Pages: 2}}},
		"renew":         {Verb: verbRenew, ID: 3, ReplyTo: back, Loan: 2},
		"return":        {Verb: verbReturn, ID: 4, ReplyTo: back, Loan: 2},
		"returned":      {Verb: verbAnswer, ID: 4, Sums: []uint32{0xe3069283}},
		"records":       {Verb: verbRecords, ID: 6, ReplyTo: back, Stem: []byte("8 bytes."), Names: []recordName{{0: 1, 23: 2}}, Record: []byte("a record")},
		"forget":        {Verb: verbForget, ID: 7, ReplyTo: back, Loan: 6, Selection: selectionOut(proto.Selection{Stems: []proto.Stem{{1}}, Model: "m", Tenant: &proto.Tenant{3}})},
		"forgot":        {Verb: verbAnswer, ID: 7, Erased: &erased{Chunks: 1, Bytes: 2, Format1Chunks: 3, Unreached: []string{"d"}}},
		"lift":          {Verb: verbLift, ID: 8, ReplyTo: back, Loan: 6},
		"forget-timed":  {Verb: verbForget, ID: 7, Loan: 6, Selection: selectionOut(proto.Selection{}), Time: 1e18},
		"tombstones":    {Verb: verbTombstones, ID: 12, ReplyTo: back, Cursor: 512},
		"buried":        {Verb: verbAnswer, ID: 12, Tombstones: []tombstone{{Time: 2, Tenant: &proto.Tenant{3}}, {Time: 1, Stem: &proto.Stem{1}}, {Time: 1, Model: new(proto.ModelTagOf("m"))}}},
		"browse":        {Verb: verbBrowse, ID: 9, ReplyTo: back, Selection: selectionOut(proto.Selection{}), Cursor: 4},
		"browsed":       {Verb: verbAnswer, ID: 9, Parts: []listed{{Shelf: shelves[0], Tenant: proto.Tenant{3}, Key: keys[0], Rank: 1, InRAM: true}}, Cursor: 5},
		"describe":      {Verb: verbDescribe, ID: 10, ReplyTo: back, Shelves: shelves, Tenant: &proto.Tenant{3}, Keys: keys, Rank: 3},
		"described":     {Verb: verbAnswer, ID: 10, Bytes: 5000, Label: "m"},
		"locate":        {Verb: verbLocate, ID: 11, ReplyTo: back, Relay: true, Chunks: []chunkID{chunkIDOf(shelves[0].of(proto.Tenant{3}), keys[0])}},
		"located":       {Verb: verbAnswer, ID: 11, Locations: []location{{Holders: []hostID{hostIDOf("gpu-1:7400")}, Sure: true}}},
		"notify":        {Verb: verbNotify, Relay: true, Notices: []notice{{Chunk: 1, Holder: 2, Gone: true}}},
		"refused":       {Verb: verbAnswer, ID: 5, Error: "no", Damaged: true},
	} {
		m.Version, m.Node = 2, 9
		encoded := testutil.Must((&node{id: 9}).encode(m))(t)
		if got := testutil.Must(decode(encoded))(t); !reflect.DeepEqual(*got, m) {
			t.Errorf("%s reads as %+v", name, got)
		}
		lines = append(lines, fmt.Sprintf("%s %x", name, encoded))
	}
	var group layout
	for i := range 40 {
		group.add(hostIDOf(fmt.Sprintf("gpu-%d:7400", i)))
	}
	for c := range chunkID(4) {
		c *= 1e18
		lines = append(lines, fmt.Sprintf("keeper of %x among gpu-0:7400 to gpu-39:7400 is %x", c, group.keeperIn(group.zoneOf(c), c)))
	}
	for field := range reflect.TypeFor[message]().Fields() {
		lines = append(lines, fmt.Sprintf("field %s is %s", field.Tag.Get("cbor"), field.Type.Kind()))
	}
	testutil.Pinned(t, "wire/peers.txt", lines)
}

func TestAnotherVersionIsNamed(t *testing.T) {
	// An answer to a lookup in version 1.
	_, err := decode([]byte("\xa4\x00\x01\x02\x01\x03\x09\x0a\x82\xf5\xf4"))
	testutil.WantWords(t, fmt.Sprint(err), "version 1", "speaks 2")
}

func TestALoanOfAnImpossibleFormIsRefused(t *testing.T) {
	for _, lent := range []message{{}, {Bytes: 4999}, {Codec: 1, Bytes: 5001}, {Codec: 1, Bytes: 4096}} {
		lent.Extents = []extent{{Pages: 2}}
		_, err := lent.spans(5000)
		testutil.WantError(t, err, proto.ErrCorrupt, "the peer")
	}
}
