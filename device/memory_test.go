package device_test

import (
	"bytes"
	"math"
	"runtime"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func TestHostSeesPinnedAndManagedMemory(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q, data := newQueue(t, dev), noise(5000)
		for _, kind := range kinds(t, dev) {
			m := holding(t, q, kind, data)
			part := must(m.Slice(7, 100))(t)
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
		q, m := newQueue(t, dev), must(dev.Alloc(device.Local, 64))(t)
		part := must(m.Slice(0, 8))(t)
		wantErrors(t, device.ErrInvalid, map[string]error{
			"no size": errOf(dev.Alloc(device.Local, 0)), "negative size": errOf(dev.Alloc(device.Pinned, -1)),
			"kind": errOf(dev.Alloc(9, 1)), "register nothing": errOf(dev.Register(nil)),
			"past the end": errOf(m.Slice(60, 5)), "before the start": errOf(m.Slice(-1, 1)),
			"overflow": errOf(m.Slice(math.MaxInt64, 2)), "widen": errOf(part.Slice(0, 9)), "free a slice": part.Free(),
			"wrap null": errOf(dev.WrapMemory(0, 8)), "wrap unmapped": errOf(dev.WrapMemory(0x1000, 8)),
			"wrap too much": errOf(dev.WrapMemory(m.Address(), 1<<46)),
		})
		wantErrors(t, device.ErrOutOfMemory, map[string]error{"a pebibyte": errOf(dev.Alloc(device.Local, 1<<50))})
		check(t, m.Free())
		wantErrors(t, device.ErrClosed, map[string]error{
			"free twice": m.Free(), "slice": errOf(m.Slice(0, 1)), "fill": q.Fill(part, []byte{1}),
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
			handle, offset := must(owner.Slice(10, 990))(t).Handle()
			var borrowed device.Memory
			switch {
			case dev.Info().Driver != "opencl":
				borrowed = must(dev.WrapMemory(handle+uintptr(offset), 990))(t)
			case kind == device.Local:
				borrowed = must(dev.WrapMemory(handle, 1000))(t)
			default:
				continue // only a cl_mem can be wrapped
			}
			if dev.Info().Driver != "host" && borrowed.Kind() != kind {
				t.Errorf("wrapped %s memory is %s", kind, borrowed.Kind())
			}
			check(t, q.Fill(must(borrowed.Slice(borrowed.Size()-990, 990))(t), []byte{0}))
			check(t, q.Sync(t.Context()))
			check(t, borrowed.Free())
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
			first, second := must(other.Register(shared))(t), must(dev.Register(shared))(t)
			check(t, q.Copy(first, src))
			wantContents(t, q, second, data)
			check(t, other.Close())
			if dev.Info().Driver != "opencl" {
				check(t, must(dev.WrapMemory(second.Address(), second.Size()))(t).Free()) // the driver still knows it
			}
			check(t, q.Fill(second, []byte{7}))
			check(t, q.Sync(t.Context()))
			if bytes.Count(shared, []byte{7}) != len(shared) || second.Kind() != device.Pinned {
				t.Fatalf("a fill of %s memory did not reach the registered bytes", second.Kind())
			}
			check(t, second.Free())
		}
		check(t, must(dev.Register(shared[:4096]))(t).Free())
	})
}

func TestFreeOutlastsQueuedWork(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q, data := newQueue(t, dev), noise(1<<20)
		src, dst := holding(t, q, device.Local, data), must(dev.Alloc(device.Local, 1<<20))(t)
		release := devicetest.Hold(t, q)
		check(t, q.Copy(dst, src))
		soon(release)
		check(t, src.Free())
		wantContents(t, q, dst, data)
	})
}

func TestFreeOutlastsAHold(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		m := must(dev.Alloc(device.Pinned, 8))(t)
		release, bytes := must(gpu.Memory(m).Hold())(t), m.Bytes()
		freed := make(chan error, 1)
		go func() { freed <- m.Free() }()
		for errOf(m.Slice(0, 0)) == nil {
			runtime.Gosched()
		}
		wantErrors(t, device.ErrClosed, map[string]error{"a second hold": errOf(gpu.Memory(m).Hold())})
		if copy(bytes, "still in"); len(freed) > 0 {
			t.Error("Free did not wait")
		}
		release()
		check(t, <-freed)
	})
}
