package buffer_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/telpher-io/telpher/buffer"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
)

func TestAddOneThenAHundred(t *testing.T) {
	eachPair(t, func(t *testing.T, r *rig) {
		want := make([]byte, 4096)
		b := testutil.Must(r.NewBuffer(4096, buffer.Options{Data: want}))(t)
		r.add(r.a, b, 1)
		r.add(r.b, b, 100)
		want = bytes.Repeat([]byte{101}, 4096)
		r.want(r.a, b, want)

		testutil.Must(r.b.Write(r.ctx, b, 10, []byte{1, 2, 3}, async))(t)
		testutil.Must(r.a.Copy(r.ctx, b, 2000, b, 9, 5, async))(t)
		sub := testutil.Must(b.Sub(1999, 4, 0))(t)
		r.add(r.b, sub, 100)
		copy(want[10:], []byte{1, 2, 3})
		copy(want[1999:], []byte{201, 201, 101, 102, 3})
		r.want(r.a, b, want)
		r.want(r.b, b, want)
	})
}

func TestSubBuffersAtAnyOffset(t *testing.T) {
	eachPair(t, func(t *testing.T, r *rig) {
		want := noise(400_000)
		b := r.holding(r.a, want)
		for _, at := range [][2]int64{{1, 64}, {64, 321_984}, {321_984, 1}} {
			dst, src := testutil.Must(b.Sub(at[0], 60, 0))(t), testutil.Must(b.Sub(at[1], 60, 0))(t)
			testutil.Must(r.b.Copy(r.ctx, dst, 0, src, 0, 60, async))(t)
			r.add(r.a, src, 7)
			copy(want[at[0]:], want[at[1]:][:60])
			mix(want[at[1]:], want[at[1]:], 60, 1, 7)
		}
		r.want(r.b, b, want)
	})
}

func copyRect(dst, src []byte, rect buffer.Rect) {
	for z := range rect.Region[2] {
		for y := range rect.Region[1] {
			copy(dst[rowAt(rect.Dst, y, z):], src[rowAt(rect.Src, y, z):][:rect.Region[0]])
		}
	}
}

func rowAt(l buffer.Layout, y, z int64) int64 {
	return l.Origin[0] + (l.Origin[1]+y)*l.RowPitch + (l.Origin[2]+z)*l.SlicePitch
}

func layout(x, y, z, rowPitch, slicePitch int64) buffer.Layout {
	return buffer.Layout{Origin: [3]int64{x, y, z}, RowPitch: rowPitch, SlicePitch: slicePitch}
}

func TestRectangles(t *testing.T) {
	eachPair(t, func(t *testing.T, r *rig) {
		for _, c := range []struct {
			srcSize, dstSize int
			region           [3]int64
			src, dst         buffer.Layout
		}{
			{256, 256, [3]int64{16, 16, 1}, layout(0, 0, 0, 16, 256), layout(0, 0, 0, 16, 256)},
			{16, 32, [3]int64{2, 2, 1}, layout(2, 2, 0, 4, 16), layout(4, 2, 0, 8, 32)},
			{256, 512, [3]int64{1, 256, 1}, layout(0, 0, 0, 1, 256), layout(1, 0, 0, 2, 512)},
			{512, 512, [3]int64{4, 3, 2}, layout(1, 2, 3, 8, 64), layout(4, 1, 3, 8, 64)},
			{256, 1024, [3]int64{4, 16, 1}, layout(1, 2, 0, 8, 256), layout(4, 1, 3, 8, 256)},
		} {
			rect := buffer.Rect{Region: c.region, Dst: c.dst, Src: c.src}
			source, want, read := make([]byte, c.srcSize), make([]byte, c.dstSize), make([]byte, c.dstSize)
			for i := range source {
				source[i] = byte(i)
			}
			src, copied, written := r.holding(r.a, source), r.holding(r.a, want), r.holding(r.a, want)
			copyRect(want, source, rect)
			testutil.Must(r.b.ReadRect(r.ctx, read, src, rect, blocking))(t)
			testutil.Must(r.b.CopyRect(r.ctx, copied, src, rect, async))(t)
			testutil.Must(r.b.WriteRect(r.ctx, written, source, rect, async))(t)
			testutil.WantBytes(t, read, want)
			r.want(r.a, copied, want)
			r.want(r.a, written, want)
		}
	})
}

func TestAHundredThousandRowsMoveAlone(t *testing.T) {
	const rows = 100_000
	r := onHost(t)
	want, source := noise(8*rows), noise(3*rows)
	b := r.holding(r.a, want)
	rect := buffer.Rect{Region: [3]int64{3, rows, 1}, Dst: layout(1, 0, 0, 8, 0), Src: layout(0, 0, 0, 3, 0)}
	testutil.Must(r.b.WriteRect(r.ctx, b, source, rect, async))(t)
	copyRect(want, source, rect)
	r.want(r.a, b, want)
	r.wantMigrated(3 * rows)
}

