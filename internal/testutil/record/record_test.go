package record

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestOnlyAdditionsCanBeRecorded(t *testing.T) {
	for _, c := range []struct {
		lines     string
		recording bool
		complaint string
		after     string
	}{
		{"c a", false, "<nil>", "a\nc\n"},
		{"a b c", false, "+ b", "a\nc\n"},
		{"a b c b", true, "<nil>", "a\nb\nc\n"},
		{"a", false, "- c", "a\nc\n"},
		{"a d", true, "- c\n+ d", "a\nc\n"},
	} {
		path := filepath.Join(t.TempDir(), "record")
		if err := update(path, []string{"a", "c"}, true); err != nil {
			t.Fatal(err)
		}
		err := update(path, strings.Fields(c.lines), c.recording)
		if after, _ := os.ReadFile(path); !strings.Contains(fmt.Sprint(err), c.complaint) || string(after) != c.after {
			t.Errorf("%+v: got %v, and the record is %q", c, err, after)
		}
	}
}
