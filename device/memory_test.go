package device_test

import (
	"bytes"
	"math"
	"runtime"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func TestHostSeesPinnedAndManagedMemory(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q, data := newQueue(t, dev), noise(5000)
		for _, kind := range kinds(t, dev) {
			m := holding(t, q, kind, data)
			part := testutil.Must(m.Slice(7, 100))(t)
			if part.Kind() != kind || part.Device() != dev || part.Address() != m.Address()+7 {
				t.Errorf("%s: a slice is %s, at %#x of %#x", kind, part.Kind(), part.Address(), m.Address())
			}
			want := data[7:107]
			if kind == device.Local && dev.Info().Driver != "host" {
				want = nil
			}
			if !bytes.Equal(part.Bytes(), want) {
				t.Errorf("%s: Bytes gives %d wrong bytes", kind, len(part.Bytes()))
			}
			if n := testing.AllocsPerRun(10, func() { part, _ = m.Slice(1, 2) }); n != 0 {
				t.Errorf("Slice allocates %v times", n)
			}
		}
	})
}

func TestMemoryMistakes(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q, m := newQueue(t, dev), testutil.Must(dev.Alloc(device.Local, 64))(t)
		part := testutil.Must(m.Slice(0, 8))(t)
		testutil.WantErrors(t, device.ErrInvalid, map[string]error{
			"no size": testutil.ErrOf(dev.Alloc(device.Local, 0)), "negative size": testutil.ErrOf(dev.Alloc(device.Pinned, -1)),
			"kind": testutil.ErrOf(dev.Alloc(9, 1)), "register nothing": testutil.ErrOf(dev.Register(nil)),
			"past the end": testutil.ErrOf(m.Slice(60, 5)), "before the start": testutil.ErrOf(m.Slice(-1, 1)),
			"overflow": testutil.ErrOf(m.Slice(math.MaxInt64, 2)), "widen": testutil.ErrOf(part.Slice(0, 9)), "free a slice": part.Free(),
			"wrap null": testutil.ErrOf(dev.WrapMemory(0, 8)), "wrap unmapped": testutil.ErrOf(dev.WrapMemory(0x1000, 8)),
			"wrap too much": testutil.ErrOf(dev.WrapMemory(m.Address(), 1<<46)),
		})
		testutil.WantErrors(t, device.ErrOutOfMemory, map[string]error{"a pebibyte": testutil.ErrOf(dev.Alloc(device.Local, 1<<50))})
		testutil.Check(t, m.Free())
		testutil.WantErrors(t, device.ErrClosed, map[string]error{
			"free twice": m.Free(), "slice": testutil.ErrOf(m.Slice(0, 1)), "fill": q.Fill(part, []byte{1}),
			"read": q.Read(t.Context(), make([]byte, 8), part),
		})
	})
}

func TestWrappedMemoryIsAnAlias(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q := newQueue(t, dev)
		for _, kind := range kinds(t, dev) {
			data := noise(1000)
			owner := holding(t, q, kind, data)
			handle, offset := testutil.Must(owner.Slice(10, 990))(t).Handle()
			var borrowed device.Memory
			switch {
			case dev.Info().Driver != "opencl":
				borrowed = testutil.Must(dev.WrapMemory(handle+uintptr(offset), 990))(t)
			case kind == device.Local:
				borrowed = testutil.Must(dev.WrapMemory(handle, 1000))(t)
			default:
				continue // only a cl_mem can be wrapped
			}
			if dev.Info().Driver != "host" && borrowed.Kind() != kind {
				t.Errorf("wrapped %s memory is %s", kind, borrowed.Kind())
			}
			testutil.Check(t, q.Fill(testutil.Must(borrowed.Slice(borrowed.Size()-990, 990))(t), []byte{0}))
			testutil.Check(t, q.Sync(t.Context()))
			testutil.Check(t, borrowed.Free())
			clear(data[10:])
			wantContents(t, q, owner, data)
		}
	})
}

func TestRegistrationsAreCounted(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		shared, data := devicetest.SharedMemory(t, 1<<20), noise(1<<20)
		q := newQueue(t, dev)
		src := holding(t, q, device.Local, data)
		for range 2 { // the second round needs the first to have unregistered cleanly
			clear(shared)
			other := devicetest.Open(t, dev.Info().Name)
			first, second := testutil.Must(other.Register(shared))(t), testutil.Must(dev.Register(shared))(t)
			testutil.Check(t, q.Copy(first, src))
			wantContents(t, q, second, data)
			testutil.Check(t, other.Close())
			if dev.Info().Driver != "opencl" {
				testutil.Check(t, testutil.Must(dev.WrapMemory(second.Address(), second.Size()))(t).Free()) // the driver still knows it
			}
			testutil.Check(t, q.Fill(second, []byte{7}))
			testutil.Check(t, q.Sync(t.Context()))
			if bytes.Count(shared, []byte{7}) != len(shared) || second.Kind() != device.Pinned {
				t.Fatalf("a fill of %s memory did not reach the registered bytes", second.Kind())
			}
			testutil.Check(t, second.Free())
		}
		testutil.Check(t, testutil.Must(dev.Register(shared[:4096]))(t).Free())
	})
}

func TestFreeOutlastsQueuedWork(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q, data := newQueue(t, dev), noise(1<<20)
		src, dst := holding(t, q, device.Local, data), testutil.Must(dev.Alloc(device.Local, 1<<20))(t)
		release := devicetest.Hold(t, q)
		testutil.Check(t, q.Copy(dst, src))
		soon(release)
		testutil.Check(t, src.Free())
		wantContents(t, q, dst, data)
	})
}

func TestFreeOutlastsAHold(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		m := testutil.Must(dev.Alloc(device.Pinned, 8))(t)
		release, bytes := testutil.Must(gpu.Memory(m).Hold())(t), m.Bytes()
		freed := make(chan error, 1)
		go func() { freed <- m.Free() }()
		for testutil.ErrOf(m.Slice(0, 0)) == nil {
			runtime.Gosched()
		}
		testutil.WantErrors(t, device.ErrClosed, map[string]error{"a second hold": testutil.ErrOf(gpu.Memory(m).Hold())})
		if copy(bytes, "still in"); len(freed) > 0 {
			t.Error("Free did not wait")
		}
		release()
		testutil.Check(t, <-freed)
	})
}
