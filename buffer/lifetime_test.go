package buffer_test

import (
	"errors"
	"testing"

	"github.com/telpher-io/telpher/buffer"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/pool"
)

var everyOtherRow = buffer.Rect{Region: [3]int64{4, 512, 1}, Src: buffer.Layout{RowPitch: 8}}

func TestADeviceThatClosesFirstFailsWhatNeedsItsMemory(t *testing.T) {
	for _, names := range []string{"host+host:1", "host+opencl", "opencl+host", "opencl:0+opencl:1"} {
		t.Run(names, func(t *testing.T) {
			r, data := newRig(t, names, buffer.ContextOptions{}), noise(4096)
			local, mapped := r.holding(r.a, data), r.holding(r.b, data)
			pinned := testutil.Must(r.NewBuffer(4096, buffer.Options{Pinned: true}))(t)
			m, _, err := r.a.Map(r.ctx, mapped, 0, 4096, buffer.MapWrite, blocking)
			testutil.Check(t, errors.Join(err, r.a.device.Close()))

			testutil.WantError(t, testutil.ErrOf(r.a.ReadRect(r.ctx, data, local, everyOtherRow, blocking)), device.ErrClosed)
			testutil.WantError(t, testutil.ErrOf(r.b.Read(r.ctx, data, local, 0, blocking)), device.ErrClosed)
			testutil.WantError(t, testutil.ErrOf(r.b.Read(r.ctx, data, pinned, 0, blocking)), device.ErrClosed)
			_, _, err = r.b.Map(r.ctx, pinned, 0, 1, buffer.MapRead, blocking)
			testutil.WantError(t, err, device.ErrClosed)
			testutil.WantError(t, testutil.ErrOf(r.b.Unmap(r.ctx, m, blocking)), device.ErrClosed)
		})
	}
}

func TestADeviceMayCloseUnderPendingReads(t *testing.T) {
	for _, names := range []string{"host+host:1", "opencl+host"} {
		t.Run(names, func(t *testing.T) {
			r, data := newRig(t, names, buffer.ContextOptions{}), noise(4096)
			b, got, want := r.holding(r.a, data), make([]byte, 2048), make([]byte, 2048)
			testutil.Must(r.a.ReadRect(r.ctx, want, b, everyOtherRow, blocking))(t)
			events := make([]*buffer.Event, 500)
			for i := range events {
				events[i] = testutil.Must(r.a.ReadRect(r.ctx, got, b, everyOtherRow, async))(t)
			}
			testutil.Check(t, errors.Join(events[0].Wait(r.ctx), r.a.device.Close()))
			for _, event := range events {
				if err := event.Wait(r.ctx); err != nil {
					testutil.WantError(t, err, device.ErrClosed)
				}
			}
			testutil.WantBytes(t, got, want)
		})
	}
}

func TestAReleasedBufferMakesRoomForTheNext(t *testing.T) {
	const size = 1 << 20
	r := newRig(t, "host+host:1", buffer.ContextOptions{Memory: pool.DefaultOptions{
		Pooled: []device.Kind{device.Local, device.Pinned}, Pool: pool.Options{LimitBytes: size},
	}})
	_, release := r.hold(r.a)
	for range 50 {
		b := testutil.Must(r.NewBuffer(size, buffer.Options{}))(t)
		m, _, err := r.a.Map(r.ctx, b, 0, size, buffer.MapInvalidate, async)
		testutil.Check(t, errors.Join(err, testutil.ErrOf(r.a.Unmap(r.ctx, m, async)), b.Release()))
	}
	release()
	testutil.Check(t, r.a.Sync(r.ctx))
}

func TestOnlyAWholeAllocationCanBeOwned(t *testing.T) {
	r := onHost(t)
	half := testutil.Must(testutil.Must(r.a.device.Alloc(device.Local, 8))(t).Slice(0, 4))(t)
	testutil.WantError(t, testutil.ErrOf(r.NewBuffer(4, buffer.Options{Import: half, Owned: true})), buffer.ErrFlags)
	testutil.Check(t, testutil.Must(r.NewBuffer(4, buffer.Options{Import: half}))(t).Release())
}

func TestASecondUnmapDoesNotRaceWithTheFree(t *testing.T) {
	r := onHost(t)
	for range 50 {
		b := r.holding(r.a, []byte{1})
		m, _, err := r.a.Map(r.ctx, b, 0, 1, buffer.MapRead, blocking)
		testutil.Check(t, errors.Join(err, b.Release(), testutil.ErrOf(r.a.Unmap(r.ctx, m, blocking))))
		testutil.WantError(t, testutil.ErrOf(r.a.Unmap(r.ctx, m, async)), device.ErrClosed)
	}
}
