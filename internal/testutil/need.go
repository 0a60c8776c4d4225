package testutil

import (
	"os"
	"slices"
	"strings"
	"testing"
)

// Need skips the test if missing, the reason that part cannot be used, is not
// nil. It fails instead when the comma list TELPHER_REQUIRE names the part.
func Need(t testing.TB, part string, missing error) {
	t.Helper()
	if missing == nil {
		return
	}
	if slices.Contains(strings.Split(os.Getenv("TELPHER_REQUIRE"), ","), part) {
		t.Fatalf("TELPHER_REQUIRE names %s, but: %v", part, missing)
	}
	t.Skipf("no %s: %v", part, missing)
}
