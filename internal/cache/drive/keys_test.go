package drive

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/keytest"
)

func TestEncryptedFiles(t *testing.T) {
	for _, c := range []struct {
		size   int64
		direct bool
	}{{5, false}, {9*format.PieceBytes + 5, false}, {9*format.PieceBytes + 5, true}, {180*format.PieceBytes + 1, true}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			d := New(t.TempDir(), Options{Threads: 4, DirectIO: c.direct, Keys: keytest.Keys(t, "a")})
			testutil.Check(t, d.Prepare(t.Context(), func() {}))
			defer d.Close()
			direct, random := c.direct && takesDirectIO(t), rand.New(rand.NewPCG(1, 1))
			written, read := aligned(proto.RoundUp(c.size)), aligned(proto.RoundUp(c.size))
			copy(written, testutil.RandomBytes(1, int(c.size)))
			header := format.Header{Part: somePart, Form: proto.Form{Bytes: c.size}, PlainBytes: c.size}
			testutil.Check(t, d.Write(t.Context(), header, memory(cut(written, random))))
			file := testutil.Must(os.ReadFile(d.Path(somePart)))(t)
			testutil.Equal(t, "the file's length", int64(len(file)), format.FileBytes(header.Form, c.size))
			if bytes.Contains(file[proto.PageBytes:], written[:16]) || bytes.HasSuffix(file, make([]byte, 16)) {
				t.Error("the file has plain bytes")
			}
			testutil.Must(d.Read(t.Context(), somePart, c.size, memory(cut(read, random))))(t)
			testutil.WantBytes(t, read, written)
			testutil.Equal(t, "direct I/O", d.direct.Load(), direct)
		})
	}
}

func takesDirectIO(t *testing.T) bool {
	d := New(t.TempDir(), Options{DirectIO: true})
	testutil.Check(t, d.Prepare(t.Context(), func() {}))
	defer d.Close()
	testutil.Check(t, d.Write(t.Context(), format.Header{Part: somePart, Form: proto.Form{Bytes: 1}, PlainBytes: 1}, memory([][]byte{aligned(proto.PageBytes)})))
	return d.direct.Load()
}

func TestAFileInPlaceOfAnEncryptedOneIsRefused(t *testing.T) {
	header, page := format.Header{Part: somePart, Form: proto.Form{Bytes: 1}, PlainBytes: 1}, memory([][]byte{make([]byte, proto.PageBytes)})
	victim := New(t.TempDir(), Options{Keys: keytest.Keys(t, "a")})
	testutil.Check(t, victim.Prepare(t.Context(), func() {}))
	defer victim.Close()
	for words, names := range map[string][]string{"not encrypted": nil, "not among the keys": {"b"}} {
		forger := New(t.TempDir(), Options{Keys: keytest.Keys(t, names...)})
		testutil.Check(t, forger.Prepare(t.Context(), func() {}))
		defer forger.Close()
		testutil.Check(t, forger.Write(t.Context(), header, page))
		testutil.Check(t, os.Rename(forger.Path(somePart), victim.Path(somePart)))
		_, err := victim.Read(t.Context(), somePart, 1, page)
		testutil.WantError(t, err, proto.ErrCorrupt, words)
		testutil.Equal(t, "served", victim.Serves(somePart, 1), false)
	}
}
