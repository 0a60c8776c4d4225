package fdlimit

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/testutil"
)

func TestAQuarterIsKept(t *testing.T) {
	var before unix.Rlimit
	testutil.Check(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &before))
	testutil.Check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 100, Max: before.Max}))
	defer unix.Setrlimit(unix.RLIMIT_NOFILE, &before) //nolint:errcheck // It was allowed before.
	var files []*os.File
	for Spare() == nil {
		file, err := os.Open(os.DevNull)
		testutil.Check(t, err)
		defer file.Close()
		files = append(files, file)
	}
	// The lowest numbers are reused first, so a few free ones there must not pass for plenty.
	last := files[len(files)-1].Fd()
	files[len(files)-2].Close()
	if err := Spare(); last != 74 || !strings.Contains(err.Error(), "100 open files") {
		t.Errorf("after descriptor %d: %v", last, err)
	}
}
