package transfer_test

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

// These pin version 1 of both formats.
const (
	keyText     = "ASe3hr6NyIMFjcFNXp_BwqoUOsy0N-_ufQAQAAAAAAAAAAGG_sAw"
	addressText = "telpher://192.0.2.7:7400/AX1H3XMahWo__BtyrYVilFp9pKVoViqeyEgsKfTFxeA2DU0cPq-kVOnCnh9sxlo5xWYxk7xST4gV0yzVfw4GzMEzjY_i"
)

func TestTheFormatsStayReadable(t *testing.T) {
	key := testutil.Must(transfer.ParseKey(keyText))(t)
	if key.Size() != 4096 || key.Access() != transfer.ReadOnly || key.String() != keyText {
		t.Errorf("got %s, of %d bytes for %s", key, key.Size(), key.Access())
	}
	if testutil.Must(transfer.ParseAddress(addressText))(t) != testutil.Must(transfer.AddressFor("192.0.2.7:7400", "0123456789abcdef"))(t) {
		t.Error("a secret no longer gives the address that it gave")
	}
}

func TestKeysAndAddressesSurviveFilesAndJSON(t *testing.T) {
	type handle struct {
		Address transfer.Address
		Key     transfer.Key
	}
	want := handle{testutil.Must(transfer.ParseAddress(addressText))(t), testutil.Must(transfer.ParseKey(keyText))(t)}
	var got handle
	if testutil.Check(t, json.Unmarshal(testutil.Must(json.Marshal(want))(t), &got)); got != want {
		t.Errorf("JSON gave %v, want %v", got, want)
	}
	for _, saved := range []string{"@\n", "@\r\n", "\ufeff@\r\n\r\n", " \t@ "} {
		got.Address = testutil.Must(transfer.ParseAddress(strings.Replace(saved, "@", addressText, 1)))(t)
		got.Key = testutil.Must(transfer.ParseKey(strings.Replace(saved, "@", keyText, 1)))(t)
		if got != want {
			t.Errorf("saved as %q they read differently", saved)
		}
	}
}

func TestEveryCutAndEveryAlteredBitIsRefused(t *testing.T) {
	prefix := "telpher://192.0.2.7:7400/"
	for text, parse := range map[string]func(string) error{
		keyText:                   func(s string) error { return testutil.ErrOf(transfer.ParseKey(s)) },
		addressText[len(prefix):]: func(s string) error { return testutil.ErrOf(transfer.ParseAddress(prefix + s)) },
	} {
		testutil.Check(t, parse(text))
		for end := range len(text) {
			testutil.WantOneOf(t, parse(text[:end]), transfer.ErrInvalid)
		}
		sealed := testutil.Must(base64.RawURLEncoding.DecodeString(text))(t)
		for bit := range 8 * len(sealed) {
			altered := bytes.Clone(sealed)
			altered[bit/8] ^= 1 << (bit % 8)
			testutil.WantOneOf(t, parse(base64.RawURLEncoding.EncodeToString(altered)), transfer.ErrInvalid)
		}
		if err := parse(base64.RawURLEncoding.EncodeToString(resealed(sealed, 0))); err == nil || !strings.Contains(err.Error(), "version 2") {
			t.Errorf("a later version gives %v", err)
		}
	}
}

func FuzzKey(f *testing.F) {
	sealed := testutil.Must(base64.RawURLEncoding.DecodeString(keyText))(f)
	f.Add([]byte(keyText), uint8(0))
	f.Add(sealed, uint8(32))
	f.Fuzz(func(t *testing.T, data []byte, at uint8) {
		var raw, mended transfer.Key
		text, textErr := transfer.ParseKey(string(data))
		outcomes := map[*transfer.Key]error{&text: textErr, &raw: raw.UnmarshalBinary(data)}
		if int(at) < len(data)-4 {
			// Without a right checksum the fuzzer would never reach the fields.
			outcomes[&mended] = mended.UnmarshalBinary(resealed(data, int(at)))
		}
		for key, err := range outcomes {
			if testutil.WantOneOf(t, err, nil, transfer.ErrInvalid); err != nil {
				continue
			}
			if again, err := transfer.ParseKey(key.String()); err != nil || again != *key || key.Size() < 1 || key.Access() > transfer.ReadWrite {
				t.Errorf("accepted %s, of %d bytes for %s, which reads again with %v", key, key.Size(), key.Access(), err)
			}
		}
	})
}

func FuzzAddress(f *testing.F) {
	f.Add(addressText)
	f.Add(strings.Replace(addressText, "192.0.2.7", "[2001:db8::1%eth0]", 1))
	f.Fuzz(func(t *testing.T, text string) {
		address, err := transfer.ParseAddress(text)
		if testutil.WantOneOf(t, err, nil, transfer.ErrInvalid); err != nil {
			return
		}
		again, err := transfer.ParseAddress(string(testutil.Must(address.MarshalText())(t)))
		if err != nil || again != address || strings.ContainsFunc(address.String(), func(r rune) bool { return r <= ' ' || r > '~' }) {
			t.Errorf("accepted %q, which reads again with %v", address, err)
		}
	})
}
