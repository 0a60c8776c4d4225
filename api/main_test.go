package api

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/tools/go/packages"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/s3test"
)

const module = "github.com/telpher-io/telpher/"

func TestMain(m *testing.M) {
	os.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	defer s3test.Stop()
	m.Run()
}

// load returns packages of the module, without their tests.
func load(t *testing.T, mode packages.LoadMode, patterns ...string) []*packages.Package {
	// Another process reads the sources, so go test would not know that a cached result is out of date.
	for _, folder := range []string{"bench", "buffer", "cmd", "device", "doctor", "internal", "kvcache", "pool", "transfer"} {
		testutil.Check(t, filepath.WalkDir("../"+folder, func(_ string, _ fs.DirEntry, err error) error { return err }))
	}
	testutil.Must(os.ReadDir(".."))(t)
	loaded := testutil.Must(packages.Load(&packages.Config{Mode: mode | packages.NeedName, Dir: ".."}, patterns...))(t)
	if packages.PrintErrors(loaded) > 0 {
		t.FailNow()
	}
	return loaded
}

// local returns a package's path within the module.
func local(path string) string { return strings.TrimPrefix(path, module) }
