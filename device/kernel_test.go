package device_test

import (
	_ "embed"
	"encoding/binary"
	"errors"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

//go:generate go run github.com/telpher-io/telpher/internal/ptxgen testdata/kernels.cu
//go:embed testdata/kernels.ptx
var testPTX string

//go:embed testdata/kernels.cl
var testOpenCL string

var testKernels = device.Source{PTX: testPTX, OpenCL: testOpenCL, Host: map[string]device.HostKernel{
	"nothing": func(int, device.Grid, []any) error { return nil },
	"affine": func(block int, grid device.Grid, args []any) error {
		for i := block * grid.Threads; i < min((block+1)*grid.Threads, int(args[3].(int64))); i++ {
			affine(args[1].(device.Memory).Bytes()[8*i:], args[0].(uint32), args[2].(float32))
		}
		return nil
	},
}}

func affine(value []byte, scale uint32, addend float32) {
	binary.LittleEndian.PutUint64(value, binary.LittleEndian.Uint64(value)*uint64(scale)+uint64(addend))
}

func TestKernelsGetTheirArguments(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q, module := newQueue(t, dev), testutil.Must(dev.LoadModule(testKernels))(t)
		testutil.Check(t, q.Launch(testutil.Must(module.Kernel("nothing"))(t), device.Grid{Blocks: 1}))
		grid := device.Grid{Blocks: 8, Threads: 128, SharedBytes: dev.Info().SharedBytes}
		for _, kind := range kinds(t, dev) {
			want := noise(8 * 1024)
			m := holding(t, q, kind, want)
			testutil.Check(t, q.Launch(testutil.Must(module.Kernel("affine"))(t), grid, uint32(3), testutil.Must(m.Slice(8, 8000))(t), float32(17), int64(1000)))
			for i := range 1000 {
				affine(want[8+8*i:], 3, 17)
			}
			wantContents(t, q, m, want)
		}
	})
}

func TestKernelMistakes(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q, module := newQueue(t, dev), testutil.Must(dev.LoadModule(testKernels))(t)
		kernel, one := testutil.Must(module.Kernel("nothing"))(t), device.Grid{Blocks: 1}
		testutil.WantErrors(t, device.ErrInvalid, map[string]error{
			"no source": testutil.ErrOf(dev.LoadModule(device.Source{})), "bad source": testutil.ErrOf(dev.LoadModule(device.Source{PTX: testPTX + "}", OpenCL: testOpenCL + "}"})),
			"name": testutil.ErrOf(module.Kernel("missing")), "no blocks": q.Launch(kernel, device.Grid{}),
			"threads": q.Launch(kernel, device.Grid{Blocks: 1, Threads: 1025}), "untyped argument": q.Launch(kernel, one, 1),
			"pointer to memory": q.Launch(kernel, one, new(holding(t, q, device.Local, []byte{1}))),
			"shared":            q.Launch(kernel, device.Grid{Blocks: 1, SharedBytes: 1 << 30}),
			"other device":      newQueue(t, devicetest.Open(t, dev.Info().Name)).Launch(kernel, one),
		})
		testutil.Check(t, module.Close())
		testutil.WantErrors(t, device.ErrClosed, map[string]error{"unloaded": q.Launch(kernel, one)})
		testutil.Check(t, q.Sync(t.Context()))
	})
}

func TestHostKernelFailureStopsWhatDependsOnIt(t *testing.T) {
	dev := devicetest.Open(t, "host")
	failed, dependent := newQueue(t, dev), newQueue(t, dev)
	m := holding(t, failed, device.Local, []byte{0})
	kernel := testutil.Must(testutil.Must(dev.LoadModule(testKernels))(t).Kernel("affine"))(t)
	testutil.Check(t, failed.Launch(kernel, device.Grid{Blocks: 4})) // it panics without arguments
	testutil.Check(t, errors.Join(dependent.WaitFor(testutil.Must(failed.Record())(t)), dependent.Fill(m, []byte{1})))
	if err := dependent.Sync(t.Context()); err == nil || !strings.Contains(err.Error(), "index out of range") {
		t.Errorf("got %v, want the kernel's panic", err)
	}
	wantContents(t, newQueue(t, dev), m, []byte{0})
}
