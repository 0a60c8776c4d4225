package api

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/tools/go/packages"

	"github.com/telpher-io/telpher/internal/testutil"
)

// The variables of flags are in command.txt.
func TestGoldenVariables(t *testing.T) {
	variable := regexp.MustCompile(`[^:]"(TELPHER_[A-Z0-9_]+)"`)
	var lines []string
	for p := range packages.Postorder(load(t, packages.NeedFiles|packages.NeedImports|packages.NeedDeps, "./cmd/telpher")) {
		if !strings.HasPrefix(p.PkgPath, module) {
			continue
		}
		for _, file := range p.GoFiles {
			for _, match := range variable.FindAllSubmatch(testutil.Must(os.ReadFile(file))(t), -1) {
				lines = append(lines, string(match[1]))
			}
		}
	}
	testutil.Golden(t, "variables.txt", lines)
}
