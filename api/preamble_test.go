package api

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

// Tools that add an import may group it with "C". cgo then ignores the preamble, and the file may build by luck.
func TestTheCLibraryImportsCAlone(t *testing.T) {
	grouped := regexp.MustCompile(`(?m)^\t"C"$`)
	for _, entry := range testutil.Must(os.ReadDir("../cmd/libtelpher"))(t) {
		if name := entry.Name(); filepath.Ext(name) == ".go" {
			source := testutil.Must(os.ReadFile("../cmd/libtelpher/" + name))(t)
			testutil.Equal(t, name+` has "C" in a group of imports`, grouped.Match(source), false)
		}
	}
}
