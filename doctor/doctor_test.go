package doctor

import (
	"context"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/release"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/etcdtest"
	"github.com/telpher-io/telpher/internal/testutil/keytest"
	"github.com/telpher-io/telpher/internal/testutil/s3test"
	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/kvcache/peers"
	"github.com/telpher-io/telpher/kvcache/s3"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/etcd"
)

func TestMain(m *testing.M) {
	os.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	defer s3test.Stop()
	m.Run()
}

// healthy returns a host with these files, in pairs of path and text, and no GPU.
func healthy(files ...string) host {
	root := fstest.MapFS{"proc/self/mounts": {Data: []byte("/dev/a / ext4 rw 0 0\n")}}
	for pair := range slices.Chunk(files, 2) {
		root[pair[0]] = &fstest.MapFile{Data: []byte(pair[1])}
	}
	return host{root: root, limit: func(int) uint64 { return 1 << 20 }, devices: func() ([]device.Info, []device.Unavailable) {
		return []device.Info{{Name: "host:0", Driver: "host", NUMANode: 1}}, []device.Unavailable{{Driver: "cuda", Reason: "no libcuda"}}
	}}
}

// want requires a check of this name that has passed or failed, with these words in its detail and remedy.
func want(t *testing.T, opts Options, h host, name string, ok bool, words ...string) {
	t.Helper()
	wantIn(t, testutil.Must(run(t.Context(), opts, h))(t), name, ok, words...)
}

func wantIn(t *testing.T, r Report, name string, ok bool, words ...string) {
	t.Helper()
	at := slices.IndexFunc(r.Checks, func(c Check) bool { return c.Name == name })
	if at < 0 || r.Checks[at].OK != ok || (r.Checks[at].Remedy == "") != ok {
		t.Fatalf("want %q with ok %v, and a remedy only if not: %+v", name, ok, r.Checks)
	}
	testutil.WantWords(t, r.Checks[at].Detail+" "+r.Checks[at].Remedy, words...)
}

func TestTheHost(t *testing.T) {
	large := Options{Cache: kvcache.Options{RAMBytes: 1 << 28}}
	want(t, large, healthy("proc/meminfo", "MemTotal: 9 kB\nMemAvailable:  300000 kB\n"), "memory", true)
	want(t, large, healthy("proc/meminfo", "MemTotal: 9 kB\nMemAvailable:  204800 kB\n"), "memory", false, "200 MiB that are available")

	h := healthy()
	want(t, Options{Peers: &peers.Options{Agent: transfer.Options{Transports: make([]transfer.Transport, 1)}}}, h, "limits", false, "ulimit -l")
	h.limit = func(resource int) uint64 { return map[int]uint64{unix.RLIMIT_NOFILE: 256}[resource] }
	want(t, Options{}, h, "limits", false, "256 open files")

	const card = "sys/bus/pci/devices/0000:01:00.0/"
	want(t, Options{}, healthy(card+"vendor", "0x10de\n", card+"class", "0x068000\n"), "driver", true, "no NVIDIA GPU")
	want(t, Options{}, healthy(card+"vendor", "0x10de\n", card+"class", "0x030200\n"), "driver", false, "no libcuda", "nvidia-smi")
	want(t, Options{Devices: []string{"cuda:1"}}, healthy(), "driver", false, `"cuda:1"`, "no libcuda")

	onHost, nodes := Options{Devices: []string{"host"}}, "sys/devices/system/node/has_memory"
	r := testutil.Must(run(t.Context(), onHost, healthy(nodes, "0-3\n", "proc/self/status", "Mems_allowed_list:\t0,2-3\n")))(t)
	wantIn(t, r, "numa", false, "host:0 is on node 1", "cpuset.mems")
	wantIn(t, r, "bus host:0", true, "GB/s")
	want(t, onHost, healthy(nodes, "0-3\n", "proc/self/status", "Mems_allowed_list:\t0-2\n"), "numa", true)
	h = healthy()
	h.leastBusRates = map[string]float64{"host": 1e6}
	want(t, onHost, h, "bus host:0", false, "under 1e+06", "link's width")
}

func TestACheckThatHangsFailsAlone(t *testing.T) {
	h := healthy()
	h.devices = func() ([]device.Info, []device.Unavailable) { <-t.Context().Done(); return nil, nil }
	r := testutil.Must(run(t.Context(), Options{Timeout: 2 * time.Second, Cache: kvcache.Options{KeyFile: keytest.File(t, "a")}}, h))(t)
	wantIn(t, r, "driver", false, "no answer within 2s")
	wantIn(t, r, "keys", true)
}

