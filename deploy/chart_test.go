package deploy

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/release"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/etcdtest"
)

const chart = "helm/telpher"

const everyValue = `
image: {repository: example/telpher, tag: "1", pullPolicy: Always}
imagePullSecrets: [{name: pull}]
ram: 200GiB
headroom: 32Gi
cpu: 500m
dirs: [/mnt/nvme0/kv, "/mnt/a: b, #c"]
capacity: 2TB
socketDir: /run/kv
group: 1000000
keySecret: keys
shared: {claim: nfs, capacity: 10TB}
env: {TELPHER_POLICY: lru, TELPHER_SHUTDOWN_TIMEOUT: 40s}
envFrom: [{secretRef: {name: bucket}}]
serviceAccountName: cache
priorityClassName: high
podAnnotations: {a: b}
monitoring: {operator: true, dashboard: true, labels: {release: prometheus}}
`

func TestTheChartPassesLint(t *testing.T) {
	need(t, "helm")
	run(t, "helm", "lint", "--strict", chart)
	run(t, "helm", "lint", "--strict", chart, "--values", write(t, "values.yaml", everyValue))
	testutil.WantWords(t, run(t, "helm", "template", chart), `"telpher:`+release.Version+`"`)
	testutil.WantWords(t, run(t, "helm", "template", chart, "--set", "etcd={a:1,b:2}"), `"TELPHER_ETCD", value: "a:1,b:2"`)
	for value, words := range map[string]string{
		"ram=64": "/ram", "rams=64Gi": "rams", "dirs={kv}": "/dirs/0", "ram=144Gi": "headroom", "capacity=1TB": "needs dirs", "shared.claim=nfs": "needs shared.capacity",
		"image.repository=host:5000/telpher:1.0": "image.tag",
	} {
		testutil.WantFailure(t, testutil.ErrOf(try(t, "helm", "template", chart, "--set", value)), words)
	}
}

// startAPIServer returns a function that has a real one validate an object, and returns what it would have stored.
func startAPIServer(t *testing.T) (validate func(path, object string) ([]byte, error)) {
	need(t, "kube-apiserver")
	const token = "a-test-token"
	etcd, dir, address := etcdtest.Start(t, etcdtest.Options{}), t.TempDir(), testutil.FreeAddress(t)
	_, port, _ := net.SplitHostPort(address)
	send := func(method, path, body string) ([]byte, error) {
		authority, err := os.ReadFile(dir + "/apiserver.crt")
		if err != nil {
			return nil, err
		}
		trusted := x509.NewCertPool()
		trusted.AppendCertsFromPEM(authority)
		request := testutil.Must(http.NewRequestWithContext(t.Context(), method, "https://"+address+path, strings.NewReader(body)))(t)
		request.Header = http.Header{"Authorization": {"Bearer " + token}, "Content-Type": {"application/yaml"}}
		return fetch(&http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: trusted}, DisableKeepAlives: true}}, request)
	}
	// It makes that key itself, before it reads the keys for service accounts.
	start(t, exec.Command("kube-apiserver",
		"--etcd-servers", etcd.Endpoint, "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--secure-port", port, "--endpoint-reconciler-type=none",
		"--cert-dir", dir, "--service-account-key-file", dir+"/apiserver.key", "--service-account-signing-key-file", dir+"/apiserver.key", "--service-account-issuer=test",
		"--token-auth-file", write(t, "tokens", token+",test,1,system:masters\n"), "--service-cluster-ip-range=10.0.0.0/24",
	), func(string) bool {
		return testutil.ErrOf(send(http.MethodGet, "/api/v1/namespaces/default", "")) == nil
	})
	return func(path, object string) ([]byte, error) {
		return send(http.MethodPost, path+"?dryRun=All&fieldValidation=Strict", object)
	}
}

type container struct {
	Env                           []struct{ Name, Value string }
	LivenessProbe, ReadinessProbe struct{ HTTPGet struct{ Path string } }
	Resources                     struct{ Limits struct{ Memory string } }
}

func TestKubernetesAcceptsTheChartAndTheServerItsSettings(t *testing.T) {
	need(t, "helm")
	const daemonSets, configMaps = "/apis/apps/v1/namespaces/default/daemonsets", "/api/v1/namespaces/default/configmaps"
	validate := startAPIServer(t)
	render := func(values string) map[string]string {
		objects := map[string]string{}
		for object := range strings.SplitSeq(run(t, "helm", "template", "kv", chart, "--values", write(t, "values.yaml", values)), "\n---\n") {
			objects[regexp.MustCompile(`(?m)^kind: (\w+)`).FindStringSubmatch(object)[1]] = object
		}
		return objects
	}
	for values, want := range map[string][]string{"": {"80Gi", "dirs=[]"}, everyValue: {"232Gi", "/cache/1]"}} {
		var set struct {
			Spec struct {
				Template struct {
					Spec struct{ Containers []container }
				}
			}
		}
		testutil.Check(t, json.Unmarshal(testutil.Must(validate(daemonSets, render(values)["DaemonSet"]))(t), &set))
		server, variables := set.Spec.Template.Spec.Containers[0], map[string]string{}
		for _, variable := range server.Env {
			variables[variable.Name] = variable.Value
		}
		testutil.Equal(t, "the memory limit", server.Resources.Limits.Memory, want[0])
		testutil.WantWords(t, serveWith(t, variables, server.LivenessProbe.HTTPGet.Path, server.ReadinessProbe.HTTPGet.Path), want[1])
	}

	objects := render(everyValue)
	testutil.WantFailure(t, testutil.ErrOf(validate(daemonSets, strings.Replace(objects["DaemonSet"], "readOnly:", "readonly:", 1))), "unknown field")
	var dashboard struct{ Data map[string]string }
	testutil.Check(t, json.Unmarshal(testutil.Must(validate(configMaps, objects["ConfigMap"]))(t), &dashboard))
	testutil.Equal(t, "the dashboard", dashboard.Data["telpher.json"], read(t, chart+"/monitoring/dashboard.json"))
	// A bare cluster has no schema for the operator's kinds.
	testutil.WantWords(t, objects["PrometheusRule"], "\n  groups:\n", "{{ $labels.instance }}", `"release":"prometheus"`)
	testutil.WantWords(t, objects["PodMonitor"], "name: kv-telpher")
}
