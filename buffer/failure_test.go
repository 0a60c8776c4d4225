package buffer_test

import (
	"errors"
	"math"
	"testing"

	"github.com/telpher-io/telpher/buffer"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/pool"
)

func TestAFailedDependencyChangesNothingAndHidesNothing(t *testing.T) {
	eachPair(t, func(t *testing.T, r *rig) {
		b, copied, got := r.holding(r.a, []byte{1}), r.holding(r.a, []byte{2}), []byte{0}
		refused := testutil.Must(r.a.Launch(r.ctx, r.kernels[r.a.device], device.Grid{}, async))(t)
		fill := testutil.Must(r.b.Fill(r.ctx, b, 0, 1, []byte{9}, after(refused)))(t)
		testutil.Must(r.a.Copy(r.ctx, copied, 0, b, 0, 1, async))(t)
		// No wait list leads here, yet the old bytes must not pass for the new.
		wantDependencyError(t, testutil.ErrOf(r.b.Read(r.ctx, got, copied, 0, blocking)), device.ErrInvalid)
		testutil.WantError(t, fill.Wait(r.ctx), buffer.ErrDependency)
		testutil.WantError(t, r.a.Sync(r.ctx), device.ErrInvalid)
		testutil.Check(t, r.a.Sync(r.ctx))
		r.want(r.b, b, []byte{1})
		r.want(r.b, copied, []byte{2})
	})
}

func TestAFailedBarrierFailsWhatIsBehindIt(t *testing.T) {
	r := onHost(t)
	b := r.holding(r.b, []byte{1})
	testutil.Must(r.b.Barrier(r.ctx, after(r.crash(r.a, r.holding(r.a, []byte{1})))))(t)
	wantDependencyError(t, testutil.ErrOf(r.b.Fill(r.ctx, b, 0, 1, []byte{9}, blocking)), errCrash)
	r.want(r.b, b, []byte{1})
}

func TestACrashLosesOnlyWhatHadNoOtherCopy(t *testing.T) {
	r := onHost(t)
	b, bystander := r.holding(r.a, []byte{1, 2}), r.holding(r.b, []byte{5})
	shared, alone := testutil.Must(b.Sub(0, 1, 0))(t), testutil.Must(b.Sub(1, 1, 0))(t)
	testutil.Must(r.b.Write(r.ctx, alone, 0, []byte{3}, async))(t)
	r.want(r.b, b, []byte{1, 3})
	_, release := r.hold(r.b)
	crashed := r.crash(r.b, b)
	skipped := r.add(r.b, bystander, 1)
	release()
	testutil.WantError(t, crashed.Wait(r.ctx), errCrash)
	wantDependencyError(t, skipped.Wait(r.ctx), errCrash)
	testutil.WantError(t, testutil.ErrOf(r.b.Barrier(r.ctx, blocking)), errCrash)

	fresh := r.newQueue(r.b.device)
	r.want(fresh, shared, []byte{1})
	r.want(r.a, bystander, []byte{5})
	for _, q := range []*station{r.a, fresh} {
		testutil.WantError(t, testutil.ErrOf(q.Read(r.ctx, make([]byte, 2), b, 0, blocking)), buffer.ErrLost)
	}
	testutil.Must(r.a.Write(r.ctx, alone, 0, []byte{4}, async))(t)
	r.want(fresh, b, []byte{1, 4})
}

func TestAWriteOnABrokenQueueIsNotLostInSilence(t *testing.T) {
	r := onHost(t)
	broken := r.newQueue(r.a.device)
	testutil.WantError(t, r.call(broken, func([]any) error { return errCrash }).Wait(r.ctx), errCrash)
	b := r.holding(r.b, []byte{1})
	testutil.Must(broken.Write(r.ctx, b, 0, []byte{2}, async))(t)
	wantDependencyError(t, testutil.ErrOf(r.b.Read(r.ctx, make([]byte, 1), b, 0, blocking)), errCrash)
	r.want(r.b, b, []byte{1})
}