func TestEngines(t *testing.T) {
	environment := func(versions ...string) Options {
		dir := t.TempDir()
		for pair := range slices.Chunk(versions, 2) {
			info := fmt.Sprintf("%s/%s-%s.dist-info", dir, pair[0], pair[1])
			testutil.Check(t, os.CopyFS(info, fstest.MapFS{"METADATA": {Data: fmt.Appendf(nil, "Name: %s\nVersion: %s\n", pair[0], pair[1])}}))
		}
		testutil.Check(t, os.WriteFile(dir+"/python", []byte("#!/bin/sh\nPYTHONPATH=${0%/*} exec python3 -S \"$@\""), 0o700))
		return Options{Python: dir + "/python"}
	}
	want(t, environment(), healthy(), "engines", true, "no engine")
	want(t, environment("vllm", "0.36.0+cpu", "telpher", release.Version), healthy(), "engines", true, "vllm 0.36.0+cpu")
	want(t, environment("sglang", "0.5.23.post1", "telpher", release.Version), healthy(), "engines", true, "sglang 0.5.23.post1")
	want(t, environment("vllm", "0.36.0"), healthy(), "engines", false, "telpher is missing")
	want(t, environment("vllm", "0.36.0", "telpher", "0.0.1"), healthy(), "engines", false, "telpher is 0.0.1")
	want(t, environment("vllm", "0.9.1", "telpher", release.Version), healthy(), "engines", false, "untried with vllm 0.9.1", "0.36.0")
	want(t, Options{Python: t.TempDir() + "/none"}, healthy(), "engines", false, "--python")
}

func TestTheTriedReleasesAreTheConnectors(t *testing.T) {
	connectors := os.DirFS("../python/telpher")
	for _, engine := range engines {
		var source []byte
		for _, name := range testutil.Must(fs.Glob(connectors, engine.name+"/*.py"))(t) {
			source = append(source, testutil.Must(fs.ReadFile(connectors, name))(t)...)
		}
		if line := regexp.MustCompile(`(?m)^TRIED = .*`).Find(source); line != nil || engine.name == "vllm" {
			testutil.Equal(t, engine.name, strings.Join(regexp.MustCompile(`\d[\w.]+`).FindAllString(string(line), -1), " "), strings.Join(engine.tried, " "))
		}
	}
}

func TestDirectories(t *testing.T) {
	top := testutil.Must(filepath.EvalSymlinks(t.TempDir()))(t)
	dir := top + "/a drive/kv"
	in := func(cache kvcache.Options) Options { cache.Dirs = []string{dir}; return Options{Cache: cache} }
	entry := func(kind string) string { return "/dev/a / ext4 rw\n/dev/b " + top + `/a\040drive ` + kind + " rw\n" }
	want(t, in(kvcache.Options{}), healthy("etc/fstab", "# /dev/c "+dir+" xfs\n"+entry("xfs")), "mount "+dir, false, "/a drive, which is not mounted")
	for kind, words := range map[string]string{"tmpfs": "--ram", "overlay": "volume", "nfs4": "--shared-dir"} {
		want(t, in(kvcache.Options{}), healthy("proc/self/mounts", entry(kind)), "mount "+dir, false, words)
	}

	slow := healthy("etc/fstab", entry("xfs"), "proc/self/mounts", entry("xfs"))
	slow.leastDriveRate = 1e6
	r := testutil.Must(run(t.Context(), in(kvcache.Options{CapacityBytes: 1 << 60}), slow))(t)
	wantIn(t, r, "mount "+dir, true, "xfs at")
	wantIn(t, r, "drive "+dir, false, "GB/s", "faster")
	wantIn(t, r, "capacity", false, "--capacity")
	testutil.Equal(t, "what it has left", len(testutil.Must(os.ReadDir(top))(t)), 0)

	testutil.Check(t, os.CopyFS(dir, os.DirFS("../api/stored/encrypted-disk-1")))
	want(t, in(kvcache.Options{KeyFile: keytest.File(t, "other")}), healthy(), "directory "+dir, false, keytest.Keys(t, "sample").Current().String())
	right := in(kvcache.Options{KeyFile: keytest.File(t, "sample"), CapacityBytes: 1 << 20})
	r = testutil.Must(run(t.Context(), right, healthy()))(t)
	for _, name := range []string{"keys", "directory " + dir, "drive " + dir, "capacity"} {
		wantIn(t, r, name, true)
	}
	testutil.Check(t, os.Chmod(right.Cache.KeyFile, 0o644))
	testutil.Check(t, os.Chmod(dir, 0o777))
	r = testutil.Must(run(t.Context(), right, healthy()))(t)
	wantIn(t, r, "keys", false, "chmod 600")
	wantIn(t, r, "directory "+dir, false, "chmod go-w")
	testutil.WantError(t, testutil.ErrOf(Run(t.Context(), Options{Cache: kvcache.Options{Dirs: []string{"$DIR"}}})), kvcache.ErrInvalid, "$DIR")
}

