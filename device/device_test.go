package device_test

import (
	"errors"
	"strings"
	"sync"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func TestListAgreesWithOpen(t *testing.T) {
	devices, missing := device.List()
	for _, info := range devices {
		if info.MemoryBytes <= 0 || info.Processors <= 0 || info.Model == "" {
			t.Errorf("incomplete: %+v", info)
		}
	}
	if best := devicetest.Open(t, "").Info(); best != devices[0] {
		t.Errorf("the best device is %+v, but the list starts with %+v", best, devices[0])
	}
	for _, m := range missing {
		if _, err := device.Open(m.Driver); !errors.Is(err, device.ErrUnavailable) || !strings.Contains(err.Error(), m.Reason) {
			t.Errorf("%s is unavailable (%s), but Open says %v", m.Driver, m.Reason, err)
		}
	}
}

func TestOpenRefusesUnknownNames(t *testing.T) {
	for _, name := range []string{"gpu", "CUDA", "host:", "host:-1", "host:x", "cuda:1:2", "host:99999999999"} {
		if _, err := device.Open(name); !errors.Is(err, device.ErrInvalid) || !strings.Contains(err.Error(), name) {
			t.Errorf("Open(%q): %v", name, err)
		}
	}
	testutil.WantErrors(t, device.ErrUnavailable, map[string]error{"cuda:999": testutil.ErrOf(device.Open("cuda:999"))})
}

func TestZeroValuesAreRefused(t *testing.T) {
	q := newQueue(t, devicetest.Open(t, "host:7"))
	testutil.WantErrors(t, device.ErrInvalid, map[string]error{
		"device": testutil.ErrOf(new(device.Device).Alloc(device.Local, 1)),
		"queue":  (*device.Queue)(nil).Sync(t.Context()),
		"event":  q.WaitFor(nil),
		"module": testutil.ErrOf(new(device.Module).Kernel("k")),
		"kernel": q.Launch(nil, device.Grid{Blocks: 1}),
		"copy":   q.Copy(device.Memory{}, device.Memory{}),
		"free":   device.Memory{}.Free(),
	})
	testutil.Check(t, errors.Join(new(device.Device).Close(), new(device.Queue).Close(), new(device.Event).Close()))
	if info := (*device.Queue)(nil).Device().Info(); info != (device.Info{}) {
		t.Errorf("no queue has the device %+v", info)
	}
}

func TestCloseReleasesEverything(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q, module := newQueue(t, dev), testutil.Must(dev.LoadModule(testKernels))(t)
		m, event := testutil.Must(dev.Alloc(device.Pinned, 1<<20))(t), testutil.Must(q.Record())(t)
		testutil.Check(t, q.Fill(m, []byte{1}))
		testutil.Check(t, errors.Join(dev.Close(), dev.Close(), q.Close(), event.Close(), module.Close()))
		testutil.WantErrors(t, device.ErrClosed, map[string]error{
			"alloc": testutil.ErrOf(dev.Alloc(device.Local, 1)), "new queue": testutil.ErrOf(dev.NewQueue(device.QueueOptions{})),
			"free": m.Free(), "sync": q.Sync(t.Context()), "wait": event.Wait(t.Context()), "kernel": testutil.ErrOf(module.Kernel("affine")),
		})
		if m.Bytes() != nil {
			t.Error("freed memory still has bytes")
		}
	})
}

func TestFreeBytes(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		free, err := dev.FreeBytes()
		if all := dev.Info().MemoryBytes; dev.Info().Driver == "opencl" {
			testutil.WantErrors(t, errors.ErrUnsupported, map[string]error{"OpenCL has no such query": err})
		} else if err != nil || free <= 0 || free >= all {
			t.Errorf("%d of %d bytes are free: %v", free, all, err)
		}
		testutil.Check(t, dev.Close())
		_, err = dev.FreeBytes()
		testutil.WantErrors(t, device.ErrClosed, map[string]error{"after Close": err})
	})
}

func TestCloseUnderUse(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		var started, users sync.WaitGroup
		for range 8 {
			q, m := newQueue(t, dev), testutil.Must(dev.Alloc(device.Local, 1<<20))(t)
			started.Add(1)
			users.Go(func() {
				err := q.Sync(t.Context())
				for started.Done(); err == nil; {
					err = errors.Join(q.Fill(m, []byte{1}), q.Sync(t.Context()))
				}
				testutil.WantErrors(t, device.ErrClosed, map[string]error{"use": err})
			})
		}
		started.Wait()
		testutil.Check(t, dev.Close())
		users.Wait()
	})
}

func TestDriversDoNotMix(t *testing.T) {
	host, gpu := newQueue(t, devicetest.Open(t, "host")), newQueue(t, devicetest.Open(t, "cuda"))
	testutil.WantErrors(t, device.ErrInvalid, map[string]error{
		"memory": host.Fill(holding(t, gpu, device.Local, noise(8)), []byte{1}),
		"event":  gpu.WaitFor(testutil.Must(host.Record())(t)),
	})
}
