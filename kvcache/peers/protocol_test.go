package peers

import (
	"fmt"
	"reflect"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

func TestMessagesAreAsDocumented(t *testing.T) {
	shelves, keys := shelvesOut(proto.Shelf{Namespace: proto.Namespace{1}, Group: 2, Ranks: 4}), []proto.Key{{5}}
	segment := testutil.Must(transfer.ParseKey("ASe3hr6NyIMFjcFNXp_BwqoUOsy0N-_ufQAQAAAAAAAAAAGG_sAw"))(t)
	back := []byte("an address")
	lines := []string{fmt.Sprintf("a page has %d bytes, and a checksum covers %d", proto.PageBytes, pieceBytes)}
	for name, m := range map[string]message{
		"find":     {Verb: verbFind, ID: 1, ReplyTo: back, Shelves: shelves, Keys: keys},
		"found":    {Verb: verbAnswer, ID: 1, Found: []bool{true, false}},
		"borrow":   {Verb: verbBorrow, ID: 2, ReplyTo: back, Shelves: shelves, Keys: keys, Rank: 3, Bytes: 5000},
		"lent":     {Verb: verbAnswer, ID: 2, Codec: 1, Tokens: 7, Bytes: 4100, Segments: map[int]transfer.Key{1: segment}, Extents: []extent{{Segment: 1, Page: 7, Pages: 2}}},
		"renew":    {Verb: verbRenew, ID: 3, ReplyTo: back, Loan: 2},
		"return":   {Verb: verbReturn, ID: 4, ReplyTo: back, Loan: 2},
		"returned": {Verb: verbAnswer, ID: 4, Sums: []uint32{0xe3069283}},
		"records":  {Verb: verbRecords, ID: 6, ReplyTo: back, Stem: []byte("8 bytes."), Names: []recordName{{0: 1, 23: 2}}, Record: []byte("a record")},
		"refused":  {Verb: verbAnswer, ID: 5, Error: "no", Damaged: true},
	} {
		m.Version, m.Node = 2, 9
		encoded := testutil.Must((&node{id: 9}).encode(m))(t)
		if got := testutil.Must(decode(encoded))(t); !reflect.DeepEqual(*got, m) {
			t.Errorf("%s reads as %+v", name, got)
		}
		lines = append(lines, fmt.Sprintf("%s %x", name, encoded))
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
