package testutil

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// UpdatingGoldens reports whether scripts/update-goldens is running.
func UpdatingGoldens() bool { return os.Getenv("TELPHER_UPDATE_GOLDENS") != "" }

// Golden fails unless lines, in any order, are those of the file api/name, which scripts/update-goldens rewrites.
func Golden(t testing.TB, name string, lines []string) {
	t.Helper()
	if UpdatingGoldens() {
		Check(t, os.WriteFile(inAPI(t, name), []byte(sortedLines("", lines)), 0o644))
	} else if changes := changesFrom(t, name, lines); changes != "" {
		t.Errorf("api/%s differs. If that is meant, run scripts/update-goldens:\n%s", name, changes)
	}
}

// GoldenPage is Golden for the whole text of a page of docs/reference.
func GoldenPage(t testing.TB, name, text string) {
	t.Helper()
	path, text := inAPI(t, "../docs/reference/"+name), "<!-- Made from the code by scripts/update-goldens. -->\n"+text
	if UpdatingGoldens() {
		Check(t, os.WriteFile(path, []byte(text), 0o644))
	} else if string(Must(os.ReadFile(path))(t)) != text {
		t.Errorf("docs/reference/%s is out of date: run scripts/update-goldens", name)
	}
}

// Pinned is Golden for a sample of a documented protocol, which nothing rewrites.
func Pinned(t testing.TB, name string, lines []string) {
	t.Helper()
	if changes := changesFrom(t, name, lines); changes != "" {
		t.Errorf("api/%s is a documented protocol, and differs:\n%s", name, changes)
	}
}

func changesFrom(t testing.TB, name string, lines []string) string {
	t.Helper()
	kept := strings.FieldsFunc(string(Must(os.ReadFile(inAPI(t, name)))(t)), func(r rune) bool { return r == '\n' || r == '\r' })
	return sortedLines("- ", without(kept, lines)) + sortedLines("+ ", without(lines, kept))
}

func without(lines, others []string) []string {
	return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(others, line) })
}

func sortedLines(mark string, lines []string) string {
	var text strings.Builder
	for _, line := range slices.Compact(slices.Sorted(slices.Values(lines))) {
		fmt.Fprintf(&text, "%s%s\n", mark, line)
	}
	return text.String()
}

func inAPI(t testing.TB, name string) string {
	t.Helper()
	for dir := Must(os.Getwd())(t); dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return filepath.Join(dir, "api", name)
		}
	}
	t.Fatal("the test runs outside the module")
	return ""
}
