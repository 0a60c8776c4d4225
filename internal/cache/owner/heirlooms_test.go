package owner

import (
	"fmt"
	"reflect"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

func TestHeirloomsComeBackWholeOrNotAtAll(t *testing.T) {
	part := HeirloomPart{Rank: 1, Form: proto.Form{Codec: 2, Tokens: 256, Bytes: 5000, Expiry: 1 << 33}, PlainBytes: 9000, Unwritten: 6,
		Extents: []arena.Extent{{Offset: 1 << 40, Size: 4096}, {Size: 4096}}}
	shelf := proto.Shelf{Namespace: proto.Namespace{15: 1}, Group: 3, Ranks: 2, Tenant: proto.Tenant{15: 4}}
	list := Heirlooms{{shelf, proto.Key{1}, []HeirloomPart{part, part}}, {shelf, proto.Key{31: 2}, []HeirloomPart{part}}, {shelfOfOne, proto.Key{3}, []HeirloomPart{part}}}
	encoded := testutil.Must(list.GobEncode())(t)
	var decoded Heirlooms
	testutil.Check(t, decoded.GobDecode(encoded))
	if !reflect.DeepEqual(decoded, list) {
		t.Fatalf("got %+v", decoded)
	}
	for size := range encoded {
		testutil.Equal(t, fmt.Sprint("the error for ", size, " bytes"), decoded.GobDecode(encoded[:size]), errHeirlooms)
	}
}
