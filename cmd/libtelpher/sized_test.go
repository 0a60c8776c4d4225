//go:build cgo

package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

// checkGrowth makes a later release, in which every struct has a further field, and crosses it with today's.
func checkGrowth(t *testing.T, lib string) {
	write := func(path string, content []byte) {
		if err := os.WriteFile(path, content, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	header, ends := testutil.Must(os.ReadFile("telpher.h"))(t), regexp.MustCompile(`(?m)^\} telpher_\w+;`)
	later := t.TempDir()
	laterHeader, overlay := filepath.Join(later, "telpher.h"), filepath.Join(later, "overlay.json")
	write(laterHeader, append(ends.ReplaceAll(header, []byte("    int64_t later;\n$0")), "#define LATER\n"...))
	write(overlay, testutil.Must(json.Marshal(map[string]any{"Replace": map[string]string{"telpher.h": laterHeader}}))(t))
	laterLib := buildLibrary(t, "-overlay", overlay)

	const report = "%d structs; the library's options have %d bytes more than the program's\n"
	structs := len(ends.FindAll(header, -1))
	t.Run("shorter", func(t *testing.T) {
		checkProgram(t, "testdata/growth.c", ".", laterLib, fmt.Sprintf(report, structs, 8))
	})
	t.Run("longer", func(t *testing.T) { checkProgram(t, "testdata/growth.c", later, lib, fmt.Sprintf(report, structs, -8)) })
	t.Run("no padding, where a field could be added unseen", func(t *testing.T) {
		run(t, buildLimit, "cc", "-fsyntax-only", "-Wpadded", "-Werror", "-xc", "telpher.h")
	})
}

func TestShorterStructLacksOnlyZeros(t *testing.T) {
	type later struct{ size, first, added uint64 }
	earlier := [2][2]uint64{{16, 1}, {16, 2}}
	got, err := sized[later]{bytes: bytesOf(&earlier), stride: 16}.read(0)
	if err != nil || *got != (later{size: 16, first: 1, added: 0}) {
		t.Errorf("got %v, %v", got, err)
	}
}
