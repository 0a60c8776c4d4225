package device_test

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu/opencl/cl"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func openclKernel(t *testing.T, dev *device.Device, name string) *device.Kernel {
	t.Helper()
	return testutil.Must(testutil.Must(dev.LoadModule(testKernels))(t).Kernel(name))(t)
}

// twoOpenCL returns a queue on each of two devices, or skips the test.
func twoOpenCL(t *testing.T) (first, second *device.Queue) {
	t.Helper()
	dev := devicetest.Open(t, "opencl")
	if devices := testutil.Must(cl.Devices())(t); len(devices) == 1 && devices[0].GPU {
		t.Skip("one GPU, and no PoCL")
	}
	return newQueue(t, dev), newQueue(t, devicetest.Open(t, "opencl:1"))
}

func TestOnlyAnOpenCLGPUComesBeforeTheHost(t *testing.T) {
	devicetest.Open(t, "opencl")
	listed, _ := device.List()
	place := func(name string) int {
		return slices.IndexFunc(listed, func(info device.Info) bool { return info.Name == name })
	}
	for ordinal, d := range testutil.Must(cl.Devices())(t) {
		if at := place(fmt.Sprint("opencl:", ordinal)); at < 0 || at < place("host:0") != d.GPU {
			t.Errorf("%s is at place %d of %+v", d.Model, at, listed)
		}
	}
	testutil.WantErrors(t, device.ErrUnavailable, map[string]error{"opencl:999": testutil.ErrOf(device.Open("opencl:999"))})
}

func TestOpenCLKernelsTakeAnyOffset(t *testing.T) {
	const size = 1000
	dev := devicetest.Open(t, "opencl")
	q, add := newQueue(t, dev), openclKernel(t, dev, "add")
	for _, kind := range kinds(t, dev) {
		want := noise(400_000)
		m := holding(t, q, kind, want)
		// The last pair is one range under two parameters.
		for _, at := range [][2]int64{{0, 4096}, {1, 321984}, {64, 8192}, {321984, 1}, {8192, 64}, {3, 3}} {
			testutil.Check(t, q.Launch(add, device.Grid{Blocks: 10, Threads: size / 10}, testutil.Must(m.Slice(at[0], size))(t), testutil.Must(m.Slice(at[1], size))(t)))
			for i := range int64(size) {
				want[at[0]+i] += want[at[1]+i]
			}
		}
		wantContents(t, q, m, want)
	}
}

func TestOpenCLLocalPointerGetsTheSharedMemory(t *testing.T) {
	dev, want := devicetest.Open(t, "opencl"), noise(128)
	q := newQueue(t, dev)
	m := holding(t, q, device.Local, want)
	testutil.Check(t, q.Launch(openclKernel(t, dev, "reverse"), device.Grid{Blocks: 2, Threads: 64, SharedBytes: 64}, m))
	slices.Reverse(want[:64])
	slices.Reverse(want[64:])
	wantContents(t, q, m, want)
}

func TestOpenCLLaunchMistakesChangeNothing(t *testing.T) {
	dev, data := devicetest.Open(t, "opencl"), noise(64)
	q, add, divide := newQueue(t, dev), openclKernel(t, dev, "add"), openclKernel(t, dev, "divide")
	m, one := holding(t, q, device.Local, data), device.Grid{Blocks: 1}
	testutil.WantErrors(t, device.ErrInvalid, map[string]error{
		"too few": q.Launch(add, one, m), "too many": q.Launch(add, one, m, m, m),
		"number for a pointer": q.Launch(add, one, m, uint64(8)), "memory for a number": q.Launch(divide, one, m, m),
		"long number": q.Launch(divide, one, m, int64(2)), "overlap with a copy": q.Launch(add, one, m, testutil.Must(m.Slice(1, 8))(t)),
	})
	wantContents(t, q, m, data)
}

func TestOpenCLBuildErrorHasTheLog(t *testing.T) {
	_, err := devicetest.Open(t, "opencl").LoadModule(device.Source{OpenCL: "kernel void k() { misspelt = 1; }"})
	if !errors.Is(err, device.ErrInvalid) || !strings.Contains(err.Error(), "misspelt") {
		t.Errorf("got %v", err)
	}
}

func TestOpenCLDevicesUseEachOthersMemoryAndEvents(t *testing.T) {
	first, second := twoOpenCL(t)
	data := noise(9<<20 + 5) // more than two steps of a copy between contexts
	here, there := holding(t, first, device.Local, data), testutil.Must(second.Device().Alloc(device.Local, int64(len(data))))(t)
	head := testutil.Must(here.Slice(0, 3))(t)
	release := devicetest.Hold(t, first)
	testutil.Check(t, first.Fill(head, []byte{1, 2, 3}))
	testutil.Check(t, errors.Join(second.WaitFor(testutil.Must(first.Record())(t)), second.Copy(there, here)))
	testutil.Check(t, second.Launch(openclKernel(t, second.Device(), "add"), device.Grid{Blocks: 3}, head, there))
	testutil.Check(t, second.Fill(testutil.Must(here.Slice(3, 3))(t), []byte{7, 8, 9}))
	soon(release)
	wantContents(t, second, there, slices.Concat([]byte{1, 2, 3}, data[3:]))
	wantContents(t, second, here, slices.Concat([]byte{2, 4, 6, 7, 8, 9}, data[6:]))

	handle, _ := here.Handle()
	testutil.WantErrors(t, device.ErrInvalid, map[string]error{"another context's": testutil.ErrOf(second.Device().WrapMemory(handle, 1))})
}

