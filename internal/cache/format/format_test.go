package format

import (
	"bytes"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

var sample = Header{
	Part: proto.Part{
		Shelf: proto.Shelf{Namespace: proto.Namespace{0xaa, 15: 0xab}, Group: 12, Ranks: 8, Tenant: proto.Tenant{0xdd, 15: 0xde}},
		Key:   proto.Key{0xbb, 31: 0xbc}, Rank: 7,
	},
	Parent: proto.Key{0xcc, 31: 0xcd}, Label: "llama", Form: proto.Form{Codec: 3, Tokens: 256, Bytes: 65537, Expiry: 1 << 32}, PlainBytes: 1 << 18,
	PieceBytes: 65536, Sums: []uint32{1, 0x04030201},
}

var (
	namespaceHex, keyHex = "aa" + strings.Repeat("00", 14) + "ab", "bb" + strings.Repeat("00", 30) + "bc"
	sampleName           = namespaceHex + "-" + keyHex + "-g12-r7of8-tdd" + strings.Repeat("00", 14) + "de.kv"
)

// reseal gives a header a right checksum, as docs/reference/formats.md defines it.
func reseal(b []byte) []byte {
	little.PutUint32(b[16:], crc32.Checksum(slices.Concat(b[:16], b[20:]), crc32.MakeTable(crc32.Castagnoli)))
	return b
}

// Files outlive releases, so these bytes must never change.
func TestGoldenBytes(t *testing.T) {
	old := Header{Part: sample.Part, Parent: sample.Parent, Label: "llama", Form: proto.Form{Bytes: 65537}, PlainBytes: 65537, Format1: true, PieceBytes: 65536, Sums: sample.Sums}
	old.Part.Shelf.Tenant = proto.Tenant{}
	const sums = "01000000" + "01020304"
	for h, fields := range map[*Header]map[int]string{
		&old:    {8: "01", 384: sums},
		&sample: {8: "02", 384: "0000040000000000" + "0000000001000000" + "dd" + strings.Repeat("00", 14) + "de" + "00010000" + "03", 512: sums},
	} {
		maps.Copy(fields, map[int]string{
			0: "54454c50484b560a", 12: "00100000", 20: namespaceHex + keyHex + "cc" + strings.Repeat("00", 30) + "cd",
			100: "0100010000000000" + "00000100" + "0c0708" + "056c6c616d61",
		})
		wanted := make([]byte, 4096)
		for at, text := range fields {
			if _, err := hex.Decode(wanted[at:], []byte(text)); err != nil {
				t.Fatal(err)
			}
		}
		if got := h.Encode(); !bytes.Equal(got, reseal(wanted)) {
			t.Errorf("got\n%x, want\n%x", got[:520], wanted[:520])
		}
		if got, err := Decode(wanted); err != nil || !reflect.DeepEqual(got, h) {
			t.Errorf("%+v reads as %+v, %v", h, got, err)
		}
	}
	if name, shard := Name(sample.Part), Shard(sample.Part.Key); name != sampleName || shard != 13 || sample.FileBytes() != 4096+65536+4096 {
		t.Errorf("got %s in shard %d, of %d bytes", name, shard, sample.FileBytes())
	}
}

func TestRoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h := Header{
			Label:      string(rapid.SliceOfN(rapid.Byte(), 0, proto.MaxLabelBytes).Draw(t, "label")),
			PlainBytes: rapid.Int64Range(1, 1<<28).Draw(t, "plain"),
			Format1:    rapid.Bool().Draw(t, "format 1"),
			PieceBytes: rapid.Int64Range(16, 1<<14).Draw(t, "piece") * proto.PageBytes,
			Parent:     rapid.Make[proto.Key]().Draw(t, "parent"),
			Part:       rapid.Make[proto.Part]().Draw(t, "part"),
		}
		if h.Form.Bytes = h.PlainBytes; h.Format1 {
			h.Part.Shelf.Tenant = proto.Tenant{}
		} else {
			h.Form.Tokens, h.Form.Expiry = rapid.Uint32().Draw(t, "tokens"), rapid.Int64().Draw(t, "expiry")
			if h.Form.Codec = rapid.Uint8().Draw(t, "codec"); h.Form.Codec != 0 {
				h.Form.Bytes = rapid.Int64Range(1, h.PlainBytes).Draw(t, "data")
			}
		}
		h.Part.Shelf.Ranks = h.Part.Shelf.Ranks%proto.MaxRanks + 1
		h.Part.Rank %= h.Part.Shelf.Ranks
		for i := range h.Pieces() {
			h.Sums = append(h.Sums, uint32(i)*0x9e3779b9)
		}
		if got, err := Decode(h.Encode()); err != nil || !reflect.DeepEqual(*got, h) {
			t.Fatalf("the header reads as %+v, %v", got, err)
		}
		name := Name(h.Part)
		if part, ok := ParseName(name); !ok || part != h.Part || IsTemp(name) || !IsTemp(name+TempSuffix(0, 0xf00d)) {
			t.Fatalf("%s reads as %+v, %v", name, part, ok)
		}
	})
}

func TestAFilesSpaceBoundsItsData(t *testing.T) {
	space := func(size int64) int64 { return DiskBytes(FileBytes(proto.Form{Codec: 1, Bytes: size}, 4<<20)) }
	for size := int64(1); size < 2<<20; size += proto.PageBytes - 1 {
		if alone, withAnother := MostDataBytes(space(size)), MostDataBytes(space(size)+space(1)); alone != proto.RoundUp(size) || withAnother < alone {
			t.Fatalf("%d bytes of data are taken for %d, and beside another file for %d", size, alone, withAnother)
		}
	}
}

