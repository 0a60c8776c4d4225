package buffer_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/telpher-io/telpher/buffer"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/pool"
)

const modelBytes = 600

// A view is a buffer beside the part of a plain slice that it must equal.
type view struct {
	*buffer.Buffer
	model []byte
	whole int // which whole buffer it is part of
	start int64
}

type loan struct {
	*buffer.Mapping
	event *buffer.Event
	view
	mode buffer.MapMode
}

// A script queues random operations without waiting, and applies each to the
// model in the order of the calls.
type script struct {
	*rig
	*rand.Rand
	wholes []view
	parts  []*buffer.Buffer // of the present step
	loans  []loan
	recent []*buffer.Event
	failed *buffer.Event
	checks []func()
}

func TestRandomOperationsEqualAByteSlice(t *testing.T) {
	for _, names := range []string{
		"host+host:1", "host+host:1+host:2", "opencl:0+opencl:1", "opencl:0+opencl:1+host", "cuda+cuda+host", "cuda+opencl+host",
	} {
		for _, pooled := range [][]device.Kind{nil, {device.Local, device.Pinned}} {
			t.Run(fmt.Sprint(names, "/pooled", pooled), func(t *testing.T) {
				r := newRig(t, names, buffer.ContextOptions{Memory: pool.DefaultOptions{Pooled: pooled}})
				for _, dev := range r.Devices() {
					r.queues = append(r.queues, r.newQueue(dev))
				}
				// The scripts share the queues, and nothing else.
				var running sync.WaitGroup
				for seed := range uint64(3) {
					running.Go(func() { t.Run(fmt.Sprint("seed", seed), func(t *testing.T) { runScript(t, *r, seed) }) })
				}
				running.Wait()
			})
		}
	}
}

func runScript(t *testing.T, r rig, seed uint64) {
	r.t = t
	s := &script{rig: &r, Rand: rand.New(rand.NewPCG(seed, uint64(len(t.Name())))), failed: r.failure()}
	for i := range 3 {
		s.wholes = append(s.wholes, s.newWhole(i))
	}
	steps := []func(){s.write, s.read, s.read, s.fill, s.copy, s.rect, s.rect, s.launch, s.launch, s.borrow, s.giveBack}
	for i := range 1000 {
		steps[s.IntN(len(steps))]()
		for _, part := range s.parts {
			testutil.Check(t, part.Release())
		}
		s.parts = nil
		if i%100 == 99 {
			s.replace(s.IntN(len(s.wholes)))
		}
	}
	for i := range s.wholes {
		s.replace(i)
	}
	for _, check := range s.checks {
		check()
	}
}

func (s *script) bytes(size int64) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = byte(s.Uint32())
	}
	return b
}

func (s *script) queue() *station { return s.queues[s.IntN(len(s.queues))] }

func (s *script) newWhole(i int) view {
	model := s.bytes(modelBytes)
	opts := []buffer.Options{{}, {}, {Data: model}, {Data: model}, {Data: model, Pinned: true}, {Alias: slices.Clone(model)}}[s.IntN(6)]
	b := testutil.Must(s.NewBuffer(modelBytes, opts))(s.t)
	if opts.Data == nil && opts.Alias == nil {
		testutil.Must(s.queue().Write(s.ctx, b, 0, slices.Clone(model), async))(s.t)
	}
	return view{Buffer: b, model: model, whole: i}
}

// replace releases a buffer while a read of all of it is pending.
func (s *script) replace(i int) {
	for len(s.loans) > 0 {
		s.giveBack()
	}
	old, got := s.wholes[i], make([]byte, modelBytes)
	s.expect(testutil.Must(s.queue().Read(s.ctx, got, old.Buffer, 0, async))(s.t), got, old.model)
	testutil.Check(s.t, old.Release())
	s.checks = append(s.checks, func() { testutil.Check(s.t, old.Freed().Wait(s.ctx)) })
	s.wholes[i] = s.newWhole(i)
}

