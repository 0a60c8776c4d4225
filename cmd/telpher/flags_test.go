package main

import (
	"strings"
	"testing"
)

// parse takes a command line as a shell would, with its variables first. Two quotes are an empty argument.
func parse(t *testing.T, typed string) (*commandLine, error) {
	args := strings.Fields(typed)
	for ; strings.HasPrefix(args[0], "TELPHER_"); args = args[1:] {
		name, value, _ := strings.Cut(args[0], "=")
		t.Setenv(name, strings.ReplaceAll(value, "␣", " "))
	}
	for i := range args {
		args[i] = strings.ReplaceAll(args[i], "''", "")
	}
	line := new(commandLine)
	_, err := newParser(line).Parse(args)
	return line, err
}

func TestValuesThatWouldBecomeSomethingElseAreRefused(t *testing.T) {
	const serve = "serve --socket s "
	for typed, want := range map[string]string{
		serve + "--dir kv --capacity 0":             "--capacity: 0 is not allowed",
		serve + "--dir kv --capacity 0GiB":          "--capacity: 0GiB is not allowed",
		"TELPHER_CAPACITY=0 " + serve:               "TELPHER_CAPACITY",
		serve + "--ram 0":                           "--ram: 0 is not allowed",
		serve + "--write-budget 0":                  "--write-budget: 0 is not allowed",
		serve + "--shared-capacity 0":               "--shared-capacity: 0 is not allowed",
		serve + "--threads 0":                       "--threads: 0 is not allowed",
		serve + "--s3-connections 0":                "--s3-connections: 0 is not allowed",
		"bench s3 --s3 s3://b --size 0":             "--size: 0 is not allowed",
		"bench transfer --streams 0":                "--streams: 0 is not allowed",
		serve + "--ram 65536":                       "65536 has no unit",
		serve + "--min-free 10":                     "10 has no unit",
		"store trim d --capacity 500":               "500 has no unit",
		"store trim d --capacity 0.5":               "0.5 has no unit",
		"plan t --capacity 1,5GB":                   "1 has no unit",
		serve + "--threads 010":                     "octal",
		"plan t --chunks 10,020":                    "octal",
		serve + "--dir ''":                          "--dir: it is empty",
		serve + "--dir=''":                          "--dir: it is empty",
		serve + "--shared-dir ''":                   "--shared-dir: it is empty",
		serve + "--group ''":                        "--group: it is empty",
		serve + "--metrics ''":                      "--metrics: it is empty",
		serve + "--peers ''":                        "--peers: it is empty",
		serve + "--etcd ,":                          "--etcd: it is empty",
		serve + "--etcd-ca ''":                      "--etcd-ca: it is empty",
		"replay --model ''":                         "--model: it is empty",
		"TELPHER_DIR=␣ " + serve:                    "it is empty",
		"TELPHER_DIR=/a␣ " + serve:                  "white space",
		"TELPHER_DIR=/a::/b " + serve:               "it is empty",
		"TELPHER_DIR=/a,/b " + serve:                "looks like a list",
		"TELPHER_DIR=/a:s3://b/kv " + serve:         "--s3",
		serve + "--dir /a:/b":                       "looks like a list",
		serve + "--peers --peer-ucx":                "looks like a flag",
		"serve --socket unix:///run/s":              "is a URL",
		"serve --socket ${RUNTIME}/s":               "variable that nothing has expanded",
		serve + "--shared-dir a --shared-dir b":     `given twice, as "a" and "b"`,
		serve + "--capacity 1TB --capacity 2TB":     "given twice",
		"TELPHER_DIRS=/a " + serve:                  "did you mean TELPHER_DIR?",
		"TELPHER_CAPACTIY=1TB " + serve:             "did you mean TELPHER_CAPACITY?",
		"TELPHER_SHAREDDIR=/a " + serve:             "did you mean TELPHER_SHARED_DIR?",
		"TELPHER_ETCD_PASSWD=not-shown " + serve:    "TELPHER_ETCD_PASSWD is no setting",
		"bench offload --dir file://elsewhere/path": "three slashes",
	} {
		t.Run(typed, func(t *testing.T) {
			if _, err := parse(t, typed); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want an error with %q", err, want)
			}
		})
	}
}

func TestValuesThatAreUsedAsMeant(t *testing.T) {
	const serve = "serve --socket s "
	for typed, meant := range map[string]func(*commandLine) bool{
		serve + "--ram 4194304 --ram 4194304":            func(l *commandLine) bool { return l.Serve.RAM == 4<<20 },
		serve + "--ram 65536B":                           func(l *commandLine) bool { return l.Serve.RAM == 64<<10 },
		serve + "--min-free 0":                           func(l *commandLine) bool { return l.Serve.ownerConfig().MinFreeBytes < 0 },
		"TELPHER_CAPACITY=0 " + serve + "--capacity 1GB": func(l *commandLine) bool { return l.Serve.Capacity == 1e9 },
		"TELPHER_DIR=a:b " + serve + "--dir a:b":         func(l *commandLine) bool { return len(l.Serve.ownerConfig().Dirs) == 1 },
		"TELPHER_S3_REGION=mars " + serve:                func(l *commandLine) bool { return l.Serve.S3Region == "mars" },
		"plan t --chunk-bytes 4096":                      func(l *commandLine) bool { return *l.Plan.ChunkBytes == 4096 },
		// Kubernetes sets these for a service that is called telpher.
		"TELPHER_PORT=tcp://a:1 TELPHER_SERVICE_HOST=a " + serve: func(l *commandLine) bool { return l.Serve.Socket == "s" },
	} {
		t.Run(typed, func(t *testing.T) {
			if line, err := parse(t, typed); err != nil || !meant(line) {
				t.Errorf("got %+v, %v", line.Serve, err)
			}
		})
	}
}
