package store

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

func digest(identity byte) proto.Namespace { return proto.Namespace{0: identity, 15: 0xdd} }

// addSplit writes a chunk in a share of its own, and the split's record, whose path it returns.
func (d *directory) addSplit(identity, split byte, label string, fields map[string]string) string {
	d.add(proto.Shelf{Namespace: proto.Namespace{0: identity, 15: split}, Ranks: split}, label, 1, 0)
	r := proto.Record{Digest: digest(identity), Label: label, Fields: proto.FieldsOf(fields), Split: fmt.Sprint(split)}
	testutil.Check(d.t, d.WriteRecord(d.t.Context(), &r, func() {}))
	return d.RecordPath(r.Name())
}

func (d *directory) erase(name string) *Removal {
	s := d.open()
	return testutil.Must(s.Remove(d.t.Context(), new(Owners), testutil.Must(s.FindAll(name, new(Owners)))(d.t)...))(d.t)
}

func TestAnIdentityHasOneRowAndNamesItsDifferences(t *testing.T) {
	d, fields := newDirectory(t), map[string]string{"weights": "1", "type": "bf16"}
	d.addSplit(1, 1, "m", fields)
	d.addSplit(1, 2, "m", fields)
	d.addSplit(2, 1, "m", map[string]string{"weights": "2", "type": "bf16", "rope": "x"})
	d.addSplit(3, 1, "other", map[string]string{"weights": "3"})
	d.add(shelf(4, 1), "m", 1, 0)
	var rows []string
	for _, id := range d.open().Identities() {
		rows = append(rows, fmt.Sprint(id.Digest[:2], id.Digest[30:], id.Model, " ", id.Chunks, id.Splits, len(id.Fields), id.Differs))
	}
	testutil.Equal(t, "rows", strings.Join(rows, "; "), "01ddm 2 2 2 [rope weights]; 02ddm 1 1 3 [rope weights]; 03ddother 1 1 1 []; 0400m 1 0 0 []")
	sum := d.open().Stat()
	testutil.Equal(t, "identities, own and foreign bytes", [3]int64{int64(sum.Identities), sum.Bytes, sum.ForeignBytes}, [3]int64{4, d.du(), 0})
}

func TestErasingNeedsNoRecord(t *testing.T) {
	for what, name := range map[string]string{"its digest": digest(1).String(), "its stem": digest(1).Stem().String(), "its model": "m", "its model's old name": "old"} {
		for _, lost := range []int{0, 1, 2} {
			t.Run(fmt.Sprint(what, " with ", lost, " lost"), func(t *testing.T) {
				d := newDirectory(t)
				d.addSplit(2, 1, "other", nil)
				before := len(d.contents())
				for _, path := range []string{d.addSplit(1, 1, "old", nil), d.addSplit(1, 2, "m", nil)}[:lost] {
					testutil.Check(t, os.Remove(path))
				}
				r := d.erase(name)
				testutil.Equal(t, "removed chunks, bytes and files left", [3]int64{int64(r.RemovedChunks), r.Bytes, int64(len(d.contents()))}, [3]int64{2, d.du(), int64(before)})
			})
		}
	}
}

func TestARecordGoesWithTheLastChunk(t *testing.T) {
	d := newDirectory(t)
	older, newer := d.addSplit(1, 1, "a", nil), d.addSplit(2, 1, "b", nil)
	d.trim(d.du() - 1)
	if files := d.contents(); files[older] != 0 || files[newer] == 0 {
		t.Errorf("the records take %d and %d bytes", files[older], files[newer])
	}
	testutil.Check(t, os.Remove(d.Path(d.open().entries[0].files[0].Part)))
	d.erase("b")
	testutil.Equal(t, "a record without chunks, after rm", d.contents()[newer], 0)
}

func TestADamagedRecordIsNamedAndNotShown(t *testing.T) {
	d := newDirectory(t)
	path := d.addSplit(1, 1, "m", map[string]string{"weights": "1"})
	overwrite(t, path, 40, "n")
	if id := d.open().Identities()[0]; id.Model != "m" || id.Splits != 0 || len(id.Fields) != 0 {
		t.Errorf("got %+v", id)
	}
	verdict := testutil.Must(d.open().Verify(t.Context()))(t)
	if verdict.Corrupt != 0 || verdict.CorruptRecords != 1 || verdict.Damaged[0].Path != path {
		t.Fatalf("got %+v", verdict)
	}
	testutil.Check(t, verdict.RemoveDamaged())
	testutil.Equal(t, "its space afterwards", d.contents()[path], 0)
}

func TestAShortChunkCountsAsItIs(t *testing.T) {
	d := newDirectory(t)
	for key, bytes := range []int64{proto.PageBytes, 5 * proto.PageBytes} {
		d.addPart(format.Header{Part: proto.Part{Shelf: shelf(1, 1), Key: proto.Key{byte(1 + key)}}, PlainBytes: bytes}, make([]byte, bytes))
	}
	testutil.Equal(t, "sizes", testutil.Must(d.open().Measure(t.Context()))(t)[0].Sizes, Sizes{6 * proto.PageBytes, 6 * proto.PageBytes, 1})
}

func TestAModelsNameIsNotTakenForTheStartOfAnothersDigest(t *testing.T) {
	d := newDirectory(t)
	d.addSplit(0x01, 1, "7b", nil)
	d.addSplit(0x7b, 1, "other", nil)
	d.addSplit(0x7c, 1, "7b", nil)
	for name, want := range map[string]string{"7b": "01 7c ", "7": "7b 7c "} {
		digests := ""
		for _, id := range PreferModel(name, testutil.Must(d.open().FindAll(name, new(Owners)))(t)) {
			digests += id.Digest[:2] + " "
		}
		testutil.Equal(t, "what --all takes for "+name, digests, want)
	}
}
