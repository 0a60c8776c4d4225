package partmover

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

var sanitizers = flag.String("sanitize", "address", "the sanitizers of the kernels' emulator, such as thread or undefined")

// emulatorProgram is built once, since that takes seconds.
var emulatorProgram []byte

// newEmulatedRig is a rig on the host device whose launches run kernels.cu, on the tables that the mover has made.
// The emulator works on a copy of the memory, so stores and loads must not overlap.
func newEmulatedRig(t *testing.T, tune tuning, size int64) *rig {
	dir := t.TempDir()
	program := filepath.Join(dir, "emulator")
	if emulatorProgram == nil {
		flags := []string{"-std=c++17", "-pthread", "-fno-exceptions", "-fsanitize=" + *sanitizers, "-fno-sanitize-recover=all", "-o", program}
		testutil.Need(t, "cc", testutil.Compile("c++", "int main() {}", flags...))
		testutil.Check(t, testutil.Compile("c++", `#include "testdata/emulator.cc"`, flags...))
		emulatorProgram = testutil.Must(os.ReadFile(program))(t)
	}
	testutil.Check(t, os.WriteFile(program, emulatorProgram, 0o700))

	r, kernels := newMemory(t, devicetest.Open(t, "host"), size), map[string]device.HostKernel{}
	for name := range hostKernels {
		kernels[name] = func(block int, grid device.Grid, args []any) error {
			if block > 0 {
				return nil
			}
			command := []string{name, strconv.Itoa(grid.Blocks), strconv.Itoa(grid.Threads), fmt.Sprint(r.local.Address()), fmt.Sprint(args[5])}
			return runOnFiles(program, command, append([]any{r.local}, args[:5]...))
		}
	}
	tune.directBytes = math.MaxInt64
	r.start(tune, kernels)
	return r
}

// runOnFiles passes each memory as a file, and takes back those that change.
func runOnFiles(program string, args []string, memories []any) error {
	var before [][]byte
	for i, memory := range memories {
		args, before = append(args, fmt.Sprint(program, i)), append(before, bytes.Clone(memory.(device.Memory).Bytes()))
		if err := os.WriteFile(args[len(args)-1], before[i], 0o600); err != nil {
			return err
		}
	}
	// A barrier that some threads miss would hang the emulator.
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	defer cancel()
	command := exec.CommandContext(ctx, program, args...)
	command.Env = append(os.Environ(), "ASAN_OPTIONS=detect_leaks=0") // that check fails where ptrace is forbidden
	if output, err := command.CombinedOutput(); err != nil {
		return fmt.Errorf("emulating %s: %w\n%s", args[0], err, output)
	}
	for i, memory := range memories {
		after, err := os.ReadFile(fmt.Sprint(program, i))
		if err != nil {
			return err
		}
		if !bytes.Equal(after, before[i]) {
			copy(memory.(device.Memory).Bytes(), after)
		}
	}
	return nil
}
