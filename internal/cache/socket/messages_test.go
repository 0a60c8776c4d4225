package socket

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"reflect"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

var (
	shelf = proto.Shelf{Namespace: proto.Namespace{0xaa}, Group: 2, Ranks: 3, Tenant: proto.Tenant{0xcc}}
	key   = proto.Key{0xbb}

	namespaceHex = "aa" + strings.Repeat("00", 15)
	shelfHex     = namespaceHex + " 02 03 " + tenantHex
	tenantHex    = "cc" + strings.Repeat("00", 15) + " "
	// targetHex has a query of one key, and a selection of all.
	target    = Prefetch{Query: proto.Query{Keys: []proto.Key{key}}}
	targetHex = "00000000 00000000 01000000" + keyHex + "00000000 00 00 00" + strings.Repeat("00", 26) + "00000000 00000000 00 "
	keyHex    = "bb" + strings.Repeat("00", 31) + " "
	record    = proto.Record{Digest: shelf.Namespace, Label: "m", Fields: []proto.Field{{Name: "a", Value: "bc"}}, Split: "s"}
	fieldsHex = " 01000000 01000000 61 02000000 6263 "
	recordHex = namespaceHex + "01000000 6d" + fieldsHex + "01000000 73"
)

// golden has the body of every message in version 2, worked out from docs/reference/protocols.md.
var golden = []struct {
	number  byte
	message Message
	body    string
}{
	{1, &Hello{1, 2}, "54454c504845520a 01000000 02000000"},
	{2, &Reply{}, "00000000"},
	{2, &Reply{&serverError{"no", []error{proto.ErrDropped, syscall.ENOSPC}}}, "09000000 1c000000 02000000 6e6f"},
	{
		3, &Welcome{1, proto.Caps{RAMBytes: 3, DiskBytes: 4, WritesBehind: true}, arena.Geometry{Bytes: 3, SegmentBytes: 2, Nodes: []int{0, 1}}},
		"01000000 0300000000000000 0400000000000000 01 0300000000000000 0200000000000000 02000000 00000000 01000000",
	},
	{
		4, &Lookup{
			Shelves: []proto.Shelf{shelf}, Others: [][]proto.Shelf{{shelf, shelf}}, Keys: []proto.Key{key},
			Label: "m", Each: true, Local: true, Hold: 5, HoldFor: 6, UntilLoaded: true, Priority: proto.High, PriorityFor: 7,
		},
		"01000000" + shelfHex + "01000000 02000000" + shelfHex + shelfHex + "01000000" + keyHex + "01000000 6d 01 00 01 0500000000000000 0600000000000000 01 03 0700000000000000",
	},
	{
		5, &Answer{Tiers: []proto.Tier{1, 5, 0}, Choices: []uint8{0, 2, 0}, RecordsVersion: 7, Rates: [proto.Tiers]float64{proto.RAM: 2, proto.S3: 4}, Miss: proto.WasExpired},
		"03000000 010500 03000000 000200 0700000000000000 0000000000000040 0000000000000000 0000000000000000 0000000000000000 0000000000001040 03",
	},
	{6, &Release{5}, "0500000000000000"},
	{
		7, &Begin{Store: true, Node: -1, Job: 7, Label: "m", Submitted: 1, TTL: 2, Saves: 3, Requests: []proto.Request{
			{Lease: 8, Part: proto.Part{Shelf: shelf, Key: key, Rank: 1}, Parent: key, Bytes: 256, Tokens: 3},
		}},
		"01 00 ffffffffffffffff 0700000000000000 01000000 6d 0100000000000000 0200000000000000 0300000000000000 01000000 0800000000000000" + shelfHex + keyHex + "01" + keyHex + "0001000000000000 03000000",
	},
	{
		8, &Grant{Lease: 8, Tier: proto.Disk, Extents: []arena.Extent{{Offset: 4096, Size: 8192}}, Form: proto.Form{Codec: 1, Tokens: 3, Bytes: 4097}, Read: proto.Timing{IO: 1, Checksum: 2}},
		"0800000000000000 00000000 02 01000000 0010000000000000 0020000000000000 01 03000000 0110000000000000 0100000000000000 0200000000000000",
	},
	{9, &End{[]proto.Ending{{Lease: 8, Moved: true, Form: proto.Form{Codec: 3, Bytes: 5}, Damaged: true, SliceBytes: 2}}}, "01000000 0800000000000000 01 03 00000000 0500000000000000 01 0200000000000000"},
	{10, &Flush{}, ""},
	{11, &GetStats{}, ""},
	{12, &Stats{"{}"}, "02000000 7b7d"},
	{13, &Subscribe{}, ""},
	{14, &Event{proto.Evicted, shelf, key}, "02" + shelfHex + keyHex},
	{15, &Ping{}, ""},
	{16, &GetIdentities{9}, "0900000000000000"},
	{
		17, &Identities{[]proto.Identity{{Digest: shelf.Namespace, Label: "m", Fields: record.Fields, Splits: 2, Open: true, Chunks: 3, RAMBytes: 4, DiskBytes: 5}}},
		"01000000" + namespaceHex + "01000000 6d" + fieldsHex + "0200000000000000 01 0300000000000000 0400000000000000 0500000000000000",
	},
	{
		18, &Forget{Selection: proto.Selection{Stems: []proto.Stem{{7: 1}}, Model: "m", Tenant: &shelf.Tenant}, Everything: true, Reach: proto.OneDirectory, Directory: 9},
		"01000000 0000000000000001 01000000 6d 01" + tenantHex + "01 00 02 0900000000000000",
	},
	{19, &Report{JSON: "{}"}, "02000000 7b7d 00000000"},
	{20, (*Announce)(&record), recordHex},
	{21, &GetRecords{proto.Stem{7: 1}}, "0000000000000001"},
	{22, &Records{Version: 7, List: []proto.Record{record}}, "0700000000000000 01000000" + recordHex},
	{23, &GetStatus{}, ""},
	{24, &Pin{Target: proto.Target(target), For: 5}, targetHex + "0500000000000000"},
	{25, &target, targetHex},
	{26, &Replace{}, "54454c504845520a"},
	{27, &Bequest{arena.Geometry{Bytes: 3, SegmentBytes: 4, Nodes: []int{1}}}, "0300000000000000 0400000000000000 01000000 01000000"},
}

