package deploy

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/etcdtest"
)

// A host is a server with a directory, a shared directory and a peer.
type host struct {
	*testutil.Daemon
	socket, dir, shared, metrics string
}

func startHost(t *testing.T, etcd, listen, peers string, flags ...string) *host {
	h := &host{socket: servertest.SocketPath(t), dir: t.TempDir() + "/kv", shared: t.TempDir() + "/kv", metrics: testutil.FreeAddress(t)}
	cmd := exec.Command(command(), append([]string{
		"serve", "--socket", h.socket, "--metrics", h.metrics, "--ram=1MiB", "--policy=lru", "--dir", h.dir, "--shared-dir", h.shared, "--shared-capacity=1GB",
		"--etcd", etcd, "--peer-listen", listen, "--peers", peers,
	}, flags...)...)
	cmd.Env = []string{"TELPHER_PEER_SECRET=a secret of sixteen bytes"}
	h.Daemon = start(t, cmd, func(output string) bool { return strings.Contains(output, "msg=serving ") })
	return h
}

// ask replays a prompt twice, which is longer than the RAM tier. Whether a fault fails that does not matter here.
func (h *host) ask(t *testing.T, prompt int) {
	var ids []string
	for i := range 24 {
		ids = append(ids, fmt.Sprint(100*prompt+i))
	}
	trace := write(t, "trace", strings.Repeat(`{"hash_ids": [`+strings.Join(ids, ",")+"]}\n", 2))
	_, _ = try(t, command(), "replay", trace, "--server", h.socket, "--chunk-bytes=128KiB", "--device=host")
}

// startEngine stands in for an engine's page, with the names that the connector's tests have recorded.
func startEngine(t *testing.T, connected *atomic.Int32) (address string) {
	record := read(t, "../api/vllm.txt")
	gauge, misses := regexp.MustCompile(`gauge (.+)`).FindStringSubmatch(record), regexp.MustCompile(`counter (.+)({reason=.+)`).FindStringSubmatch(record)
	page := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, "%s %d\n%s_total%s 1\n", gauge[1], connected.Load(), misses[1], misses[2])
	}))
	t.Cleanup(page.Close)
	return page.Listener.Addr().String()
}

type prometheus string

type series struct {
	Metric map[string]string
	Value  [2]any
}

// startPrometheus has the alerts fire without their waits.
func startPrometheus(t *testing.T, rules string, targets ...string) prometheus {
	address := testutil.FreeAddress(t)
	config := fmt.Sprintf(`
global: {scrape_interval: 500ms, scrape_timeout: 500ms, evaluation_interval: 500ms}
rule_files: [%q]
scrape_configs: [{job_name: telpher, static_configs: [{targets: [%s]}]}]
`, write(t, "alerts.yaml", regexp.MustCompile(`for: \d+[mh]\n`).ReplaceAllString(rules, "for: 0s\n")), strings.Join(targets, ", "))
	start(t, exec.Command("prometheus", "--config.file", write(t, "config.yaml", config), "--storage.tsdb.path", t.TempDir(), "--web.listen-address", address),
		func(string) bool { return testutil.ErrOf(get("http://"+address+"/-/ready")) == nil })
	return prometheus("http://" + address)
}

func (p prometheus) query(t *testing.T, expression string) []series {
	var answer struct{ Data struct{ Result []series } }
	testutil.Check(t, json.Unmarshal(testutil.Must(get(string(p)+"/api/v1/query?query="+url.QueryEscape(expression)))(t), &answer))
	return answer.Data.Result
}

// await repeats an action until all the expressions have a number.
func (p prometheus) await(t *testing.T, action func(), expressions ...string) {
	t.Helper()
	for began := time.Now(); len(expressions) > 0; time.Sleep(200 * time.Millisecond) {
		if time.Since(began) > time.Minute {
			t.Fatalf("no answer to:\n%s", strings.Join(expressions, "\n"))
		}
		action()
		expressions = slices.DeleteFunc(expressions, func(expression string) bool {
			return slices.ContainsFunc(p.query(t, expression), func(s series) bool { return s.Value[1] != "NaN" })
		})
	}
}

func dashboardQueries(t *testing.T, instance string) (queries []string) {
	var dashboard struct {
		Templating struct {
			List []struct{ Type, Query string }
		}
		Panels []struct{ Targets []struct{ Expr string } }
	}
	testutil.Check(t, json.Unmarshal([]byte(read(t, chart+"/monitoring/dashboard.json")), &dashboard))
	for _, variable := range dashboard.Templating.List {
		if variable.Type == "query" {
			queries = append(queries, regexp.MustCompile(`label_values\((\w+), (\w+)\)`).ReplaceAllString(variable.Query, `${1}{${2}!=""}`))
		}
	}
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, strings.NewReplacer("$instance", instance, "$__rate_interval", "1m").Replace(target.Expr))
		}
	}
	if len(queries) <= len(dashboard.Panels) {
		t.Fatalf("%d queries for %d panels", len(queries), len(dashboard.Panels))
	}
	return queries
}

func TestPrometheusAnswersTheDashboardAndFiresEachAlert(t *testing.T) {
	need(t, "prometheus")
	etcd, rules, ports := etcdtest.Start(t, etcdtest.Options{}), read(t, chart+"/monitoring/alerts.yaml"), []string{testutil.FreeAddress(t), testutil.FreeAddress(t)}
	h := startHost(t, etcd.Endpoint, ports[0], strings.Join(ports, ","))
	thrifty := startHost(t, etcd.Endpoint, ports[1], strings.Join(ports, ","), "--write-budget=1MiB")
	var connected atomic.Int32
	connected.Store(1)
	p, prompts := startPrometheus(t, rules, h.metrics, thrifty.metrics, startEngine(t, &connected)), 0
	askAnother := func(h *host) func() { return func() { prompts++; h.ask(t, prompts) } }
	p.await(t, askAnother(h), dashboardQueries(t, h.metrics)...)
	p.await(t, func() {}, `absent(ALERTS)`)

	unfired := regexp.MustCompile(`alert: \w+`).FindAllString(rules, -1)
	fire := func(action func(), names ...string) {
		t.Helper()
		for _, name := range names {
			p.await(t, action, `ALERTS{alertstate="firing", alertname="Telpher`+name+`"}`)
			unfired = slices.DeleteFunc(unfired, func(line string) bool { return line == "alert: Telpher"+name })
		}
	}
	fire(func() { connected.Store(0) }, "EngineDisconnected")
	fire(askAnother(thrifty), "DroppingChunks")
	thrifty.Stop()
	fire(askAnother(h), "Down", "PeersDown")
	fire(func() {
		askAnother(h)()
		for _, file := range testutil.Must(filepath.Glob(h.dir + "/*/*/*.kv"))(t) {
			_ = os.Truncate(file, 5000) // The server may have removed it.
		}
		h.ask(t, prompts)
	}, "CorruptChunks")
	etcd.Kill()
	fire(func() {}, "MembersStale")
	for _, dir := range []string{h.dir, h.shared} {
		testutil.Check(t, os.Rename(dir, dir+".gone"))
		testutil.Check(t, os.WriteFile(dir, nil, 0o600))
	}
	fire(askAnother(h), "IOErrors", "DirectoryDown", "TierDown")
	if len(unfired) > 0 {
		t.Errorf("no fault fires %v", unfired)
	}
	if alerts := string(testutil.Must(get(string(p) + "/api/v1/alerts"))(t)); strings.Contains(alerts, "error expanding") || strings.Contains(alerts, "  ") {
		t.Errorf("an alert's text has a gap: %s", alerts)
	}
}