func TestNoMemoryOnOneDevice(t *testing.T) {
	r := newRig(t, "host+host:1", buffer.ContextOptions{Memory: pool.DefaultOptions{
		Pooled: []device.Kind{device.Local}, Pool: pool.Options{LimitBytes: 2 << 20},
	}})
	want := noise(2 << 20)
	b, hog := r.holding(r.a, want), r.holding(r.b, want)
	testutil.WantError(t, r.add(r.b, b, 1).Wait(r.ctx), device.ErrOutOfMemory)
	testutil.Check(t, hog.Release())
	r.want(r.b, b, want)
}

func TestAMigrationOutlivesOneOfItsSources(t *testing.T) {
	r := newRig(t, "host+host:1+host:2", buffer.ContextOptions{})
	b := r.holding(r.a, []byte{1, 2})
	first := testutil.Must(b.Sub(0, 1, 0))(t)
	r.want(r.b, first, []byte{1})
	testutil.Check(t, r.a.device.Close())
	testutil.WantError(t, testutil.ErrOf(r.queues[2].Read(r.ctx, make([]byte, 2), b, 0, blocking)), device.ErrClosed)
	r.want(r.queues[2], first, []byte{1})
}

func TestUnmapAfterAFailure(t *testing.T) {
	r := onHost(t)
	b := r.holding(r.a, []byte{1})
	m, _, err := r.b.Map(r.ctx, b, 0, 1, buffer.MapInvalidate, after(r.failure()))
	testutil.Check(t, err)
	testutil.Must(r.a.Unmap(r.ctx, m, blocking))(t)
	r.want(r.b, b, []byte{1})

	m, _, err = r.b.Map(r.ctx, b, 0, 1, buffer.MapWrite, blocking)
	testutil.Check(t, err)
	m.Bytes()[0]++
	testutil.WantError(t, testutil.Must(r.b.Unmap(r.ctx, m, after(r.failure())))(t).Wait(r.ctx), buffer.ErrDependency)
	testutil.WantError(t, testutil.ErrOf(r.b.Unmap(r.ctx, m, async)), device.ErrClosed)
	r.want(r.a, b, []byte{2})
}