func (s *script) expect(event *buffer.Event, got, want []byte) {
	want = slices.Clone(want)
	s.checks = append(s.checks, func() { testutil.Check(s.t, event.Wait(s.ctx)); testutil.WantBytes(s.t, got, want) })
}

// part returns a sub-buffer, which is released after the step.
func (s *script) part(size int64, access buffer.Access) view {
	v := s.wholes[s.IntN(len(s.wholes))]
	start := s.Int64N(modelBytes - size + 1)
	sub := testutil.Must(v.Sub(start, size, access))(s.t)
	s.parts = append(s.parts, sub)
	return view{sub, v.model[start : start+size], v.whole, start}
}

func (s *script) size() int64 { return 1 + s.Int64N(1+s.Int64N(modelBytes)) }

func (v view) meets(other view) bool {
	return v.whole == other.whole && v.start < other.start+other.Size() && other.start < v.start+v.Size()
}

// lent says whether a mapping stands in the way of using v.
func (s *script) lent(v view, writing bool) bool {
	return slices.ContainsFunc(s.loans, func(l loan) bool { return l.meets(v) && (writing || l.mode != buffer.MapRead) })
}

// try queues an operation, and returns its event if it is going to run.
func (s *script) try(refusal error, queue func(*station, buffer.Order) (*buffer.Event, error)) *buffer.Event {
	order, doomed := buffer.Order{}, s.IntN(20) == 0
	if len(s.recent) > 0 && s.IntN(4) == 0 {
		order.After = append(order.After, s.recent[s.IntN(len(s.recent))])
	}
	if doomed {
		order.After = append(order.After, s.failed)
	}
	event, err := queue(s.queue(), order)
	if testutil.WantError(s.t, err, refusal); err != nil {
		return nil
	}
	if doomed {
		s.checks = append(s.checks, func() { testutil.WantError(s.t, event.Wait(s.ctx), buffer.ErrDependency) })
		return nil
	}
	s.recent = append(s.recent[max(0, len(s.recent)-8):], event)
	s.checks = append(s.checks, func() { testutil.Check(s.t, event.Wait(s.ctx)) })
	return event
}

func when(condition bool, err error) error {
	if condition {
		return err
	}
	return nil
}

func (s *script) write() {
	v := s.part(s.size(), 0)
	data := s.bytes(v.Size())
	if s.try(when(s.lent(v, true), buffer.ErrMapped), func(q *station, order buffer.Order) (*buffer.Event, error) {
		return q.Write(s.ctx, v.Buffer, 0, data, order)
	}) != nil {
		copy(v.model, data)
	}
}

func (s *script) read() {
	v := s.part(s.size(), 0)
	got := make([]byte, v.Size())
	if event := s.try(when(s.lent(v, false), buffer.ErrMapped), func(q *station, order buffer.Order) (*buffer.Event, error) {
		return q.Read(s.ctx, got, v.Buffer, 0, order)
	}); event != nil {
		s.expect(event, got, v.model)
	}
}

func (s *script) fill() {
	pattern, repeats := s.bytes(1+s.Int64N(9)), 1+s.IntN(30)
	if repeats == 1 {
		pattern = s.bytes(256)
	}
	v := s.part(int64(len(pattern)*repeats), 0)
	if s.try(when(s.lent(v, true), buffer.ErrMapped), func(q *station, order buffer.Order) (*buffer.Event, error) {
		return q.Fill(s.ctx, v.Buffer, 0, v.Size(), pattern, order)
	}) != nil {
		copy(v.model, bytes.Repeat(pattern, repeats))
	}
	clear(pattern)
}

