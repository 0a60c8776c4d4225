package deploy

import (
	"regexp"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

func TestTheUnit(t *testing.T) {
	need(t, "systemd-analyze")
	unit := strings.Replace(read(t, "systemd/telpher.service"), "/usr/local/bin/telpher", command(), 1)
	// It only warns of a setting that it cannot read.
	complaints := func(unit string) string {
		output, err := try(t, "systemd-analyze", "verify", "--recursive-errors=no", write(t, "telpher.service", unit))
		if err != nil {
			return err.Error()
		}
		return output
	}
	testutil.Equal(t, "complaints", complaints(unit), "")
	testutil.WantWords(t, complaints(strings.Replace(unit, "RestartSec", "RestartSecs", 1)), "RestartSecs")

	variables := map[string]string{}
	for _, match := range regexp.MustCompile(`(?m)^Environment=(\w+)=(.*)`).FindAllStringSubmatch(unit, -1) {
		variables[match[1]] = match[2]
	}
	testutil.WantWords(t, serveWith(t, variables, "/readyz"), "/var/cache/telpher")
}
