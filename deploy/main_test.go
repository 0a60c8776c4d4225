package deploy

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/keytest"
)

var buildDir string

func TestMain(m *testing.M) {
	buildDir = testutil.OrPanic(os.MkdirTemp("", "telpher-deploy"))
	defer os.RemoveAll(buildDir)
	m.Run()
}

// command is built with the image's flags, so that the two share their work.
var command = sync.OnceValue(func() string {
	build := exec.Command("go", "build", "-buildvcs=false", "-trimpath", "-ldflags=-s -w", "-o", buildDir, "../cmd/telpher")
	build.Env, build.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	testutil.OrPanic(build.Output())
	return filepath.Join(buildDir, "telpher")
})

func need(t *testing.T, program string) {
	t.Helper()
	testutil.Need(t, program, testutil.ErrOf(exec.LookPath(program)))
}

func try(t *testing.T, words ...string) (string, error) {
	output, err := exec.CommandContext(t.Context(), words[0], words[1:]...).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %w:\n%s", words[0], err, output)
	}
	return string(output), err
}

func run(t *testing.T, words ...string) string {
	t.Helper()
	return testutil.Must(try(t, words...))(t)
}

func read(t *testing.T, path string) string { return string(testutil.Must(os.ReadFile(path))(t)) }

func write(t *testing.T, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	testutil.Check(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func start(t *testing.T, cmd *exec.Cmd, ready func(output string) bool) *testutil.Daemon {
	t.Helper()
	daemon := testutil.Must(testutil.StartDaemon(cmd, filepath.Join(t.TempDir(), "log"), ready))(t)
	t.Cleanup(daemon.Stop)
	return daemon
}

// fetch returns an error unless the answer is a success.
func fetch(client *http.Client, request *http.Request) ([]byte, error) {
	answer, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer answer.Body.Close()
	body, err := io.ReadAll(answer.Body)
	if answer.StatusCode >= http.StatusMultipleChoices {
		err = fmt.Errorf("%s: %s: %s", request.URL, answer.Status, body)
	}
	return body, err
}

func get(url string) ([]byte, error) {
	return fetch(http.DefaultClient, testutil.OrPanic(http.NewRequest(http.MethodGet, url, nil)))
}

// serveWith starts a server with a deployment's variables, but with this test's paths, addresses and size, and returns its log.
func serveWith(t *testing.T, variables map[string]string, probes ...string) (log string) {
	root, address := t.TempDir(), testutil.FreeAddress(t)
	own := map[string]string{
		"TELPHER_SOCKET": servertest.SocketPath(t), "TELPHER_GROUP": fmt.Sprint(os.Getgid()), "TELPHER_RAM": "1MiB", "TELPHER_METRICS": address, "TELPHER_KEY_FILE": keytest.File(t, "a"),
	}
	cmd := exec.Command(command(), "serve")
	cmd.Env = []string{"TELPHER_RAM=1MiB"}
	for name, value := range variables {
		if replaced, has := own[name]; has {
			value = replaced
		} else if strings.HasPrefix(value, "/") {
			value = root + strings.ReplaceAll(value, ":", ":"+root)
		}
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	start(t, cmd, func(output string) bool { log = output; return strings.Contains(log, "msg=serving") })
	if strings.Contains(log, "no setting") {
		t.Error(log)
	}
	for _, path := range probes {
		testutil.Must(get("http://" + address + path))(t)
	}
	return log
}
