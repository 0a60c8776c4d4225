package seal_test

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/keytest"
)

var (
	secret = sha256.Sum256([]byte("a"))
	digits = hex.EncodeToString(secret[:])
)

func load(t *testing.T, content string) (*seal.Keys, error) {
	path := filepath.Join(t.TempDir(), "keys")
	testutil.Check(t, os.WriteFile(path, []byte(content), 0o600))
	return seal.Load(path)
}

func TestKeyFilesAsPeopleWriteThem(t *testing.T) {
	want := keytest.Keys(t, "a").IDs()
	for _, content := range []string{
		digits, strings.ToUpper(digits) + "\n", "\uFEFF" + digits + "\r\n", "# since May\r\r  " + digits + "\t# ours\r", digits + "\n" + digits + "\n\n",
		base64.StdEncoding.EncodeToString(secret[:]) + "\n", base64.URLEncoding.EncodeToString(secret[:]), string(secret[:]),
	} {
		if got := testutil.Must(load(t, content))(t).IDs(); !slices.Equal(got, want) {
			t.Errorf("%q gives the keys %v, want %v", content, got, want)
		}
	}
	var many strings.Builder
	for i := range 257 {
		fmt.Fprintf(&many, "%064x\n", i)
	}
	for content, words := range map[string]string{
		"": "has no key", "# later\nnone\n": "has no key", digits[:32]: "line 1", digits[:63]: "line 1", digits + "\r\nKEY=" + digits: "line 2",
		"correct horse battery staple": "openssl rand -hex 32", "\xff\xfec\x00a\x00": "UTF-16", many.String(): "257 keys", strings.Repeat("\n", 1<<20): "over 65536",
	} {
		_, err := load(t, content)
		if testutil.WantError(t, err, proto.ErrInvalid, "key file /", words); strings.Contains(err.Error(), digits[:8]) {
			t.Errorf("%q shows the key", err)
		}
	}
}

func TestPathsThatAreNoKeyFile(t *testing.T) {
	pipe, open := filepath.Join(t.TempDir(), "pipe"), keytest.File(t, "a")
	testutil.Check(t, syscall.Mkfifo(pipe, 0o600))
	testutil.Check(t, os.Chmod(open, 0o666))
	for path, words := range map[string]string{pipe: "has no key", pipe + "s": "no such file", t.TempDir(): "is a directory", open: "chmod 600"} {
		_, err := seal.Load(path)
		testutil.WantError(t, err, proto.ErrInvalid, path, words)
	}
}

func TestPrintingKeysShowsNoSecret(t *testing.T) {
	keys := keytest.Keys(t, "a")
	for _, verb := range []string{"%x", "%+v", "%s"} {
		if shown := fmt.Sprintf(verb, keys); strings.Contains(shown, fmt.Sprintf(verb, secret[:8])[1:8]) {
			t.Error(shown)
		}
	}
}

// encrypt returns a part's file.
func encrypt(keys *seal.Keys, plain []byte) ([]byte, *seal.Cipher) {
	size := int64(len(plain))
	header := &format.Header{Part: proto.Part{Shelf: proto.Shelf{Ranks: 1}, Key: proto.Key{1}}, Form: proto.Form{Bytes: size}, PlainBytes: size}
	c := keys.Begin(header)
	var data []byte
	for i := range header.Pieces() {
		offset, size := header.Piece(i)
		piece := c.Encrypt(i, make([]byte, size+format.TagBytes), slices.Collect(slices.Chunk(plain[offset:][:size], 100*proto.PageBytes)))
		header.Sums[i], data = checksum(piece), append(data, piece...)
	}
	keys.Finish(c)
	return append(header.Encode(), data...), c
}

func checksum(b ...[]byte) uint32 {
	return crc32.Checksum(slices.Concat(b...), crc32.MakeTable(crc32.Castagnoli))
}

