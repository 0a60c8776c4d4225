package userpath

import (
	"os/user"
	"slices"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

func TestPathsAsMeant(t *testing.T) {
	t.Setenv("HOME", "/home/me")
	root, err := user.Lookup("root")
	testutil.Check(t, err)
	for text, want := range map[string]string{
		"~":                       "/home/me",
		"~/kv":                    "/home/me/kv",
		"~root/kv":                root.HomeDir + "/kv",
		"file:///mnt/kv":          "/mnt/kv",
		"FILE://LOCALHOST/mnt/kv": "/mnt/kv",
		"file:/mnt/kv":            "/mnt/kv",
		"file:///a%20b/%24c%2C/d": "/a b/$c,/d",
		"./~":                     "./~",
		"./-x":                    "./-x",
		"/a,b/c:d/e f/g$/100%":    "/a,b/c:d/e f/g$/100%",
		"/Jo's/\xe9":              "/Jo's/\xe9",
	} {
		if got, err := ExpandDir(text); got != want || err != nil {
			t.Errorf("%q is %q, %v; want %q", text, got, err, want)
		}
	}
}

func TestRefusalsGiveTheCause(t *testing.T) {
	t.Setenv("HOME", "relative")
	for cause, texts := range map[string][]string{
		"empty":         {"", " \t"},
		"white space":   {" /a", "/a\r", "/a\u00a0"},
		"line break":    {"/a\n/b", "\uFEFF/a"},
		"quote":         {`"/a"`, "'/a'", "“/a”"},
		"variable":      {"$HOME/kv", "/a/${B}", "/a/$(POD_NAME)", "{{ .Values.dir }}", "file:///$A"},
		"flag":          {"-", "--direct-io"},
		"--s3":          {"s3://b/kv", "s3:/b/kv"},
		"is a URL":      {"gs://b", "nfs://host/a", "unix:///run/s"},
		"three slashes": {"file://mnt/kv", "file://~/kv", "file://"},
		"%3F":           {"file:///a?b", "file:///a#b"},
		"URL escape":    {"file:///100%"},
		"no home":       {"~no-such-user/kv"},
		"no absolute":   {"~/kv"},
		"pattern":       {"/no/nvme*/kv", "/no/nvme{0,1}/kv", "/no/nvme[01]/kv"},
		"like a list":   {"/a,/b", "/a:/b", "/a;/b", "/a, ~/b", "a,./b", "/a /b", "/a,", `["/a"]`, "file:///a,file:///b"},
	} {
		for _, text := range texts {
			if got, err := ExpandDir(text); err == nil || !strings.Contains(err.Error(), cause) {
				t.Errorf("%q is %q, %v; want an error with %q", text, got, err, cause)
			}
		}
	}
}

func TestSplitList(t *testing.T) {
	want := []string{"file:///a", "b", "/c", "", "file:/d", "s3://e/f", "~"}
	if got := SplitList(strings.Join(want, ":")); !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}