func (s *script) copy() {
	size := s.size()
	dst, src := s.part(size, 0), s.part(size, 0)
	refusal := when(s.lent(dst, true) || s.lent(src, false), buffer.ErrMapped)
	if dst.meets(src) {
		refusal = buffer.ErrOverlap
	}
	if s.try(refusal, func(q *station, order buffer.Order) (*buffer.Event, error) {
		return q.Copy(s.ctx, dst.Buffer, 0, src.Buffer, 0, size, order)
	}) != nil {
		copy(dst.model, src.model)
	}
}

func (s *script) launch() {
	dst, src := s.part(s.size(), buffer.WriteOnly), s.part(s.size(), buffer.ReadOnly)
	if dst.meets(src) {
		return
	}
	step, amount := 1+s.Int64N(3), s.Int32N(256)
	if s.try(when(s.lent(dst, true) || s.lent(src, false), buffer.ErrMapped), func(q *station, order buffer.Order) (*buffer.Event, error) {
		return s.mix(q, dst.Buffer, src.Buffer, step, amount, order)
	}) != nil {
		mix(dst.model, src.model, min(dst.Size(), src.Size()), step, amount)
	}
}

func (s *script) layout(region [3]int64) buffer.Layout {
	rowPitch := region[0] + s.Int64N(3)
	return layout(s.Int64N(20), s.Int64N(3), s.Int64N(2), rowPitch, region[1]*rowPitch+s.Int64N(3))
}

func (s *script) rect() {
	const size = 300 // holds any of the layouts
	dst, src := s.part(size, 0), s.part(size, 0)
	if s.lent(dst, true) || s.lent(src, false) {
		return
	}
	region := [3]int64{1 + s.Int64N(8), 1 + s.Int64N(5), 1 + s.Int64N(3)}
	rect, slice := buffer.Rect{Region: region, Dst: s.layout(region), Src: s.layout(region)}, s.bytes(size)
	switch want := slices.Clone(slice); s.IntN(3) {
	case 0:
		copyRect(want, src.model, rect)
		s.expect(testutil.Must(s.queue().ReadRect(s.ctx, slice, src.Buffer, rect, async))(s.t), slice, want)
	case 1:
		testutil.Must(s.queue().WriteRect(s.ctx, dst.Buffer, slice, rect, async))(s.t)
		copyRect(dst.model, want, rect)
	default:
		_, err := s.queue().CopyRect(s.ctx, dst.Buffer, src.Buffer, rect, async)
		if testutil.WantError(s.t, err, when(rowsMeet(dst, src, rect), buffer.ErrOverlap)); err == nil {
			copyRect(dst.model, src.model, rect)
		}
	}
}

func rowsMeet(dst, src view, rect buffer.Rect) bool {
	marks, found := make([]byte, modelBytes), make([]byte, modelBytes)
	copyRect(marks[dst.start:], bytes.Repeat([]byte{1}, modelBytes), rect)
	copyRect(found, marks[src.start:], rect)
	return dst.whole == src.whole && slices.Contains(found, 1)
}

func (s *script) borrow() {
	l := loan{view: s.part(1+s.Int64N(40), 0), mode: buffer.MapRead << s.IntN(3)}
	var err error
	l.Mapping, l.event, err = s.queue().Map(s.ctx, l.Buffer, 0, l.Size(), l.mode, async)
	if testutil.WantError(s.t, err, when(s.lent(l.view, l.mode != buffer.MapRead), buffer.ErrMapped)); !errors.Is(err, buffer.ErrMapped) {
		s.loans = append(s.loans, l)
	}
}

func (s *script) giveBack() {
	if len(s.loans) == 0 {
		return
	}
	l := s.loans[0]
	s.loans = s.loans[1:]
	if testutil.Check(s.t, l.event.Wait(s.ctx)); l.mode != buffer.MapInvalidate {
		testutil.WantBytes(s.t, l.Bytes(), l.model)
	}
	if l.mode != buffer.MapRead {
		copy(l.model, s.bytes(l.Size()))
		copy(l.Bytes(), l.model)
	}
	testutil.Must(s.queue().Unmap(s.ctx, l.Mapping, async))(s.t)
}