// This reader has only docs/reference/formats.md to go by.
func TestTheFormatIsAsDocumented(t *testing.T) {
	plain := testutil.RandomBytes(1, 2*format.PieceBytes+proto.PageBytes)
	file, _ := encrypt(keytest.Keys(t, "a"), plain)
	gcm := func(key []byte) cipher.AEAD {
		return testutil.Must(cipher.NewGCM(testutil.Must(aes.NewCipher(key))(t)))(t)
	}
	testutil.Equal(t, "cipher", file[421], 1)
	testutil.WantBytes(t, file[424:432], testutil.Must(hkdf.Key(sha256.New, secret[:], nil, "telpher key id", 8))(t))
	vouched := slices.Concat(file[:16], make([]byte, 4), file[20:424], make([]byte, 80), file[504:4096])
	wrapper := gcm(testutil.Must(hkdf.Key(sha256.New, secret[:], file[432:456], "telpher envelope", 32))(t))
	dataKey := testutil.Must(wrapper.Open(nil, make([]byte, 12), file[456:504], vouched))(t)
	var got []byte
	for i, piece := range slices.Collect(slices.Chunk(file[4096:], format.PieceBytes)) {
		testutil.Equal(t, "checksum", binary.LittleEndian.Uint32(file[512+4*i:]), checksum(piece))
		nonce := append(binary.LittleEndian.AppendUint64(nil, uint64(i)), 0, 0, 0, 0)
		got = testutil.Must(gcm(dataKey).Open(got, nonce, slices.Concat(piece, file[512+4*3+16*i:][:16]), nil))(t)
	}
	testutil.WantBytes(t, got, plain)
	if again, _ := encrypt(keytest.Keys(t, "a"), plain); bytes.Equal(again[4096:][:32], file[4096:][:32]) {
		t.Error("two files have one key")
	}
}

func TestEveryFieldOfAHeaderIsReadableAndAuthenticated(t *testing.T) {
	keys := keytest.Keys(t, "a")
	file, _ := encrypt(keys, make([]byte, proto.PageBytes))
	testutil.Must(keys.Open(testutil.Must(format.Decode(file))(t)))(t)
	for at := range 600 {
		altered := slices.Clone(file[:4096])
		altered[at] ^= 1
		binary.LittleEndian.PutUint32(altered[16:], checksum(altered[:16], altered[20:]))
		header, err := format.Decode(altered)
		if expiryOrTenant := at >= 392 && at < 416; expiryOrTenant && (err != nil || !bytes.Equal(header.Encode(), altered)) {
			t.Errorf("byte %d cannot be read without the key: %v", at, err)
		}
		if err == nil {
			_, err = keys.Open(header)
		}
		// Padding means nothing.
		if err == nil && !bytes.Equal(header.Encode(), file[:4096]) {
			t.Errorf("a header with another byte %d is accepted", at)
		}
	}
}

func TestAnyPieceOpensAloneAndOnlyInItsPlace(t *testing.T) {
	keys, plain := keytest.Keys(t, "a"), testutil.RandomBytes(2, 3*format.PieceBytes)
	file, _ := encrypt(keys, plain)
	header := testutil.Must(format.Decode(file))(t)
	c, got := testutil.Must(keys.Open(header))(t), make([]byte, format.PieceBytes)
	second := file[4096+format.PieceBytes:][:format.PieceBytes]
	testutil.Check(t, c.Decrypt(1, slices.Clone(second), [][]byte{got}))
	testutil.WantBytes(t, got, plain[format.PieceBytes:][:format.PieceBytes])
	copy(header.Tag(2), header.Tag(1))
	testutil.WantError(t, c.Decrypt(2, slices.Clone(second), [][]byte{got}), proto.ErrCorrupt, "piece 3 of 3")
	second[5]++
	testutil.WantError(t, c.Decrypt(1, second, [][]byte{got}), proto.ErrCorrupt, "authentication")
}

func TestRepeatGivesAnyRange(t *testing.T) {
	plain, random := testutil.RandomBytes(3, 3*format.PieceBytes), rand.New(rand.NewPCG(3, 3))
	file, c := encrypt(keytest.Keys(t, "a"), plain)
	for range 50 {
		from := random.IntN(len(plain))
		b := slices.Clone(plain[from:][:random.IntN(len(plain)-from+1)])
		c.Repeat(b, int64(from))
		testutil.WantBytes(t, b, file[4096+from:][:len(b)])
	}
}

func TestEncryptionMakesNoFileLonger(t *testing.T) {
	for size := int64(1); size <= proto.MaxPartBytes; size += 1 + size/9 {
		header := format.Header{Form: proto.Form{Bytes: size}, PlainBytes: size}
		header.Lay(true)
		if counted := format.FileBytes(header.Form, size); header.FileBytes() > counted || header.PieceBytes > 4<<20 || size < 448<<20 && header.FileBytes() != counted {
			t.Errorf("a part of %d bytes takes %d in pieces of %d, and %d are counted", size, header.FileBytes(), header.PieceBytes, counted)
		}
	}
}
