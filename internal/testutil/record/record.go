// Package record holds what Telpher offers against the records in api/. docs/compatibility.md describes them.
package record

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// Recording reports whether scripts/record is running, so that additions are written instead of refused.
func Recording() bool { return os.Getenv("TELPHER_RECORD") != "" }

// Check fails unless lines are exactly those of the record api/name. Recording adds lines, and never takes one away.
func Check(t testing.TB, name string, lines []string) {
	t.Helper()
	if err := update(filepath.Join(root(t), "api", name), lines, Recording()); err != nil {
		t.Error(err)
	}
}

func update(path string, lines []string, recording bool) error {
	text, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	recorded := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	gone, added := without(recorded, lines), without(lines, recorded)
	switch {
	case len(gone) > 0:
		return fmt.Errorf("%s promises what is now gone or changed:\n%s%s", path, list("- ", gone), list("+ ", added))
	case len(added) == 0:
		return nil
	case !recording:
		return fmt.Errorf("%s lacks these. If they are meant to stay for ever, run scripts/record:\n%s", path, list("+ ", added))
	}
	return os.WriteFile(path, []byte(list("", append(recorded, added...))), 0o644)
}

func without(lines, others []string) []string {
	return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(others, line) })
}

func list(mark string, lines []string) string {
	var text strings.Builder
	for _, line := range slices.Compact(slices.Sorted(slices.Values(lines))) {
		text.WriteString(mark + line + "\n")
	}
	return text.String()
}

func root(t testing.TB) string {
	dir, err := os.Getwd()
	for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir
		}
	}
	t.Fatal("the test runs outside the module")
	return ""
}
