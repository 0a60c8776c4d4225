package store

import (
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

const (
	dataBytes = 2 * proto.PageBytes
	fileBytes = dataBytes + proto.PageBytes
)

func quiet(string, int) func() { return func() {} }

// A directory has files from the real writer, each a second newer than the last.
type directory struct {
	*drive.Drive
	t     *testing.T
	clock time.Time
}

func newDirectory(t *testing.T) *directory {
	d := drive.New(t.TempDir(), drive.Options{})
	testutil.Check(t, d.Prepare(t.Context(), func() {}))
	t.Cleanup(func() { d.Close() })
	return &directory{d, t, time.Now().Add(-time.Hour)}
}

func shelf(namespace, ranks byte) proto.Shelf {
	return proto.Shelf{Namespace: proto.Namespace{namespace}, Ranks: ranks}
}

// add writes a chunk, and returns the path of each rank's file. Parent 0 is none.
func (d *directory) add(s proto.Shelf, label string, key, parent byte) (paths []string) {
	d.clock = d.clock.Add(time.Second)
	for rank := range s.Ranks {
		part := proto.Part{Shelf: s, Key: proto.Key{key}, Rank: rank}
		header := format.Header{Part: part, Parent: proto.Key{parent}, Label: label, Form: proto.Form{Bytes: dataBytes}, PlainBytes: dataBytes}
		testutil.Check(d.t, d.Write(d.t.Context(), header, tier.Memory{Buffers: [][]byte{make([]byte, dataBytes)}, Progress: func() {}}))
		testutil.Check(d.t, os.Chtimes(d.Path(part), d.clock, d.clock))
		paths = append(paths, d.Path(part))
	}
	return paths
}

func (d *directory) open() *Store { return testutil.Must(Open(d.t.Context(), d.Dir(), quiet))(d.t) }

func (d *directory) trim(capacity int64) *Removal {
	return testutil.Must(d.open().Trim(d.t.Context(), capacity))(d.t)
}

// contents has the disk space of everything in the directory, by path.
func (d *directory) contents() map[string]int64 {
	sizes := map[string]int64{}
	testutil.Check(d.t, filepath.WalkDir(d.Dir(), func(path string, _ fs.DirEntry, err error) error {
		sizes[path] = testutil.Must(vfs.OS{}.Stat(path))(d.t).DiskBytes
		return err
	}))
	return sizes
}

func (d *directory) du() (total int64) {
	for _, size := range d.contents() {
		total += size
	}
	return total
}

func (d *directory) keys() (keys []byte) {
	for _, e := range d.open().entries {
		keys = append(keys, e.key()[0])
	}
	return keys
}

func overwrite(t *testing.T, path string, offset int64, text string) {
	file := testutil.Must(os.OpenFile(path, os.O_WRONLY, 0))(t)
	testutil.Must(file.WriteAt([]byte(text), offset))(t)
	testutil.Check(t, file.Close())
}

func TestStatAgreesWithDu(t *testing.T) {
	d := newDirectory(t)
	d.add(shelf(1, 2), "a", 1, 0)
	half := d.add(shelf(1, 2), "a", 2, 1)
	testutil.Check(t, os.Rename(half[1], half[1]+format.TempSuffix(0, 0xf00d)))
	d.add(shelf(2, 1), "b", 1, 0)
	own := d.du()
	testutil.Check(t, os.WriteFile(filepath.Join(filepath.Dir(half[0]), "notes"), make([]byte, 9000), 0o600))
	want := Summary{Tally: Tally{Chunks: 2, Partial: 1, Files: 4, Bytes: own}, Identities: 2, Temporary: 1, ForeignBytes: d.du() - own}

	link := filepath.Join(t.TempDir(), "link")
	testutil.Check(t, os.Symlink(d.Dir(), link))
	t.Chdir(d.Dir())
	for _, dir := range []string{d.Dir(), d.Dir() + "//", ".", link} {
		got := testutil.Must(Open(t.Context(), dir, quiet))(t).Stat()
		if got != want {
			t.Errorf("%s: got %+v, want %+v", dir, got, want)
		}
	}
}

func TestFind(t *testing.T) {
	d := newDirectory(t)
	for namespace, label := range map[byte]string{0xa1: "twin", 0xa2: "twin", 0xb0: "only", 0xc0: "b0"} {
		overwrite(t, d.add(shelf(namespace, 1), label, 1, 0)[0], 50, "a damaged header")
		d.add(shelf(namespace, 1), label, 2, 1)
	}
	s := d.open()
	for name, want := range map[string]byte{
		"only": 0xb0, "a1": 0xa1, "A2": 0xa2, "c": 0xc0, proto.Namespace{0xb0}.String(): 0xb0,
		"twin": 0, "a": 0, "b0": 0, "onl": 0, "": 0,
	} {
		id, err := s.Find(name)
		if want == 0 && !errors.Is(err, proto.ErrInvalid) || want != 0 && id.Digest != (proto.Namespace{want}).String() {
			t.Errorf("%q: got %q, %v", name, id.Digest, err)
		}
	}
	r := testutil.Must(s.Remove(t.Context(), new(Owners), testutil.Must(s.Find("a2"))(t)))(t)
	if _, err := d.open().Find("twin"); err != nil || r.RemovedChunks != 2 || r.Chunks != 6 || r.Bytes != d.du() {
		t.Errorf("after removing one twin: %+v, %v", r, err)
	}
}

func TestTrimTakesTheOldestButChildrenFirst(t *testing.T) {
	d := newDirectory(t)
	// 7 and 8 are each other's parents, and the parent of 6 has gone.
	for _, c := range [][2]byte{{7, 8}, {8, 7}, {1, 0}, {2, 1}, {3, 0}, {4, 3}, {5, 1}, {6, 99}} {
		d.add(shelf(1, 2), "a", c[0], c[1])
	}
	if r := d.trim(d.du()); r.RemovedBytes != 0 {
		t.Fatalf("a directory that fits lost %d bytes", r.RemovedBytes)
	}
	for _, victim := range []byte{2, 4, 3, 5, 1, 6, 7, 8} {
		want := slices.DeleteFunc(d.keys(), func(key byte) bool { return key == victim })
		r := d.trim(d.du() - 1)
		if got := d.keys(); !slices.Equal(got, want) || r.RemovedBytes != 2*fileBytes || r.Chunks != len(want) || r.Bytes != d.du() {
			t.Fatalf("left %v, want %v: %+v", got, want, r)
		}
	}
}

func TestTrimBesideOthersFiles(t *testing.T) {
	d := newDirectory(t)
	for key := range byte(40) {
		d.add(shelf(1, 1), "a", key+1, 0)
	}
	overwrite(t, d.Path(proto.Part{Shelf: shelf(1, 1), Key: proto.Key{1}}), 0, "no magic")
	testutil.Check(t, os.Chtimes(d.Path(proto.Part{Shelf: shelf(1, 1), Key: proto.Key{1}}), time.Time{}, time.Unix(1, 0)))
	notes := filepath.Join(d.Dir(), "notes")
	testutil.Check(t, os.WriteFile(notes, make([]byte, 100<<10), 0o600))
	if d.trim(500 << 10); d.du() > 500<<10 || d.du() <= 500<<10-fileBytes {
		t.Errorf("%d bytes are left", d.du())
	}
	testutil.Check(t, os.WriteFile(notes, make([]byte, 1<<20), 0o600))
	if r := d.trim(300 << 10); r.Bytes > 300<<10 || r.Bytes <= 300<<10-fileBytes {
		t.Errorf("beside a larger file, %d bytes are left", r.Bytes)
	}
}

func TestVerify(t *testing.T) {
	d := newDirectory(t)
	var files [][]string
	for key := range byte(7) {
		files = append(files, d.add(shelf(1, 2), "a", key+1, key))
	}
	overwrite(t, files[0][0], fileBytes-1, "x")
	overwrite(t, files[0][1], 200, "x")
	testutil.Check(t, os.Truncate(files[1][1], 5000))
	testutil.Check(t, os.Truncate(files[2][0], 10))
	testutil.Check(t, os.WriteFile(files[3][0], testutil.Must(os.ReadFile(files[3][1]))(t), 0o600))
	s := d.open()
	testutil.Check(t, os.Remove(files[4][0]))

	before := d.contents()
	verdict := testutil.Must(s.Verify(t.Context()))(t)
	var got []string
	for _, damage := range verdict.Damaged {
		got = append(got, damage.Path)
	}
	want := slices.Sorted(slices.Values([]string{files[0][0], files[0][1], files[1][1], files[2][0], files[3][0]}))
	if verdict.Chunks != 6 || verdict.Corrupt != 4 || !slices.Equal(got, want) || !maps.Equal(before, d.contents()) {
		t.Fatalf("got %+v", verdict)
	}
	testutil.Check(t, verdict.RemoveDamaged())
	if again := testutil.Must(d.open().Verify(t.Context()))(t); again.Chunks != 2 || again.Corrupt != 0 || len(d.contents()) != len(before)-5 {
		t.Errorf("after removing the damage: %+v", again)
	}
}

// removers try to remove all they can.
var removers = map[string]func(*testing.T, *Store) error{
	"trim": func(t *testing.T, s *Store) error {
		_, err := s.Trim(t.Context(), 0)
		return err
	},
	"rm": func(t *testing.T, s *Store) error {
		_, err := s.Remove(t.Context(), new(Owners), testutil.Must(s.Find("01"))(t))
		return err
	},
	"verify": func(t *testing.T, s *Store) error {
		verdict := testutil.Must(s.Verify(t.Context()))(t)
		return verdict.RemoveDamaged()
	},
}

func TestOnlyTelphersFilesAreRemoved(t *testing.T) {
	for name, remove := range removers {
		t.Run(name, func(t *testing.T) {
			d, elsewhere := newDirectory(t), newDirectory(t)
			target := elsewhere.add(shelf(1, 1), "a", 1, 0)[0]
			for i, replace := range []func(path string) error{
				func(path string) error { return os.Symlink(target, path) },
				func(path string) error { return os.WriteFile(path, []byte(strings.Repeat("mine ", 2000)), 0o600) },
				func(path string) error { return os.WriteFile(path, []byte("mine"), 0o600) },
				func(path string) error { return os.WriteFile(path, nil, 0o600) },
				func(path string) error { return os.Mkdir(path, 0o700) },
				func(path string) error { return unix.Mkfifo(path, 0o600) },
				func(path string) error { return os.Link(target, path+format.TempSuffix(0, 0xf00d)) },
				func(path string) error { return os.Link(target, path+".bak") },
			} {
				testutil.Check(t, replace(d.Path(proto.Part{Shelf: shelf(1, 1), Key: proto.Key{byte(i + 1)}})))
			}
			testutil.Check(t, os.Symlink(elsewhere.Dir(), filepath.Join(d.Dir(), "link")))
			want := slices.Sorted(maps.Keys(d.contents()))
			overwrite(t, d.add(shelf(1, 1), "a", 99, 0)[0], 5000, "x")

			testutil.Check(t, remove(t, d.open()))
			if got := slices.Sorted(maps.Keys(d.contents())); !slices.Equal(got, want) || len(elsewhere.keys()) != 1 {
				t.Errorf("left %q, want %q", got, want)
			}
		})
	}
}

// addPart writes one file as it is given.
func (d *directory) addPart(header format.Header, data []byte) {
	header.Label, header.Form.Bytes = "a", int64(len(data))
	padded := slices.Concat(data, make([]byte, proto.RoundUp(header.Form.Bytes)-header.Form.Bytes))
	testutil.Check(d.t, d.Write(d.t.Context(), header, tier.Memory{Buffers: [][]byte{padded}, Progress: func() {}}))
}

func TestCodedPartsAreListedAndDecoded(t *testing.T) {
	const plainBytes = 1 << 20
	d, plain := newDirectory(t), make([]byte, plainBytes)
	codec.Generate(plain, codec.Shape{Type: codec.BFloat16}, 1)
	coded, number := slabs.Encode(plain, codec.BFloat16, slabs.NewCut([]int64{plainBytes}, 1, slabs.CutBytes))
	part := func(key, rank byte) proto.Part {
		return proto.Part{Shelf: shelf(1, 2), Key: proto.Key{key}, Rank: rank}
	}
	d.addPart(format.Header{Part: part(1, 0), PlainBytes: plainBytes, Format1: true}, plain)
	d.addPart(format.Header{Part: part(1, 1), PlainBytes: plainBytes, Form: proto.Form{Codec: number, Tokens: 100, Expiry: 1 << 62}}, coded)

	s := d.open()
	id, stored := testutil.Must(s.Measure(t.Context()))(t)[0], plainBytes+proto.RoundUp(int64(len(coded)))
	chunk := testutil.Must(s.Chunks(t.Context(), id))(t)[0]
	if id.Sizes != chunk.Sizes || id.StoredBytes != stored || id.PlainBytes != 2*plainBytes || id.Ratio < 1.18 || id.Ratio > 1.2 {
		t.Errorf("the identity has %+v, and its chunk %+v", id.Sizes, chunk.Sizes)
	}
	testutil.Equal(t, "parts", string(testutil.Must(json.Marshal(chunk.Parts))(t)),
		`[{"rank":0,"format":1,"codec":0},{"rank":1,"format":2,"codec":1,"tokens":100,"expiry":"9999-12-31T23:59:59Z"}]`)

	// Their checksums are right.
	d.addPart(format.Header{Part: part(2, 0), PlainBytes: plainBytes, Form: proto.Form{Codec: number}}, coded[:len(coded)-16])
	d.addPart(format.Header{Part: part(2, 1), PlainBytes: plainBytes, Form: proto.Form{Codec: 99}}, coded)
	verdict := testutil.Must(d.open().Verify(t.Context()))(t)
	if verdict.Chunks != 2 || verdict.Corrupt != 1 || len(verdict.Damaged) != 2 {
		t.Fatalf("got %+v", verdict)
	}
	for _, damage := range verdict.Damaged {
		testutil.WantWords(t, damage.Reason, slabs.ErrDamaged.Error())
	}
}

func TestNewerFormatChangesNothing(t *testing.T) {
	d := newDirectory(t)
	overwrite(t, d.add(shelf(1, 1), "a", 1, 0)[0], 5000, "x")
	newer := d.add(shelf(1, 1), "a", 2, 0)[0]
	overwrite(t, newer, 8, "\x03")
	for name, remove := range removers {
		err := remove(t, d.open())
		if !errors.Is(err, format.ErrNewer) || !strings.Contains(err.Error(), newer) || len(d.keys()) != 2 {
			t.Errorf("%s: %v, and %d chunks are left", name, err, len(d.keys()))
		}
	}
}

func TestLinkedFolderIsRefused(t *testing.T) {
	for _, up := range []string{"..", "../.."} {
		d := newDirectory(t)
		folder, moved := filepath.Join(d.add(shelf(1, 1), "a", 1, 0)[0], up), filepath.Join(t.TempDir(), "moved")
		testutil.Check(t, os.Rename(folder, moved))
		testutil.Check(t, os.Symlink(moved, folder))
		if _, err := Open(t.Context(), d.Dir(), quiet); err == nil || !strings.Contains(err.Error(), folder+`" is a symbolic link`) {
			t.Errorf("got %v", err)
		}
	}
}