// The size takes each staging slot through more than one turn.
func TestOnlyStaleBytesMove(t *testing.T) {
	const size, changed = 51<<20 + 5, 1 << 20
	eachPair(t, func(t *testing.T, r *rig) {
		want := noise(size)
		b := r.holding(r.a, want)
		r.want(r.b, b, want)
		r.wantMigrated(size)
		testutil.Must(r.b.Fill(r.ctx, b, 12345, changed, []byte{9}, async))(t)
		copy(want[12345:], bytes.Repeat([]byte{9}, changed))
		readOnly := testutil.Must(b.Sub(0, size, buffer.ReadOnly))(t)
		testutil.Must(r.mix(r.a, r.holding(r.a, []byte{0}), readOnly, 1, 0, blocking))(t)
		r.wantMigrated(size + changed)
		r.want(r.a, b, want)
		r.want(r.b, b, want)
		r.wantMigrated(size + changed)
		from, to := r.a.device.Info().Driver, r.b.device.Info().Driver
		if direct := r.Stats().DirectBytes; (direct == size+changed) != (from == to && from != "opencl") {
			t.Errorf("%d bytes went directly", direct)
		}
	})
}

func TestAWriteOnlyArgumentKeepsWhatItSkips(t *testing.T) {
	eachPair(t, func(t *testing.T, r *rig) {
		want, source := noise(1000), noise(1001)
		b := testutil.Must(r.NewBuffer(1000, buffer.Options{Access: buffer.WriteOnly}))(t)
		testutil.Must(r.a.Write(r.ctx, b, 0, slices.Clone(want), async))(t)
		testutil.Must(r.mix(r.b, b, r.holding(r.b, source), 10, 1, async))(t)
		mix(want, source, 1000, 10, 1)
		r.want(r.a, b, want)
	})
}

func TestAnAliasIsTheCallersMemory(t *testing.T) {
	eachPair(t, func(t *testing.T, r *rig) {
		memory := make([]byte, 5000)[1:]
		b := testutil.Must(r.NewBuffer(4999, buffer.Options{Alias: memory}))(t)
		for i, q := range []*station{r.a, r.b, r.a, r.b} {
			memory[7] = byte(10 * i)
			testutil.Check(t, r.add(q, b, 1).Wait(r.ctx))
			testutil.WantBytes(t, memory[6:8], []byte{byte(i + 1), byte(10*i + 1)})
		}
		m, _, err := r.a.Map(r.ctx, b, 7, 1, buffer.MapRead, blocking)
		if testutil.Check(t, err); &m.Bytes()[0] != &memory[7] {
			t.Error("the mapping is a copy")
		}
		testutil.Must(r.b.Unmap(r.ctx, m, blocking))(t)
		testutil.Check(t, b.Release())
		testutil.Check(t, testutil.Must(r.NewBuffer(4999, buffer.Options{Alias: memory}))(t).Release())
	})
}

func TestImportAndExport(t *testing.T) {
	eachPair(t, func(t *testing.T, r *rig) {
		native := testutil.Must(r.a.device.NewQueue(device.QueueOptions{}))(t)
		memory, got := testutil.Must(r.a.device.Alloc(device.Local, 4))(t), make([]byte, 4)
		testutil.Check(t, native.Write(r.ctx, memory, []byte{1, 2, 3, 4}))
		b := testutil.Must(r.NewBuffer(4, buffer.Options{Import: memory}))(t)
		r.add(r.b, b, 10)

		m, _, err := r.a.Export(r.ctx, b, buffer.MapWrite, blocking)
		if testutil.Check(t, err); m.Memory() != memory {
			t.Fatal("the export is not the import")
		}
		testutil.Check(t, native.Write(r.ctx, testutil.Must(m.Memory().Slice(0, 1))(t), []byte{50}))
		testutil.WantError(t, testutil.ErrOf(r.b.Unmap(r.ctx, m, async)), device.ErrInvalid)
		testutil.Must(r.a.Unmap(r.ctx, m, async))(t)
		r.add(r.b, b, 100)
		testutil.Check(t, b.Release())
		testutil.Check(t, b.Freed().Wait(r.ctx))
		testutil.Check(t, native.Read(r.ctx, got, memory))
		testutil.WantBytes(t, got, []byte{150, 112, 113, 114})

		testutil.Check(t, testutil.Must(r.NewBuffer(4, buffer.Options{Import: memory, Owned: true}))(t).Release())
		testutil.WantError(t, memory.Free(), device.ErrClosed)
	})
}

func TestEventsCarryTiming(t *testing.T) {
	eachPair(t, func(t *testing.T, r *rig) {
		q := testutil.Must(r.NewQueue(r.b.device, buffer.QueueOptions{Timed: true}))(t)
		b := testutil.Must(r.NewBuffer(1<<22, buffer.Options{}))(t)
		timing := testutil.Must(q.Fill(r.ctx, b, 0, b.Size(), []byte{1}, blocking))(t).Timing()
		if timing.Started.Before(timing.Queued) || timing.Device <= 0 || timing.Device > timing.Ended.Sub(timing.Started) {
			t.Errorf("%+v", timing)
		}
	})
}
