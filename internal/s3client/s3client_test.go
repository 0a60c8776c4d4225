package s3client

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/telpher-io/telpher/internal/testutil"
)

const secret = "hush/hush+hush"

// env returns a getenv for settings such as "A=1 B=2".
func env(settings string) func(string) string {
	return func(name string) string {
		for _, setting := range strings.Fields(settings) {
			if value, ok := strings.CutPrefix(setting, name+"="); ok {
				return value
			}
		}
		return ""
	}
}

func TestLocate(t *testing.T) {
	for _, c := range []struct{ url, endpoint, env, want string }{
		{"s3://bucket", "", "", "s3://bucket at https://s3.amazonaws.com"},
		{" s3://bucket//a b/ü%2F#/\n", "host:9", "", "s3://bucket/a b/ü%2F# at https://host:9"},
		{"s3://bucket/", "http://[::1]:9/", "AWS_ENDPOINT_URL_S3=s3", "s3://bucket at http://[::1]:9"},
		{"s3://bucket", "", "AWS_ENDPOINT_URL=all AWS_ENDPOINT_URL_S3=s3", "at https://s3"},
		{"s3://bucket", "", "AWS_ENDPOINT_URL=all", "at https://all"},
		{"s3://kvs--use1-az4--x-s3", "", "AWS_REGION=us-east-1", "(S3 Express), which s3.amazonaws.com does not serve: give the endpoint s3express-control.us-east-1.amazonaws.com"},
		{"s3://kvs--use1-az4--x-s3", "s3express-use1-az4.us-east-1.amazonaws.com", "", "directory bucket"},
		{"s3://kvs--use1-az4--x-s3", "s3express-control.us-east-1.amazonaws.com", "", "x-s3 at https://s3express-control"},
		{"", "", "", "want s3://bucket"},
		{"https://host/bucket", "", "", "want s3://bucket"},
		{"s3://host:9000/bucket", "", "", "given as the endpoint"},
		{"s3://b", "", "", `bucket "b"`},
		{"s3://bucket/a/../b", "", "", `"a/../b" has a step`},
		{"s3://bucket/" + strings.Repeat("x", 769), "", "", "up to 768 bytes"},
		{"s3://bucket", "http://host/bucket", "", "no path"},
		{"s3://bucket", "ftp://host", "", "want https://host"},
		{"s3://key:" + secret + "@bucket", "", "", "not shown"},
		{"s3://key:" + secret, "", "", "want s3://bucket"},
		{"s3://bucket?secret=" + secret, "", "", "not shown"},
		{"s3://bucket", "https://key:" + secret + "@host", "", "not shown"},
		{"s3://bucket", "key:" + secret, "", "want https://host"},
		{"s3://bucket", "", "AWS_ENDPOINT_URL=https://host?secret=" + secret, "not shown"},
	} {
		l, err := locate(Config{URL: c.url, Endpoint: c.endpoint}, env(c.env))
		got := l.String()
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, c.want) || strings.Contains(got, "hush") {
			t.Errorf("%q at %q with %q: got %q, want %q", c.url, c.endpoint, c.env, got, c.want)
		}
	}
}

// TestLastSource only lists the sources, and asks none of them.
func TestLastSource(t *testing.T) {
	for settings, want := range map[string]string{
		"":                                "the instance's metadata",
		"AWS_EC2_METADATA_DISABLED=false": "the instance's metadata",
		"AWS_EC2_METADATA_DISABLED=true":  `the profile "default"`,
		"AWS_EC2_METADATA_DISABLED=TRUE":  `the profile "default"`,
		"AWS_PROFILE=work":                `the profile "work"`,
		"AWS_EC2_METADATA_DISABLED=true AWS_WEB_IDENTITY_TOKEN_FILE=x":        "the web identity",
		"AWS_EC2_METADATA_DISABLED=true AWS_CONTAINER_CREDENTIALS_FULL_URI=x": "the container's role",
	} {
		list := sources(Config{}, env(settings))
		last := list[len(list)-1]
		if _, isRole := last.Provider.(*credentials.IAM); last.name != want || isRole == strings.Contains(want, "profile") {
			t.Errorf("with %q the last source is %s, a %T; want %s", settings, last.name, last.Provider, want)
		}
	}
}

