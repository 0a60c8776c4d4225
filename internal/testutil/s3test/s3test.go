// Package s3test runs a real S3 server for tests: the SeaweedFS that is on PATH as weed.
package s3test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/telpher-io/telpher/internal/testutil"
)

// The server has one user and one bucket.
const (
	AccessKeyID     = "TELPHERTESTKEYID"
	SecretAccessKey = "telpher/test+secret"
	Bucket          = "telpher-test"
)

// A Folder is an empty prefix of the bucket.
type Folder struct {
	// Prefix ends in a slash.
	URL, Prefix, Endpoint string
	Client                *minio.Client
}

// Env returns the variables that lead a client to the server, and to nothing else.
func (f Folder) Env() []string {
	return []string{
		"AWS_ENDPOINT_URL_S3=" + f.Endpoint, "AWS_EC2_METADATA_DISABLED=true",
		"AWS_ACCESS_KEY_ID=" + AccessKeyID, "AWS_SECRET_ACCESS_KEY=" + SecretAccessKey,
	}
}

// shared is the one server of this process, since it takes seconds to start.
var shared struct {
	sync.Mutex
	dir, endpoint string
	sockets       []string
	process       *testutil.Daemon
	client        *minio.Client
}

// NewFolder starts the server unless it runs. Call Stop after the last test.
func NewFolder(t testing.TB) Folder {
	t.Helper()
	program, err := exec.LookPath("weed")
	testutil.Need(t, "s3", err)
	shared.Lock()
	defer shared.Unlock()
	if shared.process == nil {
		if err := start(program); err != nil {
			t.Fatal(errors.Join(err, os.RemoveAll(shared.dir)))
		}
	}
	prefix := strings.ToLower(rand.Text()) + "/"
	return Folder{URL: "s3://" + Bucket + "/" + prefix, Prefix: prefix, Endpoint: shared.endpoint, Client: shared.client}
}

// Stop ends the server, if it runs, and removes its data.
func Stop() {
	shared.Lock()
	defer shared.Unlock()
	if shared.process != nil {
		shared.process.Stop()
		shared.process = nil
		for _, path := range append(shared.sockets, shared.dir) {
			_ = os.RemoveAll(path)
		}
	}
}

func start(program string) (err error) {
	if shared.dir, err = os.MkdirTemp("", "telpher-s3-"); err != nil {
		return err
	}
	ports, err := testutil.FreePorts(8)
	if err != nil {
		return err
	}
	cmd := exec.Command(program, "server", "-dir=.", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1",
		"-master.telemetry=false", "-s3.port.iceberg=0", "-s3.iam=false",
		"-master.volumeSizeLimitMB=1024", "-volume.max=64", "-volume.minFreeSpace=0",
		"-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock")
	shared.sockets = nil
	for i, service := range []string{"s3", "master", "volume", "filer"} {
		cmd.Args = append(cmd.Args, fmt.Sprintf("-%s.port=%d", service, ports[2*i]), fmt.Sprintf("-%s.port.grpc=%d", service, ports[2*i+1]))
		// No flag moves these.
		shared.sockets = append(shared.sockets, fmt.Sprintf("/tmp/seaweedfs-%s-grpc-%d.sock", service, ports[2*i+1]))
	}
	cmd.Dir = shared.dir
	// One volume at a time is enough, and a young master is slow to make more.
	cmd.Env = append(Folder{}.Env(), "HOME="+shared.dir, "WEED_MASTER_VOLUME_GROWTH_COPY_1=1")
	address := fmt.Sprintf("127.0.0.1:%d", ports[0])
	shared.endpoint = "http://" + address
	shared.client, err = minio.New(address, &minio.Options{Creds: credentials.NewStaticV4(AccessKeyID, SecretAccessKey, ""), Region: "us-east-1", MaxRetries: 1})
	if err != nil {
		return err
	}
	// The master takes one write, and then none until it is 15 seconds old.
	writes := 0
	shared.process, err = testutil.StartDaemon(cmd, filepath.Join(shared.dir, "log"), func(string) bool {
		if takesWrite() {
			writes++
		}
		return writes == 2
	})
	return err
}

func takesWrite() bool {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = shared.client.MakeBucket(ctx, Bucket, minio.MakeBucketOptions{}) // An earlier try may have made it.
	const size = 64 << 10
	_, err := shared.client.PutObject(ctx, Bucket, "ready", strings.NewReader(strings.Repeat("x", size)), size, minio.PutObjectOptions{})
	return err == nil
}
