package soak

import (
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

// A service is how to run `telpher serve`, and its latest run.
type service struct {
	*process
	socket    string
	dirs      []string
	args, env []string
	address   string
}

func newService(t *testing.T, dirs int, args ...string) *service {
	t.Helper()
	s := &service{socket: servertest.SocketPath(t)}
	s.args = append([]string{"--socket", s.socket, "--metrics", "127.0.0.1:0"}, args...)
	for range dirs {
		s.dirs = append(s.dirs, t.TempDir())
		s.args = append(s.args, "--dir", s.dirs[len(s.dirs)-1])
	}
	return s
}

func serve(t *testing.T, env []string, args ...string) *process {
	t.Helper()
	return start(t, exec.Command(testutil.Must(telpherBinary())(t), append([]string{"serve"}, args...)...), env...)
}

var metricsAddress = regexp.MustCompile(`msg=metrics address=(\S+)\n`)

// start starts a run, and waits until it is ready and has indexed its directories.
func (s *service) start(t *testing.T) *service {
	t.Helper()
	s.process = serve(t, s.env, s.args...)
	s.await(t, func() error {
		found := metricsAddress.FindStringSubmatch(s.stderr.String())
		if found == nil {
			return fmt.Errorf("no address in the log: %s", &s.stderr)
		}
		s.address = found[1]
		status, body := s.get(t, "/readyz")
		return want(status == http.StatusOK && strings.Contains(body, " 0 indexing, 0 down"), "readiness is %d: %s", status, body)
	})
	return s
}

func (s *service) options() kvcache.Options { return kvcache.Options{Server: s.socket} }

var scraper = &http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}

func (s *service) get(t *testing.T, path string) (status int, body string) {
	t.Helper()
	response, err := scraper.Get("http://" + s.address + path)
	testutil.Check(t, err)
	defer response.Body.Close()
	return response.StatusCode, string(testutil.Must(io.ReadAll(response.Body))(t))
}

func (s *service) metrics(t *testing.T) map[string]float64 {
	t.Helper()
	_, body := s.get(t, "/metrics")
	values := map[string]float64{}
	for line := range strings.Lines(body) {
		if space := strings.LastIndexByte(line, ' '); line[0] != '#' {
			values[line[:space]] = testutil.Must(strconv.ParseFloat(strings.TrimSpace(line[space:]), 64))(t)
		}
	}
	return values
}
