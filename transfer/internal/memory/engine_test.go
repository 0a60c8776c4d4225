package memory

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer/internal/fault"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func newEngine(t testing.TB) *Engine {
	e := NewEngine(nil)
	t.Cleanup(func() { testutil.Check(t, e.Close()) })
	return e
}

func alloc(t *testing.T, e *Engine, dev *device.Device, size int64) *Area {
	k, b, free, err := e.Alloc(t.Context(), dev, device.Local, size)
	testutil.Check(t, err)
	t.Cleanup(func() { testutil.Check(t, errors.Join(free(), free())) })
	return NewArea(Description{Size: size, Kind: k}, b)
}

func wait(call func([]Span, func(error)), spans ...Span) error {
	result := make(chan error, 1)
	call(spans, func(err error) { result <- err })
	return <-result
}

func TestAllocatedMemoryIsZeroAndClassified(t *testing.T) {
	t.Setenv("TELPHER_POOL", "all") // so that the second round gets the first one's memory
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		const size = 5000
		e := newEngine(t)
		for _, kind := range devicetest.Kinds(t, dev) {
			for range 2 {
				k, b, free, err := e.Alloc(t.Context(), dev, kind, size)
				testutil.Check(t, err)
				onHost := kind == device.Pinned || (*gpu.Device)(dev).Can().HostMemory
				if k != kinds[kind] || b.Bytes != nil != onHost || b.Shared != nil != onHost || b.Memory.Device() != dev {
					t.Errorf("%s memory is %s, with bytes: %v, shared: %v", kind, k, b.Bytes != nil, b.Shared != nil)
				}
				all := Span{NewArea(Description{Size: size}, b), 0, size}
				stage := testutil.Must(e.Stage(t.Context(), all.Area))(t)
				if testutil.Check(t, wait(stage.Gather, all)); !bytes.Equal(stage.Bytes()[:size], make([]byte, size)) {
					t.Errorf("%s memory is not zero", kind)
				}
				stage.Bytes()[7] = 1
				testutil.Check(t, errors.Join(wait(stage.Scatter, all), free()))
				stage.Release()
			}
		}
	})
}

func TestBadAllocations(t *testing.T) {
	for size, want := range map[int64]error{0: fault.ErrInvalid, -1: fault.ErrInvalid, 1 << 55: device.ErrOutOfMemory} {
		if _, _, _, err := newEngine(t).Alloc(t.Context(), nil, device.Local, size); !errors.Is(err, want) {
			t.Errorf("%d bytes: %v", size, err)
		}
	}
}

func TestAStageTakesSpansOfMixedAreas(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		const size, slot = 1 << 16, 256
		e, random := newEngine(t), rand.New(rand.NewPCG(1, 2))
		file := testutil.Must(os.Create(filepath.Join(t.TempDir(), "region")))(t)
		defer file.Close()
		testutil.Check(t, file.Truncate(size))
		areas := []*Area{alloc(t, e, dev, size), alloc(t, e, nil, size), NewArea(Description{Size: size}, Backing{File: file})}
		stage := testutil.Must(e.Stage(t.Context(), areas[0]))(t)
		defer stage.Release()
		model := map[*Area][]byte{areas[0]: make([]byte, size), areas[1]: make([]byte, size), areas[2]: make([]byte, size)}
		for _, count := range []int{0, 1, FewSpans, size / slot} {
			var spans []Span
			_, _ = rand.NewChaCha8([32]byte{byte(count)}).Read(stage.Bytes()[:size])
			left := stage.Bytes()
			for _, i := range random.Perm(size / slot)[:count] {
				span := Span{areas[random.IntN(len(areas))], int64(i*slot + random.IntN(slot/2)), random.Int64N(slot / 2)}
				spans, left = append(spans, span), left[copy(model[span.Area][span.Offset:], left[:span.Size]):]
			}
			testutil.Check(t, wait(stage.Scatter, spans...))
			testutil.Check(t, wait(stage.Gather, Span{areas[2], 0, size}, Span{areas[0], 0, size}, Span{areas[1], 0, size}))
			if !bytes.HasPrefix(stage.Bytes(), slices.Concat(model[areas[2]], model[areas[0]], model[areas[1]])) {
				t.Fatalf("%d spans differ from the model", count)
			}
		}
		for _, spans := range [][]Span{{{areas[0], 1, size}}, slices.Repeat([]Span{{areas[0], 0, size}}, StageBytes/size+1)} {
			if err := wait(stage.Gather, spans...); !errors.Is(err, fault.ErrInvalid) {
				t.Errorf("spans beyond an area or the stage: %v", err)
			}
		}
	})
}

func TestStagesAreBoundedAndOfOneDevice(t *testing.T) {
	e := newEngine(t)
	first := alloc(t, e, devicetest.Open(t, "opencl:0"), 8)
	second := alloc(t, e, devicetest.Open(t, "opencl:1"), 8)
	var stage *Stage
	for range peerStages {
		stage = testutil.Must(e.Stage(t.Context(), first))(t)
	}
	if err := wait(stage.Gather, Span{second, 0, 8}); stage.Suits(second) || !errors.Is(err, fault.ErrInvalid) {
		t.Errorf("a stage took another device's memory: %v", err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	if _, err := e.Stage(ctx, first); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a stage beyond the limit: %v", err)
	}
	testutil.Must(e.Stage(ctx, second))(t)
	stage.Release()
	testutil.Must(e.Stage(ctx, first))(t)
}

func TestFreeingWaitsForUsersAndThenTurnsThemAway(t *testing.T) {
	m := testutil.Must(devicetest.Open(t, "host").Alloc(device.Local, 8))(t)
	_, b, err := newEngine(t).Adopt(m)
	testutil.Check(t, err)
	area, freed := NewArea(Description{Size: 8}, b), make(chan error)
	if !area.Enter() {
		t.Fatal("a live area turned a user away")
	}
	go func() { freed <- m.Free() }()
	for area.Enter() {
		area.Leave()
	}
	area.Bytes[0] = 1 // faults if Free did not wait
	area.Leave()
	testutil.Check(t, <-freed)
	<-area.End()
}

func BenchmarkRig(b *testing.B) {
	dev := devicetest.Open(b, "cuda")
	before, after := testutil.Must(dev.FreeBytes())(b), int64(0)
	for b.Loop() {
		r := testutil.Must(newRig(dev.Info().Name))(b)
		after = testutil.Must(dev.FreeBytes())(b)
		testutil.Check(b, r.close())
	}
	b.ReportMetric(float64(before-after)/(1<<20), "GPU-MiB")
}

func TestUnmappingWaitsUntilNoKernelCan(t *testing.T) {
	first, second := KernelsMayWait(), KernelsMayWait()
	unmapped, anyway := make(chan string), make(chan struct{})
	go WhileNoKernelWaits(nil, func() { unmapped <- "patient" })
	go WhileNoKernelWaits(anyway, func() { unmapped <- "closing" })
	first()
	first()
	select {
	case who := <-unmapped:
		t.Fatalf("the %s one did not wait", who)
	case <-time.After(20 * time.Millisecond):
	}
	if close(anyway); <-unmapped != "closing" {
		t.Error("the patient one did not wait")
	}
	second()
	<-unmapped
}