func TestProfiles(t *testing.T) {
	path := filepath.Join(t.TempDir(), "credentials")
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	const clean = "[default]\naws_access_key_id = id\naws_secret_access_key = " + secret + "\n"
	for file, wantError := range map[string]string{
		clean: "",
		"\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"):       "",
		strings.Replace(clean, "key = ", "key ", 1):              "delimiter not found",
		strings.Replace(clean, "key = ", `key = """`, 1):         "missing closing key quote",
		strings.Replace(clean, "aws_access_key_id = id", "", 1):  "partial static credentials",
		strings.Replace(clean, "default", "other", 1):            "does not exist",
		strings.Replace(clean, "aws_secret_access_key", "", 1):   "empty key name",
		strings.Replace(clean, "aws_secret_access_key", "\"", 1): "missing closing key quote",
	} {
		testutil.Check(t, os.WriteFile(path, []byte(file), 0o600))
		c := chain{sources: func() []source {
			return []source{{name: "file", Provider: &credentials.FileAWSCredentials{Filename: path, Profile: "default"}}}
		}}
		value, err := c.Retrieve()
		switch {
		case wantError == "" && (err != nil || value.SecretAccessKey != secret):
			t.Errorf("%q: got %q and error %v", file, value.SecretAccessKey, err)
		case wantError != "" && (!errors.Is(err, errNoCredentials) || !strings.Contains(err.Error(), wantError) || strings.Contains(err.Error(), "hush")):
			t.Errorf("%q: got error %v, want %q", file, err, wantError)
		}
	}
}

// A role hands out credentials that last an hour, unless it is down or hangs.
type role struct {
	credentials.Static
	calls       int
	down, hangs bool
}

func (r *role) RetrieveWithCredContext(cc *credentials.CredContext) (credentials.Value, error) {
	if r.hangs {
		<-cc.Context.Done()
		time.Sleep(time.Second)
		return credentials.Value{}, cc.Context.Err()
	}
	if r.calls++; r.down {
		return credentials.Value{}, errors.New("down")
	}
	return credentials.Value{AccessKeyID: "id", SecretAccessKey: secret, Expiration: time.Now().Add(time.Hour)}, nil
}

func TestRenewal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := new(role)
		cache := credentials.New(&chain{sources: func() []source { return []source{{"the role", r, true}} }})
		for _, step := range []struct {
			after       time.Duration
			down, hangs bool
			calls       int
			wantError   string
		}{
			{calls: 1},
			{after: 29 * time.Minute, calls: 1},
			{after: 2 * time.Minute, calls: 2},
			{after: 31 * time.Minute, down: true, calls: 3},
			{after: 29 * time.Minute, down: true, calls: 4, wantError: "from the role: down"},
			{after: time.Second, calls: 4, wantError: "down"},
			{after: 2 * time.Second, calls: 5},
			{after: time.Hour, hangs: true, calls: 5, wantError: "no answer within 3s"},
		} {
			time.Sleep(step.after)
			r.down, r.hangs = step.down, step.hangs
			_, err := cache.GetWithContext(nil)
			if (err == nil) != (step.wantError == "") || r.calls != step.calls || err != nil && (IsMistake(err) || !strings.Contains(err.Error(), step.wantError)) {
				t.Fatalf("%+v: got error %v after %d calls", step, err, r.calls)
			}
		}
		time.Sleep(time.Minute)
	})
}

// TestAmazonsHostNames signs a URL and sends nothing: with a region, the client has no question to ask.
func TestAmazonsHostNames(t *testing.T) {
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	for _, c := range []struct{ endpoint, dualStack, want string }{
		{"s3.amazonaws.com", "", "bucket.s3.eu-west-1.amazonaws.com"},
		{"s3.amazonaws.com", "true", "bucket.s3.dualstack.eu-west-1.amazonaws.com"},
		{"s3.dualstack.eu-west-1.amazonaws.com", "", "bucket.s3.dualstack.eu-west-1.amazonaws.com"},
	} {
		t.Setenv("AWS_USE_DUALSTACK_ENDPOINT", c.dualStack)
		client, err := New(Config{URL: "s3://bucket", Endpoint: c.endpoint, Region: "eu-west-1", AccessKeyID: "id", SecretAccessKey: secret})
		testutil.Check(t, err)
		client.transport.DialContext = func(context.Context, string, string) (net.Conn, error) {
			return nil, errors.New("this test has no network")
		}
		if signed, err := client.PresignedGetObject(t.Context(), "bucket", "x", time.Minute, nil); err != nil || signed.Host != c.want {
			t.Errorf("%+v: got %v and error %v", c, signed, err)
		}
	}
}

func TestAnotherRegionIsNamed(t *testing.T) {
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("location") {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		w.Header().Set("X-Amz-Bucket-Region", "eu-west-1")
		w.WriteHeader(http.StatusMovedPermanently)
	}))
	defer server.Close()
	for _, region := range []string{"", "us-west-2"} {
		client, err := New(Config{URL: "s3://bucket", Endpoint: server.URL, Region: region, AccessKeyID: "id", SecretAccessKey: secret})
		testutil.Check(t, err)
		err = client.List(t.Context(), "", 1, func(string, int64) {})
		if err == nil || !IsMistake(err) || !strings.Contains(client.Explain(t.Context(), "listing", err).Error(), "is in eu-west-1") {
			t.Errorf("region %q: got error %v", region, err)
		}
	}
}