func TestEveryByteIsChecked(t *testing.T) {
	b := sample.Encode()
	for i := range b {
		b[i] ^= 1 << (i % 8)
		_, flipped := Decode(b)
		b[i] ^= 1 << (i % 8)
		if _, cut := Decode(b[:i]); !errors.Is(flipped, proto.ErrCorrupt) || !errors.Is(cut, proto.ErrCorrupt) {
			t.Fatalf("at byte %d, a flip gives %v and a cut %v", i, flipped, cut)
		}
	}
}

func TestImpossibleHeaders(t *testing.T) {
	for problem, change := range map[string]struct {
		at    int
		value byte
	}{
		"not a Telpher file": {0, 'X'}, "newer format: version 3": {atVersion, 3}, "format version 0": {atVersion, 0},
		"rank 8 of 8": {atRank, 8}, "rank 7 of 65": {atRanks, 65}, "bytes of data": {atDataBytes + 7, 0x80},
		"pieces of 0 bytes": {atPieceBytes + 2, 0}, "for 4295229440 plain bytes": {atPlainBytes + 4, 1},
		"in codec 0, for 262144": {atCodec, 0}, "for 65536 plain ones": {atPlainBytes + 2, 1}, "for 34360000512 plain ones": {atPlainBytes + 4, 8},
	} {
		b := sample.Encode()
		b[change.at] = change.value
		if _, err := Decode(reseal(b)); !errors.Is(err, proto.ErrCorrupt) || !strings.Contains(err.Error(), problem) {
			t.Errorf("got %v, want %q", err, problem)
		}
	}
}

// Whatever passes for one of Telpher's names may be deleted.
func TestOtherNames(t *testing.T) {
	edit := func(from, to string) string { return strings.Replace(sampleName, from, to, 1) }
	for _, name := range []string{
		"", ".kv", "notes.1f.tmp", edit(".kv", ""), sampleName + ".tmp", sampleName + ".backup.tmp", sampleName + "~",
		edit("aa", "AA"), edit("aa", "a"), edit("g12", "g012"), edit("g12", "g256"), edit("r7", "r8"), edit("of8", "of65"), edit("r7", "r+7"),
	} {
		if _, ok := ParseName(name); ok || IsTemp(name) {
			t.Errorf("%q passes for Telpher's", name)
		}
	}
}

// FuzzHeader mends the checksum if asked, so that the fields behind it are reached.
func FuzzHeader(f *testing.F) {
	f.Add(sample.Encode()[:520], true)
	f.Add(sample.Encode()[:520], false)
	f.Fuzz(func(t *testing.T, b []byte, mend bool) {
		if mend {
			b = reseal(slices.Concat(b, make([]byte, proto.RoundUp(int64(len(b)+1))-int64(len(b)))))
		}
		h, err := Decode(b)
		if err != nil {
			if !errors.Is(err, proto.ErrCorrupt) {
				t.Fatal(err)
			}
			return
		}
		offset, size := h.Piece(len(h.Sums) - 1)
		if size < 1 || h.DataOffset()+offset+size != h.FileBytes() {
			t.Fatalf("the last piece of %+v is %d bytes at %d", h, size, offset)
		}
		if again, err := Decode(h.Encode()); err != nil || !reflect.DeepEqual(again, h) {
			t.Fatalf("%+v reads back as %+v, %v", h, again, err)
		}
	})
}

func FuzzName(f *testing.F) {
	f.Add(sampleName)
	f.Add(sampleName + ".1f.tmp")
	f.Fuzz(func(t *testing.T, name string) {
		part, ok := ParseName(name)
		if ok && (Name(part) != name || part.Rank >= part.Shelf.Ranks || part.Shelf.Ranks > proto.MaxRanks) {
			t.Fatalf("%q reads as %+v", name, part)
		}
		if IsTemp(name) {
			stem, _, _ := strings.Cut(name, ".")
			if _, ours := ParseName(stem + ".kv"); ok || !ours || strings.Count(name, ".") != 3 {
				t.Fatalf("%q passes for a temporary file", name)
			}
		}
	})
}

func TestTombstonesNames(t *testing.T) {
	for name, want := range map[string]proto.Tombstone{
		"1-all-all.erased":                              {Time: 1},
		"2-all-0700000000000000.peers.erased":           {Time: 2, Plot: proto.Plot{OneStem: true, Stem: proto.Stem{7}}, ForPeers: true},
		"3-all-m62c66a7a5dd70c31.erased":                {Time: 3, Plot: proto.Plot{OneModel: true, Model: proto.ModelTagOf("m")}},
		"4-09000000000000000000000000000000-all.erased": {Time: 4, Plot: proto.Plot{OneTenant: true, Tenant: proto.Tenant{9}}},
	} {
		if got, ok := ParseTombstoneName(name); !ok || got != want {
			t.Errorf("%s reads as %+v, %v", name, got, ok)
		}
	}
	for _, name := range []string{"1-all-all", "01-all-all.erased", "1-all-m.erased", "1-m62c66a7a5dd70c31-all.erased"} {
		if _, ok := ParseTombstoneName(name); ok {
			t.Errorf("%s is taken for a tombstone", name)
		}
	}
}
