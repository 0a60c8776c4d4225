// Package devicetest helps tests run on every driver and order their work exactly.
package devicetest

import (
	"cmp"
	_ "embed" // for the kernel
	"errors"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/testutil"
)

// Drivers names every driver.
var Drivers = []string{"host", "cuda", "opencl"}

// PoCL reads this when it is loaded, and then offers opencl:0 and opencl:1.
func init() {
	if os.Getenv("POCL_DEVICES") == "" {
		_ = os.Setenv("POCL_DEVICES", "pthread pthread") // the name is valid
	}
}

// A GPU's context takes most of a second to make, so one handle keeps it for
// the whole test binary.
var keepContext = sync.OnceValues(func() (*device.Device, error) { return device.Open("cuda") })

// Open opens the driver's first device until the test ends, or skips the test.
func Open(t testing.TB, driver string) *device.Device {
	t.Helper()
	if driver == "cuda" {
		_, err := keepContext()
		testutil.Need(t, driver, err)
	}
	dev, err := device.Open(driver)
	if strings.HasPrefix(driver, "opencl") {
		testutil.Need(t, "opencl", err)
	}
	testutil.Check(t, err)
	t.Cleanup(func() { testutil.Check(t, dev.Close()) })
	return dev
}

// Each runs test as a subtest on a fresh device of each driver.
func Each(t *testing.T, test func(t *testing.T, dev *device.Device)) {
	t.Helper()
	for _, driver := range Drivers {
		t.Run(driver, func(t *testing.T) { test(t, Open(t, driver)) })
	}
}

// Kinds returns the kinds of memory that the device has.
func Kinds(t testing.TB, dev *device.Device) []device.Kind {
	t.Helper()
	managed, err := dev.Alloc(device.Managed, 1)
	if errors.Is(err, errors.ErrUnsupported) && dev.Info().Driver == "opencl" {
		return []device.Kind{device.Local, device.Pinned}
	}
	testutil.Check(t, cmp.Or(err, managed.Free()))
	return []device.Kind{device.Local, device.Managed, device.Pinned}
}

// SharedMemory maps a memfd, as the arena does, until the test ends.
func SharedMemory(t testing.TB, size int) []byte {
	t.Helper()
	fd := testutil.Must(unix.MemfdCreate("telpher-test", unix.MFD_CLOEXEC))(t)
	defer unix.Close(fd)
	testutil.Check(t, unix.Ftruncate(fd, int64(size)))
	b := testutil.Must(unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE))(t)
	t.Cleanup(func() { testutil.Check(t, unix.Munmap(b)) })
	return b
}

//go:generate go run github.com/telpher-io/telpher/internal/ptxgen hold.cu
//go:embed hold.ptx
var holdPTX string

// holdLimit ends a forgotten hold, which would otherwise hang a GPU.
const holdLimit = time.Minute

// Hold keeps later work on the queue from starting until release is called or
// the test ends. On cuda the hold is a running kernel, so freeing memory and
// loading a module, as opening a mover does, may wait for release.
func Hold(t testing.TB, queue *device.Queue) (release func()) {
	t.Helper()
	return PrepareHold(t, queue)()
}

// PrepareHold does the part of Hold that could wait for another hold, and returns the rest.
func PrepareHold(t testing.TB, queue *device.Queue) (hold func() (release func())) {
	t.Helper()
	if (*gpu.Queue)(queue).Call(func() {}) {
		return func() func() {
			released := make(chan struct{})
			(*gpu.Queue)(queue).Call(func() { <-released })
			release := sync.OnceFunc(func() { close(released) })
			t.Cleanup(release)
			return release
		}
	}
	kernel, args, release := HoldKernel(t, queue.Device())
	return func() func() {
		testutil.Check(t, queue.Launch(kernel, device.Grid{Blocks: 1}, args...))
		return release
	}
}

// HoldKernel is Hold for a caller that launches the kernel itself, on host or cuda.
func HoldKernel(t testing.TB, dev *device.Device) (kernel *device.Kernel, args []any, release func()) {
	t.Helper()
	released := make(chan struct{})
	module := testutil.Must(dev.LoadModule(device.Source{PTX: holdPTX, Host: map[string]device.HostKernel{
		"hold": func(int, device.Grid, []any) error { <-released; return nil },
	}}))(t)
	// The flag is Go's memory, so that release is safe after the device closes.
	page := make([]byte, 1<<17)
	flag := testutil.Must(dev.Register(page))(t)
	release = sync.OnceFunc(func() {
		atomic.StoreUint32((*uint32)(unsafe.Pointer(&page[0])), 1)
		close(released)
	})
	t.Cleanup(release)
	return testutil.Must(module.Kernel("hold"))(t), []any{uint64(flag.Address()), uint64(holdLimit)}, release
}
