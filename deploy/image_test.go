package deploy

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/release"
	"github.com/telpher-io/telpher/internal/testutil"
)

// Nothing is pulled. The Go image is this machine's tools, mounted, and the base is only its C library.
func TestTheImage(t *testing.T) {
	need(t, "buildah")
	if os.Geteuid() != 0 {
		testutil.Need(t, "root", os.ErrPermission)
	}
	storage, policy := t.TempDir(), write(t, "policy.json", `{"default": [{"type": "insecureAcceptAnything"}]}`)
	t.Setenv("BUILDAH_ISOLATION", "chroot")
	buildah := func(words ...string) string {
		t.Helper()
		return run(t, append([]string{"buildah", "--root", storage + "/root", "--runroot", storage + "/run", "--storage-driver=vfs"}, words...)...)
	}
	build := func(tag string, words ...string) {
		t.Helper()
		buildah(append([]string{"build", "--pull=never", "--signature-policy", policy, "--tag", tag}, words...)...)
	}
	files, goEnv := t.TempDir(), strings.Split(run(t, "go", "env", "GOROOT", "GOMODCACHE", "GOCACHE"), "\n")
	shell := []string{"/bin/sh", "/bin/mkdir", "/bin/cat", "/bin/sort"}
	copyInto := func(root string, paths ...string) {
		testutil.Check(t, os.MkdirAll(root, 0o755))
		run(t, append([]string{"cp", "--parents", "--dereference", "--update", "--target-directory", root}, paths...)...)
	}
	libraries := func(program string) []string {
		return regexp.MustCompile(`/\S+`).FindAllString(run(t, "ldd", program), -1)
	}
	copyInto(files+"/base", libraries(command())...)
	for _, program := range shell {
		copyInto(files+"/go", append(libraries(program), program, "/etc/ssl/certs/ca-certificates.crt")...)
	}
	build("base", "--file", write(t, "Dockerfile", "FROM scratch\nCOPY . /"), files+"/base")
	build("go", "--file", write(t, "Dockerfile", "FROM scratch\nCOPY . /\nENV PATH=/go/bin:/bin GOMODCACHE=/mod GOCACHE=/built GOPROXY=off GOTMPDIR=/"), files+"/go")
	build("telpher", "--file", "Dockerfile", "--build-arg=GO_IMAGE=localhost/go", "--build-arg=BASE_IMAGE=localhost/base",
		"--volume", goEnv[0]+":/go:ro", "--volume", goEnv[1]+":/mod:ro", "--volume", goEnv[2]+":/built", testutil.Must(filepath.Abs(".."))(t))

	buildah("from", "--pull=never", "--signature-policy", policy, "--name", "server", "localhost/telpher")
	const telpher = "/usr/local/bin/telpher"
	testutil.WantWords(t, buildah("inspect", "--format", "{{.OCIv1.Config.Entrypoint}} {{.OCIv1.Config.Cmd}}", "server"), "["+telpher+"] [serve]")
	testutil.WantWords(t, buildah("run", "server", telpher, "--version"), release.Version)
	licenses := testutil.Must(os.ReadFile(strings.TrimSpace(buildah("mount", "server")) + "/usr/share/doc/telpher/LICENSES.txt"))(t)
	testutil.WantWords(t, string(licenses), "==== Go: LICENSE", "==== github.com/alecthomas/kong: COPYING")
	// The image's user starts a server with the image's settings, for an engine that does nothing.
	testutil.WantWords(t, buildah("run", "--volume=/bin/true:/vllm:ro", "server", telpher, "run", "--ram=1MiB", "--dir=/cache", "--", "/vllm"),
		"socket=/run/telpher/telpher.sock", "dirs=[/cache]")
}
