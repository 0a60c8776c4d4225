package bufferbench

import (
	"cmp"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/buffer"
	"github.com/telpher-io/telpher/device"
)

func (r *runner) transfers(b *buffer.Buffer) error {
	s := r.here
	dma := func(dst, src device.Memory) func() error {
		return func() error { return cmp.Or(s.raw.Copy(dst, src), s.raw.Sync(r.ctx)) }
	}
	return cmp.Or(
		r.transfer(b, "pageable", r.got,
			func() error { return s.raw.Write(r.ctx, s.memory, r.got) }, func() error { return s.raw.Read(r.ctx, r.got, s.memory) }),
		r.transfer(b, "pinned", r.pinned.Bytes(), dma(s.memory, r.pinned), dma(r.pinned, s.memory)))
}

func (r *runner) transfer(b *buffer.Buffer, kind string, slice []byte, rawWrite, rawRead func() error) error {
	q, name := r.here.queue, fmt.Sprintf("%d MiB, %s", r.size/mebibyte, kind)
	copy(slice, r.want)
	if _, err := q.Fill(r.ctx, b, 0, r.size, []byte{0}, blocking); err != nil {
		return err
	}
	ours, raw, err := r.race(nothing, func() error { return errOf(q.Write(r.ctx, b, 0, slice, blocking)) }, rawWrite)
	if err != nil {
		return err
	}
	r.add("write "+name, ours.Rate(r.size), "GB/s", "the driver's copy", raw.Rate(r.size))
	wipe := func() error { clear(slice); return nil }
	if ours, raw, err = r.race(wipe, func() error { return errOf(q.Read(r.ctx, slice, b, 0, blocking)) }, rawRead); err != nil {
		return err
	}
	r.add("read "+name, ours.Rate(r.size), "GB/s", "the driver's copy", raw.Rate(r.size))
	return same(slice, r.want, "a write and read of "+name)
}

func (r *runner) migrations(b *buffer.Buffer) error {
	if _, err := r.here.queue.Write(r.ctx, b, 0, r.want, blocking); err != nil {
		return err
	}
	return cmp.Or(r.migration(b, 0, r.size), r.migration(b, r.size/3, mebibyte))
}

// migration changes a range here, and then asks for the whole buffer there.
func (r *runner) migration(b *buffer.Buffer, offset, size int64) error {
	changed, staging := r.want[offset:][:size], r.pinned.Bytes()[:size]
	from, fromErr := r.here.memory.Slice(offset, size)
	to, toErr := r.there.memory.Slice(offset, size)
	if err := cmp.Or(fromErr, toErr); err != nil {
		return err
	}
	change := func() error {
		for i := 0; i < len(changed); i += 4096 {
			changed[i]++
		}
		return errOf(r.here.queue.Write(r.ctx, b, offset, changed, blocking))
	}
	var moved int64
	ours, raw, err := r.race(change, func() error {
		before := r.shared.Stats().MigratedBytes
		m, _, err := r.there.queue.Export(r.ctx, b, buffer.MapRead, blocking)
		if moved = r.shared.Stats().MigratedBytes - before; err != nil {
			return err
		}
		return errOf(r.there.queue.Unmap(r.ctx, m, buffer.Order{}))
	}, func() error {
		return cmp.Or(r.here.raw.Read(r.ctx, staging, from), r.there.raw.Write(r.ctx, to, staging))
	})
	if err != nil {
		return err
	}
	const byHand = "the drivers' read and write, through pinned memory"
	name := fmt.Sprintf("use on %s after %d MiB of %d MiB changed", r.there.device.Info().Name, size/mebibyte, r.size/mebibyte)
	if size == r.size {
		r.add(name, ours.Rate(size), "GB/s", byHand, raw.Rate(size))
	} else {
		r.add(name+", migrated", float64(moved)/mebibyte, "MiB", "what changed", float64(size)/mebibyte)
		r.add(name, ours.In(time.Microsecond), "µs", byHand, raw.In(time.Microsecond))
	}
	return r.verify(r.there, b, r.want, name)
}

// rectangles shows that a row costs no more among many than among few.
func (r *runner) rectangles(b *buffer.Buffer) error {
	const width, pitch, many, few = 64, 256, 100_000, 10_000
	want := make([]byte, many*pitch)
	for row := range many {
		copy(want[row*pitch:], r.want[row*width:][:width])
	}
	write := func(rows int64) func() error {
		rect := buffer.Rect{Region: [3]int64{width, rows, 1}, Dst: buffer.Layout{RowPitch: pitch}}
		return func() error { return errOf(r.here.queue.WriteRect(r.ctx, b, r.want, rect, blocking)) }
	}
	wipe := func() error { return errOf(r.there.queue.Fill(r.ctx, b, 0, many*pitch, []byte{0}, blocking)) }
	large, small, err := r.race(wipe, write(many), write(few))
	if err != nil {
		return err
	}
	r.add("write a rectangle of 100,000 rows of 64 B, a row", large.In(many), "ns", "one of 10,000 rows", small.In(few))
	return r.verify(r.there, b, want, "a rectangle")
}
