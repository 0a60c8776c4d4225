package format

import (
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

var sampleRecord = proto.Record{Digest: proto.Namespace{0xaa, 15: 0xab}, Label: "m", Fields: []proto.Field{{Name: "a", Value: "bc"}, {Name: "d"}}, Split: "abc"}

// resealRecord gives a changed record its length and checksum.
func resealRecord(b []byte) []byte {
	little.PutUint32(b[atHeaderBytes:], uint32(len(b)))
	little.PutUint32(b[atHeaderSum:], headerSum(b))
	return b
}

func TestARecordIsAsDocumented(t *testing.T) {
	b, name := EncodeRecord(&sampleRecord), RecordName(sampleRecord.Name())
	// The SHA-256 of "abc" is a published one.
	testutil.Equal(t, "the name", name, "aa0000000000000000000000000000ab-ba7816bf8f01cfea.record")
	testutil.Equal(t, "all but the checksum", hex.EncodeToString(slices.Concat(b[:16], b[20:])), strings.ReplaceAll(
		"54454c504849440a 01000000 48000000 aa0000000000000000000000000000ab 01000000 6d 03000000 616263 02000000 01000000 61 02000000 6263 01000000 64 00000000", " ", ""))
	for text, ours := range map[string]bool{name: true, strings.ToUpper(name): false, name[1:]: false, name + ".1f.tmp": false, "": false, ".record": false} {
		_, ok := ParseRecordName(text)
		testutil.Equal(t, text+" is a record's name", ok, ours)
		testutil.Equal(t, text+" is an unfinished one's", IsRecordTemp(text), text == name+".1f.tmp")
	}
}

func TestAnyDamageToARecordIsRefused(t *testing.T) {
	sound := EncodeRecord(&sampleRecord)
	refused := func(b []byte, words ...string) {
		t.Helper()
		_, err := DecodeNamedRecord(sampleRecord.Name(), b)
		testutil.WantError(t, err, proto.ErrCorrupt, words...)
	}
	for i := range sound {
		refused(sound[:i])
		for bit := range 8 {
			b := slices.Clone(sound)
			b[i] ^= 1 << bit
			refused(b)
		}
	}
	refused(append(slices.Clone(sound), 0))
	refused(resealRecord(append(slices.Clone(sound), 0)), "do not add up")
	refused(resealRecord(append(slices.Clone(sound[:atRecordTexts+12]), 0xff, 0xff, 0xff, 0xff)), "do not add up")
	refused(resealRecord(slices.Concat(sound[:atVersion], []byte{2}, sound[atVersion+1:])), "version 2")
	refused(EncodeRecord(&proto.Record{Digest: sampleRecord.Digest}), "it holds")
	refused(EncodeRecord(&proto.Record{Fields: []proto.Field{{Name: "a"}, {Name: "a"}}}), "order")
	refused(EncodeRecord(&proto.Record{Label: strings.Repeat("x", proto.MaxLabelBytes+1)}), "limits")
}

func TestAnyFieldsFitARecordAndStayApart(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		values, longest := map[string]string{}, rapid.SampledFrom([]int{1, 30, 3000}).Draw(t, "longest")
		count := rapid.SampledFrom([]int{1, 9, proto.MaxFields - 1, proto.MaxFields, proto.MaxFields + 1}).Draw(t, "count")
		stretch := rapid.IntRange(0, longest).Draw(t, "name's length")
		name := func(i int) string { return fmt.Sprint(strings.Repeat("n", stretch), i) }
		for i := range count {
			values[name(i)] = strings.Repeat("é", (i+1)*7919%longest)
		}
		r := proto.Record{Label: strings.Repeat("l", proto.MaxLabelBytes), Split: strings.Repeat("s", proto.MaxSplitBytes), Fields: proto.FieldsOf(values)}
		if got, err := DecodeRecord(EncodeRecord(&r)); err != nil || !got.Equal(&r) {
			t.Fatalf("it reads as %+v, %v", got, err)
		}
		if longest == 1 && count <= proto.MaxFields && (len(r.Fields) != count || r.Fields[0].Name != name(0)) {
			t.Fatalf("fields that fit have become %+v", r.Fields)
		}
		values[name(rapid.IntRange(0, count-1).Draw(t, "changed"))] += "x"
		if slices.Equal(proto.FieldsOf(values), r.Fields) {
			t.Fatal("a change does not show")
		}
	})
}

func FuzzRecord(f *testing.F) {
	f.Add(EncodeRecord(&sampleRecord))
	f.Fuzz(func(t *testing.T, b []byte) {
		if len(b) >= atRecordTexts {
			b = resealRecord(slices.Clone(b))
		}
		if r, err := DecodeRecord(b); err == nil && !slices.Equal(EncodeRecord(&r), b) {
			t.Errorf("%x reads as %+v", b, r)
		}
	})
}