func TestOpenCLWrapsAForeignBuffer(t *testing.T) {
	dev, want := devicetest.Open(t, "opencl"), noise(8192)
	q, context := newQueue(t, dev), testutil.Must(testutil.Must(cl.Devices())(t)[0].Context())(t)
	parent := testutil.Must(context.NewBuffer(3 * 4096))(t)
	foreign := testutil.Must(parent.Part(4096, 8192))(t)
	testutil.WantErrors(t, device.ErrInvalid, map[string]error{
		"too much":   testutil.ErrOf(dev.WrapMemory(uintptr(foreign), 8193)),
		"no object":  testutil.ErrOf(dev.WrapMemory(uintptr(unsafe.Pointer(&want[0])), 1)),
		"an address": testutil.ErrOf(dev.WrapMemory(holding(t, q, device.Local, want).Address(), 1)),
	})
	m := testutil.Must(dev.WrapMemory(uintptr(foreign), 8192))(t)
	testutil.Check(t, errors.Join(foreign.Release(), parent.Release(), q.Write(t.Context(), m, want)))
	upper := testutil.Must(m.Slice(4096, 1))(t)
	if handle, offset := upper.Handle(); handle != uintptr(foreign) || offset != 4096 {
		t.Errorf("the handle is %#x at %d, want %#x at 4096", handle, offset, foreign)
	}
	testutil.Check(t, q.Launch(openclKernel(t, dev, "add"), device.Grid{Blocks: 1}, upper, testutil.Must(m.Slice(0, 1))(t)))
	want[4096] += want[0]
	wantContents(t, q, m, want)
}

func TestCUDAAndOpenCLRegisterOneRange(t *testing.T) {
	for _, order := range [][]string{{"cuda", "opencl"}, {"opencl", "cuda"}} {
		shared := devicetest.SharedMemory(t, 1<<20)
		var queues []*device.Queue
		var registered []device.Memory
		for _, driver := range order {
			dev := devicetest.Open(t, driver)
			queues, registered = append(queues, newQueue(t, dev)), append(registered, testutil.Must(dev.Register(shared))(t))
		}
		for i, q := range queues { // the second goes on after the first has let go
			data := noise(len(shared) + i)[:len(shared)]
			testutil.Check(t, q.Copy(registered[i], holding(t, q, device.Local, data)))
			wantContents(t, q, registered[i], data)
			testutil.Check(t, registered[i].Free())
		}
	}
}

// LLVM takes these signals when it compiles, and a kernel on a CPU may raise SIGFPE.
func TestOpenCLLeavesGoItsSignals(t *testing.T) {
	dev := devicetest.Open(t, "opencl")
	q := newQueue(t, dev)
	testutil.Check(t, q.Launch(openclKernel(t, dev, "divide"), device.Grid{Blocks: 1}, holding(t, q, device.Local, noise(4)), int32(0)))
	testutil.Check(t, q.Sync(t.Context()))

	caught := make(chan os.Signal, 1)
	defer signal.Stop(caught)
	handler := func(s unix.Signal) uintptr {
		var action [4]uintptr
		if _, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(s), 0, uintptr(unsafe.Pointer(&action)), 8, 0, 0); errno != 0 {
			t.Fatal(errno)
		}
		return action[0]
	}
	for _, s := range []unix.Signal{unix.SIGSEGV, unix.SIGBUS, unix.SIGPIPE, unix.SIGTERM, unix.SIGUSR1} {
		if handler(s) != handler(unix.SIGURG) { // no driver wants SIGURG
			t.Errorf("Go lost %v", s)
		}
	}
	signal.Notify(caught, unix.SIGUSR1)
	testutil.Check(t, unix.Kill(os.Getpid(), unix.SIGUSR1))
	select {
	case <-caught:
	case <-time.After(20 * time.Second):
		t.Error("a signal never came")
	}
}

// BenchmarkCopy moves 64 MiB across the bus, from allocated and from registered memory.
func BenchmarkCopy(b *testing.B) {
	const size = 64 << 20
	for _, driver := range devicetest.Drivers {
		b.Run(driver, func(b *testing.B) {
			dev := devicetest.Open(b, driver)
			q, local := newQueue(b, dev), testutil.Must(dev.Alloc(device.Local, size))(b)
			pinned, registered := testutil.Must(dev.Alloc(device.Pinned, size))(b), testutil.Must(dev.Register(devicetest.SharedMemory(b, size)))(b)
			defer func() { testutil.Check(b, registered.Free()) }()
			for _, c := range []struct {
				name     string
				dst, src device.Memory
			}{{"from-pinned", local, pinned}, {"to-pinned", pinned, local}, {"from-registered", local, registered}, {"to-registered", registered, local}} {
				b.Run(c.name, func(b *testing.B) {
					b.SetBytes(size)
					for b.Loop() {
						testutil.Check(b, errors.Join(q.Copy(c.dst, c.src), q.Sync(b.Context())))
					}
				})
			}
		})
	}
}
