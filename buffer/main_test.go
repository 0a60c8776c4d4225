package buffer_test

import (
	"context"
	_ "embed"
	"errors"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/buffer"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	blocking = buffer.Order{Block: true}
	async    = buffer.Order{}
	errCrash = errors.New("the kernel crashed")
)

func after(events ...*buffer.Event) buffer.Order { return buffer.Order{After: events} }

//go:generate go run github.com/telpher-io/telpher/internal/ptxgen testdata/mix.cu
//go:embed testdata/mix.ptx
var mixPTX string

var mixSource = device.Source{
	PTX: mixPTX,
	OpenCL: `kernel void mix_bytes(global uchar *dst, global const uchar *src, long size, long step, int amount) {
		for (long i = get_local_id(0) * step; i < size; i += get_local_size(0) * step) dst[i] = src[i] + amount;
	}`,
	Host: map[string]device.HostKernel{"mix_bytes": func(_ int, _ device.Grid, args []any) error {
		mix(args[0].(device.Memory).Bytes(), args[1].(device.Memory).Bytes(), args[2].(int64), args[3].(int64), args[4].(int32))
		return nil
	}},
}

func mix(dst, src []byte, size, step int64, amount int32) {
	for i := int64(0); i < size; i += step {
		dst[i] = src[i] + byte(amount)
	}
}

// A rig is a context with a queue on each device.
type rig struct {
	*buffer.Context
	t       *testing.T
	ctx     context.Context
	queues  []*station
	a, b    *station // the first two
	kernels map[*device.Device]*device.Kernel
}

type station struct {
	*buffer.Queue
	device *device.Device
}

func newRig(t *testing.T, names string, opts buffer.ContextOptions) *rig {
	r := &rig{t: t, ctx: t.Context(), kernels: map[*device.Device]*device.Kernel{}}
	var devices []*device.Device
	for name := range strings.SplitSeq(names, "+") {
		dev := devicetest.Open(t, name)
		if name == "opencl:0" && !strings.Contains(dev.Info().Model, "pthread") {
			t.Skip("only PoCL is known to have a second device")
		}
		devices = append(devices, dev)
		r.kernels[dev] = testutil.Must(testutil.Must(dev.LoadModule(mixSource))(t).Kernel("mix_bytes"))(t)
	}
	r.Context = testutil.Must(buffer.NewContext(devices, opts))(t)
	t.Cleanup(func() { testutil.Check(t, r.Close()) })
	for _, dev := range devices {
		r.queues = append(r.queues, r.newQueue(dev))
	}
	r.a, r.b = r.queues[0], r.queues[1]
	return r
}

func onHost(t *testing.T) *rig { return newRig(t, "host+host:1", buffer.ContextOptions{}) }

// eachPair runs a test on every kind of route between two devices. Two handles
// of one GPU stand in for a pair of them.
func eachPair(t *testing.T, test func(*testing.T, *rig)) {
	for _, names := range []string{"host+host:1", "opencl:0+opencl:1", "opencl+host", "cuda+cuda", "host+cuda", "cuda+opencl"} {
		t.Run(names, func(t *testing.T) { test(t, newRig(t, names, buffer.ContextOptions{})) })
	}
}

func (r *rig) newQueue(dev *device.Device) *station {
	return &station{testutil.Must(r.NewQueue(dev, buffer.QueueOptions{}))(r.t), dev}
}

func noise(size int) []byte { return testutil.RandomBytes(uint64(size), size) }

// holding returns a buffer whose contents are on q's device alone.
func (r *rig) holding(q *station, contents []byte) *buffer.Buffer {
	b := testutil.Must(r.NewBuffer(int64(len(contents)), buffer.Options{}))(r.t)
	testutil.Must(q.Write(r.ctx, b, 0, contents, blocking))(r.t)
	return b
}

func (r *rig) mix(q *station, dst, src *buffer.Buffer, step int64, amount int32, order buffer.Order) (*buffer.Event, error) {
	grid := device.Grid{Blocks: 1, Threads: 32}
	return q.Launch(r.ctx, r.kernels[q.device], grid, order, dst, src, min(dst.Size(), src.Size()), step, amount)
}

func (r *rig) add(q *station, b *buffer.Buffer, amount int32) *buffer.Event {
	return testutil.Must(r.mix(q, b, b, 1, amount, async))(r.t)
}

// call runs a function as a kernel, on a queue of the host.
func (r *rig) call(q *station, run func(args []any) error, args ...any) *buffer.Event {
	source := device.Source{Host: map[string]device.HostKernel{"run": func(_ int, _ device.Grid, args []any) error { return run(args) }}}
	kernel := testutil.Must(testutil.Must(q.device.LoadModule(source))(r.t).Kernel("run"))(r.t)
	return testutil.Must(q.Launch(r.ctx, kernel, device.Grid{Blocks: 1}, async, args...))(r.t)
}

// hold stops a queue of the host, and returns the event of its release.
func (r *rig) hold(q *station) (held *buffer.Event, release func()) {
	released, release := context.WithCancel(r.ctx)
	return r.call(q, func([]any) error { <-released.Done(); return nil }), release
}

// crash launches a kernel that spoils b and fails.
func (r *rig) crash(q *station, b *buffer.Buffer) *buffer.Event {
	return r.call(q, func(args []any) error { clear(args[0].(device.Memory).Bytes()); return errCrash }, b)
}

// failure returns an event that has failed, and has been reported.
func (r *rig) failure() *buffer.Event {
	q := r.newQueue(r.a.device)
	event, err := q.Launch(r.ctx, r.kernels[q.device], device.Grid{}, blocking)
	testutil.WantError(r.t, err, device.ErrInvalid)
	return event
}

func (r *rig) want(q *station, b *buffer.Buffer, want []byte) {
	r.t.Helper()
	got := make([]byte, b.Size())
	testutil.Must(q.Read(r.ctx, got, b, 0, blocking))(r.t)
	testutil.WantBytes(r.t, got, want)
}

func (r *rig) wantMigrated(want int64) {
	r.t.Helper()
	if got := r.Stats().MigratedBytes; got != want {
		r.t.Fatalf("%d bytes have migrated, want %d", got, want)
	}
}

func wantPending(t testing.TB, event *buffer.Event) {
	t.Helper()
	if done, err := event.Done(); done {
		t.Fatalf("the operation ended early, with error %v", err)
	}
}