// frame returns the bytes of a frame of epoch 17 and call 34.
func frame(t testing.TB, number byte, bodyHex string) []byte {
	t.Helper()
	bodyHex = strings.ReplaceAll(bodyHex, " ", "")
	b, err := hex.DecodeString(fmt.Sprintf("%02x%02x0000%02x11000000000000002200000000000000%s", len(bodyHex)/2%256, len(bodyHex)/512, number, bodyHex))
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func decode(b []byte) (Frame, error) { return NewReader(bytes.NewReader(b), MaxRequestBytes).Next() }

func TestGoldenBytes(t *testing.T) {
	if last := golden[len(golden)-1].number; int(last) != len(newMessage)-1 {
		t.Errorf("message %d has no golden bytes", last+1)
	}
	for _, g := range golden {
		wanted, b := Frame{17, 34, g.message}, frame(t, g.number, g.body)
		if got := Append(nil, wanted); !bytes.Equal(got, b) {
			t.Errorf("%T is\n%x, want\n%x", g.message, got, b)
		}
		if got, err := NewReader(iotest.OneByteReader(bytes.NewReader(b)), len(b)).Next(); err != nil || !reflect.DeepEqual(got, wanted) {
			t.Errorf("%T reads as %+v, %v", g.message, got.Message, err)
		}
		for cut := range b {
			if _, err := decode(b[:cut]); err == nil {
				t.Errorf("the first %d bytes of %T pass for a frame", cut, g.message)
			}
		}
	}
}

func TestBadFrames(t *testing.T) {
	for problem, b := range map[string][]byte{
		"unknown message 0":         frame(t, 0, ""),
		"unknown message 200":       frame(t, 200, ""),
		"1 bytes follow":            frame(t, 15, "00"),
		"ends inside a field":       frame(t, 6, "05"),
		"a flag of 2":               frame(t, 9, "01000000 0800000000000000 02 00 00000000 0000000000000000 00 0000000000000000"),
		"4294967295 items":          frame(t, 9, "ffffffff"),
		"does not begin as Telpher": frame(t, 1, "0000000000000000 01000000 01000000"),
		"in 0 segments":             frame(t, 3, "01000000"+strings.Repeat("0100000000000000", 2)+"00"+strings.Repeat("0100000000000000", 2)+"00000000"),
		"is the most":               append([]byte{1, 0, 0, 1}, frame(t, 15, "")[4:]...),
	} {
		if _, err := decode(b); !errors.Is(err, ErrProtocol) || !strings.Contains(err.Error(), problem) {
			t.Errorf("got %v, want %q", err, problem)
		}
	}
}

func TestLargestLookup(t *testing.T) {
	m := &Lookup{Shelves: []proto.Shelf{shelf}, Keys: make([]proto.Key, proto.MaxLookupKeys)}
	m.Keys[len(m.Keys)-1] = key
	b := Append(nil, Frame{Message: m})
	if got, err := decode(b); err != nil || !reflect.DeepEqual(got.Message.(*Lookup).Keys[len(m.Keys)-2:], m.Keys[len(m.Keys)-2:]) {
		t.Fatalf("it does not survive: %v", err)
	}

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := decode(b[:100])
	runtime.ReadMemStats(&after)
	if taken := after.TotalAlloc - before.TotalAlloc; !errors.Is(err, io.ErrUnexpectedEOF) || taken > 1<<20 {
		t.Errorf("its first 100 bytes give %v, and take %d bytes of memory", err, taken)
	}
}

func TestErrorsSurvive(t *testing.T) {
	for _, sentinel := range sentinels {
		sent := fmt.Errorf("%w: %w: %s", sentinel, syscall.EIO, strings.Repeat("x", 2*maxErrorBytes))
		f, err := decode(Append(nil, Frame{Message: &Reply{sent}}))
		if err != nil {
			t.Fatal(err)
		}
		got := f.Message.(*Reply).Err
		if !errors.Is(got, syscall.EIO) || got.Error() != sent.Error()[:maxErrorBytes] {
			t.Errorf("%v lost its errno or its text", sentinel)
		}
		for _, other := range sentinels {
			if errors.Is(got, other) != errors.Is(sentinel, other) {
				t.Errorf("%v, after the socket, is mistaken about being %v", sentinel, other)
			}
		}
	}
}

// FuzzFrames checks that whatever is accepted can be sent again, and then reads the same.
func FuzzFrames(f *testing.F) {
	for _, g := range golden {
		f.Add(frame(f, g.number, g.body))
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		for frames := NewReader(bytes.NewReader(stream), 1<<20); ; {
			first, err := frames.Next()
			if errors.Is(err, ErrProtocol) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
				return
			} else if err != nil {
				t.Fatal(err)
			}
			b := Append(nil, first)
			if second, err := decode(b); err != nil || !bytes.Equal(Append(nil, second), b) {
				t.Fatalf("%+v reads back as %+v, %v", first.Message, second.Message, err)
			}
		}
	})
}
