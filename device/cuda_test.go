package device_test

import (
	"errors"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

// A framework calls the driver behind our back, from one thread, as PyTorch does.
type framework struct {
	t       *testing.T
	library uintptr
}

func newFramework(t *testing.T) framework {
	runtime.LockOSThread() // the thread ends with the test
	f := framework{t, testutil.Must(purego.Dlopen("libcuda.so.1", purego.RTLD_NOW))(t)}
	var context uintptr
	f.call("cuDevicePrimaryCtxRetain", uintptr(unsafe.Pointer(&context)), 0)
	f.call("cuCtxSetCurrent", context)
	t.Cleanup(func() { f.call("cuDevicePrimaryCtxRelease_v2", 0) })
	return f
}

//go:uintptrescapes
func (f framework) call(name string, args ...uintptr) {
	f.t.Helper()
	if result, _, _ := purego.SyscallN(testutil.Must(purego.Dlsym(f.library, name))(f.t), args...); uint32(result) != 0 {
		f.t.Fatalf("%s: error %d", name, uint32(result))
	}
}

func TestWrapMemoryAcrossMappings(t *testing.T) {
	const piece = 2 << 20
	dev, f := devicetest.Open(t, "cuda"), newFramework(t)
	var base uintptr
	f.call("cuMemAddressReserve", uintptr(unsafe.Pointer(&base)), 4*piece, 0, 0, 0)
	properties := [8]int32{0: 1, 2: 1} // CUmemAllocationProp: resident on device 0
	access := [3]int32{1, 0, 3}        // CUmemAccessDesc: device 0 reads and writes
	for i := range uintptr(3) {
		var handle uintptr
		f.call("cuMemCreate", uintptr(unsafe.Pointer(&handle)), piece, uintptr(unsafe.Pointer(&properties)), 0)
		f.call("cuMemMap", base+i*piece, piece, 0, handle, 0)
		f.call("cuMemRelease", handle)
	}
	f.call("cuMemSetAccess", base, 3*piece, uintptr(unsafe.Pointer(&access)), 1)

	q, data := newQueue(t, dev), noise(2*piece)
	tensor, src := testutil.Must(dev.WrapMemory(base+512, 2*piece))(t), holding(t, q, device.Pinned, data)
	part := func(m device.Memory, offset, size int64) device.Memory {
		return testutil.Must(m.Slice(offset, size))(t)
	}
	testutil.Check(t, q.CopyBatch(
		[]device.Memory{part(tensor, 8, 2*piece-8), part(tensor, 0, 8)}, []device.Memory{part(src, 8, 2*piece-8), part(src, 0, 8)}))
	wantContents(t, q, tensor, data)
	testutil.WantErrors(t, device.ErrInvalid, map[string]error{"reserved but not mapped": testutil.ErrOf(dev.WrapMemory(base, 3*piece+1))})
	for _, m := range []device.Memory{tensor, part(tensor, 0, 8)} {
		if _, err := gpu.Memory(m).ExportIPC(); err == nil || !strings.Contains(err.Error(), "expandable_segments") {
			t.Errorf("exporting %d bytes that are mapped piece by piece: %v", m.Size(), err)
		}
	}
	f.call("cuMemUnmap", base, 3*piece)
	f.call("cuMemAddressFree", base, 4*piece)
}

func TestWrappedStreamStaysItsOwners(t *testing.T) {
	dev, f := devicetest.Open(t, "cuda"), newFramework(t)
	var stream, before, after uintptr
	f.call("cuStreamCreate", uintptr(unsafe.Pointer(&stream)), 1)
	f.call("cuCtxGetCurrent", uintptr(unsafe.Pointer(&before)))
	worker, observer := testutil.Must(dev.WrapQueue(stream))(t), testutil.Must(dev.WrapQueue(stream))(t)
	release := devicetest.Hold(t, worker)
	event := testutil.Must(observer.Record())(t)
	testutil.Check(t, observer.Close())
	if testutil.Must(event.Done())(t) {
		t.Error("the event did not wait for the stream, or closing a queue that only recorded did")
	}
	release()
	testutil.Check(t, errors.Join(event.Wait(t.Context()), dev.Close()))
	f.call("cuStreamDestroy_v2", stream)
	if f.call("cuCtxGetCurrent", uintptr(unsafe.Pointer(&after))); after != before {
		t.Errorf("the thread's context changed from %#x to %#x", before, after)
	}
}

func TestAnAttachedQueueLeavesTheThreadAsItWas(t *testing.T) {
	dev, f := devicetest.Open(t, "cuda"), newFramework(t)
	f.call("cuCtxSetCurrent", 0)
	q := newQueue(t, dev)
	m := holding(t, q, device.Local, []byte{0})
	detach := (*gpu.Queue)(q).Attach()
	err := errors.Join(q.Fill(m, []byte{7}), q.Sync(t.Context()))
	detach()
	testutil.Check(t, err)
	var current uintptr
	if f.call("cuCtxGetCurrent", uintptr(unsafe.Pointer(&current))); current != 0 {
		t.Errorf("the thread was left in context %#x", current)
	}
	wantContents(t, q, m, []byte{7})
}

func TestWorkDoesNotBreakAGraphCapture(t *testing.T) {
	dev, f := devicetest.Open(t, "cuda"), newFramework(t)
	var stream, graph uintptr
	f.call("cuStreamCreate", uintptr(unsafe.Pointer(&stream)), 1)
	f.call("cuStreamBeginCapture_v2", stream, 0) // the global mode, PyTorch's default
	q, m := newQueue(t, dev), testutil.Must(dev.Register(devicetest.SharedMemory(t, 4096)))(t)
	testutil.Check(t, errors.Join(q.Fill(m, []byte{1}), q.Sync(t.Context())))
	f.call("cuStreamEndCapture", stream, uintptr(unsafe.Pointer(&graph)))
	f.call("cuGraphDestroy", graph)
	f.call("cuStreamDestroy_v2", stream)
	testutil.Check(t, m.Free())
}

func TestLaunchChecksParameters(t *testing.T) {
	dev := devicetest.Open(t, "cuda")
	q, kernel := newQueue(t, dev), testutil.Must(testutil.Must(dev.LoadModule(testKernels))(t).Kernel("affine"))(t)
	testutil.WantErrors(t, device.ErrInvalid, map[string]error{
		"too few":    q.Launch(kernel, device.Grid{Blocks: 1}, uint32(1)),
		"wrong size": q.Launch(kernel, device.Grid{Blocks: 1}, uint32(1), uint64(0), float64(0), int64(0)),
	})
}

// A failed kernel ruins the context for good, so this runs in a process of its own.
func TestFailedKernelEndsWaits(t *testing.T) {
	dev := devicetest.Open(t, "cuda")
	if os.Getenv("TELPHER_TEST_CHILD") == "" {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", "-test.timeout=1m")
		child.Env = append(os.Environ(), "TELPHER_TEST_CHILD=1")
		if output, _ := child.CombinedOutput(); !strings.Contains(string(output), "the wait ended: cuEventQuery") {
			t.Fatalf("%s", output)
		}
		return
	}
	q, kernel := newQueue(t, dev), testutil.Must(testutil.Must(dev.LoadModule(testKernels))(t).Kernel("fail"))(t)
	release := devicetest.Hold(t, q)
	testutil.Check(t, q.Launch(kernel, device.Grid{Blocks: 1}))
	soon(release)
	t.Errorf("the wait ended: %v", q.Sync(t.Context()))
}
