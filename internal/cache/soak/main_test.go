package soak

import (
	"encoding/json"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/s3test"
)

var (
	seedFlag      = flag.Uint64("seed", 1, "seed of the workloads and the faults")
	stepsFlag     = flag.Int64("steps", 400, "requests in each run of TestFaults, at least")
	killsFlag     = flag.Int("kills", 12, "kills in TestKills")
	copyKillsFlag = flag.Int("copy-kills", 2, "kills that have to land in mid-copy in TestKillsInMidCopy")
	deviceFlag    = flag.String("device", "host", "device of the clients in the two kill tests")
	largeFlag     = flag.Bool("large", false, "use a GPU's chunk sizes on the host too")
	telpherFlag   = flag.String("telpher", "", "path of the telpher binary, which is built if this is empty")
)

// patience is how long anything may take before it counts as a hang.
const patience = 60 * time.Second

var (
	quiet = slog.New(slog.DiscardHandler)
	// scratch lasts as long as the test binary.
	scratch string
)

func TestMain(m *testing.M) {
	if text := os.Getenv(childVariable); text != "" {
		var spec childSpec
		err := json.Unmarshal([]byte(text), &spec)
		if err == nil {
			err = spec.run()
		}
		fmt.Fprintln(os.Stderr, "the client ended:", err)
		os.Exit(1)
	}
	// The runtime opens its poller's descriptors with the first timer, which must not pass for a leak.
	time.Sleep(time.Nanosecond)
	var err error
	if scratch, err = os.MkdirTemp("", "soak"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(scratch)
	defer s3test.Stop()
	m.Run()
}

var telpherBinary = sync.OnceValues(func() (string, error) {
	if *telpherFlag != "" {
		return filepath.Abs(*telpherFlag)
	}
	path := filepath.Join(scratch, "telpher")
	if output, err := exec.Command("go", "build", "-buildvcs=false", "-o", path, "github.com/telpher-io/telpher/cmd/telpher").CombinedOutput(); err != nil {
		return "", fmt.Errorf("building telpher: %w\n%s", err, output)
	}
	return path, nil
})

// eventually waits until condition returns nil.
func eventually(t *testing.T, condition func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for pause := time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
		err := condition()
		if err == nil {
			return
		} else if t.Failed() || time.Now().After(deadline) {
			t.Fatalf("gave up waiting: %v", err)
		}
		time.Sleep(pause)
	}
}

// want returns an error unless ok.
func want(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

func openDescriptors(t *testing.T) int {
	t.Helper()
	return len(testutil.Must(os.ReadDir("/proc/self/fd"))(t))
}

// mappedArenas counts the arena segments that this process has mapped.
func mappedArenas(t *testing.T) int {
	t.Helper()
	inodes := map[string]bool{}
	for line := range strings.Lines(string(testutil.Must(os.ReadFile("/proc/self/maps"))(t))) {
		if strings.Contains(line, "telpher-arena") {
			inodes[strings.Fields(line)[4]] = true
		}
	}
	return len(inodes)
}