func TestBadInput(t *testing.T) {
	r, stranger := onHost(t), onHost(t)
	ctx, q, want, four := r.ctx, r.a, noise(64), make([]byte, 4)
	b, foreign, released := r.holding(q, want), stranger.holding(stranger.a, want), r.holding(q, want)
	testutil.Check(t, released.Release())
	memory := make([]byte, 8)
	alias, readOnly := testutil.Must(r.NewBuffer(8, buffer.Options{Alias: memory}))(t), testutil.Must(b.Sub(8, 8, buffer.ReadOnly))(t)
	create := func(size int64, opts buffer.Options) error { return testutil.ErrOf(r.NewBuffer(size, opts)) }
	fill := func(b *buffer.Buffer, offset, size int64, pattern []byte) error {
		return testutil.ErrOf(q.Fill(ctx, b, offset, size, pattern, async))
	}
	rect := func(region [3]int64, dst buffer.Layout) error {
		return testutil.ErrOf(q.CopyRect(ctx, b, b, buffer.Rect{Region: region, Dst: dst, Src: layout(0, 0, 0, 8, 0)}, async))
	}
	mapAs := func(b *buffer.Buffer, mode buffer.MapMode) error {
		_, _, err := q.Map(ctx, b, 0, 4, mode, async)
		return err
	}
	testutil.Check(t, mapAs(alias, buffer.MapRead))
	native, square := testutil.Must(stranger.a.device.Alloc(device.Local, 4))(t), [3]int64{2, 2, 1}
	cases := map[error][]error{
		buffer.ErrZeroSize: {
			create(0, buffer.Options{}), testutil.ErrOf(b.Sub(0, 0, 0)), testutil.ErrOf(q.Read(ctx, nil, b, 0, async)), fill(b, 0, 0, four),
			rect([3]int64{1, 0, 1}, buffer.Layout{}),
		},
		buffer.ErrRange: {
			create(-1, buffer.Options{}), create(5, buffer.Options{Data: four}), testutil.ErrOf(readOnly.Sub(5, 4, 0)), fill(b, -4, 4, four),
			testutil.ErrOf(q.Write(ctx, b, 61, four, async)), testutil.ErrOf(q.Copy(ctx, b, 0, readOnly, 0, 9, async)), rect(square, layout(0, 7, 0, 8, 0)),
			rect(square, layout(-1, 4, 0, 8, 0)), testutil.ErrOf(q.ReadRect(ctx, four, b, buffer.Rect{Region: [3]int64{5, 1, 1}}, async)),
		},
		buffer.ErrOverflow: {
			fill(b, 8, math.MaxInt64-3, four), testutil.ErrOf(b.Sub(math.MaxInt64, 1, 0)), rect(square, layout(0, 0, 1<<60, 8, 16)),
			rect(square, layout(0, 0, 0, math.MaxInt64, 0)),
		},
		buffer.ErrPitch:   {rect(square, layout(32, 0, 0, 1, 0)), rect(square, layout(32, 0, 0, 4, 7)), rect(square, layout(32, 0, 0, -4, 0))},
		buffer.ErrPattern: {fill(b, 0, 4, nil), fill(b, 0, 6, four), fill(r.holding(q, noise(4097)), 0, 4097, noise(4097))},
		buffer.ErrOverlap: {
			testutil.ErrOf(q.Copy(ctx, b, 15, readOnly, 0, 8, async)), rect(square, layout(9, 0, 0, 8, 0)),
			create(4, buffer.Options{Alias: memory[4:]}), testutil.ErrOf(q.Read(ctx, memory[1:5], alias, 0, async)),
		},
		buffer.ErrFlags: {
			create(4, buffer.Options{Alias: four, Data: four}), create(4, buffer.Options{Alias: four, Pinned: true}),
			create(4, buffer.Options{Owned: true}), create(4, buffer.Options{Access: 4}), create(4, buffer.Options{Import: native, Data: four}),
			testutil.ErrOf(readOnly.Sub(0, 1, buffer.ReadWrite)), mapAs(b, 0), mapAs(b, buffer.MapRead|buffer.MapInvalidate),
		},
		buffer.ErrForeign: {
			fill(foreign, 0, 4, four), testutil.ErrOf(q.Copy(ctx, b, 0, foreign, 0, 4, async)), testutil.ErrOf(r.mix(q, b, foreign, 1, 1, async)),
			testutil.ErrOf(q.Barrier(ctx, after(stranger.failure()))), create(4, buffer.Options{Import: native}),
			testutil.ErrOf(r.NewQueue(stranger.a.device, buffer.QueueOptions{})),
		},
		buffer.ErrReleased: {
			released.Release(), released.Retain(), testutil.ErrOf(released.Sub(0, 1, 0)), mapAs(released, buffer.MapRead),
			testutil.ErrOf(r.mix(q, b, released, 1, 1, async)),
		},
		buffer.ErrMapped: {fill(alias, 3, 4, four), mapAs(alias, buffer.MapWrite)},
	}
	for want, errs := range cases {
		for i, err := range errs {
			for sentinel := range cases {
				if errors.Is(err, sentinel) != errors.Is(want, sentinel) {
					t.Errorf("case %d of %q gives: %v", i, want, err)
				}
			}
		}
	}
	for _, err := range []error{
		fill(nil, 0, 4, four), fill(&buffer.Buffer{}, 0, 4, four), testutil.ErrOf(q.Barrier(ctx, after(nil))), testutil.ErrOf(q.Barrier(ctx, after(b.Freed()))),
		testutil.ErrOf(q.Launch(ctx, nil, device.Grid{}, async)), testutil.ErrOf(q.Launch(ctx, r.kernels[q.device], device.Grid{}, async, "text")),
		testutil.ErrOf(q.Unmap(ctx, nil, async)), testutil.ErrOf(new(buffer.Queue).Barrier(ctx, async)), new(buffer.Event).Wait(ctx), mapAs(nil, buffer.MapRead),
		testutil.ErrOf(buffer.NewContext(nil, buffer.ContextOptions{})), testutil.ErrOf(buffer.NewContext([]*device.Device{nil}, buffer.ContextOptions{})),
		testutil.ErrOf(buffer.NewContext([]*device.Device{q.device, q.device}, buffer.ContextOptions{})),
	} {
		testutil.WantError(t, err, device.ErrInvalid)
	}
	testutil.Check(t, q.Sync(ctx))
	r.wantMigrated(0)
	r.want(r.b, b, want)
}

func wantDependencyError(t testing.TB, err, cause error) {
	t.Helper()
	testutil.WantError(t, err, buffer.ErrDependency)
	testutil.WantError(t, err, cause)
}
