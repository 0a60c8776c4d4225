//go:build cgo

package main

import (
	"context"
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
)

func run(t *testing.T, limit time.Duration, name string, args ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	output, err := exec.CommandContext(ctx, name, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", name, err, output)
	}
	return string(output)
}

const buildLimit = 8 * time.Minute

// buildLibrary returns the folder of a new libtelpher.so.
func buildLibrary(t *testing.T) string {
	lib := t.TempDir()
	run(t, buildLimit, "go", "build", "-buildvcs=false", "-trimpath", "-ldflags=-s -w", "-buildmode=c-shared", "-o", filepath.Join(lib, "libtelpher.so"), ".")
	return lib
}

// checkProgram compiles source, and runs it with the library in a folder.
func checkProgram(t *testing.T, source, lib, want string) {
	program := filepath.Join(t.TempDir(), "program")
	run(t, buildLimit, "cc", "-std=gnu99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-pthread", "-I../../include",
		source, "-L"+lib, "-ltelpher", "-Wl,-rpath,"+lib, "-o", program)
	if got := run(t, time.Minute, program, t.TempDir()); got != want {
		t.Errorf("printed %q, want %q", got, want)
	}
}

func TestFromC(t *testing.T) {
	lib := buildLibrary(t)
	t.Run("exports", func(t *testing.T) { checkExports(t, filepath.Join(lib, "libtelpher.so")) })
	for source, want := range map[string]string{
		"../../examples/c/roundtrip.c": "2 chunks found, 16 of 16 pages equal\n",
		"../../examples/c/transfer.c":  "put over shm: hello from the initiator\n",
		"testdata/agents.c":            "kept\n",
		"testdata/contract.c":          "kept\n",
		"testdata/sizes.c":             fmt.Sprintln(strings.Count(header(t), "typedef struct"), "structs"),
	} {
		t.Run(filepath.Base(source), func(t *testing.T) { checkProgram(t, source, lib, want) })
	}
}

// header reads the link through which the library is built, which has to lead to the header that users get.
func header(t *testing.T) string {
	if target := testutil.Must(os.Readlink("telpher.h"))(t); target != "../../include/telpher.h" {
		t.Fatalf("telpher.h leads to %s", target)
	}
	return string(testutil.Must(os.ReadFile("telpher.h"))(t))
}

// checkExports holds the library to the header. The other symbols are those that cgo always exports.
func checkExports(t *testing.T, library string) {
	file := testutil.Must(elf.Open(library))(t)
	defer file.Close()
	var exported, declared []string
	for _, symbol := range testutil.Must(file.DynamicSymbols())(t) {
		if strings.HasPrefix(symbol.Name, "telpher_") && symbol.Section != elf.SHN_UNDEF {
			exported = append(exported, symbol.Name)
		}
	}
	for _, function := range regexp.MustCompile(`(?m)^\w.*\b(telpher_\w+)\(`).FindAllStringSubmatch(header(t), -1) {
		declared = append(declared, function[1])
	}
	slices.Sort(declared)
	if slices.Sort(exported); !slices.Equal(exported, declared) {
		t.Errorf("the library exports %v, and the header declares %v", exported, declared)
	}
}

// A field that took the place of padding would not show in the size.
func TestNoStructHasPadding(t *testing.T) {
	run(t, buildLimit, "cc", "-fsyntax-only", "-Wpadded", "-Werror", "-xc", "telpher.h")
}

func TestPanicBecomesError(t *testing.T) {
	err := contain(func() error { panic("boom") })
	if err == nil || !strings.Contains(err.Error(), "boom") {
		t.Errorf("got %v, want an error that names the panic", err)
	}
}
