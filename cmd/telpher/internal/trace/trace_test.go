package trace

import (
	"math"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

const clean = `{"hash_ids": [0, 1]}` + "\n" + `{"hash_ids": []}` + "\n" + `{"hash_ids": [18446744073709551615]}` + "\n"

func TestSavedFormsReadTheSame(t *testing.T) {
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	if err != nil {
		t.Fatal(err)
	}
	want := []Request{{[]uint64{0, 1}}, {nil}, {[]uint64{math.MaxUint64}}}
	for name, text := range map[string]string{
		"clean":            clean,
		"CRLF":             strings.ReplaceAll(clean, "\n", "\r\n"),
		"BOM":              "\uFEFF" + clean,
		"UTF-16":           utf16,
		"blank lines":      "\n" + strings.ReplaceAll(clean, "\n", "\n \t\n"),
		"no final newline": strings.TrimSpace(clean),
		"extra keys":       strings.ReplaceAll(clean, "{", `{"note": {"hash_ids": [9]}, "t": 0.5, `),
		"signed hashes":    strings.Replace(clean, "18446744073709551615", " -1 ", 1),
	} {
		path := filepath.Join(t.TempDir(), "trace.jsonl")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if got, err := Read(path); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %v, %v", name, got, err)
		}
	}
}

func TestBadLinesAreNamed(t *testing.T) {
	for line, want := range map[string]string{
		`{"hash_ids": [1, 2`:                   "want one whole JSON object",
		`{"hash_ids": [1]} {"hash_ids": [2]}`:  "want one whole JSON object",
		`[1, 2]`:                               `want one JSON object a line, such as {"hash_ids": [0, 1]}, but found "[1, 2]"`,
		`{"ids": [1]}`:                         `"hash_ids" is missing`,
		`{"hash_ids": null}`:                   `"hash_ids" is "null", not a list`,
		`{"hash_ids": [1, null]}`:              `item 2 of "hash_ids" is "null"`,
		`{"hash_ids": [1.5]}`:                  `item 1 of "hash_ids" is "1.5"`,
		`{"hash_ids": ["1,2"]}`:                `item 1 of "hash_ids" is "\"1"`,
		`{"hash_ids": [[1], 2]}`:               `item 1 of "hash_ids" is "[1]"`,
		`{"hash_ids": [18446744073709551616]}`: `item 1 of "hash_ids" is "18446744073709551616"`,
		`{"hash_ids": [1,2,3,4,5,6,7]}`:        "more than 10 chunk references",
		strings.Repeat("x", 100):               "longer than 64 bytes",
	} {
		_, err := parse(strings.NewReader(clean+"\n"+line+"\n"+clean), 64, 10)
		if err == nil || !strings.HasPrefix(err.Error(), "line 5: "+want) {
			t.Errorf("%s: got %v, want %s", line, err, want)
		}
	}
}

func TestWhatIsNoTrace(t *testing.T) {
	for path, want := range map[string]string{
		os.DevNull:                           "holds no request",
		t.TempDir():                          "is a directory",
		filepath.Join(t.TempDir(), "absent"): "no such file",
	} {
		if _, err := Read(path); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
			t.Errorf("%s: got %v, want %s", path, err, want)
		}
	}
}
