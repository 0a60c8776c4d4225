package codec

import (
	"context"
	_ "embed" // for the kernels
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"time"
	"unsafe"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

//go:generate go run github.com/telpher-io/telpher/internal/ptxgen testdata/kernels.cu
//go:embed testdata/kernels.ptx
var kernelsPTX string

var sanitizers = flag.String("sanitize", "address", "the sanitizers of the kernels' emulator, such as thread or undefined")

// A job is struct Job of kernels.cu.
type job struct {
	plainOffset, size, storedOffset, storedSize uint32
	typ, rowElements, sound                     uint32
}

// A batch is a launch's memory. Every slab in it lies between guards.
type batch struct {
	jobs          []job
	plain, stored []byte
}

func appendGuarded(memory, data []byte, misalignment int) (grown []byte, offset uint32) {
	memory = append(memory, guards(guardBytes+-len(memory)&15+misalignment)...)
	return append(append(memory, data...), guards(guardBytes)...), uint32(len(memory))
}

func (b *batch) add(shape Shape, plain, stored []byte, misalignment int) {
	j := job{size: uint32(len(plain)), storedSize: uint32(len(stored)), typ: uint32(shape.Type), rowElements: uint32(shape.RowElements)}
	b.plain, j.plainOffset = appendGuarded(b.plain, plain, misalignment)
	b.stored, j.storedOffset = appendGuarded(b.stored, stored, 0)
	b.jobs = append(b.jobs, j)
}

func (b *batch) plainOf(j job) []byte  { return b.plain[j.plainOffset:][:j.size] }
func (b *batch) storedOf(j job) []byte { return b.stored[j.storedOffset:][:j.storedSize] }

// arguments are in the order in which the kernels take them.
func (b *batch) arguments() [][]byte {
	return [][]byte{unsafe.Slice((*byte)(unsafe.Pointer(&b.jobs[0])), len(b.jobs)*int(unsafe.Sizeof(job{}))), b.plain, b.stored}
}

// A launcher runs a kernel on a batch, and leaves the results in it.
type launcher func(t testing.TB, kernel string, threads int, b *batch)

func newEmulator(t *testing.T) launcher {
	dir := t.TempDir()
	program := filepath.Join(dir, "emulator")
	flags := []string{"-std=c++17", "-pthread", "-fno-exceptions", "-fsanitize=" + *sanitizers, "-fno-sanitize-recover=all", "-o", program}
	testutil.Need(t, "cc", testutil.Compile("c++", "int main() {}", flags...))
	testutil.Check(t, testutil.Compile("c++", `#include "testdata/emulator.cc"`, flags...))
	return func(t testing.TB, kernel string, threads int, b *batch) {
		var paths []string
		for i, data := range b.arguments() {
			paths = append(paths, filepath.Join(dir, strconv.Itoa(i)))
			testutil.Check(t, os.WriteFile(paths[i], data, 0o600))
		}
		run(t, program, append([]string{kernel, strconv.Itoa(threads)}, paths...)...)
		for i, data := range b.arguments() {
			copy(data, testutil.Must(os.ReadFile(paths[i]))(t))
		}
	}
}

// run has a deadline, since a barrier that some threads miss would hang the emulator.
func run(t testing.TB, program string, args ...string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	command := exec.CommandContext(ctx, program, args...)
	command.Env = append(os.Environ(), "ASAN_OPTIONS=detect_leaks=0") // that check fails where ptrace is forbidden
	if output, err := command.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", filepath.Base(program), err, output)
	}
}

type gpu struct {
	queue  *device.Queue
	module *device.Module
}

func openGPU(t testing.TB) gpu {
	dev := devicetest.Open(t, "cuda")
	return gpu{testutil.Must(dev.NewQueue(device.QueueOptions{}))(t), testutil.Must(dev.LoadModule(device.Source{PTX: kernelsPTX}))(t)}
}

// upload returns the kernels' arguments, and a function that reads them back and frees them.
func (g gpu) upload(t testing.TB, b *batch) (args []any, download func()) {
	for _, data := range b.arguments() {
		memory := testutil.Must(g.queue.Device().Alloc(device.Local, int64(len(data))))(t)
		testutil.Check(t, g.queue.Write(t.Context(), memory, data))
		args = append(args, memory)
	}
	return args, func() {
		for i, data := range b.arguments() {
			testutil.Check(t, g.queue.Read(t.Context(), data, args[i].(device.Memory)))
			testutil.Check(t, args[i].(device.Memory).Free())
		}
	}
}

func (g gpu) launch(t testing.TB, kernel string, threads int, b *batch) {
	args, download := g.upload(t, b)
	testutil.Check(t, g.queue.Launch(testutil.Must(g.module.Kernel(kernel))(t), device.Grid{Blocks: len(b.jobs), Threads: threads}, args...))
	download()
}