func TestPeers(t *testing.T) {
	const secret = "a secret of sixteen bytes"
	live, dead := testutil.FreeAddress(t), testutil.FreeAddress(t)
	peer := peers.Options{Agent: transfer.Options{Listen: live, Secret: secret}, Static: []string{live}}
	cache := testutil.Must(kvcache.Open(t.Context(), kvcache.Options{RAMBytes: 1 << 20, Backends: []kvcache.Backend{peers.New(peer)}}))(t)
	defer cache.Close(context.Background())

	peer.Static = []string{live, dead, "nonsense"}
	r := testutil.Must(run(t.Context(), Options{Peers: &peer}, healthy()))(t)
	wantIn(t, r, "peer "+live, true, "same secret")
	wantIn(t, r, "peer "+dead, false, "refused", "Start its server")
	wantIn(t, r, "peer nonsense", false, "HOST:PORT")
	peer.Agent.Secret += "!"
	want(t, Options{Peers: &peer}, healthy(), "peer "+live, false, "the same TELPHER_PEER_SECRET")
}

func TestEtcdsMembersAreCountedAndNotContacted(t *testing.T) {
	server, member := etcdtest.Start(t, etcdtest.Options{}), testutil.Must(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))(t)
	defer member.Close()
	server.RequireUser("cache", "right", "/group/")
	options := etcd.Options{Endpoints: []string{server.Endpoint}, Prefix: "/group/", Username: "cache", Password: "right"}
	group := testutil.Must(etcd.Join(t.Context(), options, "one", testutil.Must(transfer.AddressFor(member.Addr().String(), "a secret of sixteen bytes"))(t)))(t)
	defer group.Close(context.Background())

	want(t, Options{Peers: &peers.Options{Etcd: &options}}, healthy(), "etcd", true, "members of the group: 1")
	testutil.Check(t, member.SetDeadline(time.Now().Add(10*time.Millisecond)))
	testutil.WantError(t, testutil.ErrOf(member.Accept()), os.ErrDeadlineExceeded)
	options.Password = "wrong"
	want(t, Options{Peers: &peers.Options{Etcd: &options}}, healthy(), "etcd", false, "TELPHER_ETCD_PASSWORD")
}

func TestTheBucket(t *testing.T) {
	folder := s3test.NewFolder(t)
	proxy := s3test.NewProxy(t, folder)
	proxy.Start()
	opts := Options{S3: &s3.Options{URL: folder.URL, Endpoint: proxy.URL, AccessKeyID: s3test.AccessKeyID, SecretAccessKey: s3test.SecretAccessKey}}
	r := testutil.Must(run(t.Context(), opts, healthy()))(t)
	wantIn(t, r, "bucket", true, "removed")
	wantIn(t, r, "lifecycle", false, folder.Prefix)
	wantIn(t, r, "objects", true)
	for left := range folder.Client.ListObjects(t.Context(), s3test.Bucket, minio.ListObjectsOptions{Prefix: folder.Prefix}) {
		t.Errorf("%+v is left", left)
	}

	for prefix, covers := range map[string]bool{folder.Prefix: true, "": true, "elsewhere/": false} {
		proxy.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if !r.URL.Query().Has("lifecycle") {
				server.ServeHTTP(w, r)
				return
			}
			fmt.Fprintf(w, "<LifecycleConfiguration><Rule><Status>Enabled</Status><Filter><Prefix>%s</Prefix></Filter><Expiration><Days>7</Days></Expiration></Rule></LifecycleConfiguration>", prefix)
		})
		want(t, opts, healthy(), "lifecycle", covers, "days")
	}
	sample := testutil.Must(filepath.Glob("../api/stored/encrypted-s3-1/*/*/*.kv"))(t)[0]
	testutil.Must(folder.Client.FPutObject(t.Context(), s3test.Bucket, folder.Prefix+strings.SplitN(sample, "/", 5)[4], sample, minio.PutObjectOptions{}))(t)
	want(t, opts, healthy(), "objects", false, "no key file")
	opts.S3.SecretAccessKey = "wrong"
	want(t, opts, healthy(), "bucket", false, "SignatureDoesNotMatch", "credentials")
}
