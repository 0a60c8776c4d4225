package main

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

const repository = "../.."

func TestMirrorsAreCurrent(t *testing.T) {
	for path, want := range testutil.Must(generate(repository))(t) {
		if got := testutil.Must(os.ReadFile(filepath.Join(repository, path)))(t); !bytes.Equal(got, want) {
			t.Errorf("%s is out of date: run go generate ./internal/mirrorgen", path)
		}
	}
}

// withField generates from a copy of the sources, in which Stats has a further field.
func withField(t *testing.T, field string) (map[string][]byte, error) {
	root := t.TempDir()
	for _, folder := range []string{"internal/cache/proto", "include", "python/telpher"} {
		testutil.Check(t, os.CopyFS(filepath.Join(root, folder), os.DirFS(filepath.Join(repository, folder))))
	}
	path, opening := filepath.Join(root, "internal/cache/proto/stats.go"), "type Stats struct {\n"
	source := strings.Replace(string(testutil.Must(os.ReadFile(path))(t)), opening, opening+field+"\n", 1)
	testutil.Check(t, os.WriteFile(path, []byte(source), 0o600))
	return generate(root)
}

func TestANewCounterReachesEveryMirror(t *testing.T) {
	files := testutil.Must(withField(t, "// RAMRefusals are not RAMHits.\nRAMRefusals int64 `metric:\"refusals_total\"`"))(t)
	for path, want := range map[string]string{
		headerPath:                    "int64_t ram_refusals; /* are not ram_hits */",
		"kvcache/mirror_gen.go":       "// RAMRefusals are not RAMHits.\n\tRAMRefusals int64\n",
		"cmd/libtelpher/stats_gen.go": "C.int64_t(s.RAMRefusals)",
		"python/telpher/_stats.py":    "ram_refusals: int\n",
		"python/telpher/_abi.py":      `("ram_refusals", c_int64)`,
	} {
		if !bytes.Contains(files[path], []byte(want)) {
			t.Errorf("%s lacks %q", path, want)
		}
	}
}

func TestAFieldThatCannotBeMirroredIsRefused(t *testing.T) {
	for _, field := range []string{
		"// Extra has no tag.\nExtra int64",
		"Extra int64 `metric:\"extra\"`",
		"// Extra is no integer.\nExtra float64 `metric:\"extra\"`",
		"// Extra is not alone.\nExtra, Other int64 `metric:\"extra\"`",
	} {
		if _, err := withField(t, field); err == nil || !strings.Contains(err.Error(), "Stats.Extra") {
			t.Errorf("%q: got %v, want an error that names it", field, err)
		}
	}
}
