package doctor

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/telpher-io/telpher/internal/release"
)

// engines have the releases that their connectors name as tried.
var engines = []struct {
	name  string
	tried []string
}{{"vllm", []string{"0.35.0", "0.36.0"}}, {"sglang", []string{"0.5.23"}}}

// build matches what follows a release's number, such as +cpu.
var build = regexp.MustCompile(`(\+|\.post).*`)

// versionsScript imports no engine, which would take a minute, and nothing from the working directory.
const versionsScript = `
import sys
sys.path = [path for path in sys.path if path]
import importlib.metadata as m, json
print(json.dumps({name: found.version for name in sys.argv[1:] for found in list(m.distributions(name=name))[:1]}))
`

func (e *examination) checkEngines(ctx context.Context) Check {
	python, names := cmp.Or(e.Python, "python3"), []string{"telpher"}
	for _, engine := range engines {
		names = append(names, engine.name)
	}
	command := exec.CommandContext(ctx, python, append([]string{"-c", versionsScript}, names...)...)
	command.WaitDelay = time.Second
	printed, err := command.Output()
	var versions map[string]string
	if err == nil {
		lines := strings.Split(strings.TrimSpace(string(printed)), "\n")
		err = json.Unmarshal([]byte(lines[len(lines)-1]), &versions)
	}
	if e.Python == "" && errors.Is(err, exec.ErrNotFound) {
		return pass("there is no python3, and a server needs no engine")
	} else if err != nil {
		return fail("Name the engine's interpreter with --python.", "%s: %v", python, err)
	}
	var found []string
	for _, engine := range engines {
		version, installed := versions[engine.name]
		if installed && !slices.Contains(engine.tried, build.ReplaceAllString(version, "")) {
			return fail("Install "+engine.name+" "+strings.Join(engine.tried, " or ")+", or a Telpher that supports this one.", "Telpher is untried with %s %s", engine.name, version)
		} else if installed {
			found = append(found, engine.name+" "+version)
		}
	}
	switch has := python + " has " + strings.Join(found, " and "); {
	case len(found) == 0:
		return pass("%s has no engine, and a server needs none", python)
	case versions["telpher"] != release.Version:
		return fail("Install Telpher's wheel of version "+release.Version+" in that environment.", "%s, and its telpher is %s", has, cmp.Or(versions["telpher"], "missing"))
	default:
		return pass("%s, with telpher %s", has, release.Version)
	}
}
