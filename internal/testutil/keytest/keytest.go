// Package keytest makes key files for tests.
package keytest

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/testutil"
)

// File returns the path of a key file with a line for each name: its SHA-256, or for "none" that word. For no names it returns "".
func File(t testing.TB, names ...string) string {
	if len(names) == 0 {
		return ""
	}
	var text []byte
	for _, name := range names {
		if name != "none" {
			name = fmt.Sprintf("%x", sha256.Sum256([]byte(name)))
		}
		text = fmt.Appendln(text, name)
	}
	path := filepath.Join(t.TempDir(), "keys")
	testutil.Check(t, os.WriteFile(path, text, 0o600))
	return path
}

// Keys returns what such a file has.
func Keys(t testing.TB, names ...string) *seal.Keys {
	return testutil.Must(seal.Load(File(t, names...)))(t)
}
