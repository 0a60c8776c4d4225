package device_test

import (
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func TestADriverCanDoWhatItClaims(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		can, local := (*gpu.Device)(dev).Can(), testutil.Must(dev.Alloc(device.Local, 1))(t)
		handle, _ := local.Handle()
		testutil.Equal(t, "HostMemory", can.HostMemory, local.Bytes() != nil)
		testutil.Equal(t, "Pointers", can.Pointers, handle == local.Address())
		testutil.Equal(t, "GoKernels", can.GoKernels, testutil.ErrOf(dev.LoadModule(device.Source{Host: testKernels.Host})) == nil)
		testutil.Equal(t, "PTXKernels", can.PTXKernels, testutil.ErrOf(dev.LoadModule(device.Source{PTX: testPTX})) == nil)
		testutil.Equal(t, "CUDAInterop", can.CUDAInterop, testutil.ErrOf(gpu.Memory(local).ExportIPC()) == nil)
	})
}

func TestWhatRunsForEachPageAllocatesNothing(t *testing.T) {
	dev := devicetest.Open(t, "host")
	whole := testutil.Must(dev.Alloc(device.Local, 64))(t)
	var argument any = whole
	testutil.Equal(t, "allocations", testing.AllocsPerRun(10_000, func() {
		part, _ := whole.Slice(8, 8)
		found, _ := gpu.MemoryIn(argument)
		if part.Address() != found.Address()+8 || !(*gpu.Device)(part.Device()).Can().Pointers || !found.Enter() {
			t.Fatal("the memory is not usable")
		}
		found.Leave()
	}), 0)
}
